"""Compiling a function of a few small layers, once it has been called often enough to pay for that."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras

from regraft.backend import backend
from regraft.backend.interface import TensorFunction

_open: ContextVar[Any] = ContextVar("stateless scope", default=None)


class Warming:
    """Calls `function` on tensors whose shapes stay the same. It reads `variables`, and writes none."""

    def __init__(self, function: TensorFunction, variables: Sequence[Any], may_trace: bool) -> None:
        self._function, self._variables = function, variables
        calls = backend.eager_calls_before_trace
        self._calls_left = calls if may_trace and calls is not None else -1

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        self._calls_left -= 1
        if self._calls_left == -1:
            try:
                compiled = backend.compile(self._function, self._variables, tensors, stateless)
                results = compiled(tensors)
            except Exception:  # A layer of the user's may run only eagerly.
                return self._function(tensors)
            self._function = compiled
            return results
        return self._function(tensors)


@contextmanager
def stateless(values: dict[int, Any] | None = None) -> Iterator[Any]:
    """A scope that takes every write to a variable. `values` stand in for variables by id, as do an outer scope's."""
    scope, outer = keras.StatelessScope(collect_losses=True, initialize_variables=False), _open.get()
    scope.state_mapping = {**(outer.state_mapping if outer else {}), **(values or {})}
    token = _open.set(scope)
    try:
        with scope:
            yield scope
    finally:
        _open.reset(token)
