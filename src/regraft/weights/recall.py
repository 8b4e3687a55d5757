"""Which weights an assigned config brings back from the cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from regraft.weights.cache import Weight, WeightCache
from regraft.weights.revision import Key, Place, Revision


@dataclass(frozen=True)
class Recall:
    """`step` is the optimizer's step count, and `repairs` says whether the edit is repaired."""

    previous: Revision
    cache: WeightCache
    step: int
    repairs: bool

    def __call__(self, places: Sequence[Place], kept: Mapping[Key, Weight]) -> dict[Key, Weight]:
        wanted = [place for place in places if place.key not in kept]
        by_tag = self.cache.recall(place.tag for place in wanted)
        found = {place.key: by_tag[place.tag] for place in wanted if place.tag in by_tag}
        if self.repairs and not self._takes_an_edit_back(wanted, found):
            # A layer that has stayed has learned since, and is better resized than put back.
            left_with = {weight.departure for key, weight in found.items() if key[0] not in self.previous.checked.facts}
            found = {key: weight for key, weight in found.items() if weight.departure in left_with}
        companions = self.cache.companions(found.values())
        return {place.key: companions[place.tag] for place in places if place.tag in companions} | found

    def _takes_an_edit_back(self, wanted: Sequence[Place], found: Mapping[Key, Weight]) -> bool:
        """Whether all that is wanted left in one edit, with no training since."""
        departures = {weight.departure for weight in found.values()}
        untrained = all(departure is not None and departure.step == self.step for departure in departures)
        return len(found) == len(wanted) and len(departures) == 1 and untrained
