"""Making throwaway Keras objects without a trace: no automatic name is used up, nothing is drawn, nothing warns.

Python's generator and the warning filters belong to all threads. Saving and restoring them would undo what an edit or
a training run does with them meanwhile, so they are bypassed for the one thread instead.
"""

import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from regraft.keras_bridge.context import Context, scoped_objects
from regraft.keras_bridge.privates import global_state, seed_generator


class _Bypass(threading.local):
    """Stands for the `random` module in Keras' seeding, and for the pattern in a warning filter."""

    generator: random.Random | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.generator or random, name)

    def match(self, message: str) -> bool:
        return self.generator is not None


_BYPASS = _Bypass()


@contextmanager
def scratch(context: Context, seed: str = "") -> Iterator[None]:
    """Inside, the editor's dtype policy and custom objects hold, and Keras' default seeds follow from `seed`."""
    seed_generator.python_random = _BYPASS
    state = vars(global_state.GLOBAL_STATE_TRACKER)
    saved, outer = dict(state), _BYPASS.generator
    filters: Any = warnings.filters
    silence = ("ignore", _BYPASS, Warning, None, 0)
    try:
        state.clear()
        _BYPASS.generator = random.Random(seed)
        filters.insert(0, silence)
        with context.local():
            yield
    finally:
        with suppress(ValueError):
            filters.remove(silence)
        _BYPASS.generator = outer
        state.clear()
        state.update(saved)


def custom_objects_of(context: Context) -> list[Any]:
    with scratch(context):
        return list(scoped_objects().values())
