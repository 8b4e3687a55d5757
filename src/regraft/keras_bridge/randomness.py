"""Putting the global random generators back as they were."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import keras
import numpy as np

from regraft.keras_bridge.privates import global_state

_KERAS_GENERATOR = "global_seed_generator"


@contextmanager
def generators_kept() -> Iterator[None]:
    """For making layers, which draws seeds, and for running the user's code, which may draw anything.

    Keep it short: what another thread draws meanwhile is taken back too.
    """
    python, numpy = random.getstate(), np.random.get_state()
    of_keras = global_state.get_global_attribute(_KERAS_GENERATOR)  # Made on first use, from Python's.
    try:
        with torch_generators_kept():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        global_state.set_global_attribute(_KERAS_GENERATOR, of_keras)


@contextmanager
def torch_generators_kept() -> Iterator[None]:
    """On PyTorch, Keras' dropout draws from these and not from the layer's own state."""
    accessors = []
    if keras.backend.backend() == "torch":
        torch = sys.modules["torch"]
        # PyTorch lists those of the GPUs only once CUDA is in use, so this does not start it.
        accessors = [
            (each.get_state, each.set_state) for each in (torch.default_generator, *torch.cuda.default_generators)
        ]
        accessors += [(torch.mps.get_rng_state, torch.mps.set_rng_state)] * torch.backends.mps.is_available()
    states = [(put, get()) for get, put in accessors]
    try:
        yield
    finally:
        for put, state in states:
            put(state)
