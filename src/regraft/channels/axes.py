"""What an axis of a tensor or a weight is made of, and which axes must stay alike."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Units:
    """A run of channels that one layer brings about, such as a Dense's units or an attention's heads.

    Attributes:
        minor: Whether it only multiplies other channels, so that one of it is the same as none.
        steady: Whether a change of width should rather go to the units that it is multiplied with.
    """

    owner: int
    name: str
    size: int
    minor: bool = False
    steady: bool = False

    @property
    def key(self) -> tuple[int, str]:
        return self.owner, self.name


@dataclass(frozen=True)
class Fixed:
    """An axis that no edit of a width changes."""

    size: int | None


@dataclass(frozen=True)
class Joined:
    """One part after another."""

    parts: tuple[Layout, ...]


@dataclass(frozen=True)
class Grid:
    """Several axes flattened into one. The last part varies fastest."""

    parts: tuple[Layout, ...]


Layout = Units | Fixed | Joined | Grid
Axes = tuple[Layout, ...]


def joined(*parts: Layout) -> Layout:
    flat = tuple(each for part in parts for each in (part.parts if isinstance(part, Joined) else (part,)))
    return flat[0] if len(flat) == 1 else Joined(flat)


def grid(*parts: Layout) -> Layout:
    flat = tuple(each for part in parts for each in factors_of(part) if each != Fixed(1))
    return Grid(flat) if len(flat) > 1 else flat[0] if flat else Fixed(1)


def factors_of(layout: Layout) -> Axes:
    return layout.parts if isinstance(layout, Grid) else (layout,)


def _regrouped(layout: Joined | Grid, parts: list[Layout]) -> Layout:
    return joined(*parts) if isinstance(layout, Joined) else grid(*parts)


def size_of(layout: Layout, sizes: dict[Units, int] | None = None) -> int:
    """With `sizes` in the place of some units' own. It is 0 if it is not known."""
    if isinstance(layout, Units):
        return sizes.get(layout, layout.size) if sizes else layout.size
    if isinstance(layout, Fixed):
        return layout.size or 0
    parts = [size_of(part, sizes) for part in layout.parts]
    return sum(parts) if isinstance(layout, Joined) and all(parts) else math.prod(parts)


def units_in(layout: Layout) -> Iterator[Units]:
    if isinstance(layout, Units):
        yield layout
    elif not isinstance(layout, Fixed):
        for part in layout.parts:
            yield from units_in(part)


class Ties:
    """The channels that must stay alike, as on the two sides of an Add.

    Attributes:
        rigid: What was tied to an axis of fixed size.
        log: Each call of `tie`, with its answer.
    """

    def __init__(self) -> None:
        self.rigid: list[Layout] = []
        self.log: list[tuple[Layout, Layout, bool]] = []
        self._bound: dict[Units, Layout] = {}

    def resolve(self, layout: Layout) -> Layout:
        """The same axis, in terms of one representative for each set of tied units."""
        while isinstance(layout, Units) and layout in self._bound:
            layout = self._bound[layout]
        if isinstance(layout, Units | Fixed) or not self._bound:
            return layout
        return _regrouped(layout, [self.resolve(part) for part in layout.parts])

    def roots(self, layout: Layout) -> list[Units]:
        return list(units_in(self.resolve(layout)))

    def differences(self, other: Ties) -> set[Units]:
        """The units that the two resolve differently."""
        if self._bound == other._bound:
            return set()
        return {units for units in self._bound.keys() | other._bound if self.resolve(units) != other.resolve(units)}

    def tie(self, one: Layout, other: Layout) -> bool:
        """False if the two are made up so differently that no change of one can be made in the other."""
        tied = one == other or self._tie(one, other)
        self.log.append((one, other, tied))
        return tied

    def _tie(self, one: Layout, other: Layout) -> bool:
        one, other = _without_minor_ones(self.resolve(one)), _without_minor_ones(self.resolve(other))
        if one == other:
            return True
        if size_of(one) != size_of(other):
            return False
        if isinstance(one, Fixed) or isinstance(other, Fixed):
            self.rigid += [one, other]
            return True
        for units, layout in ((other, one), (one, other)):
            if isinstance(units, Units) and units not in units_in(layout):
                self._bound[units] = layout
                return True
        if isinstance(one, Units) or isinstance(other, Units) or type(one) is not type(other):
            return False
        if list(map(size_of, one.parts)) != list(map(size_of, other.parts)):
            return False
        tied = [self._tie(*pair) for pair in zip(one.parts, other.parts, strict=True)]
        return all(tied)


def _without_minor_ones(layout: Layout) -> Layout:
    if not isinstance(layout, Grid):
        return layout
    return grid(*(part for part in layout.parts if not (isinstance(part, Units) and part.minor and part.size == 1)))


@dataclass(frozen=True)
class KernelAxis:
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

    def index_in(self, old: KernelAxis) -> Any:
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

    def sees_what(self, old: KernelAxis) -> bool:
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
