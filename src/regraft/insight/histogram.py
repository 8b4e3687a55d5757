"""How a weight's values are spread."""

import math
from typing import Any, TypedDict

import numpy as np
from keras import ops

from regraft.insight.pictures import number
from regraft.keras_bridge.fetching import fetch, is_small

_BINS = 32
_MOST_COUNTED = 2**22


class Histogram(TypedDict):
    low: float
    high: float
    counts: list[int]


class Spread(TypedDict):
    histogram: Histogram | None
    mean: float | None
    std: float | None


def no_spread() -> Spread:
    return Spread(histogram=None, mean=None, std=None)


def spread_of(tensor: Any) -> Spread:
    """Of the values that are finite."""
    return _on_host(fetch(tensor)) if is_small(tensor) else _on_device(tensor)


def _on_host(values: Any) -> Spread:
    values = values[np.isfinite(values)]
    if not values.size:
        return no_spread()
    low, high = _edges(values.min(), values.max())
    bins = np.minimum(((values - low) * (_BINS / (high - low))).astype(int), _BINS - 1)
    return _spread(low, high, np.bincount(bins, minlength=_BINS), values.mean(), values.std())


def _on_device(tensor: Any) -> Spread:
    values = ops.reshape(tensor, (-1,))
    if (step := math.ceil(values.shape[0] / _MOST_COUNTED)) > 1:
        while math.gcd(step, tensor.shape[-1]) > 1:  # Or some units would never be counted.
            step += 1
        values = values[::step]
    values = ops.cast(values, "float32")
    least, most = fetch(ops.stack([ops.min(values), ops.max(values)]))
    if not np.isfinite(fetch(ops.sum(values))):
        if not (values := values[ops.isfinite(values)]).shape[0]:
            return no_spread()
        least, most = fetch(ops.stack([ops.min(values), ops.max(values)]))
    low, high = _edges(least, most)
    bins = ops.cast(ops.clip((values - low) * (_BINS / (high - low)), 0, _BINS - 1), "int32")
    mean, std = fetch(ops.stack([ops.mean(values), ops.std(values)]))
    return _spread(low, high, fetch(ops.bincount(bins, minlength=_BINS)), mean, std)


def _edges(least: float, most: float) -> tuple[float, float]:
    margin = 0.0 if least < most else max(0.5, abs(least) / 2)
    return float(least - margin), float(most + margin)


def _spread(low: float, high: float, counts: Any, mean: float, std: float) -> Spread:
    histogram = Histogram(low=low, high=high, counts=counts.astype(int).tolist())
    return Spread(histogram=histogram, mean=number(mean), std=number(std))
