"""Folding removed layers into the linear layers beside them.

That gives a revision that has the old function and lacks those layers. The rest of the edit is repaired from there.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from regraft.channels.tied_widths import Values, with_values
from regraft.errors import EditError, some
from regraft.graph.flat_graph import Step
from regraft.graph.structure import Graph, Node, SettingPath
from regraft.graph.wiring import bypass, pruned, with_inputs_in_use
from regraft.model.check import check
from regraft.model.keras_context import KerasContext
from regraft.model.variables import copy_of
from regraft.repair.affine_layers import affine_of, weight_on_host
from regraft.repair.fold_targets import FoldTarget, TargetSearch, casts
from regraft.repair.linear_maps import LinearMap, linear_maps
from regraft.weights.revision import Key, Revision, next_revision
from regraft.weights.weight_cache import Weight

_SMALL_SCALE = 0.1


class Fold(NamedTuple):
    """`cast` is an input of integers, which is to take the floats that the removed layer made of them."""

    removed: Step
    targets: list[FoldTarget]
    cast: Step | None


@dataclass
class Folded:
    """The two revisions of an edit, both with the folded weights. `before` lacks the layers that were folded."""

    before: Revision
    plain: Revision
    report_groups: dict[Weight, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def folds_in(before: Revision, graph: Graph) -> list[Fold]:
    """For the layers that the edited `graph` lacks, in the order in which they are to be made."""
    calls = before.flat.calls
    removed = [steps for identity, steps in calls.items() if identity not in graph.by_identity]
    affines = [{step: affine for step in steps if (affine := affine_of(before, step))} for steps in removed]
    if not (waiting := {step.node.identity: each for each in affines for step in each}):
        return []
    try:
        staying = {node.identity: node for _, node in pruned(with_inputs_in_use(before.checked.graph, graph)).walk()}
    except EditError:  # Checking the graph refuses the edit.
        return []
    search, folds = TargetSearch(before, staying), list[Fold]()
    while True:  # One fold may clear the way for another.
        count = len(folds)
        for identity in list(waiting):
            if (targets := search.targets(waiting[identity])) is not None:
                step = calls[identity][0]
                cast = before.flat.steps[step.operands[0].step] if casts(before.flat, step) else None
                folds.append(Fold(step, targets, cast))
                search.folded.add(identity)
                del waiting[identity]
        if len(folds) == count:
            return folds


def settings_for(folds: list[Fold]) -> Values:
    """What the layers that are folded into need: a bias, another width, or floats."""
    values: dict[int, dict[SettingPath, Any]] = {
        fold.cast.node.identity: {("dtype",): fold.removed.specs[0].dtype} for fold in folds if fold.cast
    }
    for target in (target for fold in folds for target in fold.targets if target.settings):
        values.setdefault(target.linear.step.node.identity, {}).update(target.settings)
    return values


def folded(before: Revision, plain: Revision, folds: list[Fold], context: KerasContext) -> Folded:
    """A folded weight has no slots: its gradients are on another scale now, so it counts as never trained."""
    if not folds:
        return Folded(before, plain)
    graph = _without(before.checked.graph, {fold.removed.node.identity for fold in folds})
    with context.active():
        checked = check(pruned(with_values(graph, settings_for(folds))), before.checked)
        between = next_revision(before, checked, {}, None, context)
        values = _FoldedValues(before)
        for target in (target for fold in folds for target in fold.targets):
            values.fold(target)
        weights, edited, groups = dict(between.weights), dict(plain.weights), {}
        for key, value in values.shaped_for(between).items():
            spec = between.places[key].spec
            weight = Weight(copy_of(weights[key].variable, ops.convert_to_tensor(value, spec.dtype)), repaired=True)
            weights[key] = weight
            if key in before.weights:
                weight.skips_decay, groups[weight] = before.weights[key].skips_decay, "refitted"
            if key in edited and (plain.places[key].spec.shape, plain.places[key].spec.dtype) == (
                spec.shape,
                spec.dtype,
            ):
                edited[key] = weight
            elif edited.get(key) in before.tags:  # A repair takes a weight that `between` lacks to be its own.
                edited[key] = Weight(copy_of(edited[key].variable))
    return Folded(between.with_weights(weights), plain.with_weights(edited), groups, _notes_on(folds))


class _FoldedValues:
    """The weights that folds have changed, in float64, by identity and role. Kernels are as `as_blocks` gives them."""

    def __init__(self, before: Revision) -> None:
        self._before = before
        self._kernels: dict[tuple[int, str], Any] = {}
        self._biases: dict[tuple[int, str], Any] = {}

    def fold(self, target: FoldTarget) -> None:
        linear, identity = target.linear, target.linear.step.node.identity
        kernel, bias = (self._forward if target.forward else self._backward)(target)
        if not linear.bias:  # An embedding has it in each row.
            kernel = kernel + bias
        elif target.affine.shifts or not target.forward:
            self._biases[identity, linear.bias] = bias
        self._kernels[identity, linear.kernel] = kernel

    def shaped_for(self, revision: Revision) -> dict[Key, Any]:
        """Also zeros for any other bias that has come with one of them, as in an attention layer."""
        channel_layout, values = revision.channel_layout, {}
        for identity in dict.fromkeys(identity for identity, _ in self._kernels):
            maps = {each.kernel: each for each in linear_maps(channel_layout, revision.flat.calls[identity][0])}
            for role, weight in channel_layout.layer(identity).weights.items():
                key = identity, weight.path
                shape = revision.places[key].spec.shape
                if (identity, role) in self._kernels:
                    values[key] = np.ascontiguousarray(maps[role].as_kernel(self._kernels[identity, role]))
                elif (bias := self._biases.get((identity, role))) is not None:
                    # A GRU has a second row, which goes with its recurrent kernel.
                    old = weight_on_host(self._before, identity, role)
                    values[key] = old if old is not None and old.shape == shape else np.zeros(shape)
                    values[key].flat[: bias.size] = bias
                elif key not in self._before.weights:
                    values[key] = np.zeros(shape)
        return values

    def _forward(self, target: FoldTarget) -> tuple[Any, Any]:
        linear, affine = target.linear, target.affine
        kernel = self._kernel(linear.step, linear.kernel)
        scale, shift = (each.reshape(linear.groups, -1) for each in affine.flattened(linear.reads))
        added = np.einsum("wrgm,gr->gm", kernel, shift).ravel()
        if linear.followed_by:
            added = added @ self._kernel(linear.step, linear.followed_by)[0, :, 0]
        bias = self._bias(linear, added.size) + added
        if not affine.matrix:
            return kernel * scale.T[:, :, None], bias
        matrix, window, outputs = self._matrix(affine.matrix), len(kernel), kernel.shape[-1]
        # After a Flatten, the kernel has a run of the matrix's outputs for each position.
        return (matrix @ kernel.reshape(-1, matrix.shape[1], outputs)).reshape(window, -1, 1, outputs), bias

    def _backward(self, target: FoldTarget) -> tuple[Any, Any]:
        linear, affine = target.linear, target.affine
        kernel = self._kernel(linear.step, linear.kernel)
        bias = self._bias(linear, kernel[0, 0].size)
        if affine.matrix:
            matrix = self._matrix(affine.matrix)
            return np.tensordot(kernel, matrix, 1), bias @ matrix + affine.shift.ravel()
        scale, shift = affine.flattened(linear.gives)
        return kernel * scale.reshape(linear.groups, -1), bias * scale + shift

    def _matrix(self, removed: LinearMap) -> Any:
        return self._kernel(removed.step, removed.kernel)[0, :, 0]

    def _kernel(self, step: Step, role: str) -> Any:
        if (kernel := self._kernels.get((step.node.identity, role))) is not None:
            return kernel
        linear = next(each for each in linear_maps(self._before.channel_layout, step) if each.kernel == role)
        return linear.as_blocks(weight_on_host(self._before, step.node.identity, role))

    def _bias(self, linear: LinearMap, size: int) -> Any:
        if (key := (linear.step.node.identity, linear.bias)) in self._biases:
            return self._biases[key]
        bias = weight_on_host(self._before, *key)
        return np.zeros(size) if bias is None else bias.ravel()[:size]


def _without(graph: Graph, identities: set[int]) -> Graph:
    """A nested model that holds nothing else goes with them."""

    def is_gone(node: Node) -> bool:
        if not node.inner:
            return node.identity in identities
        return all(each.is_input or is_gone(each) for each in node.inner.nodes.values())

    for name, node in list(graph.nodes.items()):
        if is_gone(node):
            graph = bypass(graph, name)
        elif node.inner:
            graph = graph.with_node(graph.nodes[name].with_inner(_without(node.inner, identities)))
    return graph


def _notes_on(folds: list[Fold]) -> list[str]:
    def paths(targets: Iterable[FoldTarget]) -> str:
        return some(list(dict.fromkeys(target.linear.step.path for target in targets)))

    targets = [target for fold in folds for target in fold.targets]
    if not targets:
        return []
    removed = some([fold.removed.path for fold in folds if fold.targets])
    widened = [each for each in targets if any(type(value) is int for value in each.settings.values())]
    listed = {
        "Has gained a bias, to hold what was folded: {}.": [
            each for each in targets if any(type(value) is not int for value in each.settings.values())
        ],
        "Takes the width of the layer that was folded into it: {}.": widened,
        "Gets far larger inputs now, so training on may need a lower learning rate: {}.": [
            each for each in targets if each.forward and np.median(np.abs(each.affine.scale)) < _SMALL_SCALE
        ],
    }
    notes = [text.format(paths(found)) for text, found in listed.items() if found]
    if cast := [fold.cast.path for fold in folds if fold.cast]:
        notes.append(f"Takes floats now, as the layers after it need. Keras converts integers: {some(cast)}.")
    return [f"Removed and folded exactly: {removed}, into {paths(targets)}.", *notes]
