"""Making throwaway Keras objects without a trace: no automatic name or random number is used up, nothing warns."""

import threading
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from regraft.keras_bridge.context import Context, scoped_objects
from regraft.keras_bridge.privates import global_state
from regraft.keras_bridge.randomness import own_generators


class _ThisThread:
    """The pattern of a warning filter. The filters belong to all threads, and the others' warnings are to be seen."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self._thread


@contextmanager
def scratch(context: Context, seed: str = "") -> Iterator[None]:
    """Inside, the editor's dtype policy and custom objects hold, and Keras' default seeds follow from `seed`."""
    state = vars(global_state.GLOBAL_STATE_TRACKER)
    saved = dict(state)
    filters: Any = warnings.filters
    silence = ("ignore", _ThisThread(), Warning, None, 0)
    try:
        state.clear()
        filters.insert(0, silence)
        with own_generators(zlib.crc32(seed.encode())), context.local():
            yield
    finally:
        with suppress(ValueError):
            filters.remove(silence)
        state.clear()
        state.update(saved)


def custom_objects_of(context: Context) -> list[Any]:
    with scratch(context):
        return list(scoped_objects().values())
