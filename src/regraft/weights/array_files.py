"""Arrays in temporary files, which take no memory until they are read."""

import os
import tempfile
import weakref
from typing import Any

import numpy as np

# Many arrays share a file, since each file takes a descriptor. The part that is still unwritten takes no disk space.
_SMALLEST_FILE = 256 * 2**20
_ALIGNMENT = 64


class ArrayFiles:
    """Fills one file after another. A file goes with the last of its arrays."""

    def __init__(self) -> None:
        self._latest: weakref.ref[Any] | None = None

    def stored(self, array: Any) -> Any:
        """An array with the same bits, which is in a file. Raises `OSError` if there is no room for it."""
        if (pages := self._with_room_for(array.nbytes)) is None:
            pages = self._new_file(max(array.nbytes, _SMALLEST_FILE))
        # Not through the mapping: those pages would stay resident, and a full disk would end the process.
        self._file.seek(start := self._used)
        np.ascontiguousarray(array).reshape(-1).view(np.uint8).tofile(self._file)
        self._used += array.nbytes + -array.nbytes % _ALIGNMENT
        return np.ndarray(array.shape, array.dtype, pages, start)

    def _with_room_for(self, size: int) -> Any | None:
        if self._latest is None or (pages := self._latest()) is None:
            return None
        if self._used + size <= len(pages) and self._process == os.getpid():  # A forked one would write over ours.
            return pages
        self._latest = None
        self._file.close()  # The mapping has a descriptor of its own.
        return None

    def _new_file(self, size: int) -> Any:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        try:
            file.truncate(size)
            pages = np.memmap(file, np.uint8, "r+")
        except BaseException:
            file.close()
            raise
        weakref.finalize(pages, file.close)
        self._file, self._latest, self._used, self._process = file, weakref.ref(pages), 0, os.getpid()
        return pages


def is_in_file(value: Any) -> bool:
    return isinstance(getattr(value, "base", None), np.memmap)
