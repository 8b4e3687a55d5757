"""Metrics per epoch, the loss per batch, and where the edits fell between them."""

import math
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from regraft.training.curve import Lap, Means


class Mark(NamedTuple):
    """`at` is in fractional epochs, as in `History.batches`."""

    epochs_before: int
    title: str
    at: float


class History:
    """Safe to read while another thread trains.

    Attributes:
        version: Goes up with each change of the columns or the marks.
        batch_version: Goes up with each batch.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._columns: dict[str, list[float]] = {}
        self._curve = Means()
        self._lap: Lap | None = None
        self._reached = 0.0
        self._last_length = 0
        self._marks: list[Mark] = []
        self._batch_of_mark: dict[int, int] = {}
        self.epochs = 0
        self.version = 0
        self.batch_version = 0

    def begin_epoch(self, length: int | None) -> None:
        with self._lock:
            self._end_lap()
            self._lap = Lap(self._reached, self.epochs + 1, length, self._last_length)

    def add_batch(self, loss: float | None) -> None:
        with self._lock:
            if (lap := self._lap) is not None:
                lap.done += 1
                if loss is not None and lap.length is None:
                    lap.unplaced.add(lap.done, loss)
                elif loss is not None:
                    self._curve.add(lap.x_of(lap.done), loss)
            self.batch_version += 1

    def add(self, logs: Mapping[str, Any]) -> None:
        with self._lock:
            if (lap := self._lap) is not None and lap.done:
                lap.length, self._last_length = lap.length or lap.done, lap.done
            self._end_lap()
            for column in self._columns.values():
                column.append(math.nan)
            self.epochs += 1
            self._reached = float(self.epochs)
            self.amend(logs)

    def amend(self, logs: Mapping[str, Any]) -> None:
        """Sets values of the last epoch. Of several, such as a score per class, it records the mean."""
        with self._lock:
            for name, value in logs.items():
                if (array := np.asarray(value)).dtype.kind in "biuf":
                    self._columns.setdefault(name, [math.nan] * self.epochs)[-1] = float(array.mean())
            self.version += 1

    def abandon_epoch(self) -> None:
        with self._lock:
            self._end_lap()

    def mark(self, title: str) -> None:
        with self._lock:
            if self._lap is not None:
                self._batch_of_mark[len(self._marks)] = self._lap.done
            self._marks.append(Mark(self.epochs, title, self._reached))
            self.version += 1

    def unmark(self, title: str) -> None:
        """Takes back the last mark, if it has this title."""
        with self._lock:
            if self._marks and self._marks[-1].title == title:
                self._marks.pop()
                self._batch_of_mark.pop(len(self._marks), None)
                self.version += 1

    @property
    def marks(self) -> tuple[Mark, ...]:
        with self._lock:
            self._place_marks()
            return tuple(self._marks)

    def columns(self) -> dict[str, list[float]]:
        with self._lock:
            return {name: list(column) for name, column in self._columns.items()}

    def batches(self) -> tuple[list[float], list[float]]:
        """Fractional epochs, and the loss there. In an epoch of unknown length, x is a guess until it ends."""
        with self._lock:
            curve = self._curve.copy()
            if self._lap is not None:
                self._lap.place_in(curve)
        return [float(x) for x, _, _ in curve], [loss for _, loss, _ in curve]

    def _place_marks(self) -> None:
        for index, batch in self._batch_of_mark.items():
            assert self._lap is not None
            self._marks[index] = self._marks[index]._replace(at=float(self._lap.x_of(batch)))

    def _end_lap(self) -> None:
        if (lap := self._lap) is not None:
            lap.place_in(self._curve)
            self._place_marks()
            self._reached, self._lap, self._batch_of_mark = float(lap.x_of(lap.done)), None, {}
