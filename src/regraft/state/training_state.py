"""All that training has arrived at, apart from the weights."""

import math
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from regraft.model.internals import inner_optimizer
from regraft.model.optimizer_attributes import MAIN
from regraft.model.optimizers import schedule_of
from regraft.state.compile_settings import CompileSettings
from regraft.state.history import History
from regraft.weights.optimizer_set import OptimizerSet


@dataclass(eq=False)
class TrainingState:
    """`token` stands for it where it must not be kept alive."""

    compile_settings: CompileSettings
    optimizers: OptimizerSet = field(default_factory=OptimizerSet)
    history: History = field(default_factory=History)
    token: object = field(default_factory=object, init=False)

    def copy(self) -> "TrainingState":
        return TrainingState(self.compile_settings, self.optimizers.copy(), self.history.copy())

    @property
    def step_count(self) -> int:
        return self.optimizers.step_count

    @property
    def optimizer_name(self) -> str:
        return ", ".join(type(inner_optimizer(each.optimizer)).__name__ for each in self.optimizers.at_work) or "Adam"

    @property
    def has_schedule(self) -> bool:
        return any(schedule_of(each.optimizer) for each in self.optimizers.at_work[:1])

    def is_new_optimizer(self, optimizer: Any) -> bool:
        return optimizer is not None and optimizer is not self.optimizers.held().get(MAIN)


class BackedUp(NamedTuple):
    """What an editor knows of a folder that it has backed up into. `epochs` is None once that run has ended."""

    architecture: int
    epochs: range | None


class CallbackNotes:
    """Backups, logs and best scores outlast a run, and an edit may outdate them.

    Attributes:
        loggers: The CSVLoggers that have written, with their columns.
    """

    def __init__(self) -> None:
        self.backups: dict[str, BackedUp] = {}
        self.loggers: weakref.WeakKeyDictionary[Any, list[str] | None] = weakref.WeakKeyDictionary()
        self._best: weakref.WeakKeyDictionary[Any, tuple[Any, int]] = weakref.WeakKeyDictionary()

    def note_best(self, callback: Any, architecture: int) -> None:
        best = callback.best
        if best is not None and math.isfinite(best) and self._best.get(callback, (None,))[0] != best:
            self._best[callback] = (best, architecture)

    def best_predates(self, callback: Any, architecture: int) -> bool:
        if callback.params is not None:
            self.note_best(callback, 0)  # It has run before, and if not here, then on the model that the editor opened.
        best, seen_at = self._best.get(callback, (None, architecture))
        return bool(seen_at != architecture and callback.best == best)
