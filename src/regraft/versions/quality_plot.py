"""The plot of a comparison: one metric against each measure of size, as SVG in the colour of the text around it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from regraft.versions.svg_plots import COLOURS, Axis, svg_text

_LEFT, _TOP, _WIDTH, _HEIGHT, _GAP, _BOTTOM = 60, 14, 330, 210, 16, 42
_LINE, _LETTER = 13, 6.2  # The room that a label takes, at 11 pixels.
_LONGEST_LABEL = 22

_Box = tuple[float, float, float]
"""A line of text: its left and right end, and the height of its middle."""


def quality_plot(metric: str, names: Sequence[str], scores: Sequence[float], sizes: Mapping[str, Sequence[int]]) -> str:
    """A panel for each of `sizes`. Models of one name, such as repeats with other seeds, share a colour and a label."""
    y = Axis(scores, _TOP + _HEIGHT, _TOP, is_size=False)
    colours = {name: COLOURS[at % len(COLOURS)] for at, name in enumerate(dict.fromkeys(names))}
    parts = [svg_text(_LEFT - 6, y(tick), f"{tick:.6g}", "end") for tick in y.ticks()]
    parts.append(f'<g transform="rotate(-90)">{svg_text(-_TOP - _HEIGHT / 2, 8, metric, "middle")}</g>')
    for panel, (measure, values) in enumerate(sizes.items()):
        left = _LEFT + panel * (_WIDTH + _GAP)
        x = Axis(values, left, left + _WIDTH, is_size=True)
        lines = [f"M{left} {y(tick):.1f}h{_WIDTH}" for tick in y.ticks()]
        lines += [f"M{x(tick):.1f} {_TOP}v{_HEIGHT}" for tick in x.ticks()]
        lines.append(f"M{left} {_TOP}h{_WIDTH}v{_HEIGHT}h-{_WIDTH}z")
        parts.append(f'<path d="{"".join(lines)}" fill="none" stroke="currentColor" opacity="0.18"/>')
        parts += [svg_text(x(tick), _TOP + _HEIGHT + 11, _abbreviated(tick), "middle") for tick in x.ticks()]
        parts.append(svg_text(left + _WIDTH / 2, _TOP + _HEIGHT + 30, measure, "middle"))
        points = [(x(size), y(score)) for size, score in zip(values, scores, strict=True)]
        for name, size, score, (across, down) in zip(names, values, scores, points, strict=True):
            title = f"<title>{escape(f'{name}: {metric} {score:.4g}, {size:,} {measure}')}</title>"
            parts.append(f'<circle cx="{across:.1f}" cy="{down:.1f}" r="4" fill="{colours[name]}">{title}</circle>')
        for name, label in _labels(names, points, left):
            parts.append(f'<g fill="{colours[name]}" stroke="{colours[name]}">{label}</g>')
    width, height = _LEFT + len(sizes) * (_WIDTH + _GAP), _TOP + _HEIGHT + _BOTTOM
    return (
        f'<svg role="img" aria-label="{escape(metric)} against size" viewBox="0 0 {width} {height}" width="{width}" '
        f'style="max-width:100%;height:auto" font-size="11" fill="currentColor">{"".join(parts)}</svg>'
    )


def _labels(names: Sequence[str], points: Sequence[tuple[float, float]], left: float) -> Iterator[tuple[str, str]]:
    """Each goes to the nearest free place within the panel. One that has none is left to its point's tooltip."""
    taken: list[_Box] = [(across - 4, across + 4, down) for across, down in points]
    for name, (across, down) in dict(zip(names, points, strict=True)).items():
        text = name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 1]}…"
        length = _LETTER * len(text)
        for lines in (0, -1, 1, -2, 2, -3, 3):
            height = down + lines * _LINE
            sides = {"start": (across + 7, across + 7 + length), "end": (across - 7 - length, across - 7)}
            free = [
                (anchor, start, end)
                for anchor, (start, end) in sides.items()
                if left <= start and end <= left + _WIDTH and _TOP + 5 <= height <= _TOP + _HEIGHT - 5
                if not any(start < to and since < end and abs(height - at) < _LINE - 1 for since, to, at in taken)
            ]
            if free:
                anchor, start, end = free[0]
                taken.append((start, end, height))
                near = start if anchor == "start" else end
                leader = f'<path d="M{across:.1f} {down:.1f}L{near:.1f} {height:.1f}" stroke-width="0.6"/>'
                yield name, leader * bool(lines) + f'<g stroke="none">{svg_text(near, height, text, anchor)}</g>'
                break


def _abbreviated(count: float) -> str:
    thousands = min(int(math.log10(max(count, 1))) // 3, 4)
    return f"{count / 1000**thousands:.4g}{' kMGT'[thousands]}".strip()
