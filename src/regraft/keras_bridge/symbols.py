"""Asking about a tensor: its mask, the operation that gave it, and the shapes that a function makes of it."""

from collections.abc import Callable
from typing import Any

import keras

from regraft.graph.shapes import TensorSpec
from regraft.keras_bridge.privates import masking


def mask_of(tensor: Any) -> Any:
    return masking.get_keras_mask(tensor)


def with_mask(tensor: Any, mask: Any) -> Any:
    masking.set_keras_mask(tensor, mask)
    return tensor


def operation_of(tensor: Any) -> Any | None:
    """Keras notes it on a symbolic tensor, with the numbers of the call and the output."""
    firsts = (value[0] for value in vars(tensor).values() if isinstance(value, tuple) and value)
    return next((each for each in firsts if isinstance(each, keras.Operation)), None)


def trace_shapes(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs it on placeholders for the symbolic tensors, which builds whatever it calls."""
    operation = keras.Operation(name="trace")
    operation.call = function
    return operation.compute_output_spec(*args, **kwargs)


def spec_of(tensor: Any) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), tensor.dtype, bool(tensor.sparse), bool(tensor.ragged))
