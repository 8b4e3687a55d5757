"""Where the copies that a run keeps against NaN are, and how large."""

import weakref
from collections.abc import Iterator
from typing import Any

from regraft.backend import backend
from regraft.model.variables import SnapshotValue


class RollbackValues:
    """Those of one run. They go by themselves when no copy holds them.

    Attributes:
        on_host: Whether new ones go straight to the host, since the device has been full during this run.
    """

    def __init__(self) -> None:
        self.on_host = False
        self._values: weakref.WeakSet[SnapshotValue] = weakref.WeakSet()

    def __iter__(self) -> Iterator[SnapshotValue]:
        return iter(self._values)

    @property
    def device_bytes(self) -> int:
        return sum(each.device_bytes for each in self._values)

    def take(self, variable: Any) -> SnapshotValue:
        if self.on_host:
            value = SnapshotValue.copied_to_host(variable)
        else:
            value = SnapshotValue(backend.read(variable), variable.dtype, {})
        self._values.add(value)
        return value
