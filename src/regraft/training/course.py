"""All that training has arrived at, apart from the weights. A rewind puts another training state in its place."""

from dataclasses import dataclass, field
from typing import Any

import keras

from regraft.keras_bridge.internals import core
from regraft.keras_bridge.optimizer_parts import schedule_of, step_count
from regraft.training.history import History
from regraft.training.recipe import Recipe
from regraft.weights.slots import OptimizerState

DEFAULT_RATE = 0.001


@dataclass(eq=False)
class Course:
    """`token` stands for it where it must not be kept alive.

    `just_edited` says that the model has not taken a step since an edit made it. That step is eager, which rounds
    differently, so it is part of what a checkpoint or a workspace needs to go on bit for bit.
    """

    recipe: Recipe
    optimizer: OptimizerState | None = None
    history: History = field(default_factory=History)
    just_edited: bool = False
    token: object = field(default_factory=object, init=False)

    def copy(self) -> "Course":
        return Course(self.recipe, self.optimizer and self.optimizer.copy(), self.history.copy(), self.just_edited)

    def optimizer_or_default(self) -> OptimizerState:
        """To be called within the editor's context."""
        self.optimizer = self.optimizer or OptimizerState(keras.optimizers.Adam(DEFAULT_RATE))
        return self.optimizer

    @property
    def step_count(self) -> int:
        return step_count(self.optimizer.optimizer) if self.optimizer else 0

    @property
    def optimizer_name(self) -> str:
        return type(core(self.optimizer.optimizer)).__name__ if self.optimizer else "Adam"

    @property
    def has_schedule(self) -> bool:
        return self.optimizer is not None and schedule_of(self.optimizer.optimizer) is not None

    def is_new_optimizer(self, optimizer: Any) -> bool:
        return optimizer is not None and (self.optimizer is None or optimizer is not self.optimizer.optimizer)
