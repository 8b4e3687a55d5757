"""Keeping Python's garbage collector from holding up an answer to the page."""

import gc
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_putting_off = threading.Lock()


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
