"""How much data a repair may use, so that it costs a few training steps and bounded memory.

Costs are counted in multiplications and not timed, so that the same edit always gives the same weights.
"""

import math
from collections.abc import Iterable

from regraft.graph.flat import Step
from regraft.graph.shapes import Shape
from regraft.weights.channels.survey import Survey

MOST_ROWS = 2048
_BYTES = 256 * 2**20
_STEPS_FOR_RUNNING, _STEPS_FOR_SOLVING, _STEPS_FOR_CHOOSING = 3, 4, 3
# What a step costs besides its products, in multiplications that take as long.
_PER_STEP, _PER_LAYER, _PER_PARAMETER, _PER_VALUE = 2e7, 2e6, 60, 40


class Budget:
    """The rows and equations that a refit can afford. `unknown` stands in for each size that the model leaves open."""

    def __init__(self, channel_layout: Survey, batch_size: int, unknown: int) -> None:
        self.batch_size, self._unknown = batch_size, unknown
        steps = channel_layout.flat.steps.values()
        params = sum(channel_layout.checked.params_of(node) for node in channel_layout.checked.graph.nodes.values())
        per_row = sum(self.cost(channel_layout, step) for step in steps)
        self._step = 3 * batch_size * per_row + _PER_PARAMETER * params + _PER_LAYER * len(steps) + _PER_STEP

    def cost(self, channel_layout: Survey, step: Step) -> float:
        """Of one row through one layer."""
        values = self.values(step.specs[0].shape)
        found = channel_layout.findings[step.key]
        if not step.operands or step.node.class_name == "Embedding":
            return values * _PER_VALUE
        if found.kernel_axes:
            shape = step.specs[0].shape
            positions = values / (shape[1 if step.node.settings.get("data_format") == "channels_first" else -1] or 1)
        else:
            positions = self.values(channel_layout.flat.spec_of(step.operands[0]).shape[:-1])
        return (
            channel_layout.checked.params_of(step.node) * positions * _has_kernel(channel_layout, step)
            + values * _PER_VALUE
        )

    def values(self, shape: Shape) -> int:
        """In one row."""
        return math.prod(size or self._unknown for size in shape[1:])

    def rows(self, cost_per_row: float, held: Iterable[Shape]) -> int:
        """For a sample of which the tensors of the `held` shapes are in memory at once."""
        by_memory = _BYTES / (4 * sum(map(self.values, held)) or 1)
        by_time = _STEPS_FOR_RUNNING * self._step / (cost_per_row or 1)
        return int(max(self.batch_size, min(MOST_ROWS, by_memory, by_time)))

    def rows_at_once(self, shapes: Iterable[Shape]) -> int:
        largest = max(map(self.values, shapes), default=1)
        return max(self.batch_size, _BYTES // (16 * largest))

    def equations(self, features: int, outputs: int, shares: int) -> int:
        """For one of `shares` least-squares problems."""
        allowed = _STEPS_FOR_SOLVING * self._step / shares
        # With more equations than features, the Gram matrix is of the features. Otherwise it is of the equations.
        many = (allowed - features**3) / (features * (features / 2 + 3 * outputs + _PER_VALUE * 4))
        count = features
        while count > 64 and count * (count**2 + features * (count / 2 + 3 * outputs + _PER_VALUE * 4)) > allowed:
            count = int(count * 0.9)
        count = min(int(many), 24 * features + MOST_ROWS) if many > features else max(count, 64)
        return int(min(count, max(64, _BYTES / 32 / features)))

    def can_choose(self, channels: int, kept: int) -> bool:
        """Whether there is time to choose channels one by one."""
        return channels**3 + 8 * channels * kept**2 <= _STEPS_FOR_CHOOSING * self._step + 1e9


def _has_kernel(channel_layout: Survey, step: Step) -> bool:
    return any(len(spec.shape) > 1 for spec in channel_layout.checked.variables_of(step.node).values())
