"""Making throwaway Keras objects without a trace: no automatic name or random number is used up, nothing warns."""

import threading
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from regraft.keras_bridge.context import Context
from regraft.keras_bridge.internals import own_thread_state, scoped_objects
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
    filters: Any = warnings.filters
    silence = ("ignore", _ThisThread(), Warning, None, 0)
    try:
        filters.insert(0, silence)
        with own_thread_state(), own_generators(zlib.crc32(seed.encode())), context.local():
            yield
    finally:
        with suppress(ValueError):
            filters.remove(silence)


def custom_objects_of(context: Context) -> list[Any]:
    with scratch(context):
        return list(scoped_objects().values())
