"""All that training has arrived at, apart from the weights. A rewind puts another course in its place."""

from dataclasses import dataclass, field

from regraft.training.history import History
from regraft.training.recipe import Recipe
from regraft.weights.slots import OptimizerState


@dataclass(eq=False)
class Course:
    """`token` stands for it where it must not be kept alive."""

    recipe: Recipe
    optimizer: OptimizerState | None = None
    history: History = field(default_factory=History)
    token: object = field(default_factory=object, init=False)

    def copy(self) -> "Course":
        return Course(self.recipe, self.optimizer and self.optimizer.copy(), self.history.copy())
