"""Asking about a tensor: its mask, the operation that gave it, and the shapes that a function makes of it."""

from collections.abc import Callable
from typing import Any

import keras

from regraft.keras_bridge.privates import Use, masking
from regraft.keras_bridge.verdict import trusts


def mask_of(tensor: Any) -> Any:
    if trusts(Use.ROUTINES):
        return masking.get_keras_mask(tensor)
    seen: list[Any] = []
    _Masker(seen.append)(tensor)
    return seen[0]


def with_mask(tensor: Any, mask: Any) -> Any:
    if not trusts(Use.ROUTINES):
        return _Masker(lambda _: mask)(tensor)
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


class _Masker(keras.Layer):
    """Shows `see` the mask of its input, and gives an input that has none the mask that `see` returns."""

    def __init__(self, see: Callable[[Any], Any]) -> None:
        super().__init__(name="masker", autocast=False)
        self.see = see

    def call(self, inputs: Any, mask: Any = None) -> Any:
        self.see(mask)
        return inputs

    def compute_output_spec(self, inputs: Any, mask: Any = None) -> Any:
        self.see(mask)
        return keras.KerasTensor(inputs.shape, inputs.dtype)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return self.see(previous_mask)
