"""What the layers with no rule are fed while they are refitted and checked."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from regraft.errors import counted
from regraft.graph.flat_graph import Step, Wire
from regraft.model.block_runs import BlockRunner, random_tensor
from regraft.model.forward_passes import LayerObjects, LayerRunner, on_host
from regraft.repair.block_readers import EQUATIONS, Batch, rows_in
from regraft.repair.refit import RefitSample
from regraft.weights.revision import Revision

_POSITIONS_AT_ONCE, _INPUT_VALUES = 1024, 2**24
_FEWEST_ROWS, _MOST_ROWS = 8, 2048
_HELD_OUT = 1 / 8


@dataclass(frozen=True)
class BlockSample:
    """What the old layer is fed. The `held_out` batches are for the check alone.

    `edited` has, for each of both kinds, the inputs that the edited blocks before it have changed, by their wires.
    """

    seen: Sequence[Batch]
    held_out: Sequence[Batch]
    is_data: bool = True
    edited: Sequence[Mapping[Wire, Any]] = ()

    @property
    def label(self) -> str:
        return counted(rows_in(self.held_out), "row") if self.is_data else "random inputs"


class SampleRun:
    """Takes rows of the data through the old model, layer by layer, and stops at each of `steps` with its sample.

    Only tensors that are still needed are held, so a deep model gets as many rows as a shallow one. What an edited
    block gives goes along beside the old values, through the layers in `passing`, which are given by identity.
    """

    def __init__(
        self,
        before: Revision,
        steps: Sequence[Step],
        sample: RefitSample,
        only_check: bool,
        passing: Collection[int] = (),
    ) -> None:
        flat = self._flat = before.flat
        self._stops = {step.key for step in steps}
        self._sample, self._only_check, self._passing = sample, only_check, passing
        self._runner = LayerRunner(flat, sample.layers, before.variables(), {})
        leading = flat.leading_to([step.outputs[0] for step in steps], flat.inputs)
        first = min(map([step.key for step in leading].index, self._stops))
        self._start, self._steps = leading[:first], leading[first:]
        self._last_user = {wire: step for step in self._steps for wire in step.inputs}
        self._edited: list[dict[Wire, Any]] = []

    def __iter__(self) -> Iterator[tuple[Step, BlockSample]]:
        seen, held_out = self._batches()
        tensors = [self._at_first_stop(batch) for batch in (*seen, *held_out)]
        self._edited = [{} for _ in tensors]
        for step, *_ in zip(*(self._runner.each(self._steps, each) for each in tensors), strict=True):
            is_fed_edited = not self._edited[0].keys().isdisjoint(step.inputs)
            if step.key in self._stops:
                batches = [[each[wire] for wire in step.inputs] for each in tensors]
                edited = list(map(dict, self._edited)) if is_fed_edited else []
                yield step, BlockSample(batches[: len(seen)], batches[len(seen) :], edited=edited)
            elif is_fed_edited and step.node.identity in self._passing:
                for old, new in zip(tensors, self._edited, strict=True):
                    new |= self._runner.run([step], old | new, step.outputs)
            for each in self._edited:
                for wire in (wire for wire in step.inputs if self._last_user[wire] is step):
                    each.pop(wire, None)

    def hand_on(self, step: Step, block: Callable[[Batch], Sequence[Any]], batches: Sequence[Batch]) -> None:
        """Says what the block at which it has stopped now makes of its batches, in case a later one is fed that."""
        if not self._last_user.keys().isdisjoint(step.outputs):
            for each, batch in zip(self._edited, batches, strict=True):
                each.update(zip(step.outputs, block(batch), strict=False))

    def _at_first_stop(self, arrays: Batch) -> dict[Wire, Any]:
        wanted = self._last_user.keys() - {wire for step in self._steps for wire in step.outputs}
        return self._runner.run(self._start, self._runner.input_tensors(arrays), wanted)

    def _batches(self) -> tuple[list[Batch], list[Batch]]:
        fixed, positions, values = self._flat.spec_of(self._flat.inputs[0]).shape[0], 1, 1
        for step in self._runner.each(self._steps, row := self._at_first_stop(self._sample.inputs(fixed or 1))):
            values = max(values, sum(math.prod(each.shape[1:]) for each in row.values()))
            if step.key in self._stops:
                positions = max(positions, math.prod(row[step.inputs[0]].shape[1:-1]))
        rows = 0 if self._only_check else min(EQUATIONS // positions, _INPUT_VALUES // values, _MOST_ROWS)
        arrays = self._sample.inputs(max(_FEWEST_ROWS, fixed or 0, rows))
        rows, at_once = len(arrays[0]), fixed or max(1, _POSITIONS_AT_ONCE // positions)
        seen = 0 if self._only_check else int(rows * (1 - _HELD_OUT))
        if fixed:  # It takes whole batches only.
            rows, seen = rows - rows % fixed, seen - seen % fixed

        def batches(start: int, end: int) -> list[Batch]:
            return [[x[at : min(at + at_once, end)] for x in arrays] for at in range(start, end, at_once)]

        return batches(0, seen), batches(seen, rows)


def scaled_noise(before: Revision, block: BlockRunner, unknown: int) -> BlockSample:
    """It serves to choose units and to check, and says too little of the data for a refit."""
    positions = math.prod(size or unknown for size in block.specs[0].shape[1:-1])
    flat, batch = before.flat, block.random_inputs(max(2, _POSITIONS_AT_ONCE // positions), unknown)
    runner = LayerRunner(flat, LayerObjects(before.checked, {}), before.variables(), {})
    wires = set(block.step.operands)
    with suppress(Exception):  # It is scaled like what the layers before make of noise, if they take that.
        given = {wire: random_tensor(flat.spec_of(wire), 2, unknown) for wire in flat.inputs}
        found = runner.run(flat.leading_to(wires, flat.inputs), given, wires)
        for at, (wire, spec) in enumerate(zip(block.step.inputs, block.specs, strict=True)):
            if wire in wires and "float" in spec.dtype and (scale := float(on_host(found[wire]).std())) > 0:
                batch[at] *= scale
    return BlockSample([batch], [batch], is_data=False)
