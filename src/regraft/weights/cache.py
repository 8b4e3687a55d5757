"""The owner of the variables, and the byte budget for those that only undo needs."""

import gc
import weakref
from collections.abc import Collection, Hashable, Iterable, Mapping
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


class WeightCache:
    """The weights that have left the model, oldest first. They go by themselves when no undo step holds them."""

    def __init__(self, chosen_budget: int | None, model_bytes: int = 0) -> None:
        self.chosen_budget = chosen_budget
        # By default there is room for a checkpoint with Adam's two moments, and for undoing edits besides.
        self.budget = max(_SMALLEST_DEFAULT, 4 * model_bytes) if chosen_budget is None else chosen_budget
        self._retired: weakref.WeakKeyDictionary[Weight, Hashable] = weakref.WeakKeyDictionary()
        self._uncollected = 0

    @property
    def cached_bytes(self) -> int:
        return sum(weight.nbytes for weight in self._retired)

    def holds(self, weight: Weight) -> bool:
        return weight in self._retired

    def recall(self, tag: Hashable) -> Weight | None:
        """The latest weight that was retired under this tag."""
        return next((weight for weight, its in reversed(list(self._retired.items())) if its == tag), None)

    def companions(self, returning: Collection[Weight]) -> dict[Hashable, Weight]:
        """The weights that were repaired to do without `returning`, as they were before. They come back too."""
        departures = {weight.departure for weight in returning}
        return {tag: each for each, tag in self._retired.items() if each.made_way and each.departure in departures}

    def exchange(
        self,
        leaving: Mapping[Weight, Hashable],
        returning: Iterable[Weight],
        in_use: Mapping[Hashable, Weight],
        departure: Departure,
    ) -> list[Weight]:
        """Takes weights in and out, then frees the oldest until the rest fit. Returns those that it freed."""
        for weight, tag in leaving.items():
            weight.departure = departure
            replaced = tag in in_use and not departure.whole
            weight.made_way = replaced and (weight.repaired or in_use[tag].repaired)
        for weight in returning:
            self._retired.pop(weight, None)
        self._retired.update(leaving)
        excess, freed = self.cached_bytes - self.budget, []
        # One that could never fit goes first, so that it does not push out those that can.
        for weight in sorted(self._retired, key=lambda weight: weight.nbytes <= self.budget):
            if excess <= 0:
                break
            size = weight.nbytes
            excess -= size
            self._uncollected += size
            weight.free()
            del self._retired[weight]
            freed.append(weight)
        return freed

    def collect(self) -> None:
        """Gives the memory of freed weights back, if there is enough of it to be worth the wait."""
        if self._uncollected >= _COLLECT_AFTER_BYTES:
            self._uncollected = 0
            gc.collect()

    def forget_slots(self, course: object) -> None:
        """Those of another course stay, since undoing a rewind brings its optimizer back."""
        for weight in self._retired:
            if weight.departure is not None and weight.departure.course is course:
                weight.slots = {}
