"""Channels that must stay alike, as on the two sides of an Add."""

from regraft.weights.channels.layouts import Fixed, Grid, Layout, Units, grid, regrouped, size_of, units_in


class Ties:
    """`rigid` is what was tied to an axis of fixed size, and `log` has each call of `tie` with its answer."""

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
        return regrouped(layout, [self.resolve(part) for part in layout.parts])

    def roots(self, layout: Layout) -> list[Units]:
        return list(units_in(self.resolve(layout)))

    def differences(self, other: "Ties") -> set[Units]:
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
        one, other = _plain(self.resolve(one)), _plain(self.resolve(other))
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


def _plain(layout: Layout) -> Layout:
    if not isinstance(layout, Grid):
        return layout
    return grid(*(part for part in layout.parts if not (isinstance(part, Units) and part.minor and part.size == 1)))
