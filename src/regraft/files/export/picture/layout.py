"""Placing boxes in rows, downward, with a lane for each wire that passes a row."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Point = tuple[float, float]

_ROW_GAP, _GAP = 26, 20
_LANE_PULL = 0.001  # A lane gives way to a box.


@dataclass(frozen=True)
class Layout(Generic[Key]):
    """`corners` are the boxes' top left. A wire is the points that it goes through, from a box's foot to a head."""

    width: float
    height: float
    corners: Mapping[Key, Point]
    wires: Sequence[Sequence[Point]]


@dataclass(eq=False)
class _Slot:
    """A box, or a lane. `x` is its middle."""

    width: float = 0
    height: float = 0
    feeds: list["_Slot"] = field(default_factory=list)
    x: float = 0
    top: float = 0
    bottom: float = 0

    @property
    def wish(self) -> float:
        boxes = [each for each in self.feeds if each.width]
        return fmean([each.x for each in boxes or self.feeds] or [0])


def arrange(sizes: Mapping[Key, Point], feeds: Mapping[Key, Sequence[Key]]) -> Layout[Key]:
    """`sizes` lists each box after those that feed it."""
    ranks = _ranks(sizes, feeds)
    rows: list[list[_Slot]] = [[] for _ in range(max(ranks.values()) + 1)]
    boxes: dict[Key, _Slot] = {}
    lanes: dict[Key, list[_Slot]] = {}
    paths = []
    for key, size in sizes.items():
        box = boxes[key] = _Slot(*size)
        lanes[key] = [box]
        rows[ranks[key]].append(box)
        for source in dict.fromkeys(feeds[key]):
            lane, length = lanes[source], ranks[key] - ranks[source]
            while len(lane) < length:
                lane.append(_Slot(feeds=[lane[-1]]))
                rows[ranks[source] + len(lane) - 1].append(lane[-1])
            box.feeds.append(lane[length - 1])
            paths.append((lane[:length], box))
    height = _place(rows)
    left = min(slot.x - slot.width / 2 for row in rows for slot in row)
    for row in rows:
        for slot in row:
            slot.x -= left
    width = max(slot.x + slot.width / 2 for row in rows for slot in row)
    corners = {key: (box.x - box.width / 2, box.top) for key, box in boxes.items()}
    return Layout(width, height, corners, [_wire(lane, box) for lane, box in paths])


def _ranks(sizes: Mapping[Key, Point], feeds: Mapping[Key, Sequence[Key]]) -> dict[Key, int]:
    ranks: dict[Key, int] = {}
    for key in sizes:
        ranks[key] = max((ranks[source] + 1 for source in feeds[key]), default=0)
    for key in sizes:  # An input waits until it is needed.
        if not feeds[key]:
            ranks[key] = min((ranks[user] - 1 for user in sizes if key in feeds[user]), default=0)
    return ranks


def _place(rows: list[list[_Slot]]) -> float:
    top = 0.0
    for row in rows:
        row.sort(key=lambda slot: (slot.wish, not slot.width))
        if len(row) > 1:  # What every path goes through stays on the middle line.
            _spread(row)
        bottom = top + max(slot.height for slot in row)
        for slot in row:
            slot.top, slot.bottom = top, bottom
        top = bottom + _ROW_GAP + min(4 * max(len(row) - 2, 0), 40)
    return rows[-1][0].bottom


def _spread(row: list[_Slot]) -> None:
    """As near to their wishes as they can be without touching: neighbours that would overlap move as one block."""
    offsets, edge = {}, 0.0
    for slot in row:
        offsets[slot] = edge + slot.width / 2
        edge += slot.width + _GAP

    def shift(block: list[_Slot]) -> float:
        pulls = [1 if slot.width else _LANE_PULL for slot in block]
        return fmean([slot.wish - offsets[slot] for slot in block], pulls)

    blocks: list[list[_Slot]] = []
    for slot in row:
        blocks.append([slot])
        while len(blocks) > 1 and shift(blocks[-2]) > shift(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    for block in blocks:
        moved = shift(block)
        for slot in block:
            slot.x = offsets[slot] + moved


def _wire(lane: list[_Slot], target: _Slot) -> list[Point]:
    source, *passed = lane
    points = [(source.x, source.top + source.height), (source.x, source.bottom)]
    points += [(slot.x, y) for slot in passed for y in (slot.top, slot.bottom)]
    # Several wires come in side by side, and in the order in which they arrive.
    arrivals = sorted(target.feeds, key=lambda slot: slot.x)
    step = min(40, target.width / len(arrivals))
    return [*points, (target.x + step * (arrivals.index(lane[-1]) - (len(arrivals) - 1) / 2), target.top)]
