"""The history as SVG: a plot of the losses and one of each other metric, with a numbered line for each edit."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby
from typing import NamedTuple

from regraft.files.export.svg_picture import printable
from regraft.state.history import History
from regraft.versions.svg_plots import COLOURS, Axis, svg_text

_LEFT, _TOP, _WIDTH, _HEIGHT, _RIGHT, _BOTTOM = 46, 22, 330, 180, 8, 36
_BLOWN_UP = 30  # So many times the first value. With room for that, all else would be one flat line.
_DIGIT = 7  # The room that one takes in the number of an edit.
_STYLES = {
    "batch": 'stroke-width="1" opacity="0.3"',
    "training": 'stroke-width="2"',
    "validation": 'stroke-width="2" stroke-dasharray="5 4"',
}


class _Line(NamedTuple):
    name: str
    metric: str
    style: str
    x: Sequence[float]
    y: Sequence[float]


def curve_figures(history: History) -> list[str]:
    """An HTML `figure` for each plot. The edits are numbered from 1, as they come in `history.marks`."""
    batches, plots = history.batches(), dict[str, list[_Line]]()
    lines = [_Line(f"{name} per batch", name, "batch", x, y) for name, (x, y) in batches.items()]
    for name, column in history.columns().items():
        metric = name.removeprefix("val_")
        lines.append(
            _Line(name, metric, "training" if name == metric else "validation", range(1, len(column) + 1), column)
        )
    for line in lines:
        if line.metric != "learning_rate" and any(map(math.isfinite, line.y)):
            plots.setdefault("loss" if line.metric in batches or "loss" in line.metric else line.metric, []).append(
                line
            )
    marks, end = [mark.at for mark in history.marks], max(history.reached, history.epochs, 1)
    return [_figure(title, lines, marks, end) for title, lines in plots.items()]


def _figure(title: str, lines: list[_Line], marks: list[float], end: float) -> str:
    values = [value for line in lines for value in line.y if math.isfinite(value)]
    x = Axis([0, end], _LEFT, _LEFT + _WIDTH, is_size=True, margin=0.03)
    y = Axis(values, _TOP + _HEIGHT, _TOP, is_size=min(values) > 0 and max(values) > _BLOWN_UP * values[0], margin=0.06)
    epochs = [tick for tick in x.ticks() if tick == round(tick)]
    grid = "".join(f"M{_LEFT} {y(tick):.1f}h{_WIDTH}" for tick in y.ticks())
    parts = [f'<path d="{grid}M{_LEFT} {_TOP}h{_WIDTH}v{_HEIGHT}h-{_WIDTH}z" stroke="#d8dee4"/>', *_edits(marks, x)]
    labels = [svg_text(_LEFT - 6, y(tick), f"{tick:.4g}", "end") for tick in y.ticks()]
    labels += [svg_text(x(tick), _TOP + _HEIGHT + 11, f"{tick:,.0f}", "middle") for tick in epochs]
    labels.append(svg_text(_LEFT + _WIDTH / 2, _TOP + _HEIGHT + 27, "epoch", "middle"))
    metrics, legend = list(dict.fromkeys(line.metric for line in lines)), []
    for line in lines:
        place = metrics.index(line.metric) * 2 + (line.style == "validation")
        look = f'stroke="{COLOURS[place % len(COLOURS)]}" {_STYLES[line.style]}'
        parts.append(f'<path data-line="{escape(printable(line.name))}" d="{_path(line, x, y)}" {look}/>')
        if line.style != "batch" and len(line.y) == 1:
            parts.append(f'<path d="{_path(line, x, y)}" stroke="{COLOURS[place % len(COLOURS)]}" stroke-width="6"/>')
        last = "" if line.style == "batch" else f" <b>{line.y[-1]:.4g}</b>"
        swatch = f'<svg viewBox="0 0 18 6"><path d="M0 3h18" {look}/></svg>'
        legend.append(f"<span>{swatch}{escape(printable(line.name))}{last}</span>")
    return (
        f'<figure><svg role="img" aria-label="{escape(printable(title))} by epoch" font-size="11" fill="#59636e" '
        f'viewBox="0 0 {_LEFT + _WIDTH + _RIGHT} {_TOP + _HEIGHT + _BOTTOM}">{"".join(labels)}'
        f'<g fill="none" stroke-linecap="round" stroke-linejoin="round">{"".join(parts)}</g></svg>'
        f"<figcaption>{''.join(legend)}{'<span>log scale</span>' * y.is_log}</figcaption></figure>"
    )


def _path(line: _Line, x: Axis, y: Axis) -> str:
    """It has a gap where a value is missing. A point that stands alone is a dot."""
    stretches = groupby(zip(line.x, line.y, strict=True), lambda point: math.isfinite(point[1]))
    points = (
        dict.fromkeys(f"{x(at):.1f} {y(value):.1f}" for at, value in each) for is_known, each in stretches if is_known
    )
    return "".join(f"M{'L'.join(each)}h0" for each in points)


def _edits(marks: list[float], x: Axis) -> Iterator[str]:
    """Those whose numbers would overlap share a label."""
    groups: list[list[int]] = []
    room = _DIGIT * (2 * len(str(len(marks))) + 1) + 4
    for number, at in enumerate(marks, 1):
        if groups and x(at) - x(marks[groups[-1][0] - 1]) < room:
            groups[-1].append(number)
        else:
            groups.append([number])
    for at in dict.fromkeys(marks):
        yield f'<path data-edit="" d="M{x(at):.1f} {_TOP - 3}v{_HEIGHT + 3}" stroke="#59636e" stroke-dasharray="1 3"/>'
    for first, *more in groups:
        text = f"{first}\N{EN DASH}{more[-1]}" if more else str(first)
        yield f'<g fill="#1f2328" font-weight="bold">{svg_text(x(marks[first - 1]), _TOP - 11, text, "middle")}</g>'
