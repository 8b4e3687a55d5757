"""The last few models that have trained, so that an undo or a redo needs no new trace."""

import weakref
from dataclasses import dataclass
from typing import Any

from regraft.keras_bridge.describe import LiveLayers, LiveVariables
from regraft.keras_bridge.direct_changes import ModelWatch
from regraft.keras_bridge.dormant import Dormant
from regraft.keras_bridge.steps import Stepper
from regraft.training.course import Course
from regraft.training.recipe import Recipe
from regraft.weights.revision import Revision

_MOST = 7


@dataclass(frozen=True)
class Spare:
    stepper: Stepper
    layers: LiveLayers
    variables: LiveVariables
    recipe: Recipe
    dormant: Dormant


class Spares:
    """A spare goes when no undo step leads to its revision."""

    def __init__(self) -> None:
        self._kept: weakref.WeakKeyDictionary[Revision, Spare] = weakref.WeakKeyDictionary()

    def keep(self, revision: Revision, stepper: Stepper, layers: LiveLayers, recipe: Recipe, watch: ModelWatch) -> None:
        self._kept[revision] = Spare(stepper, layers, revision.variables(), recipe, Dormant(stepper.model, watch))

    def trim(self) -> None:
        for oldest in list(self._kept)[:-_MOST]:
            del self._kept[oldest]

    def take(self, revision: Revision, course: Course) -> Spare | None:
        """The model for `revision`, if there is one that trains as a new one would. Its optimizer goes on from here."""
        spare, state = self._kept.pop(revision, None), course.optimizer
        if spare is None or state is None or not _holds_its_weights(spare, revision):
            return None
        if not spare.recipe.compiles_like(course.recipe):
            return None
        weights = {id(weight.variable): weight for weight in revision.weights.values()}

        def slot_of(variable: Any, key: str) -> Any | None:
            return weights[id(variable)].slots.get(key) if id(variable) in weights else None

        if not spare.dormant.is_intact(state.optimizer, slot_of):
            return None
        if spare.dormant.wake(state.optimizer):
            spare.stepper.rate_was_replaced()
        state.optimizer = spare.stepper.model.optimizer
        return spare

    def drop_gutted(self) -> None:
        """Those with a weight that the cache has freed, which they would keep on the device."""
        for revision, spare in list(self._kept.items()):
            if not _holds_its_weights(spare, revision):
                del self._kept[revision]

    def clear(self) -> None:
        self._kept.clear()


def _holds_its_weights(spare: Spare, revision: Revision) -> bool:
    return all(revision.weights[key].variable is variable for key, variable in spare.variables.items())
