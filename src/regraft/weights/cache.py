"""The owner of the variables, and the byte budget for those that only undo needs."""

import gc
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from regraft.keras_bridge.variables import nbytes

# A dropped model frees its variables only in a full collection, which takes about 300 ms.
_COLLECT_AFTER_BYTES = 64 * 2**20
_SMALLEST_DEFAULT = 256 * 2**20


@dataclass(frozen=True, eq=False)
class Departure:
    """One edit's taking weights out of the model, at the optimizer's step count `step`.

    Attributes:
        course: Stands for the training that they were part of, which a rewind leaves for another.
        whole: Whether the whole model left, as in a rewind.
    """

    step: int
    course: object
    whole: bool


@dataclass(eq=False)
class Weight:
    """A variable, or None once it has been freed, with the optimizer's slots for it.

    Attributes:
        guessed_moments: Whether its second moments are those of other weights, since it has not trained yet.
        repaired: Whether a repair made it from another weight.
        departure: The same for all weights that last left the model in one edit.
        made_way: Whether it then made way for a repair of itself, or for its unrepaired self.
    """

    variable: Any | None
    slots: dict[str, Any] = field(default_factory=dict)
    skips_decay: bool = False
    guessed_moments: bool = False
    repaired: bool = False
    departure: Departure | None = None
    made_way: bool = False

    @property
    def variable_bytes(self) -> int:
        return 0 if self.variable is None else nbytes(self.variable)

    @property
    def slot_bytes(self) -> int:
        return sum(nbytes(slot) for slot in self.slots.values())

    @property
    def nbytes(self) -> int:
        return self.variable_bytes + self.slot_bytes

    def free(self) -> None:
        self.variable = None
        self.slots = {}


Thaw = Callable[[Weight, bool], None]
"""Gives a weight its variable back, and if the flag is set its slots."""


@dataclass
class _Entry:
    """`thaw` is set while the weight is off the device."""

    tag: Hashable
    nbytes: int
    thaw: Thaw | None = None
    keeps_slots: bool = True


class WeightCache:
    """The weights that have left the model, oldest first. They go by themselves when no undo step holds them.

    Totals are kept as it goes, so that an edit costs the same however many came before.
    """

    def __init__(self, chosen_budget: int | None, model_bytes: int = 0) -> None:
        self.chosen_budget = chosen_budget
        # By default there is room for a checkpoint with Adam's two moments, and for undoing edits besides.
        self.budget = max(_SMALLEST_DEFAULT, 4 * model_bytes) if chosen_budget is None else chosen_budget
        self._entries: OrderedDict[weakref.ref[Weight], _Entry] = OrderedDict()
        self._dead: deque[weakref.ref[Weight]] = deque()  # A collection may add to it, on any thread.
        self._bytes = self._stowed_bytes = self._uncollected = 0

    @property
    def cached_bytes(self) -> int:
        """On the device."""
        while self._dead:
            self._drop(self._dead.popleft())
        return self._bytes - self._stowed_bytes

    def weights(self) -> list[Weight]:
        return [weight for ref in self._entries if (weight := ref())]

    def holds(self, weight: Weight) -> bool:
        return weakref.ref(weight) in self._entries

    def recall(self, tag: Hashable) -> Weight | None:
        """The latest weight that was retired under this tag."""
        tagged = (ref() for ref, entry in reversed(self._entries.items()) if entry.tag == tag)
        if weight := next(filter(None, tagged), None):
            self.bring_back([weight])
        return weight

    def companions(self, returning: Collection[Weight]) -> dict[Hashable, Weight]:
        """The weights that were repaired to do without `returning`, as they were before. They come back too."""
        if not (departures := {weight.departure for weight in returning}):
            return {}
        found = [each for each in self.weights() if each.made_way and each.departure in departures]
        self.bring_back(found)
        return {self._entries[weakref.ref(each)].tag: each for each in found}

    def exchange(
        self,
        leaving: Mapping[Weight, Hashable],
        returning: Iterable[Weight],
        in_use: Mapping[Hashable, Weight],
        departure: Departure,
    ) -> list[Weight]:
        """Takes weights in and out, then frees the oldest until the rest fit. Returns those that it freed."""
        for weight in returning:
            self._drop(weakref.ref(weight))
        freed = []
        for weight, tag in leaving.items():
            weight.departure = departure
            replaced = tag in in_use and not departure.whole
            weight.made_way = replaced and (weight.repaired or in_use[tag].repaired)
            entry = self._entries[weakref.ref(weight, self._dead.append)] = _Entry(tag, weight.nbytes)
            self._bytes += entry.nbytes
            if entry.nbytes > self.budget:  # It could never fit, and must not push out those that can.
                freed.append(self._free(weight))
        while self.cached_bytes + self._stowed_bytes > self.budget:
            if oldest := next(iter(self._entries))():
                freed.append(self._free(oldest))
        return freed

    def stow(self, take_off_device: Callable[[Weight], Thaw]) -> None:
        """A stowed weight has no variable until it is brought back. It still counts against the budget."""
        for weight in self.weights():
            if (entry := self._entries[weakref.ref(weight)]).thaw is None:
                entry.thaw = take_off_device(weight)
                self._stowed_bytes += entry.nbytes
                weight.free()

    def bring_back(self, weights: Iterable[Weight]) -> None:
        """Puts those that are stowed on the device again."""
        for weight in weights if self._stowed_bytes else ():
            if (entry := self._entries.get(weakref.ref(weight))) and entry.thaw:
                entry.thaw(weight, entry.keeps_slots)
                self._stowed_bytes -= entry.nbytes
                entry.thaw = None
                self._recount(weight)

    def collect(self) -> None:
        """Gives the memory of freed weights back, if there is enough of it to be worth the wait."""
        if self._uncollected >= _COLLECT_AFTER_BYTES:
            self._uncollected = 0
            gc.collect()

    def forget_slots(self, course: object) -> None:
        """Those of another course stay, since undoing a rewind brings its optimizer back."""
        for weight in self.weights():
            if weight.departure is not None and weight.departure.course is course:
                weight.slots, self._entries[weakref.ref(weight)].keeps_slots = {}, False
                self._recount(weight)

    def _recount(self, weight: Weight) -> None:
        if (entry := self._entries[weakref.ref(weight)]).thaw is None:
            self._bytes += weight.nbytes - entry.nbytes
            entry.nbytes = weight.nbytes

    def _free(self, weight: Weight) -> Weight:
        self._uncollected += weight.nbytes
        self._drop(weakref.ref(weight))
        weight.free()
        return weight

    def _drop(self, ref: "weakref.ref[Weight]") -> None:
        if entry := self._entries.pop(ref, None):
            self._bytes -= entry.nbytes
            self._stowed_bytes -= entry.nbytes if entry.thaw else 0
