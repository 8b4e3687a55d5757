"""The optimizer across edits. Slots travel with their weights; step count and rate pass from one to the next."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras

from regraft.backend import backend
from regraft.model import optimizers
from regraft.model.internals import SECOND_MOMENTS, STEP_COUNT, skips_weight_decay, state_of
from regraft.model.variables import copy_of, nbytes
from regraft.weights.weight_cache import Weight

_SAMPLED_WEIGHTS = 16

Owners = Sequence[tuple[Any, Weight]]
"""Each weight, after the variable that an optimizer knows it as."""


class OptimizerState:
    """Holds the current optimizer, which is built only when someone needs its slots.

    Attributes:
        counters: Its variables that belong to no weight, as of the last `gather`.
        typical: For each kind of second moment, the value that a new one starts from.
    """

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.counters: dict[str, Any] = {}
        self.typical: dict[str, Any] = {}
        self._half_built = False

    @classmethod
    def taken_from(cls, optimizer: Any, weights: Owners, *, copy: bool) -> "OptimizerState":
        """Goes on where `optimizer` is."""
        state = cls(optimizers.moved_here(optimizers.optimizer_like(optimizer, share=not copy)))
        state._gather(optimizer, weights, copy)
        return state

    @classmethod
    def chosen(cls, optimizer: Any, weights: Owners) -> "OptimizerState":
        """For an optimizer given to `compile`. Of one that trains another model, only the settings are taken."""
        if optimizer.built and optimizers.serves_any(optimizer, [variable for variable, _ in weights]):
            return cls.taken_from(optimizer, weights, copy=False)
        if optimizer.built:
            return cls(optimizers.optimizer_like(optimizer, share=False, from_step_zero=True))
        return cls(optimizers.moved_here(optimizer))

    def copy(self) -> "OptimizerState":
        state = OptimizerState(optimizers.optimizer_like(self.optimizer, share=False))
        state.counters, state.typical = {key: copy_of(each) for key, each in self.counters.items()}, dict(self.typical)
        return state

    @property
    def has_history(self) -> bool:
        """Whether it, or one before it, has been built."""
        return bool(self.counters)

    @property
    def counter_bytes(self) -> int:
        return sum(nbytes(counter) for counter in self.counters.values())

    def gather(self, weights: Owners) -> None:
        """Hands the optimizer's slots to their weights, whoever built it."""
        self._gather(self.optimizer, weights, copy=False)

    def note_typical(self, weights: Iterable[Weight]) -> None:
        """Notes the size of second moments, for weights that have none yet to start from.

        There is one step count. With it far on and a second moment of zero, Adam's first steps are 3 to 6 times too
        large.
        """
        trained = [weight.slots for weight in weights if weight.slots]
        some = trained[:: max(1, len(trained) // _SAMPLED_WEIGHTS)]
        for key in SECOND_MOMENTS.intersection(key for slots in some for key in slots):
            moments = [slots[key] for slots in some if key in slots]
            with backend.beside(moments[0]):
                means = [keras.ops.mean(keras.ops.cast(moment, "float32")) for moment in moments]
                self.typical[key] = keras.ops.mean(keras.ops.stack(means))

    def renew(self) -> None:
        """Leaves the optimizer to the model that has it, and goes on with a successor."""
        self.optimizer, self._half_built = optimizers.optimizer_like(self.optimizer), False

    def renew_if_half_built(self) -> None:
        if self._half_built:
            self.renew()

    def build(self, variables: list[Any], weights: Owners) -> None:
        """If it fails, no weight takes the optimizer's slots, and no model may train with it until it is renewed."""
        if self.optimizer.built or not variables:
            return
        try:
            self._build(variables, weights)
        except BaseException:
            self.optimizer.built, self._half_built = False, True
            raise

    def _build(self, variables: list[Any], weights: Owners) -> None:
        by_id = {id(variable): weight for variable, weight in weights}

        def earlier(variable: Any | None, key: str) -> Any | None:
            if variable is None:
                return None if key == STEP_COUNT else self.counters.get(key)
            return by_id[id(variable)].slots.get(key)

        for variable in variables if self.typical else ():
            by_id[id(variable)].guessed_moments |= not by_id[id(variable)].slots
        no_decay = [variable for variable in variables if by_id[id(variable)].skips_decay]
        optimizers.build_optimizer(self.optimizer, variables, no_decay, earlier, self.typical)
        self.gather(weights)

    def _gather(self, optimizer: Any, weights: Owners, copy: bool) -> None:
        by_id = {id(variable): weight for variable, weight in weights}
        for variable, weight in weights:
            weight.skips_decay |= skips_weight_decay(optimizer, variable)
        if not optimizer.built:
            return
        for variable, key, slot in state_of(optimizer):
            if variable is None:
                self.counters[key] = copy_of(slot) if copy else slot
            elif owner := by_id.get(id(variable)):
                owner.slots[key] = copy_of(slot) if copy else slot
