"""Compiling a function of a few small layers, once it has been called often enough to pay for that."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras

Function = Callable[[Sequence[Any]], list[Any]]

# A trace takes as long as five to ten eager calls, and is then five to ten times as quick.
# JAX compiles each operation even when it is eager, which takes longer than compiling the whole.
_EAGER_CALLS = {"tensorflow": 3, "jax": 0}
_open: ContextVar[Any] = ContextVar("stateless scope", default=None)


class Warming:
    """Calls `function` on tensors whose shapes stay the same. It reads `variables`, and writes none."""

    def __init__(self, function: Function, variables: Sequence[Any], may_trace: bool) -> None:
        self._function, self._variables = function, variables
        self._calls_left = _EAGER_CALLS.get(keras.backend.backend(), -1) if may_trace else -1

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        self._calls_left -= 1
        if self._calls_left == -1:
            try:
                compiled = traced(self._function, self._variables, tensors)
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


def traced(function: Function, variables: Sequence[Any], example: Sequence[Any]) -> Function:
    if keras.backend.backend() == "tensorflow":
        wrapped = sys.modules["tensorflow"].function(lambda *tensors: function(tensors), autograph=False)
        concrete = wrapped.get_concrete_function(*example)
        return lambda tensors: list(concrete(*tensors))

    def pure(values: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
        with stateless(dict(zip(map(id, variables), values, strict=True))):
            return function(tensors)

    compiled = sys.modules["jax"].jit(pure)
    return lambda tensors: list(compiled([variable.value for variable in variables], tensors))
