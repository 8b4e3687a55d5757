"""Weights as they were at one moment. What has not changed since it was last frozen is shared."""

import weakref
from collections.abc import Mapping

from regraft.keras_bridge.frozen import Frozen
from regraft.weights.cache import FrozenWeight, Weight
from regraft.weights.revision import Key, Revision

_VALUE = ""


class Freezer:
    """Anyone may have trained a weight, so only a look at its values tells whether it has changed."""

    def __init__(self) -> None:
        self._last: weakref.WeakKeyDictionary[Weight, Mapping[str, Frozen]] = weakref.WeakKeyDictionary()

    def freeze(self, revision: Revision, done: dict[Weight, FrozenWeight] | None = None) -> dict[Key, FrozenWeight]:
        """`done` has, and is given, the weights that were frozen within this turn."""
        done = {} if done is None else done
        for weight in revision.tags:
            if weight not in done:
                last = self._last.get(weight, {})
                value = Frozen.of(weight.variable, last.get(_VALUE))
                if _VALUE in last and value is not last[_VALUE]:
                    last = {}  # It has trained, so comparing its slots is not worth the time.
                slots = {key: Frozen.of(slot, last.get(key)) for key, slot in weight.slots.items()}
                done[weight] = FrozenWeight(value, slots, weight.skips_decay, weight.guessed_moments)
        return {key: done[weight] for key, weight in revision.weights.items()}

    def remember(self, revision: Revision, frozen: Mapping[Key, FrozenWeight]) -> None:
        for key, weight in revision.weights.items():
            self._last[weight] = weakref.WeakValueDictionary({_VALUE: frozen[key].value, **frozen[key].slots})
