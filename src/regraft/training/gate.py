"""Whether a run may go on: freely, not at all, or for so many batches."""

import threading
from collections.abc import Callable


class Gate:
    """`tell` hears "training" or "paused", in the order in which they happen."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self.going = threading.Event()
        self.going.set()
        self._tell = tell
        self._owed: int | None = None
        self._lock = threading.RLock()

    @property
    def stepping(self) -> bool:
        return self._owed is not None

    def open(self, batches: int | None = None) -> None:
        with self._lock:
            self._owed = batches
            self._tell("training")
            self.going.set()

    def close(self) -> None:
        with self._lock:
            self.going.clear()
            self._owed = None
            self._tell("paused")

    def allow_one_more(self) -> bool:
        """False if it is wide open."""
        with self._lock:
            if self.going.is_set() and self._owed is None:
                return False
            self.open((self._owed or 0) + 1)
            return True

    def count_batch(self) -> None:
        with self._lock:
            if self._owed:
                self._owed -= 1

    def close_if_spent(self) -> bool:
        with self._lock:
            if spent := self._owed == 0:
                self.close()
            return spent
