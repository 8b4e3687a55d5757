"""Putting the global random generators back as they were."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from keras.src.backend.common import global_state

_KERAS_GENERATOR = "global_seed_generator"


@contextmanager
def generators_kept() -> Iterator[None]:
    """For making layers, which draws seeds, and for running the user's code, which may draw anything.

    Keep it short: what another thread draws meanwhile is taken back too.
    """
    python, numpy = random.getstate(), np.random.get_state()
    of_keras = global_state.get_global_attribute(_KERAS_GENERATOR)  # Made on first use, from Python's generator.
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
    owners = []
    if torch := sys.modules.get("torch"):
        owners = [torch, *[torch.cuda] * torch.cuda.is_initialized(), *[torch.mps] * torch.backends.mps.is_available()]
    states = [owner.get_rng_state() for owner in owners]
    try:
        yield
    finally:
        for owner, state in zip(owners, states, strict=True):
            owner.set_rng_state(state)
