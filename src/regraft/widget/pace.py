"""Keeping work for the page to a share of the training loop's time, and answers to it prompt."""

import gc
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_putting_off = threading.Lock()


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


@contextmanager
def full_collections_put_off() -> Iterator[None]:
    """With TensorFlow loaded, one takes a fifth of a second. It comes when the answer is on its way instead."""
    if not _putting_off.acquire(blocking=False):
        yield
        return
    thresholds = gc.get_threshold()
    try:
        gc.set_threshold(*thresholds[:2], 2**30)
        yield
        time.sleep(0.002)  # Lets the kernel's sending thread run.
    finally:
        gc.set_threshold(*thresholds)
        _putting_off.release()
