"""The optimizer across edits. Slots travel with their weights; the step count and learning rate go from one to the next."""

from collections.abc import Mapping
from typing import Any

from regraft.keras_bridge import optimizers
from regraft.keras_bridge.variables import copy_of, nbytes
from regraft.weights.cache import Weight


class OptimizerState:
    """Holds the current optimizer, which is built only when someone needs its slots."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self._counters: dict[str, Any] = {}

    @classmethod
    def taken_from(cls, optimizer: Any, weights: Mapping[int, Weight], *, copy: bool) -> "OptimizerState":
        """Goes on where `optimizer` is. `weights` are keyed by the `id` of the variables that it knows them as."""
        state = cls(optimizers.successor(optimizer, share=not copy))
        state._gather(optimizer, weights, copy)
        return state

    @property
    def has_history(self) -> bool:
        """Whether it, or one before it, has been built."""
        return bool(self._counters)

    @property
    def counter_bytes(self) -> int:
        return sum(nbytes(counter) for counter in self._counters.values())

    def gather(self, weights: Mapping[int, Weight]) -> None:
        """Hands the optimizer's slots to their weights, whoever built it."""
        self._gather(self.optimizer, weights, copy=False)

    def renew(self) -> None:
        """Leaves the optimizer to the model that has it, and goes on with a successor."""
        self.optimizer = optimizers.successor(self.optimizer)

    def build(self, variables: list[Any], weights: Mapping[int, Weight]) -> None:
        if self.optimizer.built or not variables:
            return

        def earlier(variable: Any | None, key: str) -> Any | None:
            if variable is None:
                return None if key == "_iterations" else self._counters.get(key)
            return weights[id(variable)].slots.get(key)

        no_decay = [variable for variable in variables if weights[id(variable)].skips_decay]
        optimizers.build_optimizer(self.optimizer, variables, no_decay, earlier)
        self.gather(weights)

    def _gather(self, optimizer: Any, weights: Mapping[int, Weight], copy: bool) -> None:
        if not optimizer.built:
            return
        for variable, key, slot in optimizers.state_of(optimizer):
            if variable is None:
                self._counters[key] = copy_of(slot) if copy else slot
            elif weight := weights.get(id(variable)):
                weight.slots[key] = copy_of(slot) if copy else slot
                weight.skips_decay = optimizers.skips_weight_decay(optimizer, variable)
