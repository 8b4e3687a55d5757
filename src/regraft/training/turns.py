"""Taking turns with the training loop."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    """One re-entrant lock for model, weights and optimizer. The loop takes it per batch, and lets others go first."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._wanting: list[int] = []

    @property
    def mine(self) -> bool:
        """Whether this thread is in a turn."""
        return threading.get_ident() in self._wanting

    @contextmanager
    def take(self) -> Iterator[None]:
        me = threading.get_ident()
        self._wanting.append(me)
        try:
            with self._lock:
                yield
        finally:
            self._wanting.remove(me)

    @contextmanager
    def take_last(self) -> Iterator[None]:
        # Python's locks are not fair: a loop that lets go and grabs again would starve an edit.
        while self._wanting and not self.mine:
            time.sleep(0.001)
        with self.take():
            yield
