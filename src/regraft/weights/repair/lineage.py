"""Which layer of the edited model goes back to which old one, and how each weight carries over."""

import math
import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from regraft.graph.flat import Step, StepKey, Wire
from regraft.weights.channels.layouts import Layout, Units
from regraft.weights.channels.maps import AxisMap, Choices, Maps
from regraft.weights.channels.site import Axis, Findings
from regraft.weights.channels.survey import Survey
from regraft.weights.repair.vocabularies import NewVocabulary, new_vocabularies
from regraft.weights.revision import Key

_COLOURS = 3


@dataclass(frozen=True)
class Passage:
    """How one weight comes from an old one. What the maps in `summed` take from that is added."""

    old: Key
    axes: tuple[AxisMap, ...]
    gain: float
    summed: tuple[tuple[AxisMap, ...], ...] = ()

    @property
    def is_foreign(self) -> bool:
        return any(axis.is_foreign for axis in self.axes)

    @property
    def loses_input(self) -> bool:
        return any(axis.reads and axis.loses for axis in self.axes)

    @property
    def indices(self) -> tuple[AxisMap, ...] | None:
        """The maps to apply, or None if nothing carries over. Wholly other channels keep their places, if as many."""
        if any(axis.is_foreign and len(axis.entries()) != axis.old_size for axis in self.axes):
            return None
        return tuple(AxisMap(None, axis.old_size, axis.reads) if axis.is_foreign else axis for axis in self.axes)

    @property
    def moves(self) -> bool:
        return self.gain != 1 or any(axis.index is not None for axis in self.indices or self.axes)


class Lineage:
    """Which layer of the edited graph goes back to which old one. Layers go by identity.

    Args:
        donated: The weights that came with an inserted layer. No repair touches them.
        recalled: Those that are back from the cache. No repair touches them either.
        remasked: The calls that have lost or gained a mask.
        has_data: Whether there is data to solve a replacement with.

    Attributes:
        carried: Layers whose weights carry over: those that stay, and a head that takes the place of one like it.
        solved: Replacements that are fitted to the layer that they replace.
        restarted: Layers that are reset, or back from the cache. Nothing after them is to make up for that.
        fresh: Inserted layers, and other replacements, that bring no weights.
        vocabularies: The lookup layers that have other tokens now.
        greyed: The inputs that have gone from colour to grey, each with its axis of channels.
        unaffected: Layers that the edit has not reached: each call is as it was, and no channel of theirs has moved.
    """

    def __init__(
        self,
        old: Survey,
        new: Survey,
        donated: Collection[Key],
        recalled: Collection[Key],
        remasked: Collection[StepKey],
        has_data: bool,
    ) -> None:
        self.old, self.new, self.given = old, new, {*donated, *recalled}
        self.remasked = remasked
        self.carried: dict[int, int] = {}
        self.solved: dict[int, int] = {}
        self.restarted = {identity for identity, _ in recalled}
        self.fresh: set[int] = set()
        with_own_weights, reset = {identity for identity, _ in self.given}, {}
        for identity, calls in new.flat.calls.items():
            if identity in old.flat.calls:
                self.carried[identity] = identity
                continue
            step = calls[0]
            was = next((each for each in step.node.replaces if each in old.flat.calls), None)
            if step.node.was_reset:
                self.restarted.add(identity)
                reset[identity] = was
            elif identity in with_own_weights:
                continue
            elif was is not None and self._takes_over(step, old.flat.calls[was][0]):
                self.carried[identity] = was
            elif was is not None and has_data and _is_linear(new.layer(identity)) and _is_linear(old.layer(was)):
                self.solved[identity] = was
            else:
                self.fresh.add(identity)
        predecessors = self.carried | self.solved | {new: was for new, was in reset.items() if was is not None}
        self.maps = Maps(old, new, predecessors, with_own_weights)
        self.unaffected = self.carried.keys() - _reached(old, new) - with_own_weights - {key[0] for key in remasked}
        self.vocabularies = {each.lookup.node.identity: each for each in new_vocabularies(old.flat, new.flat)}
        self.greyed = {wire: axis for wire in new.flat.inputs if (axis := self._greyed_axis(wire)) is not None}
        self._rows: dict[Layout, AxisMap] = {}
        for vocabulary in self.vocabularies.values():
            self._follow_tokens(vocabulary)

    def old_step(self, step: Step) -> Step | None:
        identity, call = step.key
        return self.old.flat.steps.get((self.carried.get(identity, self.solved.get(identity, -1)), call))

    def weight_maps(self, also: Collection[int] = ()) -> Mapping[Key, Passage]:
        """Those of `unaffected` layers move nothing, and are left out unless they are asked for with `also`."""
        found = {}
        for identity, was in self.carried.items():
            if identity in self.unaffected and identity not in also:
                continue
            before = self.old.layer(was).weights
            for role, weight in self.new.layer(identity).weights.items():
                old = before.get(role)
                if old and len(old.axes) == len(weight.axes):
                    axes = tuple(map(self._between, old.axes, weight.axes))
                    gain = 1.0 if math.isclose(weight.gain, old.gain) else weight.gain / old.gain
                    found[identity, weight.path] = Passage((was, old.path), axes, gain)
        return {key: weight_map for key, weight_map in found.items() if key not in self.given}

    def summing(self, weight_maps: Mapping[Key, Passage], choices: Choices) -> Mapping[Key, Passage]:
        """What read three colours reads their sum from the one grey channel."""
        found = dict(weight_maps)
        for wire, axis in self.greyed.items():
            root = self.new.ties.resolve(self.new.axes[wire][axis])
            if not isinstance(root, Units):
                continue
            for colour in range(1, _COLOURS):
                self.maps.choose({**choices, (root, _COLOURS): np.array([colour])})
                for key, other in self.weight_maps().items():
                    if summed := _further_reads(weight_maps[key], other):
                        found[key] = replace(found[key], summed=(*found[key].summed, summed))
        self.maps.choose(choices)
        return found

    def _between(self, old: Axis, new: Axis) -> AxisMap:
        if isinstance(new, Units) and new in self._rows:
            return self._rows[new]
        if isinstance(old, Units) and isinstance(new, Units) and old.size == 1 < new.size and old in self.old.stretched:
            return AxisMap(np.zeros(new.size, np.int64), 1)  # Each of the channels that it served gets a copy.
        return self.maps.between(old, new)

    def _greyed_axis(self, wire: Wire) -> int | None:
        was = self.old_step(self.new.flat.steps[wire.step])
        then, now = was.specs[0].shape if was else (), self.new.flat.spec_of(wire).shape
        changed = [axis for axis in (-1, 1) if len(then) == len(now) > 3 and (then[axis], now[axis]) == (_COLOURS, 1)]
        return changed[0] if changed else None

    def _follow_tokens(self, vocabulary: NewVocabulary) -> None:
        """A new token starts from the row that it had as an unknown one."""
        encodings = (
            vocabulary.readers if vocabulary.lookup.node.settings.get("output_mode") == "int" else [vocabulary.lookup]
        )
        for step in encodings:
            if (was := self.old_step(step)) is None:
                continue
            self.unaffected.discard(step.node.identity)
            if step.node.class_name == "Embedding":
                if weight := self.new.findings[step.key].weights.get("embeddings"):
                    rows, old_rows = (each.node.settings["input_dim"] for each in (step, was))
                    assert isinstance(weight.axes[0], Units)
                    self._rows[weight.axes[0]] = AxisMap(
                        vocabulary.index_for(rows, old_rows, vocabulary.unknown), old_rows
                    )
            elif isinstance(units := self.new.axes[step.outputs[0]][-1], Units):
                self.maps.reorder(units, vocabulary.index_for(units.size, was.specs[0].shape[-1] or 0, -1))
                self.unaffected -= {key[0] for key, found in self.new.findings.items() if units in found.involved}

    def _takes_over(self, step: Step, was: Step) -> bool:
        if step.node.class_name != was.node.class_name:
            return False
        roots = [root for units in self.new.findings[step.key].units for root in self.new.ties.roots(units)]
        return not self.new.checked.params_of(step.node) or any(root in self.new.at_outputs for root in roots)


def _further_reads(first: Passage, other: Passage) -> tuple[AxisMap, ...]:
    """The maps of `other`, if it reads other entries than `first`, and then with those entries alone."""
    axes = [
        replace(b, index=np.where(a.entries() == b.entries(), -1, b.entries()))
        if a.reads and not np.array_equal(a.entries(), b.entries())
        else a
        for a, b in zip(first.axes, other.axes, strict=True)
    ]
    return tuple(axes) if any(map(operator.is_not, axes, first.axes)) else ()


def _reached(old: Survey, new: Survey) -> set[int]:
    retied = new.ties.differences(old.ties)
    return {
        key[0]
        for key, found in new.findings.items()
        if old.findings.get(key) is not found or (retied and not retied.isdisjoint(found.involved))
    }


def _is_linear(found: Findings) -> bool:
    """Whether the layer is one projection and an activation."""
    if len(found.projections) != 1:
        return False
    (projection,) = found.projections
    return set(found.weights) <= {projection.kernel, projection.bias, projection.depthwise}
