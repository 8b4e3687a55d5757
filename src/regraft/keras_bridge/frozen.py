"""A variable's value at one moment, which nothing can write into."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from regraft.backend import backend
from regraft.keras_bridge.variables import nbytes, traits_of, variable_of


@dataclass(eq=False)
class Frozen:
    """`value` is a tensor on the device or an array on the host. `arguments` are as `traits_of` gives them."""

    value: Any
    dtype: str
    arguments: Mapping[str, Any]

    @staticmethod
    def of(variable: Any, earlier: "Frozen | None" = None) -> "Frozen":
        """`earlier` itself, if the variable still holds its very bits."""
        if earlier is not None and earlier.equals(variable):
            return earlier
        return Frozen(backend.read(variable), variable.dtype, traits_of(variable))

    @staticmethod
    def copied_to_host(variable: Any) -> "Frozen":
        """With no copy on the device, where there may be no room for one."""
        with backend.beside(variable):
            return Frozen(np.array(keras.ops.convert_to_numpy(variable.value)), variable.dtype, traits_of(variable))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    @property
    def on_host(self) -> bool:
        return isinstance(self.value, np.ndarray)

    @property
    def device_bytes(self) -> int:
        return 0 if self.on_host else nbytes(self)

    def array(self) -> Any:
        value = self.value
        return value if isinstance(value, np.ndarray) else np.asarray(keras.ops.convert_to_numpy(value))

    def tensor(self) -> Any:
        value = self.value
        return keras.ops.convert_to_tensor(value, self.dtype) if isinstance(value, np.ndarray) else value

    def move_to_host(self) -> None:
        self.value = self.array()

    def to_variable(self) -> Any:
        """A new variable with this value."""
        return variable_of(backend.copy(self.tensor()), self.dtype, self.arguments)

    def equals(self, variable: Any) -> bool:
        if (tuple(variable.shape), variable.dtype) != (self.shape, self.dtype):
            return False
        return backend.are_equal(_bits(self.tensor(), self.dtype), _bits(variable.value, self.dtype))


def distance(pairs: list[tuple[Frozen, Frozen]]) -> float:
    """How far the second of each pair is from the first, all together, as a share of the length of the first."""
    gap = length = 0.0
    for one, other in pairs:
        if one.on_host and other.on_host:
            first, second = (each.value.astype(np.float32) for each in (one, other))
            gap, length = gap + float(np.square(second - first).sum()), length + float(np.square(first).sum())
            continue
        with backend.beside((other if one.on_host else one).value):
            first, second = (
                keras.ops.cast(backend.to_default_device(each.tensor()), "float32") for each in (one, other)
            )
            gap += float(keras.ops.sum(keras.ops.square(second - first)))
            length += float(keras.ops.sum(keras.ops.square(first)))
    return math.sqrt(gap / length) if length else math.inf if gap else 0.0


def _bits(value: Any, dtype: str) -> Any:
    """As floats, 0.0 would equal -0.0, and NaN nothing."""
    return backend.bitcast(value, f"int{8 * np.dtype(dtype).itemsize}") if "float" in dtype else value
