"""The lock that edits share with the training loop, and holding back an interrupt until it does no harm."""

import math
import signal
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Protocol

# Interrupts: holding one back until it does no harm, and hearing one that comes while no cell runs.
#
# Python raises an interrupt between any two instructions of the main thread, even those that give back a lock or leave
# one of Keras' scopes. So it is held, and raised where that is safe. Only Python's own handler is replaced, which
# Windows has too. On other threads, and where the program has a handler of its own, nothing is held.


SECONDS_BETWEEN_LOOKS = 0.05
"""The longest wait for a lock or an event. On Windows, an interrupt does not end a wait."""


class Interruptible(Protocol):
    def interrupt(self) -> None: ...


_listeners: weakref.WeakSet[Interruptible] = weakref.WeakSet()


def hear_idle_interrupts(listener: Interruptible) -> None:
    """An idle kernel ignores interrupts, and it is idle while the Train button trains. Call this from a cell."""
    _listeners.add(listener)
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    kernel = getattr(shell, "kernel", None)
    # ipykernel puts this handler back when the cell ends.
    if kernel is not None and getattr(kernel, "saved_sigint_handler", None) is signal.SIG_IGN:
        kernel.saved_sigint_handler = interrupt_runs


def interrupt_runs(*_: object) -> None:
    for listener in list(_listeners):
        listener.interrupt()


def uninterrupted() -> AbstractContextManager[None]:
    """A first interrupt waits for `raise_held`, or for the outermost block to end. A second is raised at once."""
    return _holding(1)


def indivisible() -> AbstractContextManager[None]:
    """For short work that must not be left half done. All interrupts wait, and `raise_held` does nothing."""
    return _holding(math.inf)


def interruptible() -> AbstractContextManager[None]:
    """For the user's own code within such a block."""
    return _holding(0)


def raise_held() -> None:
    """Call this where the work can be given up with no harm."""
    if isinstance(hold := _handler(), _Hold) and hold.patience < math.inf:
        hold.release()


class _Hold:
    """A handler that raises only when it has had more interrupts than its `patience`."""

    def __init__(self) -> None:
        self.patience = 0.0
        self._held = 0

    def __call__(self, *_: object) -> None:
        self._held += 1
        if self._held > self.patience:
            self.release()

    def release(self) -> None:
        if self._held:
            self._held = 0
            raise KeyboardInterrupt

    @contextmanager
    def with_patience(self, patience: float) -> Iterator[None]:
        outer = self.patience
        try:
            self.patience = patience and max(outer, patience)
            if not patience:
                self.release()
            yield
        finally:
            self.patience = outer
            if not outer:
                self.release()


@contextmanager
def _holding(patience: float) -> Iterator[None]:
    handler = _handler()
    if isinstance(handler, _Hold):
        with handler.with_patience(patience):
            yield
    elif handler is signal.default_int_handler and patience:
        hold = _Hold()
        with hold.with_patience(patience), _as_handler(hold):
            yield
    else:
        yield


@contextmanager
def _as_handler(hold: _Hold) -> Iterator[None]:
    with suppress(ValueError):  # An embedded interpreter's main thread may not be the one that gets signals.
        signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        if _handler() is hold:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _handler() -> object:
    return signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None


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

    @property
    def is_wanted(self) -> bool:
        """Whether any thread holds it, or waits for it."""
        return bool(self._wanting)

    def is_wanted_by_others(self, apart_from: threading.Thread | None) -> bool:
        """Whether a thread other than this one and that one holds it, or waits for it."""
        return not {threading.get_ident(), apart_from and apart_from.ident}.issuperset(self._wanting)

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
