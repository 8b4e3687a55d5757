"""Telling that the device's memory has run out, freeing what dropped models hold, and trying again."""

import gc
import re
from collections.abc import Callable
from typing import TypeVar

from regraft.errors import EditError, cause_of

T = TypeVar("T")
_TYPES = ("ResourceExhaustedError", "OutOfMemoryError")
# TensorFlow's other types for it. JAX, and PyTorch outside CUDA's allocator, raise a RuntimeError.
_VAGUE_TYPES = ("InternalError", "UnknownError", "NotFoundError")
# From a function that has run before, JAX raises a ValueError that begins with the status.
_STATUSES = ("RESOURCE_EXHAUSTED", "INTERNAL:", "UNKNOWN:", "NOT_FOUND:")
_WORDS = re.compile(
    "|".join(
        (
            r"RESOURCE_EXHAUSTED|OOM when allocating",
            r"(CUDA|CUDA error:|CUDA driver error:|HIP|HIP error:|XPU|MPS backend) out of memory",
            r"Out of memory (while trying to allocate|allocating)",
            r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc",
            r"Dst tensor is not initialized",  # There was no room for a copy to the device.
            # The libraries allocate for themselves, as in CUBLAS_STATUS_ALLOC_FAILED and CUDA_ERROR_OUT_OF_MEMORY.
            r"\b[A-Z]+_[A-Z_]*(ALLOC_FAILED|ALLOCATION_FAILED|OUT_OF_(DEVICE_)?MEMORY)\b",
            r"Failed to allocate (\d+ bytes|request for|scratch|work ?space)",
            # cuDNN found no room to start or to work in, and only the log says why.
            r"Failed to get convolution algorithm|Unable to find a valid cuDNN algorithm",
        )
    )
)
# Dropped models are cycles, which hold their variables until a full collection. That takes about 300 ms.
_BEFORE_A_TRACE, _AT_THE_LATEST = 24, 48
_edits = 0


def out_of_memory_in(error: BaseException) -> BaseException | None:
    """The error that says so, whatever it has been wrapped in."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        if _says_out_of_memory(cause):
            return cause
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    return None


def _says_out_of_memory(error: BaseException) -> bool:
    kind = type(error)
    if isinstance(error, MemoryError) or kind.__name__ in _TYPES:
        return True
    is_of_jax = kind is ValueError and str(error).startswith(_STATUSES)
    may_be = is_of_jax or isinstance(error, RuntimeError) or kind.__name__ in _VAGUE_TYPES
    return may_be and bool(_WORDS.search(str(error)))


def count_edit() -> None:
    global _edits
    _edits += 1


def collect_if_due(*, before_trace: bool) -> None:
    """Before a trace is the best moment, since the user waits anyway."""
    if _edits >= (_BEFORE_A_TRACE if before_trace else _AT_THE_LATEST):
        collect_garbage()


def collect_garbage() -> None:
    global _edits
    _edits = 0
    gc.collect()


class OutOfMemoryRetry:
    """Retries an allocation after moving the cache to the host. Callers hold the editor's lock."""

    def __init__(self, device: str, clear: Callable[[], None], may_retry: bool) -> None:
        """`clear` takes off the device all that the present model does not need.

        One of several workers may not retry: the others would not repeat their side of what it does.
        """
        self._device, self._clear, self.may_retry = device, clear, may_retry

    def attempt(self, work: Callable[[], T]) -> T:
        """`work` must leave nothing changed when it fails. Of attempts within each other, the outermost tries again."""
        if not self.may_retry:
            return work()
        self.may_retry = False
        try:
            return self._twice(work)
        finally:
            self.may_retry = True

    def free_memory(self) -> None:
        """Not within an `except`, whose traceback holds what the failed work had allocated."""
        gc.collect()
        self._clear()
        gc.collect()

    def _twice(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except Exception as error:
            if out_of_memory_in(error) is None:
                raise
        self.free_memory()
        try:
            return work()
        except Exception as error:
            if (cause := out_of_memory_in(error)) is None:
                raise
            detail = str(error) if isinstance(error, EditError) else cause_of(cause)
        gc.collect()
        # With no cause, since a notebook keeps the last error, and its frames would keep their tensors.
        raise EditError(
            f"{self._device} is out of memory, even without the cache. {detail} Make the model smaller, or close "
            "other editors."
        )
