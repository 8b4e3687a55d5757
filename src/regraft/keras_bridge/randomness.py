"""Drawing random numbers without using up those of the user's process."""

import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np

from regraft.backend import backend
from regraft.backend.tf_objects import latest_seeding
from regraft.graph.structure import Node
from regraft.keras_bridge.internals import own_seed_generator

_lock = threading.RLock()  # Python's generator and NumPy's are one for all threads.
_following = random.Random(0)
_followed: tuple[object, object] | None = None


def following_generator() -> random.Random:
    """For editors with no seed. It starts anew from Python's generator whenever that has been used or seeded."""
    global _followed
    with _lock:
        if _followed != (now := (state := random.getstate(), latest_seeding())):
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
        try:
            random.seed(f"{hash(python[1])}{seed}" if isinstance(seed, str) else seed)
            np.random.seed(hash(random.getstate()[1]) % 2**32)
            with own_seed_generator(), backend.generators_kept():
                yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def own_generators_for(nodes: Iterable[Node]) -> AbstractContextManager[None]:
    """For running these layers. Of Keras' own, only a Dropout that is called with `training=True` draws."""
    draws = (node.objects or any(call.kwargs.get("training") for call in node.calls) for node in nodes)
    return own_generators() if any(draws) else nullcontext()
