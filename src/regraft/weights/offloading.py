"""Taking what only undo and checkpoints need off the device: to the host, and from there into a temporary file."""

import tempfile
import weakref
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from regraft.keras_bridge.frozen import Frozen

_SMALLEST_FILE = 256 * 2**20


class HostMemory:
    """The values that have left the device. They go by themselves when nothing else holds them."""

    def __init__(self) -> None:
        self._in_memory: weakref.WeakSet[Frozen] = weakref.WeakSet()

    def take(self, parts: Iterable[Frozen], budget: int) -> None:
        """Past the budget, all of them go into one file, since each file that is open takes a descriptor."""
        held = sum(part.value.nbytes for part in self._in_memory)
        for part in parts:
            if part not in self._in_memory and not isinstance(getattr(part.value, "base", None), np.memmap):
                part.move_to_host()
                self._in_memory.update([part] if part.value.size and part.value.dtype != object else [])
                held += part.value.nbytes
                if held > max(budget, _SMALLEST_FILE):
                    held = 0
                    self._page_out()
        if held > budget:
            self._page_out()

    def _page_out(self) -> None:
        if not (parts := list(self._in_memory)):
            return
        with suppress(OSError), tempfile.TemporaryFile() as file:  # With no room on the disk, they stay in memory.
            starts = []
            for part in parts:
                starts.append(file.seek(-file.tell() % 64, 1))
                file.write(np.ascontiguousarray(part.value).reshape(-1).view(np.uint8).data)
            file.flush()
            pages = np.memmap(file, np.uint8, "c")  # The mapping keeps the file until its last value goes.
            for part, start in zip(parts, starts, strict=True):
                part.value = np.ndarray(part.value.shape, part.value.dtype, pages, start)
            self._in_memory.clear()
