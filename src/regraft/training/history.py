"""Metrics per epoch, the loss per batch, and where the edits fell between them."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from regraft.training.curve import EpochPass, Means

_next_version = itertools.count(1).__next__  # For all histories, since a rewind puts one in the place of another.


class Mark(NamedTuple):
    """`at` is in fractional epochs, as in `History.batches`."""

    epochs_before: int
    title: str
    at: float


class _Chart(NamedTuple):
    """Each mark comes with its batch while the pass that it is in goes on, since the pass's length may be unknown."""

    curve: Means
    marks: tuple[tuple[Mark, int | None], ...] = ()
    open_pass: EpochPass | None = None


class History:
    """It is written under the editor's lock. Reading needs none, since what belongs together is replaced at once.

    Attributes:
        version: Goes up with each change of the columns or the marks.
        batch_version: Goes up with each batch.
        batches_done: How many batches have been trained.
        reached: Where the last epoch ended or was stopped, in fractional epochs.
    """

    def __init__(
        self,
        columns: Mapping[str, list[float]] | None = None,
        epochs: int = 0,
        reached: float = 0.0,
        batches: int = 0,
        curve: Means | None = None,
        marks: Iterable[Mark] = (),
    ) -> None:
        self.epochs, self.reached, self.batches_done = epochs, reached, batches
        self.version = self.batch_version = _next_version()
        self._columns = dict(columns or {})
        self._chart = _Chart(curve or Means(), tuple((mark, None) for mark in marks))
        self._last_length = 0

    def copy(self) -> "History":
        """As it would be if training stopped now."""
        open_pass = self._chart.open_pass
        reached = self.reached if open_pass is None else float(open_pass.x_of(open_pass.done))
        return History(self.columns(), self.epochs, reached, self.batches_done, self.curve(), self.marks)

    def begin_epoch(self, length: int | None) -> None:
        self.end_pass()
        self._chart = self._chart._replace(
            open_pass=EpochPass(self.reached, self.epochs + 1, length, self._last_length)
        )

    def add_batch(self, loss: float | None) -> None:
        if (open_pass := self._chart.open_pass) is not None:
            open_pass.done += 1
            if loss is not None and open_pass.length is None:
                open_pass.unplaced.add(open_pass.done, loss)
            elif loss is not None:
                self._chart.curve.add(open_pass.x_of(open_pass.done), loss)
        self.batches_done += 1
        self.batch_version = _next_version()

    def add(self, logs: Mapping[str, Any]) -> None:
        if (open_pass := self._chart.open_pass) is not None and open_pass.done:
            open_pass.length, self._last_length = open_pass.length or open_pass.done, open_pass.done
        self.end_pass()
        for column in self._columns.values():
            column.append(math.nan)
        self._set_last(logs, self.epochs + 1)
        self.epochs += 1  # Only now do readers see the new values.
        self.reached, self.version = float(self.epochs), _next_version()

    def amend(self, logs: Mapping[str, Any]) -> None:
        """Sets values of the last epoch."""
        self._set_last(logs, self.epochs)
        self.version = _next_version()

    def end_pass(self) -> None:
        if (open_pass := self._chart.open_pass) is not None:
            self._chart = _Chart(self.curve(), tuple((mark, None) for mark in self.marks))
            self.reached = float(open_pass.x_of(open_pass.done))

    def mark(self, title: str) -> None:
        chart = self._chart
        new = Mark(self.epochs, title, self.reached), chart.open_pass.done if chart.open_pass else None
        self._chart, self.version = chart._replace(marks=(*chart.marks, new)), _next_version()

    def unmark(self, title: str) -> None:
        """Takes back the last mark, if it has this title."""
        if (marks := self._chart.marks) and marks[-1][0].title == title:
            self._chart, self.version = self._chart._replace(marks=marks[:-1]), _next_version()

    @property
    def marks(self) -> tuple[Mark, ...]:
        _, marks, open_pass = self._chart
        return tuple(
            mark if batch is None or open_pass is None else mark._replace(at=float(open_pass.x_of(batch)))
            for mark, batch in marks
        )

    def columns(self) -> dict[str, list[float]]:
        epochs = self.epochs
        return {name: column[:epochs] for name, column in self._columns.copy().items() if epochs}

    def batches(self) -> tuple[list[float], list[float]]:
        """Fractional epochs, and the loss there. In an epoch of unknown length, x is a guess until it ends."""
        curve = self.curve()
        return [float(x) for x, _, _ in curve], [loss for _, loss, _ in curve]

    def curve(self) -> Means:
        placed, _, open_pass = self._chart
        curve = placed.copy()
        if open_pass is not None:
            open_pass.place_in(curve)
        return curve

    def _set_last(self, logs: Mapping[str, Any], epochs: int) -> None:
        """Of several values, such as a score per class, it records the mean."""
        for name, value in logs.items():
            if (array := np.asarray(value)).dtype.kind in "biuf":
                if name not in self._columns:
                    self._columns[name] = [math.nan] * epochs
                self._columns[name][-1] = float(array.mean())


class _SettingChange(NamedTuple):
    title: str
    batch_version: int
    epochs: int
    step: int


class SettingMarks:
    """One mark for a dragged slider, and none for what a custom loop sets as it goes."""

    def __init__(self) -> None:
        self._latest: dict[str, _SettingChange] = {}

    def changed(self, history: History, setting: str, value: object, step: int) -> None:
        """`step` is the optimizer's count, which alone shows a custom loop's batches."""
        new = _SettingChange(f"{setting} {value}", history.batch_version, history.epochs, step)
        old, self._latest[setting] = self._latest.get(setting), new
        if old is not None and old.batch_version == new.batch_version and new.epochs - old.epochs <= 1:
            if new.step > old.step or new.epochs == old.epochs:
                history.unmark(old.title)
            if new.step > old.step:
                return
        if history.epochs or history.batches_done:
            history.mark(new.title)
