"""An editor's model and training at one moment. It shares no variable with anything."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from regraft.graph.shapes import CheckedGraph
from regraft.keras_bridge.context import Context
from regraft.keras_bridge.frozen import Frozen
from regraft.training.course import Course
from regraft.weights.cache import FrozenWeight, Weight
from regraft.weights.revision import Key, Revision, places_of


@dataclass(frozen=True, eq=False)
class Snapshot:
    """`course` is never trained on, only copied. `draws` is the state of the editor's generator, if it has a seed."""

    weights: Mapping[Key, FrozenWeight]
    course: Course
    draws: Any = None

    @property
    def checked(self) -> CheckedGraph:
        return self.course.recipe.checked

    @property
    def params(self) -> int:
        return sum({self.weights[place.key]: place.spec.params for place in places_of(self.checked)}.values())

    def parts(self) -> Iterator[Frozen]:
        return (part for weight in self.weights.values() for part in weight.parts())

    def same_model(self, other: "Snapshot") -> bool:
        if self.checked is not other.checked or self.course.history.epochs != other.course.history.epochs:
            return False
        return all(weight.value is other.weights[key].value for key, weight in self.weights.items())

    def thaw(self, context: Context, *, slots: bool = True) -> Revision:
        """A revision of new variables."""
        with context.active():
            thawed = {each: each.thaw_into(Weight(None), slots=slots) for each in set(self.weights.values())}
        revision = Revision(self.checked, {key: thawed[each] for key, each in self.weights.items()})
        revision.set_trainable()
        return revision
