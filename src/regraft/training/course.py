"""All that training has arrived at, apart from the weights. A rewind puts another course in its place."""

from dataclasses import dataclass, field

from regraft.training.history import History
from regraft.training.recipe import Recipe
from regraft.weights.slots import OptimizerState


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
