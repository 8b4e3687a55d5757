"""What an axis of a tensor or a weight is made of."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass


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


def regrouped(layout: Joined | Grid, parts: list[Layout]) -> Layout:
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
