"""Bringing a small part of a tensor to the host."""

import math
from typing import Any

import numpy as np

from regraft.backend import backend

# Up to this many values, moving them all is quicker than one operation that picks some.
SMALL = 2**14

Slices = tuple[slice, ...]


def is_small(tensor: Any) -> bool:
    return math.prod(tensor.shape) <= SMALL


def fetch(tensor: Any) -> Any:
    """The whole of it. Every look at a model reaches the host through here."""
    return np.array(backend.to_numpy(tensor), np.float64)


def fetch_part(tensor: Any, slices: Slices) -> Any:
    return fetch(tensor)[slices] if is_small(tensor) else fetch(tensor[slices])
