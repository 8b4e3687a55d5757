"""Taking what only undo and checkpoints need off the device: to the host, and from there into a temporary file."""

import tempfile
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Generic, TypeVar

import numpy as np

from regraft.keras_bridge.frozen import Frozen

_SMALLEST_FILE = 256 * 2**20


T = TypeVar("T")


class ByteCount(Generic[T]):
    """The sizes of objects that it holds weakly, oldest first.

    The total is kept as it goes, so that an edit costs the same however many came before.
    """

    def __init__(self) -> None:
        self._sizes: dict[weakref.ref[T], int] = {}
        self._dead: deque[weakref.ref[T]] = deque()  # A collection may add to it, on any thread.
        self._total = 0

    def __contains__(self, item: T) -> bool:
        return weakref.ref(item) in self._sizes

    def __iter__(self) -> Iterator[T]:
        return (item for ref in self._sizes if (item := ref()) is not None)

    @property
    def total(self) -> int:
        while self._dead:
            self._total -= self._sizes.pop(self._dead.popleft(), 0)
        return self._total

    def set(self, item: T, size: int) -> None:
        """One that it has already keeps its place in the order."""
        ref = weakref.ref(item, self._dead.append)
        self._total += size - self._sizes.get(ref, 0)
        self._sizes[ref] = size

    def pop(self, item: T) -> int:
        self._total -= (size := self._sizes.pop(weakref.ref(item), 0))
        return size


class HostMemory:
    """The values that have left the device. They go by themselves when nothing else holds them."""

    def __init__(self) -> None:
        self._in_memory = ByteCount[Frozen]()

    def take(self, parts: Iterable[Frozen], budget: int) -> None:
        """Past the budget, all of them go into one file, since each file that is open takes a descriptor."""
        for part in parts:
            if part in self._in_memory or isinstance(getattr(part.value, "base", None), np.memmap):
                continue
            part.move_to_host()
            if part.value.size and part.value.dtype != object:
                self._in_memory.set(part, part.value.nbytes)
            if self._in_memory.total > max(budget, _SMALLEST_FILE):
                self._page_out()
        if self._in_memory.total > budget:
            self._page_out()

    def _page_out(self) -> None:
        """With no room on the disk they stay in memory, and it is tried again after another budget's worth."""
        if not (parts := list(self._in_memory)):
            return
        for part in parts:
            self._in_memory.set(part, 0)
        with suppress(OSError), tempfile.TemporaryFile() as file:
            starts = []
            for part in parts:
                starts.append(file.seek(-file.tell() % 64, 1))
                file.write(np.ascontiguousarray(part.value).reshape(-1).view(np.uint8).data)
            file.flush()
            pages = np.memmap(file, np.uint8, "c")  # The mapping keeps the file until its last value goes.
            for part, start in zip(parts, starts, strict=True):
                part.value = np.ndarray(part.value.shape, part.value.dtype, pages, start)
                self._in_memory.pop(part)
