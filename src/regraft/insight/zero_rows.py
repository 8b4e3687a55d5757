"""Choosing the part of a large weight to draw, so that its rows of zeros, which a widening adds last, are in it."""

from typing import Any

import numpy as np
from keras import ops

from regraft.model.variables import Slices, fetch, fetch_part, is_small


def part_with_zero_rows(tensor: Any, slices: Slices) -> tuple[Any, bool]:
    """A part as large as `tensor[slices]`, and whether it is another one.

    Along an axis of which only the start fits, the entries that are all zero get their share of it, and at least one.
    """
    chosen = {
        axis: entries
        for axis, each in enumerate(slices)
        if each.start is None and 1 < (each.stop or 0) < tensor.shape[axis]
        if (entries := _entries(tensor, slices, axis)) is not None
    }
    for axis, entries in chosen.items():
        tensor = ops.take(tensor, entries, axis=axis)
    return fetch_part(tensor, slices), bool(chosen)


def has_some_zero_rows(tensor: Any, slices: Slices, axis: int) -> bool:
    return _entries(tensor, slices, axis) is not None


def _entries(tensor: Any, slices: Slices, axis: int) -> Any:
    """None if none or all are zero. Only what would be drawn of each is looked at, and that stays on the device."""
    across = (*slices[:axis], slice(None), *slices[axis + 1 :])
    arrays, strip = (np, fetch(tensor)[across]) if is_small(tensor) else (ops, tensor[across])
    length, shown = strip.shape[axis], slices[axis].stop
    is_used = arrays.any(arrays.reshape(arrays.moveaxis(strip, axis, 0), (length, -1)), axis=1)
    used = int(arrays.sum(arrays.where(is_used, 1, 0)))
    if used in (0, length):
        return None
    zeros = min(max(round(shown * (length - used) / length), 1), shown - 1)
    order = arrays.argsort(arrays.arange(length) + arrays.where(is_used, 0, length))
    return arrays.sort(arrays.concatenate([order[: shown - zeros], order[used : used + zeros]]))
