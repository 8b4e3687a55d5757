"""What an editor knows of callbacks from its earlier runs."""

import math
import weakref
from typing import Any, NamedTuple


class BackedUp(NamedTuple):
    """What an editor knows of a folder that it has backed up into. `epochs` is None once that run has ended."""

    architecture: int
    epochs: range | None


class CallbackNotes:
    """Backups, logs and best scores outlast a run, and an edit may outdate them.

    Attributes:
        loggers: The CSVLoggers that have written, with their columns.
    """

    def __init__(self) -> None:
        self.backups: dict[str, BackedUp] = {}
        self.loggers: weakref.WeakKeyDictionary[Any, list[str] | None] = weakref.WeakKeyDictionary()
        self._best: weakref.WeakKeyDictionary[Any, tuple[Any, int]] = weakref.WeakKeyDictionary()

    def note_best(self, callback: Any, architecture: int) -> None:
        best = callback.best
        if best is not None and math.isfinite(best) and self._best.get(callback, (None,))[0] != best:
            self._best[callback] = (best, architecture)

    def best_predates(self, callback: Any, architecture: int) -> bool:
        if callback.params is not None:
            self.note_best(callback, 0)  # It has run before, and if not here, then on the model that the editor opened.
        best, seen_at = self._best.get(callback, (None, architecture))
        return bool(seen_at != architecture and callback.best == best)
