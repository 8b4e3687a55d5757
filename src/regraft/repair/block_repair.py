"""Keeping what a layer with no rule has learned, when its settings or the width of its input change."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from regraft.repair.block_probes import Indices, Input, Output, TensorAxis
from regraft.repair.block_refit import BlockCheck, edited_inputs, refitted
from regraft.repair.block_samples import BlockSample, SampleRun, scaled_noise
from regraft.repair.block_units import kept_units, widths_to_choose
from regraft.repair.graph_match import GraphMatch, WeightMap
from regraft.repair.progress import advance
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
        self._sample, self._passing = sample, set[int]()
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

    @property
    def narrowed(self) -> set[int]:
        """Those that only lose units or heads inside them, by identity."""
        inner = ((key, each.axes) for key, each in self._blocks.items() if not _has_outer_axes(each.axes))
        return {
            key
            for key, axes in inner
            if axes.is_exact and axes.loses_units and all(each.new <= each.old for each in widths_in(axes.division))
        }

    def kept(self) -> dict[int, Indices]:
        """For each, the old entries that its changed axes have, once they are chosen."""
        return {identity: block.indices for identity, block in self._blocks.items()}

    def layouts(self) -> tuple[ChannelLayout, ChannelLayout]:
        """Those before and after the edit, with what has been found out about the layers' outputs."""
        old, new = self._before.channel_layout, self._plain.channel_layout
        if outer := {key: each.axes for key, each in self._blocks.items() if _has_outer_axes(each.axes)}:
            old = ChannelLayout(old.flat, old, {key: partial(_outputs, axes, True) for key, axes in outer.items()})
            new = ChannelLayout(new.flat, old, {key: partial(_outputs, axes, False) for key, axes in outer.items()})
        return old, new

    def weight_maps(self, match: GraphMatch, sample: RefitSample | None) -> dict[Key, WeightMap]:
        """Chooses the units to keep. Of those that are an input's or an output's, `match` has chosen."""
        self._sample, self._passing = sample, _passing(match) if self._blocks else set()
        chosen = {identity: _outer_choices(match, block) for identity, block in self._blocks.items()}
        choosing = [block for key, block in self._blocks.items() if widths_to_choose(block.axes, chosen[key])]
        for block, rows, _ in self._sampled(choosing):
            advance(f'Choosing the units of "{block.step.path}"')
            settled = chosen[block.step.node.identity]
            settled |= kept_units(block.old, block.axes, rows, widths_to_choose(block.axes, settled))
        found: dict[Key, WeightMap] = {}
        for identity, block in self._blocks.items():
            block.indices = block.axes.indices(chosen[identity])
            found |= self._maps_of(block)
        return found

    def new_entries(self, key: Key, drawn: Any) -> Any:
        """What a weight's new entries start from."""
        block = self._blocks.get(key[0])
        return block.axes.new_entries(key[1], drawn, block.indices) if block else drawn

    def refit_to(
        self, origin: Revision, kept: Mapping[int, Indices], match: GraphMatch, carried: Revision
    ) -> dict[Key, Any]:
        """Like `refit`, but to an earlier model, to which `kept` and `match` go back."""
        if not self._blocks:
            return {}
        whole = BlockRepair(origin, self._plain, (), self._sample)
        if whole.narrowed != kept.keys():
            return self.refit(carried)
        whole._passing = _passing(match)
        for identity, indices in kept.items():
            whole._blocks[identity].indices = dict(indices)
        values = whole.refit(carried, self._blocks.keys())
        self.notes, self.differs = self.notes + whole.notes, whole.differs
        return values

    def refit(self, carried: Revision, start: Collection[int] = ()) -> dict[Key, Any]:
        """Checks each layer, and gives the values of the weights inside it that a refit improves.

        Those before the first of `start` are only run.
        """
        values, unchanged = dict[Key, Any](), dict[tuple[str, str], list[str]]()
        fed_alike = [each for each in self._blocks.values() if not any((i < 0).all() for i in each.indices.values())]
        has_started = not start
        for block, rows, run in self._sampled(fed_alike):
            advance(f'Checking "{block.step.path}"')
            identity = block.step.node.identity
            is_called_once = len(carried.flat.calls[identity]) == 1
            rows = rows if is_called_once else replace(rows, edited=())
            has_started = has_started or identity in start
            try:
                new = BlockRunner(carried.flat, block.step, carried.variables())
                if not has_started:
                    if run and is_called_once:
                        run.hand_on(block.step, new, edited_inputs(new, block.indices, rows))
                    continue
                check = refitted(block.old, new, block.axes, block.indices, rows)
                if run and is_called_once and (rows.edited or not check.is_unchanged):
                    run.hand_on(block.step, partial(new, values=check.values), edited_inputs(new, block.indices, rows))
            except Exception as error:
                self._note_failure(block.step, "could not be checked", error)
                continue
            values |= {(identity, path): value for path, value in check.values.items()}
            if check.is_unchanged:
                which = "" if is_called_once else " of its first call"
                rest = ", as far as they stay," if _loses_outputs(block) else ""
                unchanged.setdefault((rows.label + which, rest), []).append(block.step.path)
            else:
                self.differs = True
                self.notes.append(_note_on(block, rows, check))
        for (on, rest), paths in unchanged.items():
            self.notes.append(f"Checked on {on}: the outputs of {some(paths)}{rest} are unchanged.")
        return values

    def _sampled(self, blocks: Sequence[_Block]) -> Iterator[tuple[_Block, BlockSample, SampleRun | None]]:
        """Each with rows of the data and the run that has stopped there, or else with noise."""
        left = {block.old.step.key: block for block in blocks}
        try:
            if self._sample and left:
                steps, only_check = [block.old.step for block in blocks], len(self.exact) == len(self._blocks)
                for step, rows in (run := SampleRun(self._before, steps, self._sample, only_check, self._passing)):
                    yield left.pop(step.key), rows, run
        except Exception as error:
            for block in left.values():
                self._note_failure(block.step, "has no refit, since the model could not be run on the data", error)
        for block in left.values():
            yield block, scaled_noise(self._before, block.old, block.unknown), None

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


def _passing(match: GraphMatch) -> set[int]:
    """The layers that hand on the error of a block. One with a projection is refitted, which ends it."""
    return {identity for identity in match.unaffected if not match.new.layer(identity).projections}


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
    _, found = next(iter(SampleRun(before, [old.step], sample, only_check=True)))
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


def _note_on(block: _Block, sample: BlockSample, check: BlockCheck) -> str:
    start = f'Checked on {sample.label}: the outputs of "{block.step.path}"'
    if not np.isfinite(check.difference):
        return f"{start} cannot be compared with what they were."
    solved = list(dict.fromkeys(f"{block.step.path}/{path.rpartition('/')[0] or path}" for path in check.values))
    refit = f" after a refit of {some(solved)}, and by {check.without_refit:.1%} without" if solved else ""
    return f"{start} differ by {check.difference:.{1 if check.difference > 1e-3 else 3}%}{refit}."
