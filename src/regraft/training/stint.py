"""The stretch of a run between two edits, and how its steps are taken."""

from functools import partial
from typing import Any

from regraft.keras_bridge import leftovers
from regraft.keras_bridge.exhaustion import exhaustion_in
from regraft.keras_bridge.steps import Logs
from regraft.training.live import LiveModel
from regraft.training.priming import prime, priming
from regraft.training.rollback import Rollback


class Stint:
    """The first step after an edit is eager, so that it need not wait for a trace.

    Only the first. An eager step rounds differently, so if the clock decided how many there are, no run could be
    repeated bit for bit. Callers hold a turn.
    """

    def __init__(self, live: LiveModel) -> None:
        self._live = live
        self.stepper = live.stepper()
        self.version = live.version
        self.rollback = Rollback(self.stepper.model)

    def train(self, batch: Any, rows_vary: bool) -> Logs:
        """`rollback` must have been given its first copy."""
        live, stepper = self._live, self.stepper
        eagerly, live.course.just_edited = live.course.just_edited and stepper.can_step_eagerly, False
        if eagerly and (logs := self._train_eagerly(batch)) is not None:
            return logs
        if not stepper.has_trace:
            leftovers.sweep_if_due(before_trace=True)
        compiled = partial(stepper.train, batch, rows_vary)
        if not self.rollback.has_snapshot:
            prime(stepper, live.revision.tags, compiled)
        return compiled()

    def _train_eagerly(self, batch: Any) -> Logs | None:
        """None, with nothing changed, if memory runs out. A compiled step needs less."""
        try:
            with priming(self.stepper, self._live.revision.tags):
                return self.stepper.train_eagerly(batch)
        except Exception as error:
            if exhaustion_in(error) is None:
                raise
        self.rollback.restore()
        self.stepper.model.reset_metrics()
        self._live.room.make()
        return None
