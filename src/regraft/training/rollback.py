"""A way back from NaN. By the time the loss shows it, the step has written NaN into the weights.

The loss may never show it: on some CPUs a ReLU turns NaN into 0.
"""

import time
from typing import Any, NamedTuple

from regraft.backend import backend
from regraft.model.optimizers import rate_variable
from regraft.model.steps import broadcast_weights, is_on_several_workers
from regraft.model.variables import all_within_range, write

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

    def __init__(self, model: Any) -> None:
        self._model = model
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
        broadcast_weights(self._model)  # Before the copy, or going back to it would part them again.
        rate = rate_variable(self._model.optimizer)
        variables = [each for each in self._model.variables + self._model.optimizer.variables if each is not rate]
        when = f"before batch {batch + 1} of epoch {epoch + 1}" if batch else f"at the start of epoch {epoch + 1}"
        self._candidate = _Copy(variables, [backend.read(variable) for variable in variables], when)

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
