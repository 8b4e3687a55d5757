"""How many rows an inspection can afford."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from regraft.graph.flat import Flat, Step
from regraft.graph.shapes import Shape

# In multiply-adds: about 20 ms and a second on two CPU cores.
_LIGHT, _HEAVY = 5e8, 3e10
_ACCELERATOR = 20
_PER_VALUE = 50  # Writing a value costs about that many.
_VALUES_AT_ONCE = 2**24


class Effort(NamedTuple):
    """The cost of one row's forward pass. `fixed_batch` is the batch size that the model insists on, if it does.

    It goes by shapes and not by the clock, so the sample stays the same.
    """

    work: float
    widest: int
    fixed_batch: int | None

    @staticmethod
    def of(flat: Flat, inputs: Sequence[Any], device: str) -> "Effort":
        unknown = max(
            size
            for wire, array in zip(flat.inputs, inputs, strict=True)
            for size, given in ((1, None), *zip(array.shape[1:], flat.spec_of(wire).shape[1:], strict=False))
            if given is None
        )

        def values(shape: Shape) -> int:
            return math.prod(unknown if size is None else size for size in shape)

        sizes = [values(spec.shape[1:]) for step in flat.steps.values() for spec in step.specs]
        work = _PER_VALUE * sum(sizes)
        work += sum(_multiplied(flat, step) * values(_positions(flat, step)) for step in flat.steps.values())
        fixed = next((size for wire in flat.inputs if (size := flat.spec_of(wire).shape[0])), None)
        return Effort(max(work, 1) / (1 if device.startswith("cpu") else _ACCELERATOR), max(1, *sizes), fixed)

    def rows(self, usual: int, most: int, passes: int = 1) -> int:
        """Up to `most` where that is light work, and fewer than `usual` only where that would be heavy."""
        work = self.work * passes
        return int(max(1, min(most, max(usual, _LIGHT / work), _HEAVY / work)))

    @property
    def batch(self) -> int:
        return self.fixed_batch or max(1, _VALUES_AT_ONCE // self.widest)


def _multiplied(flat: Flat, step: Step) -> int:
    """The weights that take part at each position. An embedding is only looked up."""
    specs = flat.checked.variables_of(step.node).items()
    return sum(spec.params for name, spec in specs if len(spec.shape) > 1 and "embeddings" not in name)


def _positions(flat: Flat, step: Step) -> Shape:
    """The pixels or time steps at which a layer applies its weights."""
    shape = step.specs[0].shape
    if step.operands and len(source := flat.spec_of(step.operands[0]).shape) > len(shape):
        shape = source  # A recurrent layer that gives only its last step.
    return shape[2:] if step.node.settings.get("data_format") == "channels_first" else shape[1:-1]
