"""Running a model layer by layer, to time each one and to see what the loss is without it. No variable is written."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from regraft.errors import EditError, cause_of
from regraft.graph.flat_graph import FlatGraph, Step, StepKey, Wire
from regraft.graph.flops import input_shapes
from regraft.graph.nests import leaves
from regraft.graph.shapes import TensorSpec
from regraft.insight.data_sample import DataSample, LossTerm, RowCost, sample_of, terms_of
from regraft.insight.layer_views import LayerIndex
from regraft.model.block_runs import random_tensor
from regraft.model.forward_passes import LayerObjects, LayerRunner
from regraft.model.internals import loss_value, mask_of, set_mask
from regraft.model.keras_context import own_generators
from regraft.repair.progress import advance
from regraft.state.editor_state import EditorState
from regraft.state.locking import raise_held
from regraft.training.training_data import data_name, held_out_rows, training_rows

_FEWEST_ROWS, _MOST_ROWS = 8, 256
_PASSES_AS_ONE = 10  # So all passes together may take ten times as long as one picture of the page.
_TIMINGS = 3
_BY_MEAN = "Its input has another shape or type, so the mean of each channel stood in for its output."
_NO_STAND_IN = "It cannot be bypassed: it has no weights, and its input has another shape or type."
_NOT_NUMBERS = "It cannot be bypassed: it gives ids, a mask or text."

_Tensors = dict[Wire, Any]


class Importance(NamedTuple):
    rise: float | None
    note: str = ""


@dataclass
class Measures:
    """By path. `milliseconds` are for one row of a batch of `timed_rows`, and `loss` is on `rows` of the data."""

    milliseconds: dict[str, float] = field(default_factory=dict)
    timed_rows: int = 0
    why_no_times: str = ""
    importance: dict[str, Importance] = field(default_factory=dict)
    loss: float = 0.0
    rows: int = 0
    why_no_importance: str = ""


def measure(state: EditorState) -> Measures:
    """The user's layers, losses and data run in here. What cannot be measured gets a reason in place of an error."""
    revision, found = state.revision, Measures()
    flat, batches = revision.flat, list[DataSample]()
    runner = LayerRunner(flat, LayerObjects(revision.checked, state.layers), revision.variables(), {})
    try:
        batches = _batches(state)
        bypasses = _Bypasses(LayerIndex(revision), runner, _terms(state, batches[0]))
        found.loss, found.importance = bypasses.measure(batches)
        found.rows = sum(map(len, batches))
    except Exception as error:
        found.why_no_importance = _reason(error)
    try:
        inputs = runner.input_tensors(batches[0].inputs) if batches else _made_up_inputs(state)
        found.timed_rows = next(iter(inputs.values())).shape[0]
        seconds = _seconds(flat, runner, inputs)
        for path, steps in _steps_by_path(flat).items():
            found.milliseconds[path] = 1000 * sum(seconds[step.key] for step in steps) / found.timed_rows
    except Exception as error:
        found.why_no_times = _reason(error)
    return found


def _reason(error: Exception) -> str:
    cause = str(error) if isinstance(error, EditError) else f"The model cannot run. {cause_of(error)}"
    return cause[:1].upper() + cause[1:]


def _go_on(what: str, share: float) -> None:
    raise_held()
    advance(what, share)


def _steps_by_path(flat: FlatGraph) -> dict[str, list[Step]]:
    """The calls of each layer, and all those within each nested model."""
    found = defaultdict(list)
    for step in flat.steps.values():
        for path in () if step.node.is_input else itertools.accumulate(step.path.split("/"), "{}/{}".format):
            found[path].append(step)
    return found


def _layer_steps(flat: FlatGraph) -> list[Step]:
    return [step for step in flat.steps.values() if not step.node.is_input]


# The sample


def _batches(state: EditorState) -> list[DataSample]:
    """Their size goes by shapes and not by the clock, so two profiles of one model are of the same rows."""
    if state.revision.checked.graph.has_parts:
        raise EditError("the model's own code puts its parts together, so a part cannot be bypassed.")
    if (source := held_out_rows(state) or training_rows(state)) is None:
        raise EditError("there is no data to measure a loss on.")
    flat, settings = state.revision.flat, state.compile_settings
    cost = RowCost.of(flat, sample_of(source, settings, 1).inputs, state.context.device)
    passes = math.ceil(len(flat.steps) / 2 / _PASSES_AS_ONE)  # Each runs only what follows one layer.
    sample = sample_of(
        source,
        settings,
        max(_FEWEST_ROWS, cost.batch * bool(cost.fixed_batch), cost.rows(_MOST_ROWS, _MOST_ROWS, passes)),
    )
    rows = np.arange(len(sample))
    if size := cost.fixed_batch:
        rows = np.arange(size * min(max(len(sample) // size, 1), _FEWEST_ROWS)) % len(sample)
    return [sample.take(rows[start : start + cost.batch]) for start in range(0, len(rows), cost.batch)]


def _terms(state: EditorState, batch: DataSample) -> dict[int, LossTerm]:
    """By the place of each output that has a loss."""
    settings, source = state.compile_settings, held_out_rows(state) or training_rows(state)
    assert source is not None
    if settings.has_own_loss or settings.uses:
        raise EditError("the loss is worked out by the model's own code, or reads its layers.")
    settings.check(source, state.sample or source.sample, name=data_name(state, source))
    terms = {at: term for at, term in enumerate(terms_of(state, source)) if term.loss is not None}
    if not terms or any(batch.labels[at] is None for at in terms):
        raise EditError("there is no loss, or there are no labels for it.")
    return terms


def _made_up_inputs(state: EditorState) -> _Tensors:
    flat, checked = state.revision.flat, state.revision.checked
    shapes = input_shapes(checked, state.data_shapes(checked))
    cost = RowCost.of(
        flat, [np.broadcast_to(0, [size or 1 for size in shape]) for shape in shapes], state.context.device
    )
    rows = cost.fixed_batch or min(cost.rows(_MOST_ROWS, _MOST_ROWS, _TIMINGS), cost.batch)
    specs = (
        TensorSpec((rows, *shape[1:]), flat.spec_of(wire).dtype)
        for wire, shape in zip(flat.inputs, shapes, strict=True)
    )
    return {wire: random_tensor(spec, rows, 1) for wire, spec in zip(flat.inputs, specs, strict=True)}


# Time


def _seconds(flat: FlatGraph, runner: LayerRunner, inputs: _Tensors) -> Mapping[StepKey, float]:
    """The least of several runs, of which the first makes the layers and compiles their operations."""
    steps, least = _layer_steps(flat), defaultdict[StepKey, float](lambda: math.inf)
    for run in range(_TIMINGS + 1):
        tensors = dict(inputs)
        calls = runner.each(steps, tensors, flat.outputs)
        next(calls)
        for at, step in enumerate(steps):
            _go_on("Timing the layers", (run + at / len(steps)) / (_TIMINGS + 1))
            start = time.perf_counter()
            next(calls, None)
            for wire, spec in zip(step.outputs, step.specs, strict=True):
                if wire in tensors and _is_float(spec):  # A device may still be at work until it is asked for a value.
                    ops.convert_to_numpy(tensors[wire][(slice(1),) * len(spec.shape)])
            least[step.key] = min(least[step.key], time.perf_counter() - start)
    return least


def _is_float(spec: TensorSpec) -> bool:
    return "float" in spec.dtype and not (spec.ragged or spec.sparse)


# Importance


class _Bypasses:
    """The loss with each layer bypassed in turn. One pass is shared up to the layer, and only the rest is run again."""

    def __init__(self, index: LayerIndex, runner: LayerRunner, terms: Mapping[int, LossTerm]) -> None:
        self._index, self._flat, self._runner, self._terms = index, index.flat, runner, terms
        self._steps, self._by_path = _layer_steps(index.flat), _steps_by_path(index.flat)
        self._shapes: dict[Wire, tuple[int, ...]] = {}
        self._means: _Tensors = {}

    def measure(self, batches: Sequence[DataSample]) -> tuple[float, dict[str, Importance]]:
        """The loss as it is, and by path how much it rises."""
        shares = [len(batch) / sum(map(len, batches)) for batch in batches]
        loss = sum(share * self._plain_loss(batch, share) for batch, share in zip(batches, shares, strict=True))
        if not math.isfinite(loss):
            raise EditError(f"the loss is {loss} with nothing bypassed.")
        stand_ins = {path: self._stand_ins(steps) for path, steps in self._by_path.items()}
        reasons = {path: reason for path, each in stand_ins.items() if (reason := self._why_not(path, each))}
        losses = dict.fromkeys(stand_ins, 0.0)
        beginning = defaultdict(list)
        for path, steps in self._by_path.items():
            beginning[steps[0]].append(path)
        for number, (batch, share) in enumerate(zip(batches, shares, strict=True)):
            tensors = self._runner.input_tensors(batch.inputs)
            for at, step in enumerate(self._runner.each(self._steps, tensors, self._flat.outputs)):
                _go_on("Bypassing each layer", (number + 1 - (1 - at / len(self._steps)) ** 2) / len(batches))
                for path in (path for path in beginning[step] if path not in reasons):
                    try:
                        outputs = self._bypassed(self._steps[at:], dict(tensors), stand_ins[path])
                        losses[path] += share * self._loss(batch, outputs)
                    except Exception as error:
                        reasons[path] = f"The model cannot run without it. {cause_of(error)}"
        reasons |= {path: "The loss is not finite without it." for path in losses if not math.isfinite(losses[path])}
        found = {
            path: Importance(losses[path] - loss, _BY_MEAN * (None in each.values()))
            for path, each in stand_ins.items()
        }
        return loss, found | {path: Importance(None, reason) for path, reason in reasons.items()}

    def _plain_loss(self, batch: DataSample, share: float) -> float:
        """Notes each tensor's shape, and adds the batch's `share` of its means."""
        tensors = self._runner.input_tensors(batch.inputs)
        seen = set()
        for _ in self._between(self._steps, tensors):
            for wire in (wire for wire in tensors if wire not in seen and _is_float(self._flat.spec_of(wire))):
                seen.add(wire)
                self._shapes[wire] = shape = tuple(tensors[wire].shape)
                channels = 1 if self._index.is_channels_first(wire) else max(len(shape) - 1, 1)
                others = tuple(axis for axis in range(len(shape)) if axis != channels)
                mean = ops.mean(ops.cast(tensors[wire], "float32"), others, keepdims=True)
                self._means[wire] = self._means.get(wire, 0) + share * mean
        return self._loss(batch, tensors)

    def _between(self, steps: Sequence[Step], tensors: _Tensors) -> Iterator[None]:
        """Runs the steps, and yields before each and after the last."""
        for _ in self._runner.each(steps, tensors, self._flat.outputs):
            raise_held()
            yield
        yield

    def _stand_ins(self, steps: Sequence[Step]) -> dict[Wire, Wire | None]:
        """For each tensor that leaves these steps, the one that enters them and takes its place. None is the mean."""
        flat, own, found = self._flat, {step.key for step in steps}, dict[Wire, Wire | None]()
        for wire in (wire for step in steps for wire in step.outputs):
            if wire in flat.outputs or any(user.key not in own for user in flat.users[wire]):
                source = wire
                while source.step in own:
                    source = self._main_input(flat.steps[source.step])
                found[wire] = source if self._shapes.get(source, False) == self._shapes.get(wire) else None
        return found

    def _main_input(self, step: Step) -> Wire:
        """As when the layer is removed: of a merge's inputs, the one with most layers behind it."""
        merged = list(leaves(step.args if step.node.is_operation else step.args[:1], Wire))
        if len(merged) < 2 or step.node.parts.are_listed:
            return step.main
        return max(merged, key=lambda wire: len(self._flat.leading_to([wire])))

    def _why_not(self, path: str, stand_ins: Mapping[Wire, Wire | None]) -> str:
        if stand_ins.keys().isdisjoint(self._means):
            return _NOT_NUMBERS
        has_weights = any(self._flat.checked.params_of(step.node) for step in self._by_path[path])
        return _NO_STAND_IN if None in stand_ins.values() and not has_weights else ""

    def _bypassed(self, steps: Sequence[Step], tensors: _Tensors, stand_ins: Mapping[Wire, Wire | None]) -> _Tensors:
        waiting, entered = {wire: each for wire, each in stand_ins.items() if wire in self._means}, _Tensors()
        for _ in self._between(steps, tensors):
            entered |= {source: tensors[source] for source in waiting.values() if source and source in tensors}
            for wire in [wire for wire in waiting if wire in tensors]:
                source, output = waiting.pop(wire), tensors[wire]
                value = ops.cast(entered[source] if source else self._means[wire], self._flat.spec_of(wire).dtype)
                tensors[wire] = ops.zeros_like(output) + value  # A tensor of its own, to hold the mask.
                if (mask := mask_of(entered[source] if source else output)) is not None:
                    set_mask(tensors[wire], mask)
        return tensors

    def _loss(self, batch: DataSample, tensors: _Tensors) -> float:
        """Without regularizers, which a bypass would only lower."""
        total = 0.0
        with own_generators():
            for at, term in self._terms.items():
                labels, output = ops.convert_to_tensor(batch.labels[at]), tensors[self._flat.outputs[at]]
                value = ops.convert_to_numpy(loss_value(term.loss, labels, output, batch.weights[at]))
                total += term.weight * float(np.mean(value))
        return total
