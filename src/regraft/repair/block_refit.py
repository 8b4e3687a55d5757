"""Inside a layer with no rule: refitting what reads the resized units, and checking the outputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from regraft.model.block_runs import BlockRunner
from regraft.model.forward_passes import on_host
from regraft.model.internals import mask_of, set_mask
from regraft.repair.block_axes import BlockAxes, Width, entries
from regraft.repair.block_probes import Indices, Input, TensorAxis, difference, moved, rounding_of
from regraft.repair.block_projections import BlockProjection, inverted
from regraft.repair.block_readers import Batch, Reader, equations_for, features_of, readers_in
from regraft.repair.block_samples import BlockSample
from regraft.repair.block_sums import observed, sum_after
from regraft.repair.progress import advance


class BlockCheck(NamedTuple):
    """Differences are root mean squares, as a share of the spread of the old outputs. `values` are refitted weights."""

    is_unchanged: bool
    difference: float
    without_refit: float
    values: dict[str, Any]


def refitted(old: BlockRunner, new: BlockRunner, axes: BlockAxes, indices: Indices, sample: BlockSample) -> BlockCheck:
    """`new` has the weights that were carried over. A refit stays only if the held-out rows are the better for it.

    It is made on what the edited blocks before now give, and so makes up for their errors too.
    """
    expected, seen = _outputs(old, sample.held_out, {}), len(sample.seen)

    def difference_with(values: Mapping[str, Any], batches: Sequence[Batch]) -> float:
        return max(difference(*pair, indices) for pair in zip(expected, _outputs(new, batches, values), strict=True))

    plain, values = difference_with({}, [_fed(each, indices) for each in sample.held_out]), dict[str, Any]()
    if plain <= rounding_of(new) or not (sample.is_data and sample.seen and math.isfinite(plain)):
        return BlockCheck(plain <= rounding_of(new), plain, plain, {})
    fed = edited_inputs(new, indices, sample)
    plain = difference_with({}, fed[seen:]) if sample.edited else plain
    for reader in _to_refit(old, new, axes, sample.seen[0], _fed(sample.seen[0], indices)):
        advance(f'Refitting "{new.step.path}"')
        count, total = equations_for(new, [reader]), sum_after(new, fed[0], values, reader)
        columns = _columns(old, reader.projection, indices)
        then = observed(old, sample.seen, {}, reader, total.place, count)
        now = observed(new, fed[:seen], values, reader, total.place, count)
        parts = [
            (x, np.where(columns >= 0, wanted[:, columns] - given, 0) * inverted(total.slopes))
            for (_, wanted), (x, given) in zip(then, now, strict=False)
            if len(wanted) == len(given)
        ]
        if len(parts) == seen:
            features, missing = map(np.concatenate, zip(*parts, strict=True))
            del parts
            values |= reader.projection.solved(features, missing, new.weights)
    error = difference_with(values, fed[seen:]) if values else plain
    return BlockCheck(False, error, plain, values) if error < plain else BlockCheck(False, plain, plain, {})


def edited_inputs(new: BlockRunner, indices: Indices, sample: BlockSample) -> list[Batch]:
    """What the new layer is fed, in the seen batches and then in the others."""
    batches = [_fed(each, indices) for each in (*sample.seen, *sample.held_out)]
    return [
        [edited.get(wire, x) for wire, x in zip(new.step.inputs, batch, strict=True)]
        for batch, edited in zip(batches, sample.edited or [{}] * len(batches), strict=True)
    ]


def _to_refit(old: BlockRunner, new: BlockRunner, axes: BlockAxes, batch: Batch, fed: Batch) -> list[Reader]:
    """Those that lose some of what they read, and the first other one that is given other values."""
    found = {each.path: each for each in readers_in(old, axes)}
    others = [Reader(path, each) for path, each in axes.projections.items() if path not in found]
    if not axes.is_exact:
        then, now = (features_of(runner, [x], {}, others, 64) for runner, x in ((old, batch), (new, fed)))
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
