"""A way back from NaN. By the time the loss shows it, the step has written NaN into the weights.

The loss may never show it: on some CPUs a ReLU turns NaN into 0.
"""

import time
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from regraft.backend import backend
from regraft.model.internals import inner_optimizer
from regraft.model.optimizers import is_multi, rate_variable
from regraft.model.steps import broadcast_state, is_on_several_workers
from regraft.model.variables import all_within_range, write
from regraft.weights.optimizer_set import OptimizerSet

SECONDS_BETWEEN_SNAPSHOTS = 30
BATCHES_BETWEEN_SNAPSHOTS = 500


class _Copy(NamedTuple):
    variables: list[Any]
    values: list[Any]
    when: str


class Rollback:
    """Keeps a copy of weights and optimizer state on the device, from the start of each epoch and each half minute.

    A copy replaces the one before only once a step from it has given a finite loss. Several workers count
    batches, since by their clocks they would go back to different steps.
    """

    def __init__(self, model: Any, optimizers: OptimizerSet) -> None:
        self._model, self._optimizers = model, optimizers
        self._proven: _Copy | None = None
        self._candidate: _Copy | None = None
        self._due = 0.0
        self._is_judged = False

    def is_due(self, batch: int) -> bool:
        if is_on_several_workers(self._model):
            return not batch % BATCHES_BETWEEN_SNAPSHOTS
        return not batch or time.monotonic() >= self._due

    def keep(self, epoch: int, batch: int) -> None:
        self._due = time.monotonic() + SECONDS_BETWEEN_SNAPSHOTS
        state = [each for optimizer in self._optimizers for each in _state_of(optimizer.optimizer)]
        broadcast_state(self._model, state)  # Before the copy, or going back to it would part the workers again.
        variables = self._model.variables + state
        when = f"before batch {batch + 1} of epoch {epoch + 1}" if batch else f"at the start of epoch {epoch + 1}"
        self._candidate = _Copy(variables, [backend.read(variable) for variable in variables], when)

    def during_step(self) -> AbstractContextManager[None]:
        """An optimizer may make slots within a step. Their first values then join the copies."""
        return self._optimizers.watched(self._add_slots_of, built_too=False)

    def _add_slots_of(self, optimizer: Any) -> None:
        for copy in filter(None, (self._proven, self._candidate)):
            known = {id(vars(each)) for each in copy.variables}  # An alias has the same dict.
            new = [each for each in _state_of(optimizer) if id(vars(each)) not in known]
            copy.variables.extend(new)
            copy.values.extend(map(backend.read, new))

    def step_was_finite(self) -> None:
        self._proven, self._candidate, self._is_judged = self._candidate or self._proven, None, False

    @property
    def has_snapshot(self) -> bool:
        return self._proven is not None

    def weights_are_sound(self) -> bool:
        """Looks once after each step."""
        self._is_judged = self._is_judged or all_within_range(self._model.trainable_variables)
        return self._is_judged

    def restore(self) -> str:
        """Returns when the restored values are from."""
        snapshot = self._proven or self._candidate
        assert snapshot is not None
        write(snapshot.variables, snapshot.values)
        return snapshot.when


def _state_of(optimizer: Any) -> list[Any]:
    """A learning rate that has been set since is to stay. A MultiOptimizer's optimizers each have their own state."""
    inner = inner_optimizer(optimizer).optimizers if is_multi(optimizer) else ()
    others = {id(rate_variable(optimizer)), *(id(variable) for each in inner for variable in each.variables)}
    return [each for each in optimizer.variables if id(each) not in others]
