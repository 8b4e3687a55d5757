"""Keeping work for the page to a share of the training loop's time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_SHORTEST_WAIT = 0.1


class Pace:
    def __init__(self, share: float) -> None:
        self._share = share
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
            self._due = end + max(_SHORTEST_WAIT, cost / self._share)
