"""Which part of a weight or an activation fits in a picture, and how it is laid out. Shapes alone decide that."""

# ruff: noqa: RUF001
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from regraft.insight.pictures import Picture, picture, span_of, tiled, tiles_that_fit, wrapped
from regraft.keras_bridge.fetching import Slices

_ALL = slice(None)
_SMALLEST_MAP = 7


class Window(NamedTuple):
    """`arrange` turns the part that `slices` cut out into the picture's cells."""

    slices: Slices
    arrange: Callable[[Any], Any]
    caption: str

    def draw(self, part: Any, bounded: bool = False) -> Picture:
        """`bounded` values lie within 1 of zero. They, and a value alone, are not stretched to full colour."""
        cells = self.arrange(part)
        caption = self.caption + (f": {cells.item():.6g}" if cells.size == 1 else "")
        return picture(cells, caption, span_of(cells[np.isfinite(cells)], float(bounded or cells.size == 1)))


def weight_window(shape: Sequence[int], name: str, layer_type: str, size: int) -> Window:
    if len(shape) < 2:
        return _vector(shape, "values", size)
    if len(shape) > 3 or (len(shape) == 3 and "Conv" in layer_type):
        per_channel = "Depthwise" in layer_type or "depthwise" in name
        return _filters(shape, -2 if per_channel or "Transpose" in layer_type else -1, size)
    words = ("tokens", "features") if "embeddings" in name else ("inputs", "units")
    return _matrix(shape, words if "kernel" in name or "embeddings" in name else ("rows", "columns"), size)


def activation_window(shape: Sequence[int], size: int, *, channels_first: bool, may_be_photo: bool) -> Window:
    """`shape` is that of one row."""
    if len(shape) < 2:
        return _vector(shape, "values", size)
    if channels_first:
        last = activation_window((*shape[1:], shape[0]), size, channels_first=False, may_be_photo=may_be_photo)
        slices = (last.slices[-1], *last.slices[:-1])
        return Window(slices, lambda part: last.arrange(np.moveaxis(part, 0, -1)), last.caption)
    if len(shape) == 2:
        slices = tuple(_spread(length, size) for length in shape)
        return Window(slices, lambda part: part, f"{shape[0]} steps × {shape[1]} features{_thinned(slices)}")
    return _maps(shape, size, may_be_photo)


def _vector(shape: Sequence[int], word: str, size: int) -> Window:
    shown = min(length := math.prod(shape), size * size)
    return Window((slice(shown),) * len(shape), lambda part: wrapped(part.reshape(-1)), _some(shown, length, word))


def _matrix(shape: Sequence[int], words: tuple[str, str], size: int) -> Window:
    """A third axis, such as that of attention heads, goes on along the columns."""
    rows, columns = shape[0], math.prod(shape[1:])
    slices = (slice(size), *(slice(math.ceil(size / math.prod(shape[at + 1 :]))) for at in range(1, len(shape))))
    caption = f"{_some(min(rows, size), rows, words[0])} × {_some(min(columns, size), columns, words[1])}"
    return Window(slices, lambda part: part.reshape(len(part), -1)[:, :size], caption)


def _filters(shape: Sequence[int], axis: int, size: int) -> Window:
    """The filters lie along `axis`, and their inputs along the other of the last two."""
    taps, count, inputs = shape[:-2], shape[axis], shape[-3 - axis]
    extent = " × ".join(map(str, taps))
    if math.prod(taps) == 1 or len(taps) == 1:
        # Each filter is a column: its taps on the first input, then those on the next.
        rows = math.prod(taps) * inputs
        own = (slice(math.ceil(size / taps[0])), slice(size))[:: 1 if axis == -1 else -1]

        def columns(part: Any) -> Any:
            part = np.moveaxis(part, axis, -1)
            return np.moveaxis(part, -2, 0).reshape(-1, part.shape[-1])[:size]

        caption = f"{_some(min(rows, size), rows, 'inputs' if rows == inputs else 'taps')} × "
        return Window(
            (*(slice(size) for _ in taps), *own), columns, caption + _some(min(count, size), count, "filters")
        )
    plane = _plane(taps, size)
    colours = 3 if inputs == 3 and len(taps) == 2 else 1
    height, width = _lengths(plane[-2:], taps[-2:])
    shown = min(count, tiles_that_fit(height, width, size))

    def tiles(part: Any) -> Any:
        return tiled(np.moveaxis(part, axis, 0).reshape(shown, height, width, *[3][: colours // 3]), size)

    caption = f"{_some(shown, count, 'filters')}, {extent}" + (f", first of {inputs} inputs" * (inputs > colours))
    return Window((*plane, *(slice(colours), slice(shown))[:: 1 if axis == -1 else -1]), tiles, caption)


def _maps(shape: Sequence[int], size: int, may_be_photo: bool) -> Window:
    *extent, count = shape
    alone = count == 1 or (count == 3 and may_be_photo)
    # As large as lets them all fit, but large enough to make out: then only the first are shown.
    side = max((size + 1) // (math.isqrt(count - 1) + 1) - 1, (size + 1) // 4 - 1, min(size, _SMALLEST_MAP))
    plane = _plane(extent, size if alone else side)
    height, width = _lengths(plane[-2:], extent[-2:])
    caption = " × ".join(map(str, extent)) + _thinned(plane)
    if alone:
        return Window((*plane, _ALL), lambda part: part.reshape(height, width, *[3][: count // 3]), caption)
    shown = min(count, tiles_that_fit(height, width, size))
    return Window(
        (*plane, slice(shown)),
        lambda part: tiled(np.moveaxis(part, -1, 0).reshape(shown, height, width), size),
        f"{_some(shown, count, 'maps')}, {caption}",
    )


def _plane(extent: Sequence[int], side: int) -> Slices:
    """The last two axes, thinned alike so that shapes keep their proportions, at the middle of any others."""
    step = math.ceil(max(extent[-2:]) / side)
    middles = (slice(length // 2, length // 2 + 1) for length in extent[:-2])
    return (*middles, *(slice(min(step, length) // 2, None, step) for length in extent[-2:]))


def _spread(length: int, size: int) -> slice:
    return slice(0, None, math.ceil(length / size))


def _lengths(slices: Slices, shape: Sequence[int]) -> list[int]:
    return [len(range(length)[each]) for each, length in zip(slices, shape, strict=True)]


def _thinned(slices: Slices) -> str:
    return ", thinned" if any((each.step or 1) > 1 for each in slices) else ""


def _some(shown: int, count: int, word: str) -> str:
    return f"first {shown} of {count} {word}" if shown < count else f"{count} {word[:-1] if count == 1 else word}"
