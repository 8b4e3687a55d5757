"""A projection as a matrix product: the rows that it multiplies, and its kernel as a matrix."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from regraft.weights.channels.site import Projection
from regraft.weights.channels.taps import Taps


class Patches:
    """What a projection reads from a batch, at any of its output's positions."""

    def __init__(self, projection: Projection, x: Any) -> None:
        self._x = np.moveaxis(x, projection.axis, -1)
        self._window = [*[Taps()] * (x.ndim - 2 - len(projection.window)), *projection.window]
        self.grid = tuple(axis.length(n) for axis, n in zip(self._window, self._x.shape[1:-1], strict=True))
        self.width = math.prod(axis.size for axis in self._window) * self._x.shape[-1]

    def at(self, rows: Any, positions: Sequence[Any]) -> Any:
        """One row for each of `rows`, with its entries in the kernel's order."""
        count = len(self._window)
        index, inside = [rows.reshape(-1, *[1] * count)], np.ones((), bool)
        for axis, (kernel_axis, at) in enumerate(zip(self._window, positions, strict=True)):
            sources = kernel_axis.sources(at, self._x.shape[axis + 1])
            index.append(sources.reshape(len(rows), *[-1 if each == axis else 1 for each in range(count)]))
            inside = inside & (index[-1] >= 0)
        found = self._x[tuple(index)]
        if not inside.all():
            found[~np.broadcast_to(inside, found.shape[:-1])] = 0
        return found.reshape(len(rows), -1).astype(np.float32, copy=False)


def scattered(rows: int, grid: Sequence[int], count: int) -> tuple[Any, list[Any]]:
    """At most `count` places in a batch, in the order of its rows: their rows, and their positions on each axis."""
    total = rows * math.prod(grid)
    places = np.arange(total) if total <= count else np.sort(np.random.default_rng(0).choice(total, count, False))
    found = np.unravel_index(places, (rows, *grid))
    return found[0], list(found[1:])


def alignments(positions: Sequence[Any], old: Sequence[int], new: Sequence[int]) -> list[list[Any]]:
    """Where the old positions may be in a grid of another size: it is cropped or padded, or else scaled."""
    if tuple(old) == tuple(new):
        return [list(positions)]
    axes = list(zip(positions, old, new, strict=True))
    shifted = [at + (now - then) // 2 for at, then, now in axes]
    found = [shifted, [(2 * at * now + now - 1) // (2 * then) for at, then, now in axes]]
    # A sequence is more often padded at one end.
    return [list(positions), [positions[0] + new[0] - old[0]], *found] if len(axes) == 1 else found


def as_matrix(projection: Projection, kernel: Any) -> Any:
    kernel = ops.cast(kernel, "float32")
    if not projection.window:
        return ops.reshape(kernel, (kernel.shape[0], -1))
    kernel = ops.swapaxes(kernel, -1, -2) if projection.window[0].transposed else kernel
    return ops.reshape(kernel, (-1, kernel.shape[-1]))


def as_kernel(projection: Projection, matrix: Any, shape: Sequence[int]) -> Any:
    """The inverse of `as_matrix`, for an array on the host."""
    if projection.window and projection.window[0].transposed:
        return matrix.reshape(*shape[:-2], shape[-1], shape[-2]).swapaxes(-1, -2)
    return matrix.reshape(shape)


def through_depthwise(patches: Any, kernel: Any) -> Any:
    channels, multiplier = kernel.shape[-2:]
    kernel = ops.reshape(ops.cast(kernel, "float32"), (-1, channels, multiplier))
    each = ops.convert_to_tensor(patches.reshape(len(patches), -1, channels, 1))
    return ops.convert_to_numpy(ops.sum(each * kernel, axis=1)).reshape(len(patches), -1)
