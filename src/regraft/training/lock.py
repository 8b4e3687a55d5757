"""The lock that edits share with the training loop."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from regraft.training.interrupts import SECONDS_BETWEEN_LOOKS, raise_held


class StateLock:
    """It is re-entrant, and an interrupt ends the wait for it. Take it through `EditorState.locked`."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._wanting: list[int] = []

    @property
    def depth(self) -> int:
        """How many times this thread holds it."""
        return self._wanting.count(threading.get_ident())

    @property
    def is_mine(self) -> bool:
        return self.depth > 0

    @contextmanager
    def held(self, after_others: bool) -> Iterator[None]:
        # Python's locks are not fair: a loop that lets go and takes it again would starve an edit.
        while after_others and self._wanting and not self.is_mine:
            raise_held()
            time.sleep(0.001)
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
