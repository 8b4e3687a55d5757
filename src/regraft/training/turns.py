"""Taking turns with the training loop, and holding back an interrupt until it does no harm."""

import signal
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


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A first interrupt is raised when the block ends. A second is raised at once."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    interrupted = False

    def hold(*_: object) -> None:
        nonlocal interrupted
        if interrupted:
            raise KeyboardInterrupt
        interrupted = True

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupted:
        raise KeyboardInterrupt
