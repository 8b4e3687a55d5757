"""The graph as SVG: a box for each call of a layer, in rows, and a frame around each nested model."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from regraft.errors import counted
from regraft.files.export.graph_stages import stages_of
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph, Node
from regraft.graph.wiring import CallKey

Point = tuple[float, float]

_ROW_GAP, _GAP = 26, 20
_LANE_PULL = 0.001  # A lane gives way to a box.

_MARGIN, _PAD, _HEAD, _BOX_HEIGHT, _LEAST_WIDTH, _LONGEST_TEXT = 20, 14, 46, 42, 220, 70
_INK, _FAINT, _WIRE, _FRAME, _OTHER = "#1f2328", "#59636e", "#8c959f", "#8a6fd1", "#9a8570"
_COLOURS = {
    "^InputLayer$": "#7d8590",
    "LSTM|GRU|RNN|Bidirectional": "#0f9d9d",
    "Attention": "#b44fc4",
    "Conv": "#5a5fe0",
    "Dense|Embedding": "#1a82e2",
    "Norm": "#1e9e5a",
    "Pool": "#3f9bb5",
    "Activation|Relu|ReLU|ELU|Softmax": "#d6455d",
    "Dropout|Noise|Random": "#c79100",
    "^(Add|Subtract|Multiply|Average|Maximum|Minimum|Concatenate|Dot)$": "#e8710a",
}


class _Figure(NamedTuple):
    element: Element
    width: float
    height: float


@dataclass(frozen=True)
class _BoxLayout:
    """`corners` are the boxes' top left. A wire is the points that it goes through, from a box's foot to a head."""

    width: float
    height: float
    corners: Mapping[CallKey, Point]
    wires: Sequence[Sequence[Point]]


@dataclass(eq=False)
class _Box:
    """A box, or a lane. `x` is its middle."""

    width: float = 0
    height: float = 0
    feeds: list["_Box"] = field(default_factory=list)
    x: float = 0
    top: float = 0
    bottom: float = 0

    @property
    def preferred_x(self) -> float:
        boxes = [each for each in self.feeds if each.width]
        return fmean([each.x for each in boxes or self.feeds] or [0])


def svg_of(checked: CheckedGraph, params: int | None, most_boxes: float = math.inf) -> str:
    """It has no style sheet, script or link, so it looks the same in a browser, a slide and a paper.

    With `params` it has a heading. A model of more than `most_boxes` is folded, as far as its form allows.
    """
    name, figure = checked.graph.settings["name"], _graph(checked, checked.graph, "", most_boxes)
    lines, head = (["", ""], 0) if params is None else ([name, f"{params:,} params"], _HEAD)
    width = max(figure.width, _width(lines)) + 2 * _MARGIN
    height = figure.height + head + 2 * _MARGIN
    root = _element(None, "svg", xmlns="http://www.w3.org/2000/svg", width=width, height=height, role="img")
    root.attrib |= {"viewBox": f"0 0 {width:.0f} {height:.0f}", "font-family": "Helvetica, Arial, sans-serif"}
    SubElement(root, "title").text = printable(name)
    arrow = _element(SubElement(root, "defs"), "marker", id="arrow", orient="auto", refX=6, refY=3)
    arrow.attrib |= {"markerWidth": "6", "markerHeight": "6", "markerUnits": "userSpaceOnUse"}
    _element(arrow, "path", d="M0 0L6 3L0 6z", fill=_WIRE)
    _element(root, "rect", width=width, height=height, fill="white")
    if head:
        _label(root, lines, _MARGIN, _MARGIN - 6)
    _put(root, figure, ((width - figure.width) / 2, _MARGIN + head))
    indent(root)
    return tostring(root, encoding="unicode") + "\n"


def _graph(checked: CheckedGraph, graph: Graph, prefix: str, most_boxes: float) -> _Figure:
    stages = stages_of(checked, graph, most_boxes)
    nested = sum(len(stage) == 1 and graph.nodes[stage[0][0]].inner is not None for stage in stages)
    room = (most_boxes - len(stages)) / max(nested, 1)
    last_of = {source: stage[-1] for stage in stages for source in stage}
    figures, feeds = {}, {}
    for stage in stages:
        key = stage[-1]
        figures[key] = _stage(checked, graph, stage) if stage[1:] else _call(checked, graph, key, prefix, room)
        sources = (last_of[ref.source] for source in stage for ref in graph.call_at(source).refs)
        feeds[key] = [each for each in sources if each != key]
    layout = _arrange({source: (each.width, each.height) for source, each in figures.items()}, feeds)
    group = Element("g")
    wires = _element(group, "g", fill="none", stroke=_WIRE, stroke_width=1.5)
    for points in layout.wires:
        _element(wires, "path", d=_curve(points), marker_end="url(#arrow)")
    for source, figure in figures.items():
        _put(group, figure, layout.corners[source])
    return _Figure(group, layout.width, layout.height)


def _shapes(checked: CheckedGraph, graph: Graph, source: CallKey) -> str:
    return " ".join(str(spec.shape) for spec in checked.tensors[graph.nodes[source[0]].identity][source[1]])


def _stage(checked: CheckedGraph, graph: Graph, stage: Sequence[CallKey]) -> _Figure:
    """It has the colour of its largest layer."""
    nodes = [graph.nodes[name] for name in dict.fromkeys(name for name, _ in stage)]
    facts = [counted(len(nodes), "layer"), _shapes(checked, graph, stage[-1])]
    if weighted := [node for node in nodes if checked.params_of(node)]:
        facts.append(f"{sum(map(checked.params_of, weighted)):,} params")
    if frozen := sum(not node.trainable for node in weighted):
        facts.append("frozen" if frozen == len(weighted) else "partly frozen")
    lines = [f"{stage[0][0]} … {stage[-1][0]}", " · ".join(facts)]
    group, colour = Element("g"), _colour_of(max(nodes, key=checked.params_of))
    width = max(_LEAST_WIDTH, _width(lines) + 2 * _PAD)
    box = _element(group, "rect", width=width, height=_BOX_HEIGHT, rx=6, fill=colour, fill_opacity=0.1, stroke=colour)
    box.set("stroke-width", "2.5")
    _label(group, lines, _PAD, 0)
    return _Figure(group, width, _BOX_HEIGHT)


def _colour_of(node: Node) -> str:
    colour = next((colour for kind, colour in _COLOURS.items() if re.search(kind, node.class_name)), _OTHER)
    return _FRAME if node.inner else colour


def _call(checked: CheckedGraph, graph: Graph, source: CallKey, prefix: str, room: float) -> _Figure:
    """A nested model is open if its inside can be drawn in `room` boxes."""
    node = graph.nodes[source[0]]
    facts = [_shapes(checked, graph, source)]
    if params := checked.params_of(node):
        facts += [f"{params:,} params"] + ["frozen"] * (not node.trainable)
    facts += [f"call {source[1] + 1} of {len(node.calls)}"] * (len(node.calls) > 1)
    facts += ["output"] * any(ref.source == source for ref in graph.output_refs)
    activation = node.settings.get("activation")
    shown = f" {activation}" if isinstance(activation, str) and activation != "linear" else ""
    lines = [node.name, " · ".join([node.class_name + shown, *facts])]
    group = _element(None, "g", data_layer=printable(prefix + node.name))
    SubElement(group, "title").text = printable(prefix + node.name)
    width, height = max(_LEAST_WIDTH, _width(lines) + 2 * _PAD), float(_BOX_HEIGHT)
    if node.inner and source[1] == 0 and len(stages_of(checked, node.inner, room)) <= room:
        inner = _graph(checked, node.inner, f"{prefix}{node.name}/", room)
        width, height = max(width, inner.width + 2 * _PAD), inner.height + _HEAD + _PAD
        frame = _element(group, "rect", width=width, height=height, rx=8, fill=_FRAME, fill_opacity=0.06)
        frame.attrib |= {"stroke": _FRAME, "stroke-dasharray": "5 3"}
        _put(group, inner, ((width - inner.width) / 2, _HEAD))
    else:
        colour = _colour_of(node)
        _element(group, "rect", width=width, height=height, rx=6, fill=colour, fill_opacity=0.1, stroke=colour)
    _label(group, lines, _PAD, 0)
    return _Figure(group, width, height)


def _label(parent: Element, lines: Sequence[str], x: float, y: float) -> None:
    name, facts = map(_shown, lines)
    _element(parent, "text", x=x, y=y + 18, font_size=13, font_weight="bold", fill=_INK).text = name
    _element(parent, "text", x=x, y=y + 34, font_size=11, fill=_FAINT).text = facts


def _width(lines: Sequence[str]) -> float:
    """A generous guess, since the font is the viewer's."""

    def letters(line: str) -> float:
        wide = (unicodedata.east_asian_width(each) in "WF" or each in "mwMW" for each in line)
        return sum(1.7 if is_wide else 1.25 if each.isupper() else 1 for each, is_wide in zip(line, wide, strict=True))

    return round(max(7.6 * letters(_shown(lines[0])), 5.5 * letters(_shown(lines[1]))))


def _shown(text: str) -> str:
    return printable(text if len(text) <= 2 * _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…{text[-_LONGEST_TEXT:]}")


def printable(text: str) -> str:
    """XML has no way to write most control characters."""
    return "".join(each if each.isprintable() else "\ufffd" for each in text)


def _curve(points: Sequence[Point]) -> str:
    parts = [f"M{points[0][0]:.0f} {points[0][1]:.0f}"]
    for (x0, y0), (x, y) in pairwise(points):
        if abs(x - x0) >= 1:
            parts.append(f"C{x0:.0f} {y - 8:.0f} {x:.0f} {y0 + 2:.0f} {x:.0f} {y - 6:.0f}")
        if y > y0:
            parts.append(f"V{y:.0f}")
    return "".join(parts)


def _put(parent: Element, figure: _Figure, corner: Point) -> None:
    figure.element.set("transform", f"translate({corner[0]:.0f} {corner[1]:.0f})")
    parent.append(figure.element)


def _element(parent: Element | None, tag: str, **attributes: str | float) -> Element:
    written = {
        key.replace("_", "-"): value if isinstance(value, str) else f"{value:g}" for key, value in attributes.items()
    }
    return Element(tag, written) if parent is None else SubElement(parent, tag, written)


def _arrange(sizes: Mapping[CallKey, Point], feeds: Mapping[CallKey, Sequence[CallKey]]) -> _BoxLayout:
    """`sizes` lists each box after those that feed it."""
    ranks = _ranks(sizes, feeds)
    rows: list[list[_Box]] = [[] for _ in range(max(ranks.values()) + 1)]
    boxes: dict[CallKey, _Box] = {}
    lanes: dict[CallKey, list[_Box]] = {}
    paths = []
    for key, size in sizes.items():
        box = boxes[key] = _Box(*size)
        lanes[key] = [box]
        rows[ranks[key]].append(box)
        for source in dict.fromkeys(feeds[key]):
            lane, length = lanes[source], ranks[key] - ranks[source]
            while len(lane) < length:
                lane.append(_Box(feeds=[lane[-1]]))
                rows[ranks[source] + len(lane) - 1].append(lane[-1])
            box.feeds.append(lane[length - 1])
            paths.append((lane[:length], box))
    height = _place(rows)
    left = min(box.x - box.width / 2 for row in rows for box in row)
    for row in rows:
        for box in row:
            box.x -= left
    width = max(box.x + box.width / 2 for row in rows for box in row)
    corners = {key: (box.x - box.width / 2, box.top) for key, box in boxes.items()}
    return _BoxLayout(width, height, corners, [_wire(lane, box) for lane, box in paths])


def _ranks(sizes: Mapping[CallKey, Point], feeds: Mapping[CallKey, Sequence[CallKey]]) -> dict[CallKey, int]:
    ranks: dict[CallKey, int] = {}
    for key in sizes:
        ranks[key] = max((ranks[source] + 1 for source in feeds[key]), default=0)
    for key in sizes:  # An input waits until it is needed.
        if not feeds[key]:
            ranks[key] = min((ranks[user] - 1 for user in sizes if key in feeds[user]), default=0)
    return ranks


def _place(rows: list[list[_Box]]) -> float:
    top = 0.0
    for row in rows:
        row.sort(key=lambda box: (box.preferred_x, not box.width))
        if len(row) > 1:  # What every path goes through stays on the middle line.
            _spread(row)
        bottom = top + max(box.height for box in row)
        for box in row:
            box.top, box.bottom = top, bottom
        top = bottom + _ROW_GAP + min(4 * max(len(row) - 2, 0), 40)
    return rows[-1][0].bottom


def _spread(row: list[_Box]) -> None:
    """As near to their `preferred_x` as they fit: neighbours that would overlap move as one block."""
    offsets, edge = {}, 0.0
    for box in row:
        offsets[box] = edge + box.width / 2
        edge += box.width + _GAP

    def shift(block: list[_Box]) -> float:
        pulls = [1 if box.width else _LANE_PULL for box in block]
        return fmean([box.preferred_x - offsets[box] for box in block], pulls)

    blocks: list[list[_Box]] = []
    for box in row:
        blocks.append([box])
        while len(blocks) > 1 and shift(blocks[-2]) > shift(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    for block in blocks:
        moved = shift(block)
        for box in block:
            box.x = offsets[box] + moved


def _wire(lane: list[_Box], target: _Box) -> list[Point]:
    source, *passed = lane
    points = [(source.x, source.top + source.height), (source.x, source.bottom)]
    points += [(box.x, y) for box in passed for y in (box.top, box.bottom)]
    # Several wires come in side by side, and in the order in which they arrive.
    arrivals = sorted(target.feeds, key=lambda box: box.x)
    step = min(40, target.width / len(arrivals))
    return [*points, (target.x + step * (arrivals.index(lane[-1]) - (len(arrivals) - 1) / 2), target.top)]
