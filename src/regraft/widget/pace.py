"""Keeping work for the page to a share of the training loop's time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Pace:
    def __init__(self, share: float, shortest_wait: float = 0.0) -> None:
        self._share, self._shortest_wait = share, shortest_wait
        self._due = 0.0
        self._last_cost = 0.0

    @property
    def wait(self) -> float:
        """Seconds until the work may be done again."""
        return max(0.0, self._due - time.monotonic())

    @contextmanager
    def spending(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            end = time.monotonic()
            # The lesser of the last two, since the first time after an edit says little of the next.
            cost, self._last_cost = min(self._last_cost, end - start), end - start
            self._due = end + max(self._shortest_wait, cost / self._share)
