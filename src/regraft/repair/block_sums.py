"""Inside a layer with no rule: the residual sum that a projection's result goes into, which a refit is to restore.

It is the last tensor that moves in proportion with that result, channel by channel.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from regraft.model.block_runs import BlockRunner
from regraft.model.forward_passes import on_host
from regraft.repair.block_probes import difference, rounding_of
from regraft.repair.block_projections import noise_like, slopes_between
from regraft.repair.block_readers import AllSeen, Batch, Reader, factor_of, places_in, rows_in

_MOST_CALLS, _PLACES_TRIED, _ROUGHEST = 8, 256, 0.1

Place = tuple[int, str, str]
"""How many calls of sublayers have ended since the projection's, the path of the last, and "input" or "result"."""
_OUTPUT = (0, "", "result")


class ResidualSum(NamedTuple):
    """With no `place`, it is the projection's own result, before any activation."""

    place: Place | None
    slopes: Any


def sum_after(runner: BlockRunner, batch: Batch, values: Mapping[str, Any], reader: Reader) -> ResidualSum:
    projection, found = reader.projection, ResidualSum(None, np.ones(1, np.float32))
    weight = runner.weights[projection.kernel]
    noise = noise_like(kernel := on_host(weight))
    x, plain = _run(runner, batch, values, reader, None)
    if x is None:
        return found
    _, moved = _run(runner, batch, {**values, projection.kernel: ops.cast(kernel + noise, weight.dtype)}, reader, None)
    places = places_in(runner, batch, projection.positions(x), _PLACES_TRIED / len(batch[0]))
    pushed = projection.features(x, places) @ projection.matrix(noise)
    for place in (place for place in plain if place in moved):
        then, now = (_rows(reader, x, each[place], pushed.shape[1], places) for each in (plain, moved))
        if then is not None and now is not None and (slopes := slopes_between(pushed, now - then)).any():
            is_linear = difference([now - then], [pushed * slopes], {}) <= min(100 * rounding_of(runner), _ROUGHEST)
            found = ResidualSum(place, slopes) if is_linear else found
    return found


def observed(
    runner: BlockRunner,
    batches: Sequence[Batch],
    values: Mapping[str, Any],
    reader: Reader,
    at: Place | None,
    count: int,
) -> Iterator[tuple[Any, Any]]:
    """Batch by batch, what the projection reads and what the sum is, at about `count` places that are no padding."""
    projection = reader.projection
    own = {path: on_host(runner.weights[path]) for path in (projection.kernel, projection.bias) if path}
    columns = projection.matrix(own[projection.kernel]).shape[1]
    for batch in batches:
        x, later = _run(runner, batch, values, reader, [at] if at else [])
        if x is None:
            return
        places = places_in(runner, batch, projection.positions(x), count / rows_in(batches))
        features = projection.features(x, places)
        total = _rows(reader, x, later.get(at), columns, places) if at else projection.result(features, own)
        if total is None:
            return
        yield features, total


def _run(
    runner: BlockRunner, batch: Batch, values: Mapping[str, Any], reader: Reader, wanted: Sequence[Place] | None
) -> tuple[Any, dict[Place, Any]]:
    """What the projection reads, and the tensors after it: as far as those that are `wanted`, or else the next few."""
    if reader.is_own:
        return factor_of(runner, batch, values, reader.path), {_OUTPUT: runner(batch, values)[0]}
    read, later = list[Any](), dict[Place, Any]()

    def watch(path: str, x: Any, result: Any) -> None:
        if read:
            calls = len(later) // 2 + 1
            later.update({(calls, path, "input"): x, (calls, path, "result"): result})
        elif path == reader.path:
            read.append(x)
        if read and (len(later) > 2 * _MOST_CALLS if wanted is None else all(each in later for each in wanted)):
            raise AllSeen

    with suppress(AllSeen):
        later[_OUTPUT] = runner(batch, values, watch)[0]
    return next(iter(read), None), later


def _rows(reader: Reader, x: Any, tensor: Any, columns: int, places: Any) -> Any | None:
    """None unless it is a tensor with the size of the projection's result."""
    if not ops.is_tensor(tensor) or math.prod(tensor.shape) != math.prod(reader.projection.positions(x)) * columns:
        return None
    return reader.projection.channels_last(on_host(tensor)).reshape(-1, columns)[places]
