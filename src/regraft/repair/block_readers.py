"""Inside a layer with no rule: the projections that read resized units, and what they are given."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from regraft.model.block_runs import BlockRunner, ChainRunner
from regraft.model.forward_passes import on_host
from regraft.repair.block_axes import BlockAxes, Width
from regraft.repair.block_probes import TensorAxis, difference, rounding_of
from regraft.repair.block_projections import BlockProjection

EQUATIONS, _FEATURE_VALUES = 2**14, 2**25

Batch = Sequence[Any]
"""A tensor for each input of the layer."""


class Reader(NamedTuple):
    """A sublayer, or with `is_own` a product that the layer works out by hand, under the path of its weight."""

    path: str
    projection: BlockProjection
    is_own: bool = False


class AllSeen(BaseException):
    """Ends a run early. Keras would reword any `Exception`."""


def readers_in(old: BlockRunner, axes: BlockAxes) -> Iterator[Reader]:
    """Those that sum over an axis that changes, in the order of their calls."""
    for path, projection in axes.projections.items():
        if any(TensorAxis(projection.kernel, axis) in axes.division for axis in projection.summed):
            yield Reader(path, projection)
    for path, weight in old.weights.items():
        is_by_hand = path.rpartition("/")[0] not in axes.projections and TensorAxis(path, 0) in axes.division
        if is_by_hand and tuple(weight.shape[1:]) == old.step.specs[0].shape[-1:]:
            yield Reader(path, BlockProjection(path, None, (0,), (-1,), (), not weight.constraint), is_own=True)


def reader_of(old: BlockRunner, axes: BlockAxes, width: Width) -> Reader | None:
    """The last that sums over these units. An earlier one may only work out a gate."""
    for reader in reversed(list(readers_in(old, axes))):
        summed = (axes.division.get(TensorAxis(reader.projection.kernel, at), ()) for at in reader.projection.summed)
        if any(width in factors for factors in summed):
            return reader
    return None


def equations_for(old: BlockRunner | ChainRunner, readers: Collection[Reader]) -> int:
    shapes = ((old.weights[each.projection.kernel].shape, each.projection.summed) for each in readers)
    features = sum(math.prod(shape[at] for at in summed) for shape, summed in shapes)
    return max(64, min(EQUATIONS, _FEATURE_VALUES // (features or 1)))


def features_of(
    runner: BlockRunner, batches: Sequence[Batch], values: Mapping[str, Any], readers: Sequence[Reader], count: int
) -> dict[str, Any]:
    """What each one reads, at about `count` places that are no padding. They are the same in each run."""
    parts: dict[str, list[Any]] = {}
    for batch in batches if readers else ():
        for reader, x in _inputs_of(runner, batch, values, readers):
            places = places_in(runner, batch, reader.projection.positions(x), count / rows_in(batches))
            parts.setdefault(reader.path, []).append(reader.projection.features(x, places))
    return {path: np.concatenate(each) for path, each in parts.items() if len(each) == len(batches)}


def rows_in(batches: Sequence[Batch]) -> int:
    return sum(len(batch[0]) for batch in batches)


def places_in(runner: BlockRunner, batch: Batch, positions: Sequence[int], per_row: float) -> Any:
    places = np.flatnonzero(runner.unpadded(batch, positions))
    return np.sort(np.random.default_rng(0).permutation(places)[: math.ceil(per_row * len(batch[0]))])


def _inputs_of(
    runner: BlockRunner, batch: Batch, values: Mapping[str, Any], readers: Sequence[Reader]
) -> Iterator[tuple[Reader, Any]]:
    wanted, seen = {each.path for each in readers if not each.is_own}, dict[str, Any]()

    def watch(path: str, x: Any, _: Any) -> None:
        if path in wanted:
            seen.setdefault(path, x)
        if len(seen) == len(wanted):
            raise AllSeen

    with suppress(AllSeen):
        if wanted:
            runner(batch, values, watch)
    for reader in readers:
        if (x := factor_of(runner, batch, values, reader.path) if reader.is_own else seen.get(reader.path)) is not None:
            yield reader, x


def factor_of(runner: BlockRunner, batch: Batch, values: Mapping[str, Any], path: str) -> Any | None:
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
