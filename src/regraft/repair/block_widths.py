"""The settings that are hidden widths of layers with no rule, and the error that lowering one would leave."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import zip_longest
from typing import Any

import numpy as np
from keras import ops

from regraft.errors import EditError
from regraft.graph.edits import Update
from regraft.graph.flat_graph import Step, flatten
from regraft.graph.shapes import CheckedGraph
from regraft.model.block_runs import BlockRunner
from regraft.model.check import check
from regraft.model.forward_passes import on_host
from regraft.model.keras_context import own_generators
from regraft.model.out_of_memory import out_of_memory_in
from regraft.model.variables import copy_of
from regraft.repair.block_axes import BlockAxes, divisors, widths_in
from regraft.repair.block_readers import Batch
from regraft.repair.block_repair import inputs_to_try
from regraft.repair.block_units import rankings
from regraft.weights.revision import Revision

_NOISE = 0.1


@dataclass(frozen=True, eq=False)
class BlockWidth:
    """A setting that counts units or heads inside a layer. It may be any multiple of `step`."""

    identity: int
    path: str
    setting: str
    size: int
    step: int
    axes: BlockAxes


def block_widths(revision: Revision) -> list[BlockWidth]:
    """In the order in which the model runs. A layer that is in two nested models comes once."""
    found, tried, seen = list[BlockWidth](), dict[object, list[BlockWidth]](), set[int]()
    for identity, (step, *_) in revision.flat.calls.items():
        facts, layout = revision.checked.facts[identity], revision.channel_layout.layer(identity)
        if not layout.guessed or layout.weights or facts.unquantized or (step.node.shared_as or identity) in seen:
            continue
        seen.add(step.node.shared_as or identity)
        shapes = tuple((path, spec.shape) for path, spec in facts.variables.items() if spec.is_weight)
        plain = {key: value for key, value in step.node.settings.items() if isinstance(value, int | str)}
        kind = step.node.class_name, repr(plain | {"name": "", "trainable": True}), facts.first_inputs, shapes
        if shapes and kind not in tried:
            counts = (key for key, value in plain.items() if type(value) is int and value > 1)
            tried[kind] = [width for key in counts if (width := _width_of(revision, step, key))]
        found += [replace(width, identity=identity, path=step.path) for width in tried.get(kind, ())]
    return found


def errors_by_size(revision: Revision, width: BlockWidth, inputs: Batch, output_weights: Any) -> Any:
    """For each size from 0 on, the weighted squared error of the layer's first output, after the choice and refit.

    It is summed over channels, and a mean over the positions that are no padding. The rankings give it where the units
    are read, and a run with noise on the kernels there shows how much of it gets to the output.
    """
    block = BlockRunner(revision.flat, revision.flat.calls[width.identity][0], revision.variables())
    ranked = rankings(block, width.axes, widths_in(width.axes.division), [inputs], is_data=True).values()
    generator, noisy = np.random.default_rng(0), dict[str, Any]()
    for path in dict.fromkeys(each.kernel for each in ranked):
        kernel = on_host(block.weights[path])
        factors = 1 + _NOISE * generator.standard_normal(kernel.shape, np.float32)
        noisy[path] = ops.cast(kernel * factors, block.weights[path].dtype)
    plain, moved = (on_host(block(inputs, values)[0]) for values in ({}, noisy))
    squares = np.square(moved - plain)[block.unpadded(inputs, plain.shape[:-1])]
    squares = squares[np.isfinite(squares).all(axis=1)]
    at_output = np.sum(squares * output_weights, dtype=np.float64) / max(len(squares), 1)
    errors = np.zeros(width.size + 1)
    for each in ranked:
        gone = np.linspace(len(each.order), 0, width.size + 1)
        errors += np.interp(gone, np.arange(len(each.order) + 1), np.cumsum([0.0, *each.errors]))
    return errors * at_output / (_NOISE**2 * sum(each.energy for each in ranked) or 1.0)


def _width_of(revision: Revision, step: Step, setting: str) -> BlockWidth | None:
    """Each value that is tried makes the layer anew, so a step is tried only if a coarsest multiple of it works."""
    size, narrowed = step.node.settings[setting], cache(partial(_narrowed, revision, step, setting))
    coarsest = [size // each for each in divisors(size) if len(divisors(each)) == 2]
    for by in divisors(size)[:-1]:
        if (by > 1 and not any(each % by == 0 and narrowed(size - each) for each in coarsest)) or not narrowed(
            size - by
        ):
            continue
        trials = [narrowed(value) for value in dict.fromkeys([size - by, by])]
        if all(trials) and (axes := _axes_of(revision, step, trials, (size, size - by))):
            return BlockWidth(step.node.identity, step.path, setting, size, by, axes)
    return None


def _narrowed(revision: Revision, step: Step, setting: str, value: int) -> CheckedGraph | None:
    """The graph with that value, if it shortens some axes of the layer's weights in proportion and changes no other."""
    before, identity, size = revision.checked, step.node.identity, step.node.settings[setting]
    try:
        after = check(Update(step.path, {setting: value}).apply(before.graph), before)
    except EditError:
        return None
    then, now = before.facts[identity].variables, after.facts[identity].variables
    if after.tensors[identity] != before.tensors[identity] or list(then) != list(now):
        return None
    pairs = (pair for path in then for pair in zip_longest(then[path].shape, now[path].shape, fillvalue=0))
    changed = [(old, new) for old, new in pairs if old != new]
    return after if changed and all(new * size == old * value for old, new in changed) else None


def _axes_of(revision: Revision, step: Step, trials: Sequence[Any], counts: tuple[int, int]) -> BlockAxes | None:
    """Those that the first trial changes, if they are made of units of which any may go, and each trial runs."""
    try:
        with own_generators(0):
            old = BlockRunner(revision.flat, step, revision.variables())
            new, *others = (_runner_in(checked, revision, step) for checked in trials)
            unknown, inputs = inputs_to_try(revision, old, new, None)
            for other in others:
                other(other.random_inputs(2, unknown))
            axes = BlockAxes(old, new, inputs, [counts])
    except Exception as error:  # The user's layer runs here.
        if out_of_memory_in(error):
            raise
        return None
    widths = widths_in(axes.division)
    return axes if widths and all(each.is_free and each.gain == 1 for each in widths) else None


def _runner_in(checked: CheckedGraph, revision: Revision, step: Step) -> BlockRunner:
    """With zeros for the resized weights, since a probe puts its own noise there."""
    flat, identity, variables = flatten(checked, revision.flat), step.node.identity, dict(revision.variables())
    for path, spec in checked.facts[identity].variables.items():
        if spec.shape != tuple(variables[identity, path].shape):
            variables[identity, path] = copy_of(variables[identity, path], ops.zeros(spec.shape, spec.dtype))
    return BlockRunner(flat, flat.steps[step.key], variables)
