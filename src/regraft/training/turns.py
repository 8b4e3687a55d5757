"""Taking turns with the training loop."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from regraft.training.interrupts import SECONDS_BETWEEN_LOOKS, raise_held, uninterrupted


class Turns:
    """One re-entrant lock for model, weights and optimizer. The loop takes it per batch, and lets others go first.

    An interrupt ends the wait for a turn. Within a turn it is held.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._wanting: list[int] = []

    @property
    def mine(self) -> bool:
        """Whether this thread is in a turn."""
        return threading.get_ident() in self._wanting

    @contextmanager
    def take(self) -> Iterator[None]:
        with uninterrupted():
            self._wanting.append(me := threading.get_ident())
            try:
                while not self._lock.acquire(timeout=SECONDS_BETWEEN_LOOKS):
                    raise_held()
                try:
                    yield
                finally:
                    self._lock.release()
            finally:
                self._wanting.remove(me)

    @contextmanager
    def take_last(self) -> Iterator[None]:
        # Python's locks are not fair: a loop that lets go and grabs again would starve an edit.
        while self._wanting and not self.mine:
            time.sleep(0.001)
        with self.take():
            yield
