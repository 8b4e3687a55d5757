"""An optimizer across edits. Slots travel with their weights; step count and rate pass from one to the next."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from regraft.backend import backend
from regraft.model import optimizers
from regraft.model.internals import SECOND_MOMENTS, STEP_COUNT, optimized_weights, skips_weight_decay, state_of
from regraft.model.optimizer_attributes import MAIN
from regraft.model.optimizer_routes import Routes
from regraft.model.variables import copy_of, nbytes
from regraft.weights.weight_cache import Weight

_SAMPLED_WEIGHTS = 16

Owners = Sequence[tuple[Any, Weight]]
"""Each weight, after the variable that an optimizer knows it as."""


def slot_key(optimizer: str, kind: str) -> str:
    """What a weight keeps a slot under. It may have slots of several optimizers."""
    return kind if optimizer == MAIN else f"{optimizer}/{kind}"


def slot_kind(key: str) -> str:
    return key.rpartition("/")[2]


def slot_optimizer(key: str) -> str:
    return key.rpartition("/")[0] or MAIN


class OptimizerState:
    """Holds the current one of a line of optimizers, which is built only when someone needs its slots.

    Attributes:
        counters: Its variables that belong to no weight, as of the last `gather`.
        typical: For each kind of second moment, the value that a new one starts from.
        trained: The paths of the weights that it has been built for, in its order, unless it is the model's main one.
        routes: Those of a `MultiOptimizer`.
    """

    def __init__(self, optimizer: Any, name: str = MAIN, routes: Routes | None = None) -> None:
        self.optimizer, self.name, self.routes = optimizer, name, routes
        self.counters: dict[str, Any] = {}
        self.typical: dict[str, Any] = {}
        self.trained: tuple[str, ...] = ()
        self.is_half_built = False

    @classmethod
    def taken_from(cls, optimizer: Any, name: str, weights: Owners, *, copy: bool) -> "OptimizerState":
        """Goes on where `optimizer` is."""
        state = cls(optimizers.moved_here(optimizers.optimizer_like(optimizer, share=not copy)), name)
        state._gather(optimizer, weights, copy)
        return state

    @classmethod
    def chosen(cls, optimizer: Any, name: str, weights: Owners) -> "OptimizerState":
        """For an optimizer given to `compile`. Of one that trains another model, only the settings are taken."""
        if optimizer.built and not optimizers.serves_any(optimizer, [variable for variable, _ in weights]):
            return cls(optimizers.optimizer_like(optimizer, share=False, from_step_zero=True), name)
        if optimizer.built or optimizers.is_multi(optimizer):
            return cls.taken_from(optimizer, name, weights, copy=False)
        return cls(optimizers.moved_here(optimizer), name)

    def copy(self, *, from_step_zero: bool = False) -> "OptimizerState":
        optimizer = optimizers.optimizer_like(self.optimizer, share=False, from_step_zero=from_step_zero)
        state = OptimizerState(optimizer, self.name, self.routes and self.routes.copy())
        state.trained = self.trained
        if not from_step_zero:
            state.counters = {key: copy_of(each) for key, each in self.counters.items()}
            state.typical = dict(self.typical)
        return state

    @property
    def has_history(self) -> bool:
        """Whether it, or one before it, has been built."""
        return bool(self.counters)

    @property
    def counter_bytes(self) -> int:
        return sum(nbytes(counter) for counter in self.counters.values())

    def slots_of(self, weight: Weight) -> dict[str, Any]:
        """Its own, by kind."""
        return {slot_kind(key): slot for key, slot in weight.slots.items() if slot_optimizer(key) == self.name}

    def gather(self, weights: Owners) -> None:
        """Hands the optimizer's slots to their weights, whoever built it."""
        self._gather(self.optimizer, weights, copy=False)

    def note_typical(self, weights: Iterable[Weight]) -> None:
        """Notes the size of second moments, for weights that have none yet to start from.

        There is one step count. With it far on and a second moment of zero, Adam's first steps are 3 to 6 times too
        large.
        """
        trained = list(filter(None, map(self.slots_of, weights)))
        some = trained[:: max(1, len(trained) // _SAMPLED_WEIGHTS)]
        for key in SECOND_MOMENTS.intersection(key for slots in some for key in slots):
            moments = [slots[key] for slots in some if key in slots]
            with backend.beside(moments[0]):
                means = [keras.ops.mean(keras.ops.cast(moment, "float32")) for moment in moments]
                self.typical[key] = keras.ops.mean(keras.ops.stack(means))

    def renew(self) -> None:
        """Leaves the optimizer to the model that has it, and goes on with a successor."""
        self.optimizer, self.is_half_built = optimizers.optimizer_like(self.optimizer), False

    def build(self, variables: list[Any], weights: Owners) -> None:
        """If it fails, no weight takes the optimizer's slots, and no model may train with it until it is renewed."""
        if self.optimizer.built or not variables:
            return
        try:
            self._build(variables, weights)
        except BaseException:
            self.optimizer.built, self.is_half_built = False, True
            raise

    def build_when_used(self, weights: Owners, listeners: Sequence[Callable[[Any], None]]) -> None:
        """Only a model's step knows which weights this optimizer is for. It takes up their slots when it hears.

        That holds in a model that has outlived its editor too. `listeners` hear of each build, before any update.
        """
        optimizer, own = self.optimizer, copy.copy(self)
        weights = [(variable, copy.copy(weight)) for variable, weight in weights]  # Each shares its dict of slots.

        def build(variables: Sequence[Any]) -> None:
            known = {id(each): each for each in optimized_weights(optimizer)} if optimizer.built else {}
            if known.keys() >= (given := {id(each): each for each in variables}).keys():
                return
            with backend.outside_trace():
                if optimizer.built or own.is_half_built:
                    own.gather(weights)
                    optimizers.start_over(optimizer)
                own.build(list((given | known).values()), weights)
                for listener in listeners:
                    listener(optimizer)

        def apply(grads: Any, trainable_variables: Sequence[Any] | None = None) -> Any:
            variables = None if trainable_variables is None else list(trainable_variables)
            build(variables or ())
            return type(optimizer).apply(optimizer, grads, variables)

        hooks = {"build": build} if self.routes else {"build": build, "apply": apply}
        vars(optimizer).update({name: backend.unconverted(hook) for name, hook in hooks.items()})

    def _build(self, variables: list[Any], weights: Owners) -> None:
        by_id = {id(variable): weight for variable, weight in weights}
        owned = [(variable, by_id[id(variable)]) for variable in variables if id(variable) in by_id]

        def earlier(variable: Any | None, kind: str) -> Any | None:
            if variable is None:
                return None if kind == STEP_COUNT else self.counters.get(kind)
            return by_id[id(variable)].slots.get(slot_key(self.name, kind)) if id(variable) in by_id else None

        for _, weight in owned if self.typical else ():
            weight.guessed_moments |= not weight.slots
        no_decay = [variable for variable, weight in owned if self.name in weight.skips_decay]
        optimizers.build_optimizer(self.optimizer, variables, no_decay, earlier, self.typical)
        self.gather(weights)

    def _gather(self, optimizer: Any, weights: Owners, copy: bool) -> None:
        by_id: dict[int, Any] = {id(variable): weight for variable, weight in weights}
        for variable, weight in weights:
            if skips_weight_decay(optimizer, variable):
                weight.skips_decay |= {self.name}
        if not optimizer.built:
            return
        for variable, kind, slot in state_of(optimizer):
            if variable is None:
                self.counters[kind] = copy_of(slot) if copy else slot
            elif owner := by_id.get(id(variable)):
                owner.slots[slot_key(self.name, kind)] = copy_of(slot) if copy else slot
        if self.name != MAIN:
            paths = (by_id[id(each)].variable.path for each in optimized_weights(optimizer) if id(each) in by_id)
            self.trained = tuple(dict.fromkeys([*self.trained, *paths]))
