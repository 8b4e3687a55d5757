"""All that training has arrived at, apart from the weights."""

import math
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras

from regraft.model.internals import inner_optimizer
from regraft.model.optimizers import schedule_of, step_count
from regraft.state.compile_settings import CompileSettings
from regraft.state.history import History
from regraft.weights.optimizer_slots import OptimizerState

DEFAULT_RATE = 0.001


@dataclass(eq=False)
class TrainingState:
    """`token` stands for it where it must not be kept alive.

    `just_edited` says that the model has not taken a step since an edit made it. That step is eager, which rounds
    differently, so it is part of what a checkpoint or a workspace needs to go on bit for bit.
    """

    compile_settings: CompileSettings
    optimizer: OptimizerState | None = None
    history: History = field(default_factory=History)
    just_edited: bool = False
    token: object = field(default_factory=object, init=False)

    def copy(self) -> "TrainingState":
        return TrainingState(
            self.compile_settings, self.optimizer and self.optimizer.copy(), self.history.copy(), self.just_edited
        )

    def optimizer_or_default(self) -> OptimizerState:
        """To be called within the editor's context."""
        self.optimizer = self.optimizer or OptimizerState(keras.optimizers.Adam(DEFAULT_RATE))
        return self.optimizer

    @property
    def step_count(self) -> int:
        return step_count(self.optimizer.optimizer) if self.optimizer else 0

    @property
    def optimizer_name(self) -> str:
        return type(inner_optimizer(self.optimizer.optimizer)).__name__ if self.optimizer else "Adam"

    @property
    def has_schedule(self) -> bool:
        return self.optimizer is not None and schedule_of(self.optimizer.optimizer) is not None

    def is_new_optimizer(self, optimizer: Any) -> bool:
        return optimizer is not None and (self.optimizer is None or optimizer is not self.optimizer.optimizer)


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
