"""Making up for a block that is gone: the end of the block before it is refitted, to give what the two gave."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from keras import ops

from regraft.errors import cause_of, counted, some
from regraft.graph.flat_graph import Wire
from regraft.graph.sublayers import is_within
from regraft.model.block_runs import ChainRunner
from regraft.model.forward_passes import LayerRunner, on_host
from regraft.model.out_of_memory import out_of_memory_in
from regraft.model.variables import copy_of
from regraft.repair.block_gains import fitted_gains, norms_in, relative_error
from regraft.repair.block_gaps import Gap
from regraft.repair.block_projections import BlockProjection, inverted, noise_like, projections_in, slopes_between
from regraft.repair.block_readers import AllSeen, Reader, equations_for
from regraft.repair.progress import advance
from regraft.repair.refit import RefitResult, RefitSample
from regraft.weights.revision import Key, Revision

_MOST_ROWS, _FEWEST_ROWS, _HELD_OUT = 2048, 32, 1 / 8
_POSITIONS_AT_ONCE, _POSITIONS_RUN, _POSITIONS_FOR_GAINS, _POSITIONS_JUDGED = 1024, 2**15, 1024, 2048
_INPUT_VALUES, _OUTPUT_VALUES, _COMPARED_VALUES = 2**25, 2**24, 2**22
_OUTPUT_JUDGED, _ROUNDING = 2**15, 1e-5

Tensors = Mapping[Wire, Any]


class GapRefit:
    """Refits one gap after another. A refit stays only if the model's outputs on held-out rows are closer for it.

    `same` has the tensors of the new model that are tensors of the old one. `afterwards` is the refit of the layers
    that follow, given the variables. It counts on both sides, since it may do better on values that are left alone.
    """

    def __init__(
        self,
        before: Revision,
        after: Revision,
        same: Mapping[Wire, Wire],
        sample: RefitSample | None,
        gaps: Sequence[Gap],
        afterwards: Callable[[Mapping[Key, Any]], RefitResult] | None,
    ) -> None:
        self._before, self._after, self._same, self._sample = before, after, same, sample
        self._afterwards = afterwards
        self.values: dict[Key, Any] = {}
        self.notes: list[str] = []
        for gap in gaps:
            advance(f"Refitting {gap.label}")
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
        # A classifier gives few numbers for a row, however large that is.
        fewest_judged = min(_FEWEST_ROWS, _OUTPUT_JUDGED // largest)
        wanted = min(_MOST_ROWS, max(_FEWEST_ROWS, _POSITIONS_RUN // positions) + fewest_judged)
        arrays = self._sample.inputs(max(2 * (fixed or 2), min(wanted, _INPUT_VALUES // sum(x.size for x in row))))
        rows = len(arrays[0])
        seen = rows - max(fixed or 1, int(rows * _HELD_OUT), min(fewest_judged, rows // 4))

        def batches(start: int, stop: int, size: int) -> list[list[Any]]:
            size = fixed or max(1, min(size, _POSITIONS_AT_ONCE // positions))
            found = [[x[at : min(at + size, stop)] for x in arrays] for at in range(start, stop, size)]
            return [batch for batch in found if not fixed or len(batch[0]) == fixed]

        if not (fitting := batches(0, seen, rows)):
            return f"There is no refit of {gap.label}, since the data has too few rows."
        end = _BlockEnd(gap, self._before, self._after, self.values)
        values = end.fitted(self._run(batch, gap.old_step.inputs, end.runner.inputs) for batch in fitting)
        if not values:
            return f"There is no refit of {gap.label}, since {end.why_none}."
        keyed = {end.runner.keys[path]: value for path, value in values.items()}
        stop = min(rows, seen + max(fewest_judged, _FEWEST_ROWS // 4, _POSITIONS_JUDGED // positions))
        plain, fitted = self._errors(end, batches(seen, stop, _OUTPUT_VALUES // largest), keyed)
        if not fitted < plain:
            return f"A refit of {gap.label} did no better than none, on {counted(stop - seen, 'unseen row')}."
        self.values |= keyed
        owners = some(list(dict.fromkeys(path.rpartition("/")[0] for path in values)))
        return (
            f"Refitted {owners} on {counted(end.rows, 'row')}, to make up for what is gone. On "
            f"{counted(stop - seen, 'other row')}, the squared error of the outputs fell from {plain:.1%} to "
            f"{fitted:.1%}."
        )

    def _run(
        self, batch: Sequence[Any], old_wires: Collection[Wire], wires: Collection[Wire]
    ) -> tuple[dict[Wire, Any], dict[Wire, Any]]:
        """Those tensors of the old model, and those of the new one."""
        then, shared = self._run_old(batch, old_wires, wires)
        return then, self._run_on(shared, wires, self.values)

    def _run_old(
        self, batch: Sequence[Any], old_wires: Collection[Wire], wires: Collection[Wire]
    ) -> tuple[dict[Wire, Any], dict[Wire, Any]]:
        """Those tensors of the old model, and those that the new one shares with it and needs for `wires`."""
        assert self._sample is not None
        old, steps = self._before.flat, self._after.flat.leading_to(wires, self._same)
        shared = {wire for wire in (*wires, *(each for step in steps for each in step.inputs)) if wire in self._same}
        wanted = {*old_wires, *map(self._same.__getitem__, shared)}
        runner = LayerRunner(old, self._sample.layers, self._before.variables(), {})
        then = runner.run(old.leading_to(wanted, old.inputs), runner.input_tensors(batch), wanted)
        return then, {wire: then[self._same[wire]] for wire in shared}

    def _with_later_refit(self, values: Mapping[Key, Any]) -> Mapping[Key, Any]:
        if self._afterwards is None:
            return values
        variables = self._after.variables()
        copies = {key: copy_of(variables[key], ops.cast(value, variables[key].dtype)) for key, value in values.items()}
        return {**values, **self._afterwards({**variables, **copies}).values}

    def _run_on(self, given: Mapping[Wire, Any], wires: Collection[Wire], values: Mapping[Key, Any]) -> dict[Wire, Any]:
        assert self._sample is not None
        runner = LayerRunner(self._after.flat, self._sample.layers, self._after.variables(), values)
        return runner.run(self._after.flat.leading_to(wires, given), dict(given), wires)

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
        ] or [(end.gap.old_step.outputs[0], end.gap.steps[-1].outputs[0])]
        olds, news = [then for then, _ in pairs], [now for _, now in pairs]
        trials = [self._with_later_refit(each) for each in (self.values, {**self.values, **values})]
        parts: list[list[list[Any]]] = []

        def thinned(tensor: Any, inputs: Tensors) -> Any:
            array = on_host(tensor)
            array = array[:, None] if array.ndim == 1 else array
            places = np.flatnonzero(end.runner.unpadded(inputs, array.shape[:-1]))
            stride = 1 + len(places) * array.shape[-1] * len(batches) // _COMPARED_VALUES
            return array.reshape(-1, array.shape[-1])[places[stride // 2 :: stride]]

        for batch in batches:
            then, shared = self._run_old(batch, olds, [*news, *end.runner.inputs])
            inputs = self._run_on(shared, end.runner.inputs, self.values)
            parts.append([[thinned(then[wire], inputs) for wire in olds]])
            del then
            for tried in trials:
                parts[-1].append([thinned(y, inputs) for y in self._run_on(shared, news, tried).values()])
        wanted, *found = (
            [np.concatenate(each) for each in zip(*kind, strict=True)] for kind in zip(*parts, strict=True)
        )
        plain, fitted = (np.mean([relative_error(*pair) ** 2 for pair in zip(ys, wanted, strict=True)]) for ys in found)
        return float(plain), float(fitted)


class _BlockEnd:
    """The last projection of a block, and the normalisation after it if there is one."""

    def __init__(self, gap: Gap, before: Revision, after: Revision, values: Mapping[Key, Any]) -> None:
        self.gap, self.runner = gap, ChainRunner(after.flat, gap.steps, after.variables())
        self._values = {path: values[key] for path, key in self.runner.keys.items() if key in values}
        self._old = ChainRunner(before.flat, [gap.old_step], before.variables())
        self.rows, self.why_none = 0, "it does not end in a linear map that can be solved"

    def fitted(self, observed: Iterator[tuple[Tensors, Tensors]]) -> dict[str, Any]:
        """`observed` has the inputs of the old and of the new step, batch by batch. Only what is needed is taken."""
        first = next(observed)
        path, projection, gains = self._ending(first[1])
        self._path, self._projection = path, projection
        if not projection and not gains:
            return {}
        weights = self.runner.weights | self._values
        self._equations = equations_for(self.runner, [Reader(path, projection)] if projection else [])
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
            missing *= inverted(slopes)
            values |= projection.solved(x, missing, weights)
            if gains:
                values |= fitted_gains(lambda own: outputs({**values, **own}), wanted, {g: values[g] for g in gains})
        return values

    def _ending(self, inputs: Tensors) -> tuple[str, BlockProjection | None, list[str]]:
        """The last projection whose result has the block's shape, with its path, and the gains that end the block."""
        block, calls = self.gap.block, list[tuple[str, Any]]()
        projections, norms = projections_in(self.runner), dict[str, list[str]]()
        for each in self.runner.runners:
            for owner, own in norms_in(each, each.step.specs[0].shape[-1]).items():
                norms[f"{each.step.path}/{owner}".rstrip("/")] = [f"{each.step.path}/{path}" for path in own]

        def watch(path: str, _: Any, result: Any) -> None:
            if path in self.runner.sublayers and (path in norms or path in projections):
                calls.extend([(path, result)] if len(self.gap.steps) > 1 or is_within(path, block) else [])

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
        return self._projection.channels_last(y) if self._projection else y

    def _picked(self, old_inputs: Tensors, inputs: Tensors) -> tuple[Tensors, Any, Any]:
        """The inputs, some places that are no padding, and what the old model had there."""
        y = self._as_rows(_result_of(self._old, self.gap.old_block, old_inputs, {}))
        places = np.flatnonzero(self.runner.unpadded(inputs, y.shape[:-1]) & np.isfinite(y).all(axis=-1))
        most = math.ceil(len(y) * self._equations / _FEWEST_ROWS)
        places = np.sort(np.random.default_rng(self.rows).permutation(places)[:most])
        self.rows += len(y)
        return inputs, places, y.reshape(-1, y.shape[-1])[places]

    def _run(self, inputs: Tensors, places: Any, values: Mapping[str, Any]) -> tuple[Any, Any]:
        """What the projection reads at those places, and what the block gives."""
        read: list[Any] = [None]

        def watch(path: str, x: Any, _: Any) -> None:
            read[0] = x if path == self._path else read[0]

        y = self._as_rows(_result_of(self.runner, self.gap.block, inputs, {**self._values, **values}, watch))
        return self._projection and self._projection.features(read[0], places), y.reshape(-1, y.shape[-1])[places]

    def _equations_of(self, picked: tuple[Tensors, Any, Any], values: Mapping[str, Any]) -> tuple[Any, Any]:
        x, y = self._run(*picked[:2], values)
        return x, picked[2] - y

    def _slopes(self, projection: BlockProjection, few: Sequence[Any], values: Mapping[str, Any]) -> Any:
        """How far each channel of the block moves with that of the projection. A gain may come in between."""
        kernel = on_host((self.runner.weights | self._values)[projection.kernel])
        step = noise_like(kernel)
        inputs, places, _ = few[0]
        x, y = self._run(inputs, places, values)
        moved = self._run(inputs, places, {**values, projection.kernel: kernel + step})[1] - y
        return slopes_between(x @ projection.matrix(step), moved)


def _result_of(runner: ChainRunner, block: str, inputs: Tensors, values: Mapping[str, Any], watch: Any = None) -> Any:
    """The first output of one of the layers or sublayers, on the host."""
    found = []

    def watching(path: str, x: Any, result: Any) -> None:
        if watch:
            watch(path, x, result)
        if path == block:
            found.append(result[0] if isinstance(result, list | tuple) else result)
            raise AllSeen

    with suppress(AllSeen):
        found.append(runner(inputs, values, watching)[0])
    return on_host(found[0])
