"""Telling how far a long repair has got. These are also the points at which it can be given up."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from regraft.model.cancelling import raise_if_cancelled

Listener = Callable[[str, float | None], None]
"""To give the repair up, it raises a `BaseException`: any other is taken for a failure of the user's layers."""

_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("progress listeners", default=())


def advance(what: str, share: float | None = None) -> None:
    """Call it outside Keras' scopes. `share` is how much of `what` is done, where that is known."""
    raise_if_cancelled()
    for listener in _listeners.get():
        listener(what, share)


@contextmanager
def reporting_to(listener: Listener) -> Iterator[None]:
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)
