"""Refitting to the model as it was before a run of edits, so that edits made one by one end as well as a batch.

A refit to the last model alone would keep the errors of each edit before it.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from regraft.channels.axes import Units
from regraft.channels.channel_maps import Choices
from regraft.graph.flat_graph import StepKey
from regraft.model.variables import checksums
from regraft.repair.block_probes import Indices
from regraft.repair.function_change import FunctionChange
from regraft.repair.graph_match import GraphMatch
from regraft.repair.identity_start import StartValues, start_values
from regraft.weights.revision import Revision


class ComparedGraphs(NamedTuple):
    """The edited graph beside an earlier one."""

    match: GraphMatch
    change: FunctionChange
    starts: StartValues

    def steps_after(self, latest: FunctionChange) -> set[StepKey]:
        """Those to solve: what the latest edit calls for, and what earlier ones did that is now given other values."""
        steps = self.match.new.flat.steps
        reached = (key for key in solved_steps(self.change) if not latest.same.keys() >= set(steps[key].inputs))
        return {*solved_steps(latest), *reached}


@dataclass(frozen=True)
class RefitOrigin:
    """The model before a run of edits that have only taken from it, with no training between them.

    Attributes:
        kept: By the key of each narrowed `Units`, which of the origin's channels it has.
        kept_in_blocks: The same for each narrowed block, by identity and axis.
        refitted: The steps that the run has refitted, or tried to.
        sums: The checksums of the weights after the run's last edit. Other ones end the run.
    """

    revision: Revision
    kept: Mapping[tuple[int, str], Any] = field(default_factory=dict)
    kept_in_blocks: Mapping[int, Indices] = field(default_factory=dict)
    refitted: frozenset[StepKey] = frozenset()
    sums: bytes = b""

    def holds_for(self, present: Revision) -> bool:
        is_on_device = all(weight.variable is not None for weight in self.revision.weights.values())
        return is_on_device and self.sums == _sums(present)

    def ending_in(self, revision: Revision) -> Self:
        return replace(self, sums=_sums(revision))

    def with_edit(self, match: GraphMatch, change: FunctionChange, choices: Choices) -> Self:
        kept = {key: index for key, index in self.kept.items() if key in match.new.units}
        for key, units in match.new.units.items():
            was = match.old.units.get(key)
            if was is not None and (chosen := choices.get((match.new.ties.resolve(units), was.size))) is not None:  # type: ignore[arg-type]
                kept[key] = kept[key][chosen] if key in kept else chosen
        steps = (key for key in (*self.refitted, *solved_steps(change)) if key in match.new.flat.steps)
        return replace(self, kept=kept, refitted=frozenset(steps))

    def with_blocks(self, chosen: Mapping[int, Indices]) -> Self:
        kept = {identity: dict(indices) for identity, indices in self.kept_in_blocks.items()}
        for identity, indices in chosen.items():
            earlier = kept.setdefault(identity, {})
            earlier |= {axis: earlier[axis][index] if axis in earlier else index for axis, index in indices.items()}
        return replace(self, kept_in_blocks=kept)

    def matched(self, match: GraphMatch, blocks: Collection[int]) -> ComparedGraphs | None:
        """As if the run were one batch. None where that would not come this way, as when an edit reverses another."""
        whole = GraphMatch(self.revision.channel_layout, match.new, (), (), match.remasked, True, ())
        narrowed, choices = whole.maps.narrowed(), dict[tuple[Units, int], Any]()
        for key, index in self.kept.items():
            root, was = match.new.ties.resolve(match.new.units[key]), whole.old.units.get(key)
            if was is None or not isinstance(root, Units) or (root, was.size) not in narrowed:
                return None
            if len(index) != root.size or not np.array_equal(choices.setdefault((root, was.size), index), index):
                return None
        if choices.keys() != narrowed.keys() or not only_takes_away(whole, {*blocks, *self.kept_in_blocks}):
            return None
        whole.maps.choose(choices)
        change = FunctionChange(whole, starts := start_values(whole), whole.weight_maps())
        return ComparedGraphs(whole, change, starts) if self.refitted <= solved_steps(change) else None


def only_takes_away(match: GraphMatch, blocks: Collection[int]) -> bool:
    """Whether each weight of the edited model goes back to one of the same layer, which was at least as large.

    Of the layers with no rule, `blocks` are known to.
    """
    old, new = match.old, match.new
    if match.solved or match.restarted or match.given or match.vocabularies:
        return False
    then, now = ([(wire, flat.spec_of(wire)) for wire in flat.inputs] for flat in (old.flat, new.flat))
    if then != now or new.checked.graph.has_parts:
        return False
    for identity in new.flat.calls.keys() - match.unaffected - {*blocks}:
        if not any(spec.is_weight for spec in new.checked.facts[identity].variables.values()):
            continue
        if identity not in old.flat.calls or new.layer(identity).guessed:
            if old.checked.facts.get(identity) is not new.checked.facts[identity]:
                return False
        elif new.checked.params_of(node := new.flat.calls[identity][0].node) > old.checked.params_of(node):
            return False
    return all(units.size <= old.units.get(key, units).size for key, units in new.units.items())


def solved_steps(change: FunctionChange) -> set[StepKey]:
    return {step.key for step in (*change.stale_norms, *(target.step for target in change.targets))}


def _sums(revision: Revision) -> bytes:
    return checksums([revision.weights[key].variable for key, at in revision.places.items() if at.spec.is_weight])
