"""Channel maps: for each entry of an axis after an edit, the entry that it was before.

Every channel gets a 64-bit label that says where it comes from, and equal labels are matched. So a map needs no
knowledge of the edit, and holds across any rewiring.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from regraft.channels.axes import Fixed, Joined, KernelAxis, Layout, Units, size_of, units_in
from regraft.channels.channel_layout import ChannelLayout
from regraft.channels.rule_context import Axis, Reads, layout_of

Choices = Mapping[tuple[Units, int], Any]
"""The channels that a narrowing keeps, by the root of the narrowed units and their old size."""


@dataclass(frozen=True, eq=False)
class AxisMap:
    """`index` has -1 for a new entry, and is None if nothing moves."""

    index: Any | None
    old_size: int
    reads: bool = False

    @cached_property
    def matches(self) -> int:
        return self.old_size if self.index is None else int(np.count_nonzero(self.index >= 0))

    @property
    def loses(self) -> bool:
        return self.matches < self.old_size

    @property
    def is_foreign(self) -> bool:
        """Whether the axis now has wholly other channels."""
        return self.index is not None and not self.matches

    @property
    def only_grows(self) -> bool:
        """Whether the old entries keep their places, and the new ones come after them."""
        index, size = self.entries(), self.old_size
        return len(index) > size == self.matches and bool(np.array_equal(index[:size], np.arange(size)))

    def entries(self) -> Any:
        return np.arange(self.old_size) if self.index is None else self.index


class ChannelMaps:
    """The maps of one edit.

    Args:
        heirs: The layer whose units a replacement takes over, by identity.
        foreign: Layers whose units are unrelated to the old ones if their number has changed.
    """

    def __init__(
        self, old: ChannelLayout, new: ChannelLayout, predecessors: Mapping[int, int], unrelated: Collection[int]
    ) -> None:
        self.old, self.new = old, new
        self._predecessors, self._unrelated = predecessors, unrelated
        self._passing: dict[Units, Layout] = {}
        self._choices: Choices = {}
        self._reordered: dict[Units, Any] = {}
        self._labels: dict[Layout, Any] = {}

    def pass_on(self, units: Layout, channels: Layout) -> None:
        """The first of a new layer's `units` are the `channels` of its input."""
        if isinstance(units, Units):
            self._passing[units] = channels
            self._labels.clear()

    def reorder(self, units: Units, index: Any) -> None:
        """Each of these units is the old one at that place of `index`, or new where that is -1."""
        self._reordered[units] = index
        self._labels.clear()

    def choose(self, choices: Choices) -> None:
        self._choices = choices
        self._labels.clear()

    def narrowed(self) -> dict[tuple[Units, int], Units]:
        """Where there is a choice of channels to keep: the keys of `Choices`, each with the old root."""
        found = {}
        old = self.old.by_step
        changed = (each for key, each in self.new.by_step.items() if old.get(key) is not each)
        for units in {units.key: units for each in changed for units in each.units}.values():
            if (was := self._before(units)) is not None and units.size < was.size:
                root, old_root = self.new.ties.resolve(units), self.old.ties.resolve(was)
                if isinstance(root, Units) and isinstance(old_root, Units) and root not in self.new.ordered:
                    found[root, was.size] = old_root
        return found

    def between(self, old: Axis, new: Axis) -> AxisMap:
        if isinstance(old, KernelAxis) and isinstance(new, KernelAxis):
            return AxisMap(None if old.size == new.size else new.index_in(old), old.size, reads=True)
        assert not isinstance(old, KernelAxis) and not isinstance(new, KernelAxis)
        then, now, reads = layout_of(old), layout_of(new), isinstance(new, Reads)
        stays = not self._reordered or self._reordered.keys().isdisjoint(units_in(now))
        if stays and then == now and self.old.ties.resolve(then) == self.new.ties.resolve(now):
            return AxisMap(None, size_of(then), reads)
        root, kept = self.old.ties.resolve(then), self._kept_whole(now)
        if (
            stays and kept is not None and isinstance(root, Units) and not (root.minor or kept.minor)
        ):  # No labels are needed.
            return AxisMap(None if kept == root else np.full(kept.size, -1), size_of(then), reads)
        before, after = self._old_labels(root), self._new_labels(now)
        return AxisMap(None if np.array_equal(before, after) else _matched(before, after), size_of(then), reads)

    def repeats_channels(self, new: Layout) -> bool:
        """Whether two entries have one label, as when both sides of an Add are concatenated."""
        labels = self._new_labels(new)
        return len(np.unique(labels)) < len(labels)

    def _before(self, units: Units) -> Units | None:
        was = self.old.units.get((self._predecessors.get(units.owner, units.owner), units.name))
        return None if was is None or (units.owner in self._unrelated and was.size != units.size) else was

    def _kept_whole(self, layout: Layout) -> Units | None:
        """The old units whose labels a new axis has, if it has all of them and no others."""
        if not isinstance(layout, Units) or layout in self._passing or self.new.ties.resolve(layout) is not layout:
            return None
        was = self._before(layout)
        root = self.old.ties.resolve(was) if was is not None and was.size == layout.size > 0 else None
        return root if isinstance(root, Units) else None

    def _old_labels(self, layout: Layout) -> Any:
        if isinstance(layout, Units | Fixed):
            return _own_labels(layout, "old")
        return _combined(layout, [self._old_labels(part) for part in layout.parts])

    def _new_labels(self, layout: Layout) -> Any:
        if layout not in self._labels:
            if isinstance(layout, Fixed):
                self._labels[layout] = _own_labels(layout, "old")
            elif isinstance(layout, Units):
                self._labels[layout] = self._inherited(layout)
            else:
                self._labels[layout] = _combined(layout, [self._new_labels(part) for part in layout.parts])
        return self._labels[layout]

    def _inherited(self, units: Units) -> Any:
        root = self.new.ties.resolve(units)
        labels = _own_labels(units, "new")
        if units in self._passing:
            kept = self._new_labels(self._passing[units])
        elif not isinstance(root, Units) and all(map(self._before, units_in(root))):
            kept = self._new_labels(root)
        elif (was := self._before(units) or self._known_by_root.get(root)) is not None:
            kept = self._old_labels(self.old.ties.resolve(was))
            if (index := self._reordered.get(units)) is not None:
                return np.where(index >= 0, kept[np.maximum(index, 0)], labels)
            if units.size < was.size and isinstance(root, Units) and (root, was.size) in self._choices:
                kept = kept[self._choices[root, was.size]]
        else:
            return labels
        labels[: len(kept)] = kept[: units.size]
        return labels

    @cached_property
    def _known_by_root(self) -> dict[Layout, Units]:
        """A new layer that is tied to old ones gives their channels."""
        pairs = ((units, self._before(units)) for units in reversed(self.new.units.values()))
        return {self.new.ties.resolve(units): was for units, was in pairs if was is not None}


def _own_labels(layout: Units | Fixed, side: str) -> Any:
    seed = hash((side, layout.key if isinstance(layout, Units) else layout.size)) % 2**63
    labels = (np.arange(size_of(layout) or 1, dtype=np.uint64) + np.uint64(seed)) * np.uint64(0x9E3779B97F4A7C15)
    labels = (labels ^ (labels >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    if (isinstance(layout, Units) and layout.minor) or layout == Fixed(1):
        labels[0] = 0
    return labels


def _combined(layout: Layout, parts: list[Any]) -> Any:
    if isinstance(layout, Joined):
        return np.concatenate(parts)
    labels = parts[0]
    for part in parts[1:]:
        labels = (labels[:, None] + part).ravel()
    return labels


def _matched(before: Any, after: Any) -> Any:
    """The nth entry with some label goes to the nth that had it."""
    old_order, new_order = np.argsort(before, kind="stable"), np.argsort(after, kind="stable")
    old, new = before[old_order], after[new_order]
    places = np.searchsorted(old, new) + np.arange(len(new)) - np.searchsorted(new, new)
    inside = np.minimum(places, len(old) - 1)
    index = np.empty(len(new), dtype=np.int64)
    index[new_order] = np.where((places < len(old)) & (old[inside] == new), old_order[inside], -1)
    return index
