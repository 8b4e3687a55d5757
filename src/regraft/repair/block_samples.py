"""What the layers with no rule are fed while they are refitted and checked."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from regraft.errors import counted
from regraft.graph.flat_graph import Step, Wire
from regraft.model.block_runs import BlockRunner, random_tensor
from regraft.model.forward_passes import LayerObjects, LayerRunner, on_host
from regraft.repair.block_readers import EQUATIONS, Batch
from regraft.repair.refit import RefitSample
from regraft.weights.revision import Revision

_POSITIONS_AT_ONCE, _INPUT_VALUES = 1024, 2**26
_FEWEST_ROWS, _MOST_ROWS = 8, 2048
HELD_OUT = 1 / 8


@dataclass(frozen=True)
class BlockSample:
    """What the old layer is fed. The `held_out` batches are for the check alone."""

    seen: Sequence[Batch]
    held_out: Sequence[Batch]
    is_data: bool = True

    @property
    def label(self) -> str:
        return counted(sum(len(batch[0]) for batch in self.held_out), "row") if self.is_data else "random inputs"


def samples_for(
    before: Revision, steps: Sequence[Step], sample: RefitSample, only_check: bool
) -> dict[int, BlockSample]:
    """By identity, from one run of the old model."""
    flat, wires = before.flat, {wire for step in steps for wire in step.inputs}
    runner = LayerRunner(flat, sample.layers, before.variables(), {})
    leading = flat.leading_to(wires, flat.inputs)

    def run(arrays: Sequence[Any]) -> dict[Any, Any]:
        return runner.run(leading, runner.input_tensors(arrays), wires)

    fixed = flat.spec_of(flat.inputs[0]).shape[0]
    first = run(sample.inputs(fixed or 1))
    shapes = {wire: tuple(tensor.shape[1:]) for wire, tensor in first.items()}
    positions = max(math.prod(shapes[step.inputs[0]][:-1]) for step in steps)
    rows = min(2 * EQUATIONS // positions, _INPUT_VALUES // sum(map(math.prod, shapes.values())), _MOST_ROWS)
    arrays = sample.inputs(max(_FEWEST_ROWS, fixed or 0, 0 if only_check else rows))
    rows, at_once = len(arrays[0]), fixed or max(1, _POSITIONS_AT_ONCE // positions)
    seen = 0 if only_check else int(rows * (1 - HELD_OUT))
    if fixed:  # It takes whole batches only.
        rows, seen = rows - rows % fixed, seen - seen % fixed
    first_rows, last_rows = (
        [run([x[at : min(at + at_once, end)] for x in arrays]) for at in range(start, end, at_once)]
        for start, end in ((0, seen), (seen, rows))
    )

    def inputs_of(step: Step, batches: Sequence[Mapping[Wire, Any]]) -> list[Batch]:
        return [[batch[wire] for wire in step.inputs] for batch in batches]

    return {step.node.identity: BlockSample(inputs_of(step, first_rows), inputs_of(step, last_rows)) for step in steps}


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
