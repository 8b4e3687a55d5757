"""An estimate of the time to the end of a run. A batch here is a whole execution."""

import time
from collections import deque
from collections.abc import Collection

_OUTLIER = 5


class TimeLeft:
    """Times each batch from the end of the one before, so that callbacks and loading count."""

    def __init__(self) -> None:
        self._batches: deque[float] = deque(maxlen=40)
        self._epoch_ends: deque[float] = deque(maxlen=5)
        self._per_batch: float | None = None
        self._per_epoch_end = 0.0
        self._last: float | None = None
        self._validation_is_traced = False

    def skip(self) -> None:
        """The time until the next batch ends says nothing: training was paused."""
        self._last = None

    def restart(self) -> None:
        """Another model has another speed, and its first steps are traced. The old estimate serves until then."""
        self._batches.clear()
        self._epoch_ends.clear()
        self._last, self._validation_is_traced = None, False

    def batch_ended(self, first_of_epoch: bool) -> None:
        last, now = self._last, time.monotonic()
        self._last = now
        if last is None:
            return
        if not first_of_epoch:
            self._batches.append(now - last)
            self._per_batch = _usual(self._batches)
        elif self._validation_is_traced:
            self._epoch_ends.append(now - last)
            self._per_epoch_end = _usual(self._epoch_ends)
        self._validation_is_traced |= first_of_epoch

    def seconds_left(self, done: int, length: int | None, further_epochs: int) -> float | None:
        if length == 1 and self._epoch_ends:
            return further_epochs * self._per_epoch_end
        if length is None or self._per_batch is None:
            return None
        epoch = (length - 1) * self._per_batch + max(self._per_epoch_end, self._per_batch)
        return max(length - done, 0) * self._per_batch + further_epochs * epoch


def _usual(seconds: Collection[float]) -> float:
    """The mean, without the odd one that traced a smaller last batch, or waited for an edit."""
    limit = _OUTLIER * sorted(seconds)[(len(seconds) - 1) // 2]
    usual = [each for each in seconds if each <= limit]
    return sum(usual) / len(usual)
