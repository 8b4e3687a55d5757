"""One axis of a convolution's kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Taps:
    """Where a convolution's kernel looks, along one axis. `extent` is the input's length there, or 0 if unknown."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    padding: str = "valid"
    transposed: bool = False
    extent: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def length(self, extent: int) -> int:
        """Of the output."""
        if self.transposed:
            return extent * self.stride + (max(self.span - self.stride, 0) if self.padding == "valid" else 0)
        return ((extent - self.span) if self.padding == "valid" else (extent - 1)) // self.stride + 1

    def offsets(self, extent: int) -> Any:
        """How far each entry is from the position that the stride has reached."""
        if self.padding == "valid":
            before = 0
        elif self.padding == "causal":
            before = self.span - 1
        elif self.transposed:
            before = max(self.span - self.stride, 0) // 2
        else:
            before = max((self.length(extent) - 1) * self.stride + self.span - extent, 0) // 2
        return np.arange(self.size) * self.dilation - before

    def sources(self, positions: Any, extent: int) -> Any:
        """For each output position and entry, the input position, or -1 where it reads padding."""
        if self.transposed:
            found, rest = np.divmod(positions[:, None] - self.offsets(extent), self.stride)
            found = np.where(rest == 0, found, -1)
        else:
            found = positions[:, None] * self.stride + self.offsets(extent)
        return np.where((found >= 0) & (found < extent), found, -1)

    def index_in(self, old: Taps) -> Any:
        """For each entry, the old one that looks at the same place, or -1."""
        if self.size == old.size:
            return np.arange(self.size)
        if self.dilation == old.dilation and self.stride == old.stride:
            first = int(self._from_middle(self._extent)[0] - old._from_middle(self._extent)[0]) // self.dilation
        else:
            first = (old.size - self.size) // 2
        first = int(np.clip(first, min(0, old.size - self.size), max(0, old.size - self.size)))
        index = np.arange(self.size) + first
        return np.where((index >= 0) & (index < old.size), index, -1)

    def sees_what(self, old: Taps) -> bool:
        """Whether, with the entries of `index_in`, each output reads what it read before."""
        index = self.index_in(old)
        if self.stride != old.stride or np.count_nonzero(index >= 0) < old.size:
            return False
        extents = [self.extent] if self.extent else range(self._extent, self._extent + self.stride)
        return all(
            self.length(extent) == old.length(extent)
            and np.array_equal(self.offsets(extent)[index >= 0], old.offsets(extent))
            for extent in extents
        )

    @property
    def middle(self) -> int:
        """The entry that is nearest to the output's own position."""
        return int(np.argmin(np.abs(self._from_middle(self._extent))))

    @property
    def _extent(self) -> int:
        return self.extent or 1024 * self.stride

    def _from_middle(self, extent: int) -> Any:
        """Offsets that do not depend on how much the output is cropped."""
        if self.transposed:
            return self.offsets(extent) - (self.length(extent) - extent * self.stride) // 2
        return self.offsets(extent) - (extent - 1 - (self.length(extent) - 1) * self.stride) // 2
