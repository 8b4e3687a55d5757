"""The other side of a rewind."""

from dataclasses import dataclass, field
from typing import Any

from regraft.keras_bridge.context import Context
from regraft.training.course import Course
from regraft.training.live import LiveModel
from regraft.weights.cache import Weight
from regraft.weights.freezing import Freezer, FrozenWeight


@dataclass(frozen=True)
class Elsewhere:
    """`on_host` has the weights if the cache has no room for them, so that the latest rewind can always be undone."""

    course: Course
    draws: Any
    on_host: dict[Weight, FrozenWeight] = field(default_factory=dict)

    @staticmethod
    def leaving(live: LiveModel, budget: int) -> "Elsewhere":
        here = Elsewhere(live.course, live.context.draws)
        live.gather_slots()
        if sum(weight.nbytes for weight in live.revision.tags) > budget:
            Freezer().freeze(live.revision, here.on_host)
            for weight in here.on_host.values():
                for part in weight.parts():
                    part.move_to_host()
        return here

    def take_back(self, context: Context) -> list[Weight]:
        """Fills the weights that the cache has freed, and returns them."""
        with context.active():
            return [frozen.thaw_into(weight) for weight, frozen in self.on_host.items() if weight.variable is None]
