"""Taking what only undo and checkpoints need off the device: to the host, and from there into a temporary file."""

import tempfile
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from regraft.keras_bridge.frozen import Frozen

_SMALLEST_FILE = 256 * 2**20


class HostMemory:
    """The values that have left the device. They go by themselves when nothing else holds them.

    The total is kept as it goes, so that taking one costs the same however many came before.
    """

    def __init__(self) -> None:
        self._in_memory: dict[weakref.ref[Frozen], int] = {}
        self._dead: deque[weakref.ref[Frozen]] = deque()  # A collection may add to it, on any thread.
        self._bytes = 0

    def take(self, parts: Iterable[Frozen], budget: int) -> None:
        """Past the budget, all of them go into one file, since each file that is open takes a descriptor."""
        while self._dead:
            self._bytes -= self._in_memory.pop(self._dead.popleft(), 0)
        for part in parts:
            if weakref.ref(part) in self._in_memory or isinstance(getattr(part.value, "base", None), np.memmap):
                continue
            part.move_to_host()
            if part.value.size and part.value.dtype != object:
                self._in_memory[weakref.ref(part, self._dead.append)] = part.value.nbytes
                self._bytes += part.value.nbytes
            if self._bytes > max(budget, _SMALLEST_FILE):
                self._page_out()
        if self._bytes > budget:
            self._page_out()

    def _page_out(self) -> None:
        """With no room on the disk they stay in memory, and it is tried again after another budget's worth."""
        self._in_memory, self._bytes = dict.fromkeys(self._in_memory, 0), 0
        if not (parts := [part for ref in self._in_memory if (part := ref())]):
            return
        with suppress(OSError), tempfile.TemporaryFile() as file:
            starts = []
            for part in parts:
                starts.append(file.seek(-file.tell() % 64, 1))
                file.write(np.ascontiguousarray(part.value).reshape(-1).view(np.uint8).data)
            file.flush()
            pages = np.memmap(file, np.uint8, "c")  # The mapping keeps the file until its last value goes.
            for part, start in zip(parts, starts, strict=True):
                part.value = np.ndarray(part.value.shape, part.value.dtype, pages, start)
            self._in_memory.clear()
