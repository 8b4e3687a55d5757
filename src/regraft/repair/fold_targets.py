"""Finding the kernels that a removed layer can be folded into with no change of function."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from regraft.graph.flat_graph import FlatGraph, Step, Wire
from regraft.graph.structure import Node, SettingPath, paths_of, setting_at
from regraft.repair.affine_layers import Affine, moved_past
from regraft.repair.identity_start import is_idle
from regraft.repair.linear_maps import LinearMap, linear_maps
from regraft.weights.revision import Revision

_CONSTRAINTS = [f"{name}_constraint" for name in ("kernel", "bias", "depthwise", "pointwise", "embeddings")]
# A bias that cancels a larger shift of the inputs would leave mostly rounding, as for a feature that never varies.
_LARGEST_SHIFT, _LARGEST_SHIFT_IN_16_BITS = 1e3, 16


class FoldTarget(NamedTuple):
    """`affine` comes before the kernel if it is folded `forward`, and else after it.

    `settings` are those that the layer needs for that: a bias, or the width of the layer that is removed.
    """

    linear: LinearMap
    affine: Affine
    forward: bool
    settings: Mapping[SettingPath, Any]


def casts(flat: FlatGraph, step: Step) -> bool:
    """Whether it is given integers, such as pixels. The layers after it need floats, so the input must become those."""
    return "float" not in flat.spec_of(step.operands[0]).dtype


class _Inexact(Exception):
    """The fold would change the function."""


class TargetSearch:
    """Searches the model as it was before the edit.

    Args:
        staying: The nodes of the edited graph, by identity. Only those are folded into.

    Attributes:
        folded: The layers that have been folded already, and so count as gone.
    """

    def __init__(self, revision: Revision, staying: Mapping[int, Node]) -> None:
        self._revision, self._staying = revision, staying
        self._layout, self._flat, graph = revision.channel_layout, revision.flat, revision.checked.graph
        self.folded: set[int] = set()
        places = Counter(revision.weights.values())
        self._used_elsewhere = {key[0] for key, weight in revision.weights.items() if places[weight] > 1}
        for _, node in graph.walk():
            self._used_elsewhere.update(use.identity for use in (node.original.uses if node.original else ()))
        training = (path for path, node in graph.walk() if any(_says_training(call) for call in node.calls))
        self._training = tuple(f"{path}/" for path in training)

    def targets(self, calls: Mapping[Step, Affine]) -> list[FoldTarget] | None:
        """For the calls of one removed layer. None if it cannot be folded, and empty if there is no need."""
        if any(map(self._is_in_training, calls)):
            return None
        if all(affine.is_identity and not casts(self._flat, step) for step, affine in calls.items()):
            return []
        # A matrix that goes forward changes no width, and a scale that goes back is not held up by padding.
        has_matrix = any(affine.matrix for affine in calls.values())
        for search in (self._after, self._before) if has_matrix else (self._before, self._after):
            try:
                return self._for_all_calls([each for step, affine in calls.items() for each in search(step, affine)])
            except _Inexact:
                continue
        return None

    def _before(self, step: Step, affine: Affine) -> Iterator[FoldTarget]:
        given = self._flat.spec_of(step.operands[0]).shape
        roots = self._layout.ties.roots(self._layout.axes[step.outputs[0]][affine.axis])
        if given != affine.shape and not self._layout.at_outputs.isdisjoint(roots):
            raise _Inexact  # A head is removed to get at what it was given.
        return self._makers(step.operands[0], replace(affine, shape=given))

    def _after(self, step: Step, affine: Affine) -> Iterator[FoldTarget]:
        source, given, flat = step, step.operands[0], self._flat
        is_own_input = given in flat.inputs and flat.users[given] == [step] and "/" not in step.path
        if casts(flat, step) and not is_own_input:
            raise _Inexact
        while source.node.identity not in self._staying:  # The kernels would be made for an input that they lose.
            if len(source.operands) != 1 or self._is_beyond_folding(source):
                raise _Inexact
            source = self._flat.steps[source.operands[0].step]
        return self._readers(step.outputs[0], affine)

    def _is_beyond_folding(self, step: Step) -> bool:
        return step.node.is_block or any(
            not each.is_pointwise or each.activation != "linear" for each in linear_maps(self._layout, step)
        )

    def _makers(self, wire: Wire, affine: Affine) -> Iterator[FoldTarget]:
        step = self._flat.steps[wire.step]
        users = self._flat.users[wire]
        if len(users) > 1 or users[0].inputs.count(wire) > 1 or wire in self._flat.outputs or wire.output:
            raise _Inexact
        name = self._class_of(step)
        if step.node.identity in self.folded or is_idle(step):
            yield from self._makers(step.operands[0], affine)
        elif name in ("Add", "Concatenate") and not affine.matrix:
            for operand, part in zip(step.operands, self._shares(step, affine), strict=True):
                yield from self._makers(operand, part)
        elif linear := next((each for each in linear_maps(self._layout, step) if each.gives), None):
            if linear.activation != "linear":
                raise _Inexact
            yield self._target(linear, affine, forward=False)
        else:
            yield from self._makers(*self._moved(step, affine, forward=False))

    def _readers(self, wire: Wire, affine: Affine) -> Iterator[FoldTarget]:
        if wire in self._flat.outputs:
            raise _Inexact
        for step in self._flat.users[wire]:
            name = self._class_of(step)
            if step.node.identity in self.folded or is_idle(step):
                yield from self._readers(step.outputs[0], affine)
            elif name == "Concatenate" and not affine.matrix:
                yield from self._readers(step.outputs[0], self._joined(step, wire, affine))
            elif maps := [each for each in linear_maps(self._layout, step) if each.wire == wire]:
                if step.inputs.count(wire) > 1 and "Attention" not in name:  # It is an initial state as well.
                    raise _Inexact
                yield from (self._target(linear, affine, forward=True) for linear in maps)
            else:
                yield from self._readers(*self._moved(step, affine, forward=True))

    def _class_of(self, step: Step) -> str:
        if self._is_in_training(step) or (self._layout.by_step[step.key].guessed and not is_idle(step)):
            raise _Inexact
        return step.node.class_name

    def _is_in_training(self, step: Step) -> bool:
        return f"{step.path}/".startswith(self._training)

    def _moved(self, step: Step, affine: Affine, *, forward: bool) -> tuple[Wire, Affine]:
        given = [self._flat.spec_of(wire).shape for wire in step.operands]
        if len(given) != 1 or (moved := moved_past(affine, step, given[0], forward=forward)) is None:
            raise _Inexact
        return step.outputs[0] if forward else step.operands[0], moved

    def _shares(self, merge: Step, affine: Affine) -> Iterator[Affine]:
        """What each operand of an Add or a Concatenate must get."""
        shapes = [self._flat.spec_of(wire).shape for wire in merge.operands]
        if merge.node.class_name == "Add":
            if len(shapes) < 2 or set(shapes) != {affine.shape} or not all(_is_wire(each) for each in merge.args):
                raise _Inexact
            yield from (
                affine.with_values(shape, affine.scale, affine.shift * (not at)) for at, shape in enumerate(shapes)
            )
            return
        axis, start = merge.node.settings["axis"], 0
        for shape in shapes:
            part = np.arange(start, start := start + (shape[axis] or 0))
            values = (each.take(part, axis) if each.shape[axis] > 1 else each for each in (affine.scale, affine.shift))
            yield affine.with_values(shape, *values)

    def _joined(self, concatenation: Step, wire: Wire, affine: Affine) -> Affine:
        axis, values = concatenation.node.settings["axis"], []
        lengths = [self._flat.spec_of(each).shape[axis] for each in concatenation.operands]
        if None in lengths or affine.shape != self._flat.spec_of(wire).shape:
            raise _Inexact
        for own, neutral in ((affine.scale, 1.0), (affine.shift, 0.0)):
            parts = []
            for operand, length in zip(concatenation.operands, lengths, strict=True):
                sizes = list(own.shape)
                sizes[axis] = length
                parts.append(np.broadcast_to(own if operand == wire else neutral, sizes))
            values.append(np.concatenate(parts, axis))
        return affine.with_values(concatenation.specs[0].shape, *values)

    def _target(self, linear: LinearMap, affine: Affine, *, forward: bool) -> FoldTarget:
        step, identity = linear.step, linear.step.node.identity
        found, node = self._layout.by_step[step.key], self._staying.get(identity)
        if node is None or identity in self._used_elsewhere or _is_constrained(node) or _is_constrained(step.node):
            raise _Inexact
        if not affine.is_only_along(linear.reads if forward else linear.gives):
            raise _Inexact
        if affine.matrix and (linear.groups > 1 or (forward and self._passes_width_on(linear, affine.matrix))):
            raise _Inexact
        if forward and affine.shifts:
            largest = _LARGEST_SHIFT_IN_16_BITS if "16" in step.specs[0].dtype else _LARGEST_SHIFT
            if linear.reads_padding or np.abs(affine.shift).max() > largest:
                raise _Inexact
        settings: dict[SettingPath, Any] = {}
        if affine.shifts and linear.bias not in found.weights and step.node.class_name != "Embedding":
            settings = linear.settings_for_bias()
            if not settings:
                raise _Inexact
        if affine.matrix and not forward:
            settings |= self._width_of(affine.matrix, linear, node)
        return FoldTarget(linear, affine, forward, settings)

    def _passes_width_on(self, linear: LinearMap, removed: LinearMap) -> bool:
        """Whether the layer's output would get another width with its input, as an attention layer's does."""
        read = linear.wire and self._layout.axes[linear.wire][linear.reads[0]]
        is_square = removed.shape[removed.made[0]] == removed.shape[removed.summed[0]]
        return not is_square and read in self._layout.axes[linear.step.outputs[0]]

    def _width_of(self, removed: LinearMap, linear: LinearMap, edited: Node) -> dict[SettingPath, Any]:
        """The setting that has `linear` give as many channels as the removed layer gave."""
        step, width = linear.step, removed.shape[removed.made[0]]
        if width == removed.shape[removed.summed[0]]:
            return {}
        made = self._layout.axes[step.outputs[0]][linear.gives[0]]
        settings = self._layout.by_step[step.key].settings
        path = next((path for path, setting in settings.items() if setting.chosen and setting.layout == made), None)
        if path is None or setting_at(edited.settings, path) != setting_at(step.node.settings, path):
            raise _Inexact
        return {path: width}

    def _for_all_calls(self, targets: list[FoldTarget]) -> list[FoldTarget]:
        """One kernel serves every call of a layer, so all of them must need the same of it."""
        by_kernel: dict[tuple[int, str], dict[Step, list[FoldTarget]]] = {}
        for target in targets:
            step = target.linear.step
            by_kernel.setdefault((step.node.identity, target.linear.kernel), {}).setdefault(step, []).append(target)
        found = []
        for (identity, _), by_call in by_kernel.items():
            first, *others = by_call.values()
            alike = (
                len(first) == len(other) and all(a.affine.equals(b.affine) for a, b in zip(first, other, strict=True))
                for other in others
            )
            if len(by_call) < len(self._flat.calls[identity]) or not all(alike):
                raise _Inexact
            found += first
        return found


def _is_wire(argument: Any) -> bool:
    return isinstance(argument, Wire) or (isinstance(argument, list | tuple) and all(map(_is_wire, argument)))


def _says_training(call: Any) -> bool:
    return bool(call.kwargs.get("training")) or any(each is True for each in call.args)


def _is_constrained(node: Node) -> bool:
    """The next training step would undo the fold."""
    settings = node.settings
    return any(setting_at(settings, path) for name in _CONSTRAINTS for path in paths_of(name, settings))
