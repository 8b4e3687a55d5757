"""Choosing the channels that a narrowing keeps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from keras import ops

from regraft.backend import backend
from regraft.channels.axes import Fixed, Joined, KernelAxis, Layout, Units, size_of
from regraft.channels.channel_layout import ChannelLayout
from regraft.channels.rule_context import Projection, Reads, layout_of
from regraft.graph.flat_graph import Step, Wire
from regraft.repair.least_squares import WeightLookup

_MOST_READERS = 4
_VALUES = 2**20
_SHRINKAGE = 1e-3

T = TypeVar("T")


class ChannelReader(NamedTuple):
    step: Step
    projection: Projection


def readers_of(channel_layout: ChannelLayout, units: Units) -> list[ChannelReader]:
    """Some of the projections that read these channels, from the first to the last."""
    readers = [
        ChannelReader(channel_layout.flat.steps[key], projection)
        for key, found in channel_layout.by_step.items()
        for projection in found.projections
        if units in channel_layout.ties.roots(channel_layout.axes[projection.wire][projection.axis])
    ]
    return spread_over(readers)


def spread_over(readers: Sequence[T]) -> list[T]:
    """As many as there is time for."""
    places = np.unique(np.linspace(0, len(readers) - 1, min(len(readers), _MOST_READERS)) // 1)
    return [readers[int(at)] for at in places]


def by_magnitude(channel_layout: ChannelLayout, units: Units, count: int, value: WeightLookup) -> Any:
    return np.sort(np.argsort(-magnitudes(channel_layout, units, value), kind="stable")[:count])


def magnitudes(channel_layout: ChannelLayout, units: Units, value: WeightLookup) -> Any:
    """For each channel, the product of its incoming and outgoing weights. A normalisation's gain is incoming."""
    sums: dict[str, Any] = {}
    for identity in channel_layout.flat.calls:
        for role, weight in channel_layout.layer(identity).weights.items():
            for at, axis in enumerate(weight.axes):
                if isinstance(axis, KernelAxis) or units not in channel_layout.ties.roots(layout_of(axis)):
                    continue
                kind = "out" if isinstance(axis, Reads) else "gain" if role == "gamma" else "in"
                if (kind == "in" and len(weight.axes) == 1) or (kind == "out" and role.endswith("recurrent_kernel")):
                    continue
                others = [each for each in range(len(weight.axes)) if each != at]
                squares = ops.square(ops.cast(value((identity, weight.path)), "float32"))
                squares = ops.convert_to_numpy(ops.sum(squares, others) if others else squares)
                sums[kind] = sums.get(kind, 0) + squares[places_of(channel_layout, layout_of(axis), units)].sum(axis=1)
    return np.ones(units.size) * sums.get("out", 1) * sums.get("gain", sums.get("in", 1))


def by_recovery(
    channel_layout: ChannelLayout,
    units: Units,
    count: int,
    value: WeightLookup,
    readers: Sequence[ChannelReader],
    seen: Mapping[Wire, Any],
) -> Any:
    moments = list(reader_moments(channel_layout, units, value, readers, seen))
    return np.sort(recovery_order(moments, count)[0])


def recovery_order(moments: Sequence[tuple[Any, Any]], count: int, *, as_shares: bool = True) -> tuple[Any, Any]:
    """Adds, one at a time, the channel that lets a linear map recover most. Gives them, and what each recovers.

    For each reader, `moments` has the channels' covariance and the products of their outgoing weights. With
    `as_shares`, each reader counts alike, whatever its scale.
    """
    residuals = [_Residual(*each, count) for each in moments]
    taken = np.zeros(len(moments[0][0]), bool)
    order, recovered = np.zeros(count, np.int64), np.zeros(count)
    for at in range(count):
        gains: Any = sum(residual.gains() / (residual.total if as_shares else 1) for residual in residuals)
        channel = int(np.argmax(np.where(taken, -np.inf, gains)))
        taken[channel], order[at], recovered[at] = True, channel, gains[channel]
        for residual in residuals:
            residual.take(channel)
    return order, recovered


class _Residual:
    """What the channels taken so far leave unexplained, as in a Cholesky factorisation with pivots.

    With R the covariance of what is left and M the reader's `metric`, channel j would recover (RMR)[j, j] / R[j, j].
    """

    def __init__(self, covariance: Any, metric: Any, count: int) -> None:
        variances = covariance.diagonal()
        # Shrunk, so that a sample with fewer rows than channels still ranks them all.
        self._covariance = covariance + np.diag(_SHRINKAGE * variances + 1e-12 * (variances.mean() or 1))
        self._weighted = self._covariance @ metric
        self._left = self._covariance.diagonal().copy()
        self._recovers = np.einsum("ij,ij->i", self._weighted, self._covariance)
        self.total = np.trace(self._weighted) or 1
        self._factors, self._weighted_factors = np.zeros((2, count, len(covariance)))
        self._taken = 0

    def gains(self) -> Any:
        return self._recovers / np.maximum(self._left, 1e-30)

    def take(self, channel: int) -> None:
        factors, weighted = self._factors[: self._taken], self._weighted_factors[: self._taken]
        scale = np.sqrt(max(self._left[channel], 1e-30))
        factor = (self._covariance[channel] - factors[:, channel] @ factors) / scale
        through = (self._weighted[channel] - factors[:, channel] @ weighted) / scale
        pull = self._covariance @ through - (factors @ through) @ factors
        self._recovers += factor * (factor * (factor @ through) - 2 * pull)
        self._left -= factor**2
        self._factors[self._taken], self._weighted_factors[self._taken] = factor, through
        self._taken += 1


def reader_moments(
    channel_layout: ChannelLayout,
    units: Units,
    value: WeightLookup,
    readers: Sequence[ChannelReader],
    seen: Mapping[Wire, Any],
) -> Iterator[tuple[Any, Any]]:
    for step, projection in readers:
        x = np.moveaxis(seen[projection.wire], projection.axis, -1)
        x = x.reshape(-1, x.shape[-1])
        most = max(256, min(8 * units.size, _VALUES // x.shape[-1]))
        x = x if len(x) <= most else x[np.random.default_rng(0).choice(len(x), most, replace=False)]
        places = places_of(channel_layout, channel_layout.axes[projection.wire][projection.axis], units)
        x = x[np.isfinite(x).all(axis=1)]
        x = np.take(x - x.sum(axis=0) / max(len(x), 1), places.T, axis=1).reshape(-1, units.size).astype(np.float64)
        weight = channel_layout.by_step[step.key].weights[projection.kernel]
        at, axis = next((at, axis) for at, axis in enumerate(weight.axes) if isinstance(axis, Reads))
        kernel = ops.cast(value((step.node.identity, weight.path)), "float32")
        kernel = backend.gather(kernel, places_of(channel_layout, axis.layout, units).ravel(), at)
        kernel = ops.reshape(ops.moveaxis(kernel, at, 0) if at else kernel, (units.size, -1))
        yield (
            x.T @ x / max(len(x), 1),
            ops.convert_to_numpy(ops.matmul(kernel, ops.transpose(kernel))).astype(np.float64),
        )


def places_of(channel_layout: ChannelLayout, layout: Layout, units: Units) -> Any:
    """For each channel, the entries of the axis that belong to it."""
    channels = _channels(channel_layout.ties.resolve(layout), units)
    order = np.argsort(channels, kind="stable")
    return order[channels[order] >= 0].reshape(units.size, -1)


def _channels(layout: Layout, units: Units) -> Any:
    if isinstance(layout, Units | Fixed):
        return np.arange(units.size) if layout == units else np.full(size_of(layout), -1)
    parts = [_channels(part, units) for part in layout.parts]
    if isinstance(layout, Joined):
        return np.concatenate(parts)
    found = parts[0]
    for part in parts[1:]:
        found = np.where(found[:, None] >= 0, found[:, None], part).ravel()
    return found
