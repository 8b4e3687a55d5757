"""What the plots that are drawn as SVG share: axes, colours and text."""

import math
from collections.abc import Sequence
from html import escape

import numpy as np

_LOGARITHMIC_FROM = 30
COLOURS = ("#2b83d6", "#e8833a", "#3ba55d", "#d9534f", "#9b6fd0", "#19a7b5", "#d46aa8", "#a39a2c")


class Axis:
    """Maps values to pixels, from `start` to `end`, with a margin. A size starts at 0, or has a log scale."""

    def __init__(
        self, values: Sequence[float], start: float, end: float, *, is_size: bool, margin: float = 0.12
    ) -> None:
        low, high = min(values), max(values)
        self.is_log = is_size and low > 0 and high >= _LOGARITHMIC_FROM * low
        low, high = (math.log10(low), math.log10(high)) if self.is_log else (0 if is_size else low, high)
        margin *= high - low if high - low > 1e-4 * abs(high) else abs(high) or 1
        self._range = low if is_size and not self.is_log else low - margin, high + margin
        self._pixels = start, end

    def __call__(self, value: float) -> float:
        return float(np.interp(math.log10(value) if self.is_log else value, self._range, self._pixels))

    def ticks(self) -> list[float]:
        low, high = self._range
        power = 10 ** math.floor(math.log10((high - low) / 5))
        step = next(each * power for each in (1, 2, 5, 10) if each * power >= (high - low) / 5)
        step = max(step, 1) if self.is_log else step
        ticks = [step * each for each in range(math.ceil(low / step), math.floor(high / step) + 1)]
        return [10**each for each in ticks] if self.is_log else ticks


def svg_text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" dy="0.35em" text-anchor="{anchor}">{escape(text)}</text>'
