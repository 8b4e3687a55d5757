"""Checkpoints as the page draws them, and which of them are overlaid on the chart."""

import json
import math
from collections.abc import Sequence
from typing import Any

from regraft.errors import EditError
from regraft.training.checkpoints import Checkpoint
from regraft.versions.comparison import Comparison
from regraft.widget.graph_view import setting_for_page
from regraft.widget.messages import CheckpointView, ComparisonView, JsonText, OverlayView
from regraft.widget.snapshots import columns_of, rounded

_MOST_OVERLAYS = 6
"""`js/src/overlays.ts` has a look for each."""


class Overlays:
    """`slots` holds names. One keeps its slot, and so its look, while others come and go."""

    def __init__(self) -> None:
        self.slots: tuple[str | None, ...] = (None,) * _MOST_OVERLAYS

    def choose(self, name: str, shown: bool, checkpoints: Sequence[Checkpoint]) -> None:
        self.keep_to(checkpoints)
        if shown == (name in self.slots):
            return
        if shown and all(each.name != name for each in checkpoints):
            raise EditError(f'Cannot overlay "{name}": there is no such checkpoint.')
        if shown and None not in self.slots:
            raise EditError(f'Cannot overlay "{name}": the chart takes {_MOST_OVERLAYS} checkpoints. Untick one first.')
        slot = self.slots.index(None if shown else name)
        self.slots = (*self.slots[:slot], name if shown else None, *self.slots[slot + 1 :])

    def keep_to(self, checkpoints: Sequence[Checkpoint]) -> None:
        names = {each.name for each in checkpoints}
        if not names.issuperset(filter(None, self.slots)):
            self.slots = tuple(name if name in names else None for name in self.slots)

    def curves(self, checkpoints: Sequence[Checkpoint]) -> JsonText[list[OverlayView]]:
        slots = self.slots
        overlays: list[OverlayView] = [
            {"title": each.title, "slot": slots.index(each.name), **columns_of(each.history)}
            for each in checkpoints
            if each.name in slots
        ]
        return JsonText.of(overlays)


def checkpoint_of(checkpoint: Checkpoint) -> CheckpointView:
    history = checkpoint.history
    last = {name: rounded(column[-1]) for name, column in history.columns().items() if column}
    known = [(name, value) for name, value in last.items() if value is not None and name != "learning_rate"]
    return {
        "name": checkpoint.name,
        "title": checkpoint.title,
        "automatic": checkpoint.automatic,
        "on_host": checkpoint.on_host,
        "params": checkpoint.params,
        "epoch": round(history.reached, 2),
        "metric": min(known, key=lambda metric: _rank(metric[0]), default=None),
        "changed_since": history.reached > history.epochs or any(mark.at >= history.epochs for mark in history.marks),
    }


def comparison_of(comparison: Comparison) -> ComparisonView:
    changed = [
        (path, setting, _setting(first), _setting(second))
        for path, settings in comparison.changed.items()
        for setting, (first, second) in settings.items()
    ]
    return {
        "names": comparison.names,
        "epochs": comparison.epochs,
        "params": comparison.params,
        "metrics": [(name, rounded(first), rounded(second)) for name, (first, second) in comparison.metrics.items()],
        "added": list(comparison.added),
        "removed": list(comparison.removed),
        "renamed": list(comparison.renamed.items()),
        "changed": changed,
        "moved": [(path, _distance(distance)) for path, distance in comparison.moved.items()],
        "notes": list(comparison.notes),
    }


def _setting(value: Any) -> Any:
    return setting_for_page(json.loads(json.dumps(value), parse_constant=str))  # JSON has no infinity.


def _distance(distance: float | None) -> float | str:
    if distance is None:
        return "other shapes"
    return distance if math.isfinite(distance) else "no finite ratio"


def _rank(metric: str) -> tuple[bool, bool, bool]:
    """What says most of a model: validation before training, and a score before a loss."""
    return not metric.startswith("val_"), metric.endswith("loss"), metric.removeprefix("val_") != "loss"
