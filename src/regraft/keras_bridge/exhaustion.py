"""Telling that an error means that memory has run out, on any backend."""

_TYPES = ("ResourceExhaustedError", "OutOfMemoryError")
# JAX, and PyTorch on the CPU and on Apple's GPUs, have no type for it.
_WORDS = ("RESOURCE_EXHAUSTED", "out of memory", "Out of memory", "can't allocate memory", "not enough memory")


def exhaustion_in(error: BaseException) -> BaseException | None:
    """The error that says so, whatever it has been wrapped in."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        if isinstance(cause, MemoryError) or type(cause).__name__ in _TYPES:
            return cause
        if isinstance(cause, RuntimeError) and any(words in str(cause) for words in _WORDS):
            return cause
        if type(cause) is ValueError and str(cause).startswith(_WORDS[0]):
            return cause
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    return None
