"""The batches of one execution, as the steps take them: on the device, and stacked where one call can loop."""

import itertools
import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from regraft.backend import backend
from regraft.backend.interface import is_numbers
from regraft.data.sources import Batch, is_composite
from regraft.model.keras_context import Placement
from regraft.model.out_of_memory import out_of_memory_in

_MOST_VALUES_IN_A_STACK = 2**24


class StepCall(NamedTuple):
    """`data` is what a step is given of the `batches`: the only one, or all of them stacked."""

    data: Batch
    batches: Sequence[Batch]

    @staticmethod
    def of(batches: Sequence[Batch]) -> "StepCall":
        """With its data where the batches are."""
        return StepCall(_stacked(batches), batches)

    @property
    def is_stacked(self) -> bool:
        return len(self.batches) > 1


class Execution:
    """The batches between two calls of the callbacks: `steps_per_execution` of them, or the rest of the epoch."""

    def __init__(self, batches: Sequence[Batch], sample: Batch, placement: Placement) -> None:
        self.batches, self._sample, self._placement = batches, sample, placement
        self._shapes = list(map(_shapes_in, batches))
        self.shapes = frozenset(self._shapes)
        self._calls: dict[bool, list[StepCall]] = {}

    def calls(self, stacks: bool) -> list[StepCall]:
        if stacks not in self._calls:
            count = self._stackable() if stacks else 1
            groups = [self.batches[:count], *([each] for each in self.batches[count:])]
            self._calls = {stacks: [StepCall(self._on_device(_stacked(group)), group) for group in groups]}
        return self._calls[stacks]

    def with_other_shapes(self, known: Collection[Hashable]) -> list[StepCall]:
        """One call for each shape of batch that is not among those."""
        new = {shapes: batch for shapes, batch in zip(self._shapes, self.batches, strict=True) if shapes not in known}
        return [StepCall(self._on_device(batch), [batch]) for batch in new.values()]

    def _stackable(self) -> int:
        """The first batches, as far as they are alike. Only those like the sample, since each shape needs a loop."""
        first, arrays = self.batches[0], keras.tree.flatten(tuple(self.batches[0]))
        is_dense = all(each is None or _is_dense(each) for each in arrays)
        if not is_dense or _row_shapes(first) != _row_shapes(self._sample):
            return 1
        count = len(list(itertools.takewhile(self._shapes[0].__eq__, self._shapes)))
        values = sum(math.prod(each.shape) for each in arrays if each is not None)
        return count if count * values <= _MOST_VALUES_IN_A_STACK else 1

    def _on_device(self, batch: Batch) -> Batch:
        """A strategy sends each replica its own rows. With no room now, the step tries again and may make some."""
        try:
            if self._placement.strategy is None:
                return Batch(*backend.batch_to_device(tuple(batch), self._placement.device))
        except Exception as error:
            if out_of_memory_in(error) is None:
                raise
        return batch


def _shapes_in(batch: Batch) -> Hashable:
    parts = keras.tree.flatten(tuple(batch))
    return tuple((tuple(part.shape), part.dtype) if hasattr(part, "shape") else None for part in parts)


def _row_shapes(batch: Batch) -> list[tuple[int, ...]]:
    return [tuple(part.shape[1:]) for part in keras.tree.flatten(batch[:2]) if hasattr(part, "shape")]


def _is_dense(part: Any) -> bool:
    return is_numbers(part) or (keras.ops.is_tensor(part) and not is_composite(part))


def _stacked(batches: Sequence[Batch]) -> Batch:
    def stack(*parts: Any) -> Any:
        if parts[0] is None:
            return None
        with backend.beside(parts[0]):
            return np.stack(parts) if isinstance(parts[0], np.ndarray) else keras.ops.stack(parts)

    return batches[0] if len(batches) == 1 else Batch(*keras.tree.map_structure(stack, *map(tuple, batches)))
