"""One output's answers for many rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from regraft.backend.interface import TensorFunction
from regraft.graph.flat import Wire
from regraft.insight.effort import Effort
from regraft.insight.task import Task
from regraft.keras_bridge.internals import mask_of
from regraft.keras_bridge.passes import Passes


class Predictor(NamedTuple):
    """Of the positions in a row, such as its time steps or pixels, it takes every `step`-th."""

    passes: Passes
    wire: Wire
    task: Task
    effort: Effort
    step: int

    def __call__(self, inputs: Sequence[Any]) -> tuple[Any, Any | None, Any]:
        """Rows by positions: predictions, their probabilities, and whether each is outside the padding."""
        rows, batch = len(inputs[0]), self.effort.batch
        parts = []
        for start in range(0, rows, batch):
            chosen = np.arange(start, start + batch) % rows if self.effort.fixed_batch else slice(start, start + batch)
            purpose = ("answers", self.wire, self.task, self.step)
            parts.append(self.passes.run(purpose, self._answer_function, [array[chosen] for array in inputs])[0])
        answers = [np.concatenate(column)[:rows] for column in zip(*parts, strict=True)]
        masked = len(answers) > (2 if self.task.kind == "classes" else 1)
        unmasked = answers.pop() > 0 if masked else np.ones(answers[0].shape, bool)
        return *self.task.read(answers), unmasked

    def _answer_function(self) -> tuple[TensorFunction, None]:
        steps = self.passes.steps_to([self.wire])

        def answer(inputs: Sequence[Any]) -> list[Any]:
            output = self.passes.infer(steps, inputs, [self.wire])[self.wire]
            answers = list(self.task.answers(output))
            shape = tuple(answers[0].shape)
            if (mask := mask_of(output)) is not None and tuple(mask.shape) == shape[: len(mask.shape)]:
                padded = (*mask.shape, *(1,) * (len(shape) - len(mask.shape)))
                answers.append(ops.broadcast_to(ops.reshape(mask, padded), shape))
            if len(shape) != 2:
                answers = [ops.reshape(each, (shape[0], -1)) for each in answers]
            return answers if self.step == 1 else [each[:, :: self.step] for each in answers]

        return answer, None


def step_for(truth: Any, most: int, last_axis: int) -> int:
    """The step that leaves about `most` positions in all, and does not keep to one channel."""
    step = min(math.ceil(truth.size / most), truth.shape[1])
    while step > 1 and math.gcd(step, last_axis) > 1:
        step += 1
    return int(step)
