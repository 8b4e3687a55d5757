"""Weights and activations as pictures: which part fits, how it is laid out, and its bytes."""

# ruff: noqa: RUF001
import base64
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from regraft.insight.zero_rows import has_some_zero_rows, part_with_zero_rows
from regraft.model.variables import Slices

_ALL = slice(None)
_SMALLEST_MAP = 7


class Picture(TypedDict):
    """With one channel, byte 0 is no cell, and 1 to 255 run from `low` to `high`. With three it is plain RGB.

    If it `marks_zeros`, the byte for zero stands only for exact zeros, which are drawn in a colour of their own.
    """

    width: int
    height: int
    channels: int
    data: str
    low: float
    high: float
    caption: str
    marks_zeros: bool


def picture(cells: Any, caption: str, span: tuple[float, float] | None = None, *, marks_zeros: bool = False) -> Picture:
    """`cells` are rows by columns, with a last axis of 3 for RGB. NaN stands for no cell."""
    shown = np.isfinite(cells)
    low, high = span or span_of(cells[shown])
    share = np.clip((np.where(shown, cells, low) - low) / (high - low), 0, 1)
    levels = np.rint(share * 255) if cells.ndim == 3 else (np.rint(share * 254) + 1) * shown
    if marks_zeros := bool(marks_zeros and cells.ndim == 2 and (cells == 0).any()):
        levels += np.where(levels == (128 if low < 0 else 1), np.sign(cells), 0)
        caption += ", zeros in grey"
    height, width = cells.shape[:2]
    channels = 3 if cells.ndim == 3 else 1
    return Picture(
        width=width,
        height=height,
        channels=channels,
        data=encoded(levels),
        low=low,
        high=high,
        caption=caption,
        marks_zeros=marks_zeros,
    )


def span_of(values: Any, least: float = 0.0) -> tuple[float, float]:
    """A range that holds these finite values and reaches at least `least`.

    Zero is drawn clear, so it is the low end, or the middle if any value is negative.
    """
    high = float(np.abs(values).max(initial=least)) or 1.0
    return -high if (values < 0).any() else 0.0, high


def encoded(levels: Any) -> str:
    return base64.b64encode(levels.astype(np.uint8).tobytes()).decode()


def number(value: Any) -> float | None:
    """Fit for strict JSON."""
    return float(value) if math.isfinite(value) else None


def _wrapped(vector: Any) -> Any:
    """In rows, as a near-square."""
    width = math.isqrt(len(vector) - 1) + 1
    cells = np.full(math.ceil(len(vector) / width) * width, np.nan)
    cells[: len(vector)] = vector
    return cells.reshape(-1, width)


def _tiled(tiles: Any, size: int) -> Any:
    """`tiles` are count by rows by columns, and perhaps by colour. A gap of one cell parts them."""
    count, height, width, *colours = tiles.shape
    most_across, most_down = (size + 1) // (width + 1), (size + 1) // (height + 1)
    squarest = math.ceil(math.sqrt(count * (height + 1) / (width + 1)))
    across = min(count, most_across, max(squarest, math.ceil(count / most_down)))
    down = math.ceil(count / across)
    cells = np.full((down * across, height + 1, width + 1, *colours), np.nan)
    cells[:count, :height, :width] = tiles
    cells = cells.reshape(down, across, height + 1, width + 1, *colours).swapaxes(1, 2)
    return cells.reshape(down * (height + 1), across * (width + 1), *colours)[:-1, :-1]


def _tiles_that_fit(height: int, width: int, size: int) -> int:
    return ((size + 1) // (height + 1)) * ((size + 1) // (width + 1))


class PictureWindow(NamedTuple):
    """The part of a tensor that fits in a picture, by shapes alone. `arrange` turns that part into cells."""

    slices: Slices
    arrange: Callable[[Any], Any]
    caption: str

    def draw(self, part: Any, bounded: bool = False, *, marks_zeros: bool = False) -> Picture:
        """`bounded` values lie within 1 of zero. They, and a value alone, are not stretched to full colour."""
        cells = self.arrange(part)
        caption = self.caption + (f": {cells.item():.6g}" if cells.size == 1 else "")
        span = span_of(cells[np.isfinite(cells)], float(bounded or cells.size == 1))
        return picture(cells, caption, span, marks_zeros=marks_zeros and cells.size > 1)


def weight_picture(tensor: Any, name: str, layer_type: str, size: int) -> Picture:
    window = _weight_window(tensor, name, layer_type, size)
    part, is_chosen = part_with_zero_rows(tensor, window.slices)
    if is_chosen:
        window = window._replace(caption=re.sub(r"first (?=\d)", "", window.caption))
    return window.draw(part, marks_zeros=True)


def _weight_window(tensor: Any, name: str, layer_type: str, size: int) -> PictureWindow:
    shape = tuple(map(int, tensor.shape))
    if len(shape) < 2:
        return _vector(shape, size)
    if len(shape) > 3 or (len(shape) == 3 and "Conv" in layer_type):
        per_channel = "Depthwise" in layer_type or "depthwise" in name
        return _filters(tensor, -2 if per_channel or "Transpose" in layer_type else -1, size)
    words = ("tokens", "features") if "embeddings" in name else ("inputs", "units")
    return _matrix(shape, words if "kernel" in name or "embeddings" in name else ("rows", "columns"), size)


def activation_window(shape: Sequence[int], size: int, *, channels_first: bool, may_be_photo: bool) -> PictureWindow:
    """`shape` is that of one row."""
    if len(shape) < 2:
        return _vector(shape, size)
    if channels_first:
        last = activation_window((*shape[1:], shape[0]), size, channels_first=False, may_be_photo=may_be_photo)
        slices = (last.slices[-1], *last.slices[:-1])
        return PictureWindow(slices, lambda part: last.arrange(np.moveaxis(part, 0, -1)), last.caption)
    if len(shape) == 2:
        slices = tuple(_spread(length, size) for length in shape)
        return PictureWindow(slices, lambda part: part, f"{shape[0]} steps × {shape[1]} features{_thinned(slices)}")
    return _maps(shape, size, may_be_photo)


def _vector(shape: Sequence[int], size: int) -> PictureWindow:
    shown = min(length := math.prod(shape), size * size)
    return PictureWindow(
        (slice(shown),) * len(shape), lambda part: _wrapped(part.reshape(-1)), _some(shown, length, "values")
    )


def _matrix(shape: Sequence[int], words: tuple[str, str], size: int) -> PictureWindow:
    """A third axis, such as that of attention heads, goes on along the columns."""
    rows, columns = shape[0], math.prod(shape[1:])
    slices = (slice(size), *(slice(math.ceil(size / math.prod(shape[at + 1 :]))) for at in range(1, len(shape))))
    caption = f"{_some(min(rows, size), rows, words[0])} × {_some(min(columns, size), columns, words[1])}"
    return PictureWindow(slices, lambda part: part.reshape(len(part), -1)[:, :size], caption)


def _filters(tensor: Any, axis: int, size: int) -> PictureWindow:
    """The filters lie along `axis`, and their inputs along the other of the last two."""
    shape = tuple(map(int, tensor.shape))
    window, count, inputs = shape[:-2], shape[axis], shape[-3 - axis]
    extent, taps = " × ".join(map(str, window)), math.prod(window)
    colours = 3 if inputs == 3 and len(window) == 2 else 1
    own = (slice(math.ceil(size / taps)), slice(size))[:: 1 if axis == -1 else -1]
    slices = (*(slice(size) for _ in window), *own)
    # A tile shows only the first input, and so would hide the zeros for those that a widening has added.
    hides_zeros = inputs > colours and taps < size and has_some_zero_rows(tensor, slices, len(shape) - 3 - axis)
    if taps == 1 or len(window) == 1 or hides_zeros:
        # Each filter is a column: its entries for the first input, then those for the next.
        rows = taps * inputs

        def columns(part: Any) -> Any:
            part = np.moveaxis(part, axis, -1)
            return np.moveaxis(part, -2, 0).reshape(-1, part.shape[-1])[:size]

        caption = f"{_some(min(rows, size), rows, 'inputs' if rows == inputs else 'taps')} × "
        return PictureWindow(slices, columns, caption + _some(min(count, size), count, "filters"))
    plane = _plane(window, size)
    height, width = _lengths(plane[-2:], window[-2:])
    shown = min(count, _tiles_that_fit(height, width, size))

    def tiles(part: Any) -> Any:
        return _tiled(np.moveaxis(part, axis, 0).reshape(shown, height, width, *[3][: colours // 3]), size)

    caption = f"{_some(shown, count, 'filters')}, {extent}" + (f", first of {inputs} inputs" * (inputs > colours))
    return PictureWindow((*plane, *(slice(colours), slice(shown))[:: 1 if axis == -1 else -1]), tiles, caption)


def _maps(shape: Sequence[int], size: int, may_be_photo: bool) -> PictureWindow:
    *extent, count = shape
    alone = count == 1 or (count == 3 and may_be_photo)
    # As large as lets them all fit, but large enough to make out: then only the first are shown.
    side = max((size + 1) // (math.isqrt(count - 1) + 1) - 1, (size + 1) // 4 - 1, min(size, _SMALLEST_MAP))
    plane = _plane(extent, size if alone else side)
    height, width = _lengths(plane[-2:], extent[-2:])
    caption = " × ".join(map(str, extent)) + _thinned(plane)
    if alone:
        return PictureWindow((*plane, _ALL), lambda part: part.reshape(height, width, *[3][: count // 3]), caption)
    shown = min(count, _tiles_that_fit(height, width, size))
    return PictureWindow(
        (*plane, slice(shown)),
        lambda part: _tiled(np.moveaxis(part, -1, 0).reshape(shown, height, width), size),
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
