"""Asking about a tensor: its shape and dtype, and the shapes that a function makes of it."""

from collections.abc import Callable
from typing import Any

import keras

from regraft.graph.shapes import TensorSpec


def trace_shapes(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs it on placeholders for the symbolic tensors, which builds whatever it calls."""
    operation = keras.Operation(name="trace")
    operation.call = function
    return operation.compute_output_spec(*args, **kwargs)


def spec_of(tensor: Any) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), tensor.dtype, bool(tensor.sparse), bool(tensor.ragged))
