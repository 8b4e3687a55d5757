"""The loss of each batch, over fractional epochs, in a bounded number of points."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from regraft.data.sources import Batch, rows_in

_MOST_POINTS = 400
_GUESSED_BATCHES_LEFT = 50


class OwnLoss:
    """The loss of one batch. Keras gives the mean over all rows since its metrics were reset."""

    def __init__(self) -> None:
        self._rows, self._total = 0, 0.0

    def of(self, batch: Batch, mean: float | None) -> float | None:
        if mean is None:
            return None
        rows, before = len(batch.x) if isinstance(batch.x, np.ndarray) else rows_in(batch), self._total
        self._rows += rows
        self._total = mean * self._rows
        return (self._total - before) / rows if rows else None


class Means:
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
            wider = Means(width=2 * width or 2 * (x - bins[0][0]) / _MOST_POINTS or 1.0)
            for each in bins:
                wider.add(*each)
            self._bins, self.width = wider._bins, wider.width

    def __iter__(self) -> Iterator[tuple[float, float, int]]:
        return iter(self._bins.copy())

    def copy(self) -> "Means":
        return Means(self._bins, self.width)


class EpochPass:
    """One pass through an epoch. After a pass that was stopped, the next one fills what is left of the epoch.

    Attributes:
        unplaced: Losses by batch number, while the number of batches is not known.
    """

    def __init__(self, start: float, end: int, length: int | None, guess: int) -> None:
        self.length = length
        self.done = 0
        self.unplaced = Means()
        self._start, self._end, self._guess = start, end, guess

    def x_of(self, batch: float) -> float:
        length = self.length or (max(self._guess, self.done + 1) if self._guess else self.done + _GUESSED_BATCHES_LEFT)
        return self._end if batch >= length else self._start + (self._end - self._start) * batch / length

    def place_in(self, curve: Means) -> None:
        for batch, loss, count in self.unplaced:
            curve.add(self.x_of(batch), loss, count)
