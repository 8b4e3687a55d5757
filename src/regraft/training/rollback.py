"""A way back from a NaN loss. By the time the loss shows it, the step has written NaN into the weights."""

import time
from typing import Any, NamedTuple

from regraft.keras_bridge.optimizers import rate_variable
from regraft.keras_bridge.variables import all_sound, read, write

SECONDS_BETWEEN_SNAPSHOTS = 30


class _Snapshot(NamedTuple):
    variables: list[Any]
    values: list[Any]
    when: str


class Rollback:
    """Keeps a copy of weights and optimizer state on the device, from the start of each epoch and each half minute.

    A copy replaces the one before only once a step from it has given a finite loss.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._proven: _Snapshot | None = None
        self._candidate: _Snapshot | None = None
        self._due = 0.0

    def before_step(self, epoch: int, batch: int) -> None:
        if batch and time.monotonic() < self._due:
            return
        self._due = time.monotonic() + SECONDS_BETWEEN_SNAPSHOTS
        if self._proven is None or self.weights_are_sound():
            rate = rate_variable(self._model.optimizer)
            variables = [each for each in self._model.variables + self._model.optimizer.variables if each is not rate]
            when = f"before batch {batch + 1} of epoch {epoch + 1}" if batch else f"at the start of epoch {epoch + 1}"
            self._candidate = _Snapshot(variables, [read(variable) for variable in variables], when)

    def step_was_finite(self) -> None:
        self._proven, self._candidate = self._candidate or self._proven, None

    @property
    def has_snapshot(self) -> bool:
        return self._proven is not None

    def weights_are_sound(self) -> bool:
        return all_sound(self._model.trainable_variables)

    def restore(self) -> str:
        """Returns when the restored values are from."""
        snapshot = self._proven or self._candidate
        assert snapshot is not None
        write(snapshot.variables, snapshot.values)
        return snapshot.when
