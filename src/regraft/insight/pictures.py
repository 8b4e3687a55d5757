"""Numbers as bytes, one pixel for each."""

import base64
import math
from typing import Any, TypedDict

import numpy as np


class Picture(TypedDict):
    """With one channel, byte 0 is no cell, and 1 to 255 run from `low` to `high`. With three it is plain RGB."""

    width: int
    height: int
    channels: int
    data: str
    low: float
    high: float
    caption: str


def picture(cells: Any, caption: str, span: tuple[float, float] | None = None) -> Picture:
    """`cells` are rows by columns, with a last axis of 3 for RGB. NaN stands for no cell."""
    shown = np.isfinite(cells)
    low, high = span or span_of(cells[shown])
    share = np.clip((np.where(shown, cells, low) - low) / (high - low), 0, 1)
    levels = np.rint(share * 255) if cells.ndim == 3 else (np.rint(share * 254) + 1) * shown
    height, width = cells.shape[:2]
    channels = 3 if cells.ndim == 3 else 1
    return Picture(
        width=width, height=height, channels=channels, data=encoded(levels), low=low, high=high, caption=caption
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


def wrapped(vector: Any) -> Any:
    """In rows, as a near-square."""
    width = math.isqrt(len(vector) - 1) + 1
    cells = np.full(math.ceil(len(vector) / width) * width, np.nan)
    cells[: len(vector)] = vector
    return cells.reshape(-1, width)


def tiled(tiles: Any, size: int) -> Any:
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


def tiles_that_fit(height: int, width: int, size: int) -> int:
    return ((size + 1) // (height + 1)) * ((size + 1) // (width + 1))
