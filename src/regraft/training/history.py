"""Metrics per epoch, the loss per batch, and where the edits fell between them."""

import itertools
import math
import threading
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from regraft.training.curve import Lap, Means

_next_version = itertools.count(1).__next__  # For all histories, since a rewind puts one in the place of another.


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
        batches_done: How many batches have been trained.
        reached: Where the last epoch ended or was stopped, in fractional epochs.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._columns: dict[str, list[float]] = {}
        self._curve = Means()
        self._lap: Lap | None = None
        self.reached = 0.0
        self._last_length = 0
        self._marks: list[Mark] = []
        self._batch_of_mark: dict[int, int] = {}
        self.epochs = 0
        self.batches_done = 0
        self.version = self.batch_version = _next_version()

    @staticmethod
    def of(
        columns: Mapping[str, list[float]],
        epochs: int,
        reached: float,
        batches: int,
        curve: Means,
        marks: Iterable[Mark],
    ) -> "History":
        history = History()
        history._columns, history._curve, history._marks = dict(columns), curve, list(marks)
        history.epochs, history.reached, history.batches_done = epochs, reached, batches
        return history

    def copy(self) -> "History":
        """As it would be if training stopped now."""
        with self._lock:
            reached = self.reached if self._lap is None else float(self._lap.x_of(self._lap.done))
            return History.of(self.columns(), self.epochs, reached, self.batches_done, self.curve(), self.marks)

    def begin_epoch(self, length: int | None) -> None:
        with self._lock:
            self._end_lap()
            self._lap = Lap(self.reached, self.epochs + 1, length, self._last_length)

    def add_batch(self, loss: float | None) -> None:
        with self._lock:
            if (lap := self._lap) is not None:
                lap.done += 1
                if loss is not None and lap.length is None:
                    lap.unplaced.add(lap.done, loss)
                elif loss is not None:
                    self._curve.add(lap.x_of(lap.done), loss)
            self.batches_done += 1
            self.batch_version = _next_version()

    def add(self, logs: Mapping[str, Any]) -> None:
        with self._lock:
            if (lap := self._lap) is not None and lap.done:
                lap.length, self._last_length = lap.length or lap.done, lap.done
            self._end_lap()
            for column in self._columns.values():
                column.append(math.nan)
            self.epochs += 1
            self.reached = float(self.epochs)
            self.amend(logs)

    def amend(self, logs: Mapping[str, Any]) -> None:
        """Sets values of the last epoch. Of several, such as a score per class, it records the mean."""
        with self._lock:
            for name, value in logs.items():
                if (array := np.asarray(value)).dtype.kind in "biuf":
                    self._columns.setdefault(name, [math.nan] * self.epochs)[-1] = float(array.mean())
            self.version = _next_version()

    def abandon_epoch(self) -> None:
        with self._lock:
            self._end_lap()

    def mark(self, title: str) -> None:
        with self._lock:
            if self._lap is not None:
                self._batch_of_mark[len(self._marks)] = self._lap.done
            self._marks.append(Mark(self.epochs, title, self.reached))
            self.version = _next_version()

    def unmark(self, title: str) -> None:
        """Takes back the last mark, if it has this title."""
        with self._lock:
            if self._marks and self._marks[-1].title == title:
                self._marks.pop()
                self._batch_of_mark.pop(len(self._marks), None)
                self.version = _next_version()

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
        curve = self.curve()
        return [float(x) for x, _, _ in curve], [loss for _, loss, _ in curve]

    def curve(self) -> Means:
        with self._lock:
            curve = self._curve.copy()
            if self._lap is not None:
                self._lap.place_in(curve)
        return curve

    def _place_marks(self) -> None:
        for index, batch in self._batch_of_mark.items():
            assert self._lap is not None
            self._marks[index] = self._marks[index]._replace(at=float(self._lap.x_of(batch)))

    def _end_lap(self) -> None:
        if (lap := self._lap) is not None:
            lap.place_in(self._curve)
            self._place_marks()
            self.reached, self._lap, self._batch_of_mark = float(lap.x_of(lap.done)), None, {}
