"""Drawing random numbers without using up those of the user's process."""

import random
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import keras
import numpy as np

from regraft.graph.structure import Node
from regraft.keras_bridge.privates import EAGER_CONTEXT, global_state

_KERAS_GENERATOR = "global_seed_generator"
_lock = threading.RLock()  # Python's generator and NumPy's are one for all threads.
_following = random.Random(0)
_followed: tuple[object, object] | None = None


def following_generator() -> random.Random:
    """For editors with no seed. It starts anew from Python's generator whenever that has been used or seeded."""
    global _followed
    # Seeding it again with one number leaves no other trace than this new object of TensorFlow's.
    seeding = getattr(sys.modules[EAGER_CONTEXT].context(), "_rng", None) if EAGER_CONTEXT in sys.modules else None
    with _lock:
        if _followed != (now := (state := random.getstate(), seeding)):
            _followed = now
            _following.seed(hash(state[1]))
    return _following


@contextmanager
def own_generators(seed: int | str = "") -> Iterator[None]:
    """For making layers, which draws seeds, and for running the user's code, which may draw anything.

    In here the global generators follow from `seed`: a number alone, or text and the state that Python's was in.
    Afterwards they are as they were. What another thread draws meanwhile comes from these, so none is drawn twice.
    """
    with _lock:
        python, numpy = random.getstate(), np.random.get_state()
        of_keras = global_state.get_global_attribute(_KERAS_GENERATOR)  # Made on first use, from Python's.
        try:
            random.seed(f"{hash(python[1])}{seed}" if isinstance(seed, str) else seed)
            np.random.seed(hash(random.getstate()[1]) % 2**32)
            global_state.set_global_attribute(_KERAS_GENERATOR, None)
            with torch_generators_kept():
                yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            global_state.set_global_attribute(_KERAS_GENERATOR, of_keras)


def own_generators_for(nodes: Iterable[Node]) -> AbstractContextManager[None]:
    """For running these layers. Of Keras' own, only a Dropout that is called with `training=True` draws."""
    draws = (node.objects or any(call.kwargs.get("training") for call in node.calls) for node in nodes)
    return own_generators() if any(draws) else nullcontext()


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
