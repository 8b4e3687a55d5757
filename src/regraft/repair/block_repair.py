"""Keeping what a layer with no rule has learned, when its settings or the width of its input change."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from regraft.channels.axes import Axes, Fixed, Layout, grid
from regraft.channels.channel_layout import ChannelLayout
from regraft.channels.channel_maps import AxisMap
from regraft.channels.elementwise_rules import guess
from regraft.channels.rule_context import RuleContext
from regraft.errors import cause_of, some
from regraft.graph.flat_graph import Step
from regraft.model.block_runs import BlockRunner
from regraft.model.out_of_memory import out_of_memory_in
from regraft.repair.block_axes import BlockAxes, Width, widths_in
from regraft.repair.block_probes import Input, Output, TensorAxis
from regraft.repair.block_refit import BlockCheck, refitted
from regraft.repair.block_samples import BlockSample, samples_for, scaled_noise
from regraft.repair.block_units import kept_units
from regraft.repair.graph_match import GraphMatch, WeightMap
from regraft.repair.refit import RefitSample
from regraft.weights.revision import Key, Revision

_NO_EFFECT = ("name", "trainable", "dtype")
_UNKNOWN_SIZES = (4, 32, 224)


@dataclass
class _Block:
    """`indices` are for the axes that change, once the units to keep are chosen. `unknown` serves for open sizes."""

    old: BlockRunner
    step: Step
    axes: BlockAxes
    unknown: int
    indices: dict[TensorAxis, Any] = field(default_factory=dict)
    sample: BlockSample | None = None


class BlockRepair:
    """The layers with weights and no rule that an edit reaches. Those in `given` have brought their own weights.

    Attributes:
        notes: What the checks found.
        differs: Whether one of them found other outputs.
    """

    def __init__(self, before: Revision, plain: Revision, given: Collection[Key], sample: RefitSample | None) -> None:
        self._before, self._plain, self._blocks = before, plain, dict[int, _Block]()
        self.notes: list[str] = []
        self.differs = False
        for was, step in _reached(before, plain, {identity for identity, _ in given}):
            if before.checked.facts[step.node.identity].unquantized:
                self.notes.append(f"{step.label} is quantised, which hides its axes. Edit it before you quantise it.")
                continue
            try:
                old = BlockRunner(before.flat, was, before.variables())
                new = BlockRunner(plain.flat, step, plain.variables())
                unknown, inputs = inputs_to_try(before, old, new, sample)
                axes = BlockAxes(old, new, inputs, _counts(was, step))
                self._blocks[step.node.identity] = _Block(old, step, axes, unknown)
            except Exception as error:
                self._note_failure(step, "cannot be run by itself, so its axes cannot be told", error)

    @property
    def exact(self) -> set[int]:
        """Those that go on giving what they gave, by identity. Only a layer's first call is tried."""
        whole = (key for key, block in self._blocks.items() if block.axes.is_exact and not block.axes.loses_units)
        return {key for key in whole if len(self._plain.flat.calls[key]) == 1}

    def layouts(self) -> tuple[ChannelLayout, ChannelLayout]:
        """Those before and after the edit, with what has been found out about the layers' outputs."""
        old, new = self._before.channel_layout, self._plain.channel_layout
        if outer := {key: each.axes for key, each in self._blocks.items() if _has_outer_axes(each.axes)}:
            old = ChannelLayout(old.flat, old, {key: partial(_outputs, axes, True) for key, axes in outer.items()})
            new = ChannelLayout(new.flat, old, {key: partial(_outputs, axes, False) for key, axes in outer.items()})
        return old, new

    def weight_maps(self, match: GraphMatch, sample: RefitSample | None) -> dict[Key, WeightMap]:
        """Chooses the units to keep. Of those that are an input's or an output's, `match` has chosen."""
        samples: Mapping[int, BlockSample] = {}
        try:
            if sample and (steps := [each.old.step for each in self._blocks.values()]):
                samples = samples_for(self._before, steps, sample, only_check=len(self.exact) == len(steps))
        except Exception as error:
            for block in self._blocks.values():
                self._note_failure(block.step, "has no refit, since the model could not be run on the data", error)
        found: dict[Key, WeightMap] = {}
        for identity, block in self._blocks.items():
            block.sample = samples.get(identity) or scaled_noise(self._before, block.old, block.unknown)
            chosen = _outer_choices(match, block)
            block.indices = block.axes.indices(chosen | kept_units(block.old, block.axes, block.sample, chosen))
            found |= self._maps_of(block)
        return found

    def new_entries(self, key: Key, drawn: Any) -> Any:
        """What a weight's new entries start from."""
        block = self._blocks.get(key[0])
        return block.axes.new_entries(key[1], drawn, block.indices) if block else drawn

    def refit(self, carried: Revision) -> dict[Key, Any]:
        """Checks each layer, and gives the values of the weights inside it that a refit improves."""
        values, unchanged = dict[Key, Any](), dict[tuple[str, str], list[str]]()
        for identity, block in self._blocks.items():
            if any((index < 0).all() for index in block.indices.values()):  # It is fed something else.
                continue
            assert block.sample is not None
            try:
                new = BlockRunner(carried.flat, block.step, carried.variables())
                check = refitted(block.old, new, block.axes, block.indices, block.sample)
            except Exception as error:
                self._note_failure(block.step, "could not be checked", error)
                continue
            values |= {(identity, path): value for path, value in check.values.items()}
            if check.is_unchanged:
                which = " of its first call" if len(carried.flat.calls[identity]) > 1 else ""
                rest = ", as far as they stay," if _loses_outputs(block) else ""
                unchanged.setdefault((block.sample.label + which, rest), []).append(block.step.path)
            else:
                self.differs = True
                self.notes.append(_note_on(block, check))
        for (on, rest), paths in unchanged.items():
            self.notes.append(f"Checked on {on}: the outputs of {some(paths)}{rest} are unchanged.")
        return values

    def _maps_of(self, block: _Block) -> dict[Key, WeightMap]:
        identity, found = block.step.node.identity, {}
        then, now = (_weight_specs(each, identity) for each in (self._before, self._plain))
        for path in (path for path in now if path in then and len(then[path].shape) == len(now[path].shape)):
            sizes = list(enumerate(zip(then[path].shape, now[path].shape, strict=True)))
            axes = tuple(AxisMap(block.indices.get(TensorAxis(path, axis)), old) for axis, (old, _) in sizes)
            if any(each.index is not None for each in axes):
                found[identity, path] = WeightMap((identity, path), axes, block.axes.gain(path))
        return found

    def _note_failure(self, step: Step, what: str, error: Exception) -> None:
        if out_of_memory_in(error):
            raise error
        self.notes.append(f"{step.label} {what}. {cause_of(error)}")


def _reached(before: Revision, plain: Revision, skipped: Collection[int]) -> Iterator[tuple[Step, Step]]:
    """The first call of each, before and after. One layer that is in two models comes once."""
    seen = set()
    for identity, (step, *_) in plain.flat.calls.items():
        if identity in skipped or identity not in before.flat.calls:
            continue
        if before.checked.facts[identity] is plain.checked.facts[identity]:
            continue
        was, found = before.flat.calls[identity][0], plain.channel_layout.layer(identity)
        if not found.guessed or found.weights or len(was.inputs) != len(step.inputs):
            continue
        then, now = (_weight_specs(each, identity) for each in (before, plain))
        resized = any(now[path].shape != spec.shape for path, spec in then.items() if path in now)
        is_set = now and then.keys() == now.keys() and _settings(was) != _settings(step)
        if (resized or is_set) and (layer := step.node.shared_as or identity) not in seen:
            seen.add(layer)
            yield was, step


def inputs_to_try(
    before: Revision, old: BlockRunner, new: BlockRunner, sample: RefitSample | None
) -> tuple[int, list[Sequence[Any]]]:
    """The smallest noise that the old layer takes, as a window may need more. If it takes none, rows of the data."""
    for unknown in _UNKNOWN_SIZES:
        try:
            old(old.random_inputs(2, unknown))
            return unknown, [each.random_inputs(2, unknown) for each in (old, new)]
        except Exception:
            if unknown == _UNKNOWN_SIZES[-1] and (sample is None or old.specs != new.specs):
                raise
    assert sample is not None
    (found,) = samples_for(before, [old.step], sample, only_check=True).values()
    return unknown, [found.held_out[0]] * 2


def _weight_specs(revision: Revision, identity: int) -> Mapping[str, Any]:
    return {path: spec for path, spec in revision.checked.facts[identity].variables.items() if spec.is_weight}


def _settings(step: Step) -> dict[str, Any]:
    return {key: value for key, value in step.node.settings.items() if key not in _NO_EFFECT}


def _counts(was: Step, step: Step) -> list[tuple[int, int]]:
    pairs = ((value, step.node.settings.get(key)) for key, value in was.node.settings.items())
    return [(old, new) for old, new in pairs if type(old) is int and type(new) is int and old != new]


def _loses_outputs(block: _Block) -> bool:
    outputs = {axis: factors for axis, factors in block.axes.division.items() if isinstance(axis.tensor, Output)}
    return any(width.new < width.old for width in widths_in(outputs))


def _has_outer_axes(axes: BlockAxes) -> bool:
    return any(not isinstance(axis.tensor, str) for axis in axes.division)


def _outputs(axes: BlockAxes, is_old: bool, layer: RuleContext) -> list[Axes]:
    """The rule for one edit. Sizes alone would not tell an input's channels from as many of the layer's own."""
    by_wire = dict(zip(layer.step.operands, layer.operands, strict=False))
    given = {
        axes.division[axis]: by_wire[wire][axis.axis]
        for axis in axes.division
        if isinstance(axis.tensor, Input) and (wire := layer.step.inputs[axis.tensor.number]) in by_wire
    }

    def part(factor: int | Width, name: str) -> Layout:
        if isinstance(factor, int):
            return Fixed(factor)
        if (1, factor, 1) in given:
            return given[1, factor, 1]
        units = layer.units(f"{name} {widths_in(axes.division).index(factor)}", factor.old if is_old else factor.new)
        if not factor.is_free:
            layer.keeps_order(units)
        return units

    def layout(output: int, axis: int, guessed: Layout) -> Layout:
        if (factors := axes.division.get(TensorAxis(Output(output), axis))) is None:
            return layer.opaque(output, axis) if guessed in given.values() else guessed
        return given.get(factors) or grid(*(part(each, "width") for each in factors))

    return [tuple(layout(at, *pair) for pair in enumerate(each)) for at, each in enumerate(guess(layer))]


def _outer_choices(match: GraphMatch, block: _Block) -> dict[Width, Any]:
    chosen: dict[Width, Any] = {}
    for (name, axis), factors in block.axes.division.items():
        if isinstance(name, str):
            continue
        steps = (block.old.step, match.old), (block.step, match.new)
        layouts = (
            each.axes[(step.inputs if isinstance(name, Input) else step.outputs)[name.number]] for step, each in steps
        )
        index = match.maps.between(*(each[axis] for each in layouts)).entries()
        outer, width, inner = factors
        assert isinstance(outer, int) and isinstance(width, Width) and isinstance(inner, int)
        if len(index) == outer * width.new * inner:  # Not so where the graph does not know the size.
            firsts = index.reshape(outer, width.new, inner)[0, :, 0]
            chosen.setdefault(width, np.where(firsts < 0, -1, firsts // inner % width.old))
    return chosen


def _note_on(block: _Block, check: BlockCheck) -> str:
    assert block.sample is not None
    start = f'Checked on {block.sample.label}: the outputs of "{block.step.path}"'
    if not np.isfinite(check.difference):
        return f"{start} cannot be compared with what they were."
    solved = list(dict.fromkeys(f"{block.step.path}/{path.rpartition('/')[0] or path}" for path in check.values))
    refit = f" after a refit of {some(solved)}, and by {check.without_refit:.1%} without" if solved else ""
    return f"{start} differ by {check.difference:.{1 if check.difference > 1e-3 else 3}%}{refit}."
