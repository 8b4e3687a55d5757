"""Trying again when the device's memory runs out."""

import gc
from collections.abc import Callable
from typing import TypeVar

from regraft.errors import EditError, cause_of
from regraft.keras_bridge.exhaustion import exhaustion_in

T = TypeVar("T")


class OutOfMemoryRetry:
    """Retries an allocation after moving the cache to the host. Callers hold the editor's lock."""

    def __init__(self, device: str, clear: Callable[[], None], may_retry: bool) -> None:
        """`clear` takes off the device all that the present model does not need.

        One of several workers may not retry: the others would not repeat their side of what it does.
        """
        self._device, self._clear, self._may_retry = device, clear, may_retry

    def attempt(self, work: Callable[[], T]) -> T:
        """`work` must leave nothing changed when it fails. Of attempts within each other, the outermost tries again."""
        if not self._may_retry:
            return work()
        self._may_retry = False
        try:
            return self._twice(work)
        finally:
            self._may_retry = True

    def free_memory(self) -> None:
        """Not within an `except`, whose traceback holds what the failed work had allocated."""
        gc.collect()
        self._clear()
        gc.collect()

    def _twice(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except Exception as error:
            if exhaustion_in(error) is None:
                raise
        self.free_memory()
        try:
            return work()
        except Exception as error:
            if (exhaustion := exhaustion_in(error)) is None:
                raise
            detail = str(error) if isinstance(error, EditError) else cause_of(exhaustion)
        gc.collect()
        # With no cause, since a notebook keeps the last error, and its frames would keep their tensors.
        raise EditError(
            f"{self._device} is out of memory, even without the cache. {detail} Make the model smaller, or close "
            "other editors."
        )
