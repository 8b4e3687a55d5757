"""Metrics per epoch, each loss per batch in a bounded number of points, and where the edits fell between them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

_MOST_POINTS = 400
_GUESSED_BATCHES_LEFT = 50


class LossesPerBatch:
    """A step mostly gives a loss's mean over all batches since its metrics were reset.

    Attributes:
        rows: How many those have had.
    """

    def __init__(self) -> None:
        self.rows = 0
        self._sums: dict[str, tuple[float, float]] = {}

    def of(self, losses: Mapping[str, float], counts: Mapping[str, float]) -> dict[str, float]:
        """Those of the latest batch. `counts` has what each mean is over, and any other loss is that batch's own."""
        own = {name: loss for name, loss in losses.items() if name not in counts}
        for name, count in counts.items():
            (counted, before), self._sums[name] = self._sums.get(name, (0, 0.0)), (count, losses[name] * count)
            if count > counted:
                own[name] = (losses[name] * count - before) / (count - counted)
        return {name: own[name] for name in losses if name in own}


class LossCurve:
    """Points in order of x. Neighbours merge into their mean, in bins of one width that doubles as needed.

    The first stays as it is: the chart judges by it whether a later loss blew up.
    """

    def __init__(self, bins: Iterable[tuple[float, float, int]] = (), width: float = 0.0) -> None:
        self._bins = list(bins)
        self.width = width

    def add(self, x: float, y: float, count: int = 1) -> None:
        bins, width = self._bins, self.width
        if len(bins) > 1 and width and math.ceil(bins[-1][0] / width) == math.ceil(x / width):
            last_x, last_y, last_count = bins[-1]
            share = count / (count + last_count)
            bins[-1] = (last_x + (x - last_x) * share, last_y + (y - last_y) * share, count + last_count)
            return
        bins.append((x, y, count))
        if len(bins) > _MOST_POINTS:
            wider = LossCurve(width=2 * width or 2 * (x - bins[0][0]) / _MOST_POINTS or 1.0)
            for each in bins:
                wider.add(*each)
            self._bins, self.width = wider._bins, wider.width

    def __iter__(self) -> Iterator[tuple[float, float, int]]:
        return iter(self._bins.copy())

    def copy(self) -> "LossCurve":
        return LossCurve(self._bins, self.width)


class EpochPass:
    """One pass through an epoch. After a pass that was stopped, the next one fills what is left of the epoch.

    Attributes:
        unplaced: Each loss by batch number, while the number of batches is not known.
    """

    def __init__(self, start: float, end: int, length: int | None, guess: int) -> None:
        self.length = length
        self.done = 0
        self.unplaced: dict[str, LossCurve] = {}
        self._start, self._end, self._guess = start, end, guess

    def x_of(self, batch: float) -> float:
        length = self.length or (max(self._guess, self.done + 1) if self._guess else self.done + _GUESSED_BATCHES_LEFT)
        return self._end if batch >= length else self._start + (self._end - self._start) * batch / length

    def place_in(self, curves: dict[str, LossCurve]) -> None:
        for name, unplaced in self.unplaced.copy().items():
            curve = curves.setdefault(name, LossCurve())
            for batch, loss, count in unplaced:
                curve.add(self.x_of(batch), loss, count)


_next_version = itertools.count(1).__next__  # For all histories, since a rewind puts one in the place of another.


class Mark(NamedTuple):
    """`at` is in fractional epochs, as in `History.batches`. An edit's has its `report`, as labels and their text."""

    epochs_before: int
    title: str
    at: float
    report: tuple[tuple[str, str], ...] = ()


class _Chart(NamedTuple):
    """`open_marks` are those in the open pass. Each comes with its batch, since the pass's length may be unknown."""

    curves: dict[str, LossCurve]
    marks: tuple[Mark, ...] = ()
    open_pass: EpochPass | None = None
    open_marks: tuple[tuple[Mark, int], ...] = ()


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
        curves: Mapping[str, LossCurve] | None = None,
        marks: Iterable[Mark] = (),
    ) -> None:
        self.epochs, self.reached, self.batches_done = epochs, reached, batches
        self.version = self.batch_version = _next_version()
        self._columns = dict(columns or {})
        self._chart = _Chart(dict(curves or {}), tuple(marks))
        self._last_length = 0

    def copy(self) -> "History":
        """As it would be if training stopped now."""
        open_pass = self._chart.open_pass
        reached = self.reached if open_pass is None else float(open_pass.x_of(open_pass.done))
        return History(self.columns(), self.epochs, reached, self.batches_done, self.curves(), self.marks)

    def begin_epoch(self, length: int | None) -> None:
        self.end_pass()
        self._chart = self._chart._replace(
            open_pass=EpochPass(self.reached, self.epochs + 1, length, self._last_length)
        )

    def add_batch(self, losses: Mapping[str, float], count: int = 1) -> None:
        """One point for that many batches."""
        if (open_pass := self._chart.open_pass) is not None:
            open_pass.done += count
            for name, loss in losses.items():
                if open_pass.length is None:
                    open_pass.unplaced.setdefault(name, LossCurve()).add(open_pass.done, loss, count)
                else:
                    self._chart.curves.setdefault(name, LossCurve()).add(open_pass.x_of(open_pass.done), loss, count)
        self.batches_done += count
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
            self._chart = _Chart(self.curves(), self.marks)
            self.reached = float(open_pass.x_of(open_pass.done))

    def mark(self, title: str, report: Iterable[tuple[str, str]] = ()) -> None:
        chart, new = self._chart, Mark(self.epochs, title, self.reached, tuple(report))
        if chart.open_pass is None:
            chart = chart._replace(marks=(*chart.marks, new))
        else:
            chart = chart._replace(open_marks=(*chart.open_marks, (new, chart.open_pass.done)))
        self._chart, self.version = chart, _next_version()

    def unmark(self, title: str) -> None:
        """Takes back the last mark, if it has this title."""
        if (marks := self.marks) and marks[-1].title == title:
            chart = self._chart
            self._chart = chart._replace(marks=chart.marks[: len(marks) - 1], open_marks=chart.open_marks[:-1])
            self.version = _next_version()

    @property
    def marks(self) -> tuple[Mark, ...]:
        _, marks, open_pass, open_marks = self._chart
        if open_pass is None:
            return marks
        return marks + tuple(mark._replace(at=float(open_pass.x_of(batch))) for mark, batch in open_marks)

    def columns(self) -> dict[str, list[float]]:
        epochs = self.epochs
        return {name: column[:epochs] for name, column in self._columns.copy().items() if epochs}

    def batches(self) -> dict[str, tuple[list[float], list[float]]]:
        """For each loss: fractional epochs, and its values. In an epoch of unknown length, x is a guess at first."""
        return {
            name: ([float(x) for x, _, _ in curve], [value for _, value, _ in curve])
            for name, curve in self.curves().items()
        }

    def curves(self) -> dict[str, LossCurve]:
        placed, _, open_pass, _ = self._chart
        curves = {name: curve.copy() for name, curve in placed.copy().items()}
        if open_pass is not None:
            open_pass.place_in(curves)
        return curves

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
