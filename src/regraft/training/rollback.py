"""A way back from NaN. By the time the loss shows it, the step has written NaN into the weights.

The loss may never show it: on some CPUs a ReLU turns NaN into 0.
"""

import time
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from regraft.model.internals import inner_optimizer
from regraft.model.optimizers import is_multi, rate_variable
from regraft.model.steps import broadcast_state, is_on_several_workers
from regraft.model.variables import SnapshotValue, all_within_range, running_states, value_for, write
from regraft.state.editor_state import EditorState
from regraft.weights.weight_cache import Weight

SECONDS_BETWEEN_SNAPSHOTS = 30
BATCHES_BETWEEN_SNAPSHOTS = 500


class _Copy(NamedTuple):
    """`guessed` are the weights whose second moments the next step was still to size."""

    variables: list[Any]
    values: list[SnapshotValue]
    metrics: list[tuple[Any, SnapshotValue]]
    guessed: list[Weight]
    is_first: bool
    when: str


class Rollback:
    """Keeps a copy of weights and optimizer state, from the start of each epoch and each half minute.

    A copy replaces the one before only once a step from it has given a finite loss. Several workers count
    batches, since by their clocks they would go back to different steps.
    """

    def __init__(self, state: EditorState, model: Any) -> None:
        self._state, self._model, self._optimizers = state, model, state.optimizers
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
        variables, take = (
            [*self._model.variables, *running_states(self._model), *state],
            self._state.rollback_values.take,
        )
        when = f"before batch {batch + 1} of epoch {epoch + 1}" if batch else f"at the start of epoch {epoch + 1}"
        metrics = [(each, take(each)) for each in self._model.metrics_variables]
        guessed = [each for each in self._state.revision.tags if each.guessed_moments]
        self._candidate = _Copy(variables, list(map(take, variables)), metrics, guessed, not self.has_snapshot, when)

    def during_step(self) -> AbstractContextManager[None]:
        """An optimizer may make slots within a step. Their first values then join the copies."""
        return self._optimizers.watched(self._add_slots_of, built_too=False)

    def _add_slots_of(self, optimizer: Any) -> None:
        for copy in filter(None, (self._proven, self._candidate)):
            known = {id(vars(each)) for each in copy.variables}  # An alias has the same dict.
            new = [each for each in _state_of(optimizer) if id(vars(each)) not in known]
            copy.values.extend(list(map(self._state.rollback_values.take, new)))  # All or, with no room, none.
            copy.variables.extend(new)

    def step_was_finite(self) -> None:
        self._proven, self._candidate, self._is_judged = self._candidate or self._proven, None, False

    @property
    def has_snapshot(self) -> bool:
        return self._proven is not None

    def weights_are_sound(self) -> bool:
        """Looks once after each step."""
        if not self._is_judged:
            variables = self._model.trainable_variables
            self._is_judged = self._state.memory_retry.attempt(lambda: all_within_range(variables))
        return self._is_judged

    def restore(self) -> str:
        """Returns when the restored values are from."""
        snapshot = self._proven or self._candidate
        assert snapshot is not None
        _write_back(zip(snapshot.variables, snapshot.values, strict=True))
        return snapshot.when

    @property
    def latest(self) -> _Copy:
        copy = self._candidate or self._proven
        assert copy is not None
        return copy

    def restore_latest(self) -> None:
        """With the metrics and all else that steps change, so that the same steps can follow."""
        copy = self.latest
        self._model.reset_metrics()  # For those that a step has built since.
        _write_back([*zip(copy.variables, copy.values, strict=True), *copy.metrics])
        for weight in copy.guessed:
            weight.guessed_moments = True
        if copy.is_first:
            self._proven, self._candidate = None, copy


def _write_back(pairs: Iterable[tuple[Any, SnapshotValue]]) -> None:
    """One at a time, since the device may have no room for more."""
    for variable, value in pairs:
        write([variable], [value_for(variable, value.value)])


def _state_of(optimizer: Any) -> list[Any]:
    """A learning rate that has been set since is to stay. A MultiOptimizer's optimizers each have their own state."""
    inner = inner_optimizer(optimizer).optimizers if is_multi(optimizer) else ()
    others = {id(rate_variable(optimizer)), *(id(variable) for each in inner for variable in each.variables)}
    return [each for each in optimizer.variables if id(each) not in others]
