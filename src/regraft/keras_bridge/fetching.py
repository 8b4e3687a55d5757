"""Bringing a small part of a tensor to the host."""

import math
from typing import Any

import keras
import numpy as np

# Up to this many values, moving them all is quicker than one operation that picks some.
SMALL = 2**14

Slices = tuple[slice, ...]


def tensor_of(variable: Any) -> Any:
    """A variable's value, with no copy. It is good only until the next training step."""
    match keras.backend.backend():
        case "tensorflow":
            return variable.value.value()
        case "torch":
            return variable.value.detach()
        case _:
            return variable.value


def is_small(tensor: Any) -> bool:
    return math.prod(tensor.shape) <= SMALL


def fetch(tensor: Any) -> Any:
    """The whole of it. Every look at a model reaches the host through here."""
    array = tensor.numpy() if keras.backend.backend() == "tensorflow" else keras.ops.convert_to_numpy(tensor)
    return np.array(array, np.float64)


def fetch_part(tensor: Any, slices: Slices) -> Any:
    return fetch(tensor)[slices] if is_small(tensor) else fetch(tensor[slices])
