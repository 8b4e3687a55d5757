"""Gradients that touch neither the variables nor the optimizer."""

from collections.abc import Callable, Sequence
from typing import Any

from regraft.backend import backend

LossAndRest = Callable[[dict[int, Any]], tuple[Any, list[Any]]]


def squared_gradients(function: LossAndRest, variables: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Each variable's sum of squared gradients, and whatever else `function` gives.

    `function` takes values that stand in for the variables, by id.
    """

    def call(values: Sequence[Any]) -> tuple[Any, list[Any]]:
        return function(dict(zip(map(id, variables), values, strict=True)))

    return backend.squared_gradients(call, list(map(backend.tensor_of, variables)))
