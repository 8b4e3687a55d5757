"""Giving up long work, between two layers or two stages of it, when it is no longer wanted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_conditions: ContextVar[tuple[Callable[[], bool], ...]] = ContextVar("reasons to cancel", default=())


class Cancelled(BaseException):
    """An `Exception` would be taken for a failure of the user's layers, and the work would go on."""


@contextmanager
def cancelled_when(condition: Callable[[], bool]) -> Iterator[None]:
    token = _conditions.set((*_conditions.get(), condition))
    try:
        yield
    finally:
        _conditions.reset(token)


def raise_if_cancelled() -> None:
    """Call this where the work can be given up with no harm."""
    if any(condition() for condition in _conditions.get()):
        raise Cancelled
