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
    python, numpy, torch = random.getstate(), np.random.get_state(), sys.modules.get("torch")
    of_torch = torch.get_rng_state() if torch else None
    of_keras = global_state.get_global_attribute(_KERAS_GENERATOR)  # Made on first use, from Python's generator.
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        global_state.set_global_attribute(_KERAS_GENERATOR, of_keras)
        if torch:
            torch.set_rng_state(of_torch)
