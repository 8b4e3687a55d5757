"""Inside a layer with no rule: choosing the units that a narrowing keeps, refitting what reads them, and the check."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from regraft.errors import counted
from regraft.graph.flat_graph import Step, Wire
from regraft.model.block_runs import BlockRunner, random_tensor
from regraft.model.forward_passes import LayerObjects, LayerRunner, on_host
from regraft.model.internals import mask_of, set_mask
from regraft.repair.block_axes import BlockAxes, Width, entries, units_along, widths_in
from regraft.repair.block_probes import Indices, Input, TensorAxis, difference, moved, rounding_of
from regraft.repair.block_projections import BlockProjection
from regraft.repair.importance import most_recovering
from regraft.repair.refit import RefitSample
from regraft.weights.revision import Revision

_EQUATIONS, _FEATURE_VALUES = 8192, 2**25
_POSITIONS_AT_ONCE, _INPUT_VALUES = 1024, 2**26
_FEWEST_ROWS, _MOST_ROWS = 8, 2048
_HELD_OUT = 1 / 8
_MOST_CHOSEN_ONE_BY_ONE = 1024

Batch = Sequence[Any]
"""A tensor for each input of the layer."""


@dataclass(frozen=True)
class BlockSample:
    """What the old layer is fed. The `held_out` batches are for the check alone."""

    seen: Sequence[Batch]
    held_out: Sequence[Batch]
    is_data: bool = True

    @property
    def label(self) -> str:
        return counted(sum(len(batch[0]) for batch in self.held_out), "row") if self.is_data else "random inputs"


class BlockCheck(NamedTuple):
    """Differences are root mean squares, as a share of the spread of the old outputs. `values` are refitted weights."""

    is_unchanged: bool
    difference: float
    without_refit: float
    values: dict[str, Any]


def samples_for(
    before: Revision, steps: Sequence[Step], sample: RefitSample, only_check: bool
) -> dict[int, BlockSample]:
    """By identity, from one run of the old model."""
    flat, wires = before.flat, {wire for step in steps for wire in step.inputs}
    runner = LayerRunner(flat, sample.layers, before.variables(), {})
    leading = flat.leading_to(wires, flat.inputs)

    def run(arrays: Sequence[Any]) -> dict[Any, Any]:
        return runner.run(leading, runner.input_tensors(arrays), wires)

    fixed = flat.spec_of(flat.inputs[0]).shape[0]
    first = run(sample.inputs(fixed or 1))
    shapes = {wire: tuple(tensor.shape[1:]) for wire, tensor in first.items()}
    positions = max(math.prod(shapes[step.inputs[0]][:-1]) for step in steps)
    rows = min(2 * _EQUATIONS // positions, _INPUT_VALUES // sum(map(math.prod, shapes.values())), _MOST_ROWS)
    arrays = sample.inputs(max(_FEWEST_ROWS, fixed or 0, 0 if only_check else rows))
    rows, at_once = len(arrays[0]), fixed or max(1, _POSITIONS_AT_ONCE // positions)
    seen = 0 if only_check else int(rows * (1 - _HELD_OUT))
    if fixed:  # It takes whole batches only.
        rows, seen = rows - rows % fixed, seen - seen % fixed
    first_rows, last_rows = (
        [run([x[at : min(at + at_once, end)] for x in arrays]) for at in range(start, end, at_once)]
        for start, end in ((0, seen), (seen, rows))
    )

    def inputs_of(step: Step, batches: Sequence[Mapping[Wire, Any]]) -> list[Batch]:
        return [[batch[wire] for wire in step.inputs] for batch in batches]

    return {step.node.identity: BlockSample(inputs_of(step, first_rows), inputs_of(step, last_rows)) for step in steps}


def scaled_noise(before: Revision, block: BlockRunner, unknown: int) -> BlockSample:
    """It serves to choose units and to check, and says too little of the data for a refit."""
    positions = math.prod(size or unknown for size in block.specs[0].shape[1:-1])
    flat, batch = before.flat, block.random_inputs(max(2, _POSITIONS_AT_ONCE // positions), unknown)
    runner = LayerRunner(flat, LayerObjects(before.checked, {}), before.variables(), {})
    wires = set(block.step.operands)
    with suppress(Exception):  # It is scaled like what the layers before make of noise, if they take that.
        given = {wire: random_tensor(flat.spec_of(wire), 2, unknown) for wire in flat.inputs}
        found = runner.run(flat.leading_to(wires, flat.inputs), given, wires)
        for at, (wire, spec) in enumerate(zip(block.step.inputs, block.specs, strict=True)):
            if wire in wires and "float" in spec.dtype and (scale := float(on_host(found[wire]).std())) > 0:
                batch[at] *= scale
    return BlockSample([batch], [batch], is_data=False)


# Choosing


def kept_units(old: BlockRunner, axes: BlockAxes, sample: BlockSample, settled: Collection[Width]) -> dict[Width, Any]:
    """For each width that shrinks, other than the `settled` ones."""
    widths = [each for each in widths_in(axes.division) if each.is_free and each.new < each.old and each not in settled]
    readers = {width: _reader_of(old, axes, width) for width in widths}
    found = {each.path: each for each in readers.values() if each}
    features = _features(old, sample.seen or sample.held_out, {}, list(found.values()), _equations(old, found.values()))
    chosen = {}
    for width, reader in readers.items():
        if reader is None or (x := features.get(reader.path)) is None or len(x := x[np.isfinite(x).all(1)]) < 2:
            chosen[width] = _best(_magnitudes(old, axes, width), width.new)
            continue
        kernel, projection = old.weights[reader.projection.kernel], reader.projection
        x, matrix = x - x.mean(axis=0), projection.matrix(kernel)
        axis = next(at for at in projection.summed if width in axes.division.get(TensorAxis(projection.kernel, at), ()))
        along = np.unravel_index(np.arange(len(matrix)), [kernel.shape[at] for at in projection.summed])
        units = units_along(axes.division[TensorAxis(projection.kernel, axis)], width)
        will_refit = sample.is_data and projection.can_solve
        chosen[width] = _most_useful(x, matrix, units[along[projection.summed.index(axis)]], width, will_refit)
    return chosen


def _most_useful(x: Any, matrix: Any, units: Any, width: Width, will_refit: bool) -> Any:
    """Those that add most or, if that loses less, those from which a refit recovers most. `units` are by feature."""
    places = np.argsort(units, kind="stable").reshape(width.old, -1)
    shares = [np.sum((x[:, each].T @ x[:, each]) * (matrix[each] @ matrix[each].T)) for each in places]
    largest = _best(np.array(shares), width.new)
    if not will_refit or not len(units) == width.old <= _MOST_CHOSEN_ONE_BY_ONE:
        return largest
    x, matrix = x.astype(np.float64), matrix.astype(np.float64)
    covariance, metric = x.T @ x / len(x), matrix @ matrix.T

    def recovered(kept: Any) -> float:
        solved = np.linalg.lstsq(covariance[np.ix_(kept, kept)], covariance[kept], rcond=None)[0]
        return float(np.sum(solved @ metric * covariance[kept]))

    return max(largest, most_recovering([(covariance, metric)], width.new), key=recovered)


def _magnitudes(old: BlockRunner, axes: BlockAxes, width: Width) -> Any:
    """The product of the sizes of each unit's weights."""
    scores = np.zeros(width.old)
    for (path, axis), factors in axes.division.items():
        if isinstance(path, str) and width in factors and len(old.weights[path].shape) > 1:
            squares = np.moveaxis(np.square(on_host(old.weights[path])), axis, 0)
            sums = np.bincount(units_along(factors, width), squares.reshape(len(squares), -1).sum(axis=1))
            scores += np.log(sums + 1e-30)
    return scores


def _best(scores: Any, count: int) -> Any:
    return np.sort(np.argsort(-scores, kind="stable")[:count])


# What the projections read


class _Reader(NamedTuple):
    """A sublayer, or with `is_own` a product that the layer works out by hand, under the path of its weight."""

    path: str
    projection: BlockProjection
    is_own: bool = False


class _AllSeen(BaseException):
    """Ends a run early. Keras would reword any `Exception`."""


def _readers(old: BlockRunner, axes: BlockAxes) -> Iterator[_Reader]:
    """Those that sum over an axis that changes, in the order of their calls."""
    for path, projection in axes.projections.items():
        if any(TensorAxis(projection.kernel, axis) in axes.division for axis in projection.summed):
            yield _Reader(path, projection)
    for path, weight in old.weights.items():
        is_by_hand = path.rpartition("/")[0] not in axes.projections and TensorAxis(path, 0) in axes.division
        if is_by_hand and tuple(weight.shape[1:]) == old.step.specs[0].shape[-1:]:
            yield _Reader(path, BlockProjection(path, None, (0,), (-1,), (), not weight.constraint), is_own=True)


def _reader_of(old: BlockRunner, axes: BlockAxes, width: Width) -> _Reader | None:
    """The last that sums over these units. An earlier one may only work out a gate."""
    for reader in reversed(list(_readers(old, axes))):
        summed = (axes.division.get(TensorAxis(reader.projection.kernel, at), ()) for at in reader.projection.summed)
        if any(width in factors for factors in summed):
            return reader
    return None


def _equations(old: BlockRunner, readers: Collection[_Reader]) -> int:
    shapes = ((old.weights[each.projection.kernel].shape, each.projection.summed) for each in readers)
    features = sum(math.prod(shape[at] for at in summed) for shape, summed in shapes)
    return max(64, min(_EQUATIONS, _FEATURE_VALUES // (features or 1)))


def _features(
    runner: BlockRunner, batches: Sequence[Batch], values: Mapping[str, Any], readers: Sequence[_Reader], count: int
) -> dict[str, Any]:
    """What each one reads, at about `count` places that are no padding. They are the same in each run."""
    parts: dict[str, list[Any]] = {}
    for batch in batches if readers else ():
        for reader, x in _inputs_of(runner, batch, values, readers):
            places = np.flatnonzero(runner.unpadded(batch, reader.projection.positions(x)))
            most = math.ceil(count * len(batch[0]) / sum(len(each[0]) for each in batches))
            places = np.sort(np.random.default_rng(0).permutation(places)[:most])
            parts.setdefault(reader.path, []).append(reader.projection.features(x, places))
    return {path: np.concatenate(each) for path, each in parts.items() if len(each) == len(batches)}


def _inputs_of(
    runner: BlockRunner, batch: Batch, values: Mapping[str, Any], readers: Sequence[_Reader]
) -> Iterator[tuple[_Reader, Any]]:
    wanted, seen = {each.path for each in readers if not each.is_own}, dict[str, Any]()

    def watch(path: str, x: Any, _: Any) -> None:
        if path in wanted:
            seen.setdefault(path, x)
        if len(seen) == len(wanted):
            raise _AllSeen

    with suppress(_AllSeen):
        if wanted:
            runner(batch, values, watch)
    for reader in readers:
        if (
            x := _factor_of(runner, batch, values, reader.path) if reader.is_own else seen.get(reader.path)
        ) is not None:
            yield reader, x


def _factor_of(runner: BlockRunner, batch: Batch, values: Mapping[str, Any], path: str) -> Any | None:
    """What a weight is multiplied with, if the product is added to the output. An identity in its place shows it."""
    weight = values.get(path, runner.weights[path])
    rows, columns = weight.shape

    def output(value: Any) -> Any:
        return on_host(runner(batch, {**values, path: ops.cast(value, weight.dtype)})[0])

    rest = output(ops.zeros((rows, columns)))
    shown = [output(np.eye(rows, columns, -start, np.float32)) - rest for start in range(0, rows, columns)]
    x = np.concatenate(shown, axis=-1)[..., :rows]
    is_linear = difference([output(weight) - rest], [x @ on_host(weight)], {}) <= 30 * rounding_of(runner)
    return x if is_linear else None


# Refitting and checking


def refitted(old: BlockRunner, new: BlockRunner, axes: BlockAxes, indices: Indices, sample: BlockSample) -> BlockCheck:
    """`new` has the weights that were carried over. A refit stays only if the held-out rows are the better for it."""
    fed = replace(
        sample,
        seen=[_fed(each, indices) for each in sample.seen],
        held_out=[_fed(each, indices) for each in sample.held_out],
    )
    expected = _outputs(old, sample.held_out, {})

    def difference_with(values: Mapping[str, Any]) -> float:
        return max(
            difference(*pair, indices) for pair in zip(expected, _outputs(new, fed.held_out, values), strict=True)
        )

    plain, values = difference_with({}), dict[str, Any]()
    if plain <= rounding_of(new) or not (sample.is_data and sample.seen and math.isfinite(plain)):
        return BlockCheck(plain <= rounding_of(new), plain, plain, {})
    for reader in _to_refit(old, new, axes, sample.seen[0], fed.seen[0]):
        count = _equations(old, [reader])
        then = _features(old, sample.seen, {}, [reader], count).get(reader.path)
        if then is None:
            continue
        wanted = reader.projection.result(then, old.weights)
        del then
        now = _features(new, fed.seen, values, [reader], count).get(reader.path)
        if now is not None and len(now) == len(wanted):
            values |= _solved(new, reader.projection, now, wanted, _columns(old, reader.projection, indices))
    error = difference_with(values) if values else plain
    return BlockCheck(False, error, plain, values) if error < plain else BlockCheck(False, plain, plain, {})


def _to_refit(old: BlockRunner, new: BlockRunner, axes: BlockAxes, batch: Batch, fed: Batch) -> list[_Reader]:
    """Those that lose some of what they read, and the first other one that is given other values."""
    found = {each.path: each for each in _readers(old, axes)}
    others = [_Reader(path, each) for path, each in axes.projections.items() if path not in found]
    if not axes.is_exact:
        then, now = (_features(runner, [x], {}, others, 64) for runner, x in ((old, batch), (new, fed)))
        differing = (each for each in others if each.path in then and each.path in now)
        first = next((e for e in differing if difference([then[e.path]], [now[e.path]], {}) > rounding_of(new)), None)
        found |= {first.path: first} if first else {}
    order = {path: at for at, path in enumerate(axes.projections)}
    ordered = sorted(found.values(), key=lambda each: order.get(each.path, len(order)))
    return [each for each in ordered if each.projection.can_solve and each.projection.kernel in new.weights]


def _columns(old: BlockRunner, projection: BlockProjection, indices: Indices) -> Any:
    """For each column of the new matrix, the old one or -1."""
    sizes = ((at, size) for at, size in enumerate(old.weights[projection.kernel].shape) if at not in projection.summed)
    return entries(
        tuple(Width(size, indices.get(TensorAxis(projection.kernel, at), np.arange(size))) for at, size in sizes), {}
    )


def _solved(new: BlockRunner, projection: BlockProjection, features: Any, wanted: Any, columns: Any) -> dict[str, Any]:
    missing = np.where(columns >= 0, wanted[:, columns] - projection.result(features, new.weights), 0)
    if not (finite := np.isfinite(missing).all(axis=1)).all():
        features, missing = features[finite], missing[finite]
    seen = int(len(missing) * (1 - _HELD_OUT))
    return projection.solved(features, missing, seen, new.weights) if 1 < seen < len(missing) else {}


def _fed(batch: Batch, indices: Indices) -> Batch:
    """The old layer's inputs, with the channels that the new one gets."""
    found = list(moved({Input(at): each for at, each in enumerate(batch)}, indices).values())
    for old, new in zip(batch, found, strict=True):
        if new is not old and mask_of(old) is not None:
            set_mask(new, mask_of(old))
    return found


def _outputs(runner: BlockRunner, batches: Sequence[Batch], values: Mapping[str, Any]) -> list[list[Any]]:
    """For each batch, with zero for padding."""
    found = []
    for batch in batches:
        outputs = map(on_host, runner(batch, values))
        found.append(
            [np.where(runner.unpadded(batch, y.shape[:-1])[..., None], y, 0) if y.ndim else y for y in outputs]
        )
    return found
