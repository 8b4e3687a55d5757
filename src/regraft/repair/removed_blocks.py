"""Making up for a block that is gone: the end of the block before it is refitted, to give what the two gave."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from regraft.errors import cause_of, counted, quoted, some
from regraft.graph.flat_graph import Step, Wire
from regraft.graph.sublayers import is_within
from regraft.model.block_lists import resized_lists
from regraft.model.block_runs import BlockRunner
from regraft.model.forward_passes import LayerRunner, on_host
from regraft.model.out_of_memory import out_of_memory_in
from regraft.repair.added_blocks import feeder_of
from regraft.repair.block_gains import fitted_gains, norms_in, relative_error
from regraft.repair.block_projections import BlockProjection, projections_in
from regraft.repair.graph_match import GraphMatch
from regraft.repair.refit import RefitSample
from regraft.weights.revision import Key, Revision

_MOST_ROWS, _FEWEST_ROWS, _HELD_OUT = 2048, 32, 1 / 8
_EQUATIONS, _FEATURE_VALUES = 8192, 2**25
_POSITIONS_AT_ONCE, _POSITIONS_RUN, _POSITIONS_FOR_GAINS, _POSITIONS_JUDGED = 1024, 2**15, 1024, 2048
_INPUT_VALUES, _OUTPUT_VALUES, _COMPARED_VALUES = 2**25, 2**24, 2**22
_ROUNDING = 1e-5


class Gap(NamedTuple):
    """Where blocks are gone: `block`, in `step`, is to give what `old_block` gave in `old_step`.

    The two are paths within the layers, and "" for a whole layer.
    """

    step: Step
    block: str
    old_step: Step
    old_block: str

    @property
    def label(self) -> str:
        return quoted([f"{self.step.path}/{self.block}".rstrip("/")])


def gaps_in(before: Revision, plain: Revision, match: GraphMatch) -> list[Gap]:
    """In the order in which the model runs. Where no block comes before a gap, the one after it makes up."""
    old, new, found = before.flat, plain.flat, dict[tuple[int, str], Gap]()
    ends: list[tuple[Step | None, Sequence[Wire], Sequence[Wire]]] = []
    for step in new.steps.values():
        if step.node.identity not in match.unaffected and (was := match.old_step(step)):
            ends.append((step, step.inputs, was.inputs))
            if step.node.is_block and len(new.calls[step.node.identity]) == 1:
                found |= {(step.node.identity, gap.block): gap for gap in _within(step, was)}
    for reader, wires, olds in (*ends, (None, new.outputs, old.outputs)):
        for wire, then in zip(wires, olds, strict=False):
            last = source = old.steps[then.step]
            while source.node.identity not in new.calls and source.node.is_block and not then.output:
                source = old.steps[(then := source.main).step]
            if source is last or then != wire or new.spec_of(wire).shape != last.specs[0].shape:
                continue
            feeder = feeder_of(old, wire)
            if (feeder := feeder and new.steps.get(feeder.key)) and _is_like(feeder, last):
                found[feeder.node.identity, ""] = Gap(feeder, "", last, "")
            elif reader and reader.node.is_block and reader.main == wire and len(new.calls[reader.node.identity]) == 1:
                found.setdefault((reader.node.identity, ""), Gap(reader, "", old.steps[reader.key], ""))
    order = {key: at for at, key in enumerate(new.steps)}
    return sorted(found.values(), key=lambda gap: order[gap.step.key])


def _is_like(step: Step, other: Step) -> bool:
    """Whether it is a block that a stream runs through, as against one that embeds."""
    projects = any(path.endswith("/kernel") for path in step.node.parts.freezable)
    return step.node.is_block and (projects or step.node.class_name == other.node.class_name)


def _within(step: Step, was: Step) -> Iterator[Gap]:
    """The gaps in a layer's lists of blocks."""
    old, new = was.node.original, step.node.original
    if not old or not new or len(old.parts.sublayers) <= len(new.parts.sublayers) or was.specs != step.specs:
        return
    lists = resized_lists(old.layer, new.layer)
    if len(lists) != 1 or any(len(entry) != 1 for entry in lists[0][0]) or not lists[0][1]:
        yield from [Gap(step, "", was, "")] * bool(lists)
        return
    then, now = ([path for (path,) in entries] for entries in lists[0])
    earlier = step.node.moved_since(was.node)
    places = [then.index(earlier.get(path, path)) for path in now if earlier.get(path, path) in then]
    for at, (place, following) in enumerate(zip(places, [*places[1:], len(then)], strict=True)):
        if following > place + 1 or (at == 0 and place > 0):
            yield Gap(step, now[at], was, then[following - 1])


class GapRefit:
    """Refits one gap after another. A refit stays only if the model's outputs on held-out rows are closer for it.

    `same` has the tensors of the new model that are tensors of the old one.
    """

    def __init__(
        self,
        before: Revision,
        after: Revision,
        same: Mapping[Wire, Wire],
        sample: RefitSample | None,
        gaps: Sequence[Gap],
    ) -> None:
        self._before, self._after, self._same, self._sample = before, after, same, sample
        self.values: dict[Key, Any] = {}
        self.notes: list[str] = []
        for gap in gaps:
            try:
                self.notes.append(self._fit(gap))
            except Exception as error:  # The user's layers run here, on the user's data.
                if out_of_memory_in(error):
                    raise
                self.notes.append(f"There is no refit of {gap.label}, since it failed on the data. {cause_of(error)}")

    def _fit(self, gap: Gap) -> str:
        flat = self._after.flat
        if self._sample is None or not self._same.keys() >= set(flat.inputs):
            return "There is no refit, since there is no training data that fits the model."
        fixed, row = flat.spec_of(flat.inputs[0]).shape[0], self._sample.inputs(1)
        inputs = self._run(self._sample.inputs(fixed) if fixed else row, (), [gap.step.main])[1]
        positions = math.prod(inputs[gap.step.main].shape[1:-1])
        unknown = max((size for array in row for size in array.shape[1:]), default=1)
        largest = max(math.prod(size or unknown for size in flat.spec_of(each).shape[1:]) for each in flat.outputs)
        wanted = min(_MOST_ROWS, max(_FEWEST_ROWS, _POSITIONS_RUN // positions))
        arrays = self._sample.inputs(max(2 * (fixed or 2), min(wanted, _INPUT_VALUES // sum(x.size for x in row))))
        rows = len(arrays[0])
        seen = rows - max(fixed or 1, int(rows * _HELD_OUT))

        def batches(start: int, stop: int, size: int) -> list[list[Any]]:
            size = fixed or max(1, min(size, _POSITIONS_AT_ONCE // positions))
            found = [[x[at : min(at + size, stop)] for x in arrays] for at in range(start, stop, size)]
            return [batch for batch in found if not fixed or len(batch[0]) == fixed]

        if not (fitting := batches(0, seen, rows)):
            return f"There is no refit of {gap.label}, since the data has too few rows."
        end = _BlockEnd(gap, self._before, self._after, self._own(gap.step))
        values = end.fitted(self._observed(gap, batch) for batch in fitting)
        if not values:
            return f"There is no refit of {gap.label}, since {end.why_none}."
        keyed = {(gap.step.node.identity, path): value for path, value in values.items()}
        stop = min(rows, seen + max(_FEWEST_ROWS // 4, _POSITIONS_JUDGED // positions))
        plain, fitted = self._errors(end, batches(seen, stop, _OUTPUT_VALUES // largest), keyed)
        if not fitted < plain:
            return f"A refit of {gap.label} did no better than none, on {counted(stop - seen, 'unseen row')}."
        self.values |= keyed
        owners = some(list(dict.fromkeys(f"{gap.step.path}/{path}".rpartition("/")[0] for path in values)))
        return (
            f"Refitted {owners} on {counted(end.rows, 'row')}, to make up for what is gone. On "
            f"{counted(stop - seen, 'other row')}, the squared error of the outputs fell from {plain:.1%} to "
            f"{fitted:.1%}."
        )

    def _own(self, step: Step) -> dict[str, Any]:
        return {path: value for (identity, path), value in self.values.items() if identity == step.node.identity}

    def _run(
        self, batch: Sequence[Any], old_wires: Collection[Wire], wires: Collection[Wire]
    ) -> tuple[dict[Wire, Any], dict[Wire, Any]]:
        """Those tensors of the old model, and those of the new one. What the two have in common is run once."""
        assert self._sample is not None
        old, steps = self._before.flat, self._after.flat.leading_to(wires, self._same)
        shared = {wire for wire in (*wires, *(each for step in steps for each in step.inputs)) if wire in self._same}
        wanted = {*old_wires, *map(self._same.__getitem__, shared)}
        runner = LayerRunner(old, self._sample.layers, self._before.variables(), {})
        then = runner.run(old.leading_to(wanted, old.inputs), runner.input_tensors(batch), wanted)
        return then, self._run_on({wire: then[self._same[wire]] for wire in shared}, wires, self.values)

    def _run_on(self, given: Mapping[Wire, Any], wires: Collection[Wire], values: Mapping[Key, Any]) -> dict[Wire, Any]:
        assert self._sample is not None
        runner = LayerRunner(self._after.flat, self._sample.layers, self._after.variables(), values)
        return runner.run(self._after.flat.leading_to(wires, given), dict(given), wires)

    def _observed(self, gap: Gap, batch: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        then, now = self._run(batch, gap.old_step.inputs, gap.step.inputs)
        return [then[wire] for wire in gap.old_step.inputs], [now[wire] for wire in gap.step.inputs]

    def _errors(self, end: "_BlockEnd", batches: Sequence[Any], values: Mapping[Key, Any]) -> tuple[float, float]:
        """Of the outputs that the step leads to, without and with the values, as a share of their variance."""
        old, new, step = self._before.flat, self._after.flat, end.gap.step
        later = set(step.outputs)
        for each in new.steps.values():
            later.update(each.outputs if not later.isdisjoint(each.inputs) else ())
        pairs = [
            (then, now)
            for then, now in zip(old.outputs, new.outputs, strict=False)
            if now in later and old.spec_of(then) == new.spec_of(now) and "float" in new.spec_of(now).dtype
        ] or [(end.gap.old_step.outputs[0], step.outputs[0])]
        olds, news = [then for then, _ in pairs], [now for _, now in pairs]
        steps = [each for each in new.leading_to(news) if each.outputs[0] in later]
        entries = {wire for each in steps for wire in each.inputs if wire not in later}
        parts: list[list[list[Any]]] = []

        def thinned(tensor: Any, inputs: Sequence[Any]) -> Any:
            array = on_host(tensor)
            array = array[:, None] if array.ndim == 1 else array
            places = np.flatnonzero(end.runner.unpadded(inputs, array.shape[:-1]))
            stride = 1 + len(places) * array.shape[-1] * len(batches) // _COMPARED_VALUES
            return array.reshape(-1, array.shape[-1])[places[stride // 2 :: stride]]

        for batch in batches:
            then, given = self._run(batch, olds, entries)
            inputs = [given[wire] for wire in step.inputs]
            parts.append([[thinned(then[wire], inputs) for wire in olds]])
            del then
            for tried in (self.values, {**self.values, **values}):
                parts[-1].append([thinned(y, inputs) for y in self._run_on(given, news, tried).values()])
        wanted, *found = (
            [np.concatenate(each) for each in zip(*kind, strict=True)] for kind in zip(*parts, strict=True)
        )
        plain, fitted = (np.mean([relative_error(*pair) ** 2 for pair in zip(ys, wanted, strict=True)]) for ys in found)
        return float(plain), float(fitted)


class _Seen(BaseException):
    """Ends a run once the block has given its result. Keras would reword any `Exception`."""


class _BlockEnd:
    """The last projection of a block, and the normalisation after it if there is one."""

    def __init__(self, gap: Gap, before: Revision, after: Revision, values: Mapping[str, Any]) -> None:
        self.gap, self._values = gap, dict(values)
        self.runner = BlockRunner(after.flat, gap.step, after.variables())
        self._old = BlockRunner(before.flat, gap.old_step, before.variables())
        self.rows, self.why_none = 0, "it does not end in a linear map that can be solved"

    def fitted(self, observed: Iterator[tuple[list[Any], list[Any]]]) -> dict[str, Any]:
        """`observed` has the inputs of the old and of the new step, batch by batch. Only what is needed is taken."""
        first = next(observed)
        path, projection, gains = self._ending(first[1])
        self._path, self._projection = path, projection
        if not projection and not gains:
            return {}
        weights = self.runner.weights | self._values
        features = math.prod(weights[projection.kernel].shape[at] for at in projection.summed) if projection else 1
        self._equations = min(_EQUATIONS, max(64, _FEATURE_VALUES // features))
        few = [self._picked(*first)]
        while (
            sum(len(each[1]) for each in few) < _POSITIONS_FOR_GAINS and len(few) < 4 and (more := next(observed, None))
        ):
            few.append(self._picked(*more))
        wanted = np.concatenate([each[2] for each in few])

        def outputs(values: Mapping[str, Any]) -> Any:
            return np.concatenate([self._run(inputs, places, values)[1] for inputs, places, _ in few])

        if relative_error(outputs({}), wanted) <= _ROUNDING:
            self.why_none = "it gives what it should without one"
            return {}
        values = fitted_gains(outputs, wanted, {each: weights[each] for each in gains}) if gains else {}
        if projection and relative_error(outputs(values), wanted) > _ROUNDING:
            slopes, parts = self._slopes(projection, few, values), [self._equations_of(each, values) for each in few]
            while sum(len(x) for x, _ in parts) < self._equations and (more := next(observed, None)):
                parts.append(self._equations_of(self._picked(*more), values))
            x, missing = map(np.concatenate, zip(*parts, strict=True))
            del parts
            if (seen := int(len(x) * (1 - _HELD_OUT))) > 1:
                missing *= slopes / (np.square(slopes) + 1e-3 * np.median(np.square(slopes)) + 1e-30)
                values |= projection.solved(x, missing, seen, weights)
            if gains:
                values |= fitted_gains(lambda own: outputs({**values, **own}), wanted, {g: values[g] for g in gains})
        return values

    def _ending(self, inputs: Sequence[Any]) -> tuple[str, BlockProjection | None, list[str]]:
        """The last projection whose result has the block's shape, with its path, and the gains that end the block."""
        block, calls = self.gap.block, list[tuple[str, Any]]()
        projections, norms = projections_in(self.runner), norms_in(self.runner, self.gap.step.specs[0].shape[-1])

        def watch(path: str, _: Any, result: Any) -> None:
            if path in norms or path in projections:
                calls.extend([(path, result)] if not block or is_within(path, block) else [])

        y = _result_of(self.runner, block, inputs, self._values, watch)
        alike = [(path, result) for path, result in calls if tuple(result.shape) == y.shape]
        path = next((path for path, _ in reversed(alike) if path in projections), "")
        ends = alike and alike[-1][0] in norms and np.array_equal(on_host(alike[-1][1]), y)
        return (
            path,
            projections[path] if path and projections[path].can_solve else None,
            norms[alike[-1][0]] if ends else [],
        )

    def _as_rows(self, y: Any) -> Any:
        is_first = self._projection and self._projection.window and self._projection.channels == (1,)
        return np.moveaxis(y, 1, -1) if is_first else y

    def _picked(self, old_inputs: Sequence[Any], inputs: Sequence[Any]) -> tuple[Sequence[Any], Any, Any]:
        """The inputs, some places that are no padding, and what the old model had there."""
        y = self._as_rows(_result_of(self._old, self.gap.old_block, old_inputs, {}))
        places = np.flatnonzero(self.runner.unpadded(inputs, y.shape[:-1]) & np.isfinite(y).all(axis=-1))
        most = math.ceil(len(y) * self._equations / _FEWEST_ROWS)
        places = np.sort(np.random.default_rng(self.rows).permutation(places)[:most])
        self.rows += len(y)
        return inputs, places, y.reshape(-1, y.shape[-1])[places]

    def _run(self, inputs: Sequence[Any], places: Any, values: Mapping[str, Any]) -> tuple[Any, Any]:
        """What the projection reads at those places, and what the block gives."""
        read: list[Any] = [None]

        def watch(path: str, x: Any, _: Any) -> None:
            read[0] = x if path == self._path else read[0]

        y = self._as_rows(_result_of(self.runner, self.gap.block, inputs, {**self._values, **values}, watch))
        return self._projection and self._projection.features(read[0], places), y.reshape(-1, y.shape[-1])[places]

    def _equations_of(self, picked: tuple[Sequence[Any], Any, Any], values: Mapping[str, Any]) -> tuple[Any, Any]:
        x, y = self._run(*picked[:2], values)
        return x, picked[2] - y

    def _slopes(self, projection: BlockProjection, few: Sequence[Any], values: Mapping[str, Any]) -> Any:
        """How far each channel of the block moves with that of the projection. A gain may come in between."""
        kernel = on_host((self.runner.weights | self._values)[projection.kernel])
        step = np.random.default_rng(0).standard_normal(kernel.shape, np.float32) * (0.05 * kernel.std() + 1e-4)
        inputs, places, _ = few[0]
        x, y = self._run(inputs, places, values)
        moved = self._run(inputs, places, {**values, projection.kernel: kernel + step})[1] - y
        pushed = x @ projection.matrix(step)
        return np.sum(moved * pushed, axis=0) / (np.sum(np.square(pushed), axis=0) + 1e-30)


def _result_of(
    runner: BlockRunner, block: str, inputs: Sequence[Any], values: Mapping[str, Any], watch: Any = None
) -> Any:
    """The first output of the layer, or of one of its sublayers, on the host."""

    def watching(path: str, x: Any, result: Any) -> None:
        if watch:
            watch(path, x, result)
        if path == block:
            raise _Seen(result[0] if isinstance(result, list | tuple) else result)

    try:
        return on_host(runner(inputs, values, watching)[0])
    except _Seen as seen:
        return on_host(seen.args[0])
