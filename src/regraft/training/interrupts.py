"""Interrupts: holding one back until it does no harm, and hearing one that comes while no cell runs."""

import signal
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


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
        kernel.saved_sigint_handler = _tell_listeners


def _tell_listeners(*_: object) -> None:
    for listener in list(_listeners):
        listener.interrupt()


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
