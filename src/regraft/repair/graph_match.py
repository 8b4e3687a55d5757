"""Which layer of the edited model goes back to which old one, and how each weight and each token carries over."""

import math
import operator
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from regraft.channels.axes import Layout, Units
from regraft.channels.channel_layout import ChannelLayout
from regraft.channels.channel_maps import AxisMap, ChannelMaps, Choices
from regraft.channels.rule_context import Axis, LayerLayout
from regraft.graph.flat_graph import FlatGraph, Step, StepKey, Wire
from regraft.graph.structure import SettingPath
from regraft.weights.revision import Key

_KEEP_IDS = ("Cast", "ExpandDims", "Flatten", "GetItem", "Identity", "Permute", "RepeatVector", "Reshape", "Squeeze")
_COUNTS = {"Embedding": "input_dim", "CategoryEncoding": "num_tokens"}
_MOST_SPARE_ROWS = 2
_COLOURS = 3


@dataclass(frozen=True)
class WeightMap:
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


class NewVocabulary(NamedTuple):
    """What an edit does to one lookup layer.

    Attributes:
        index: For each token, its old id, or -1.
        unknown: The old id of a token that was not in the vocabulary.
        readers: The embeddings and encodings that take its ids, and no others.
    """

    lookup: Step
    index: Any
    old_size: int
    unknown: int
    readers: list[Step]

    @property
    def loses_tokens(self) -> bool:
        return int(np.count_nonzero(self.index >= 0)) < self.old_size

    def index_for(self, size: int, old_size: int, filler: int) -> Any:
        """For an axis by id, which may be longer than the vocabulary."""
        index = np.full(size, -1)
        index[: len(self.index)] = np.where(self.index >= 0, self.index, filler)[:size]
        return np.where(index < old_size, index, -1)


class GraphMatch:
    """Which layer of the edited graph goes back to which old one. Layers go by identity.

    Args:
        donated: The weights that came with an inserted layer. No repair touches them.
        recalled: Those that are back from the cache. No repair touches them either.
        remasked: The calls that have lost or gained a mask.
        has_data: Whether there is data to solve a replacement with.
        exact_blocks: Layers with no rule that have been found to go on giving what they gave.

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
        old: ChannelLayout,
        new: ChannelLayout,
        donated: Collection[Key],
        recalled: Collection[Key],
        remasked: Collection[StepKey],
        has_data: bool,
        exact_blocks: Collection[int],
    ) -> None:
        self.old, self.new, self.given = old, new, {*donated, *recalled}
        self.remasked, self.exact_blocks = remasked, exact_blocks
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
        self.maps = ChannelMaps(old, new, predecessors, with_own_weights)
        self.unaffected = self.carried.keys() - _reached(old, new) - with_own_weights - {key[0] for key in remasked}
        self.vocabularies = {each.lookup.node.identity: each for each in _new_vocabularies(old.flat, new.flat)}
        self.greyed = {wire: axis for wire in new.flat.inputs if (axis := self._greyed_axis(wire)) is not None}
        self._rows: dict[Layout, AxisMap] = {}
        for vocabulary in self.vocabularies.values():
            self._follow_tokens(vocabulary)

    def old_step(self, step: Step) -> Step | None:
        identity, call = step.key
        return self.old.flat.steps.get((self.carried.get(identity, self.solved.get(identity, -1)), call))

    def weight_maps(self, also: Collection[int] = ()) -> Mapping[Key, WeightMap]:
        """Those of `unaffected` layers move nothing, and are left out unless they are asked for with `also`."""
        found = {}
        for identity, was in self.carried.items():
            if identity in self.unaffected and identity not in also:
                continue
            before = self.old.layer(was).weights
            for role, weight in self.new.layer(identity).weights.items():
                old = before.get(role)
                if old and len(old.axes) == len(weight.axes):
                    axes = tuple(map(self.between, old.axes, weight.axes))
                    gain = 1.0 if math.isclose(weight.gain, old.gain) else weight.gain / old.gain
                    found[identity, weight.path] = WeightMap((was, old.path), axes, gain)
        return {key: weight_map for key, weight_map in found.items() if key not in self.given}

    def summing(self, weight_maps: Mapping[Key, WeightMap], choices: Choices) -> Mapping[Key, WeightMap]:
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

    def between(self, old: Axis, new: Axis) -> AxisMap:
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
                if weight := self.new.by_step[step.key].weights.get("embeddings"):
                    rows, old_rows = (each.node.settings["input_dim"] for each in (step, was))
                    assert isinstance(weight.axes[0], Units)
                    self._rows[weight.axes[0]] = AxisMap(
                        vocabulary.index_for(rows, old_rows, vocabulary.unknown), old_rows
                    )
            elif isinstance(units := self.new.axes[step.outputs[0]][-1], Units):
                self.maps.reorder(units, vocabulary.index_for(units.size, was.specs[0].shape[-1] or 0, -1))
                self.unaffected -= {key[0] for key, found in self.new.by_step.items() if units in found.involved}

    def _takes_over(self, step: Step, was: Step) -> bool:
        if step.node.class_name != was.node.class_name:
            return False
        roots = [root for units in self.new.by_step[step.key].units for root in self.new.ties.roots(units)]
        return not self.new.checked.params_of(step.node) or any(root in self.new.at_outputs for root in roots)


def _further_reads(first: WeightMap, other: WeightMap) -> tuple[AxisMap, ...]:
    """The maps of `other`, if it reads other entries than `first`, and then with those entries alone."""
    axes = [
        replace(b, index=np.where(a.entries() == b.entries(), -1, b.entries()))
        if a.reads and not np.array_equal(a.entries(), b.entries())
        else a
        for a, b in zip(first.axes, other.axes, strict=True)
    ]
    return tuple(axes) if any(map(operator.is_not, axes, first.axes)) else ()


def _reached(old: ChannelLayout, new: ChannelLayout) -> set[int]:
    retied = new.ties.differences(old.ties)
    return {
        key[0]
        for key, found in new.by_step.items()
        if old.by_step.get(key) is not found or (retied and not retied.isdisjoint(found.involved))
    }


def _is_linear(found: LayerLayout) -> bool:
    """Whether the layer is one projection and an activation."""
    if len(found.projections) != 1:
        return False
    (projection,) = found.projections
    return set(found.weights) <= {projection.kernel, projection.bias, projection.depthwise}


def sizes_for_vocabularies(old: FlatGraph, new: FlatGraph) -> dict[int, dict[SettingPath, Any]]:
    """Settings by identity, for the readers whose number of rows the edit has not set."""
    found: dict[int, dict[SettingPath, Any]] = {}
    for vocabulary in _new_vocabularies(old, new):
        for node in (each.node for each in vocabulary.readers if each.node.identity in old.calls):
            key, size = _COUNTS[node.class_name], len(vocabulary.index)
            if (rows := node.settings[key]) == old.calls[node.identity][0].node.settings[key]:
                spare = rows - vocabulary.old_size
                found[node.identity] = {(key,): size + spare if 0 <= spare <= _MOST_SPARE_ROWS else max(rows, size)}
    return found


def _new_vocabularies(old: FlatGraph, new: FlatGraph) -> list[NewVocabulary]:
    found = []
    for identity, (step, *_) in new.calls.items():
        if "vocabulary" not in step.node.spec["config"]:
            continue
        was = next((old.calls[each][0] for each in (identity, *step.node.replaces) if each in old.calls), None)
        if (
            was
            and was.node.spec is not step.node.spec
            and (then := _tokens(was))
            and (now := _tokens(step))
            and then != now
        ):
            ids = {token: at for at, token in enumerate(then)}
            index = [at if then[at : at + 1] == [token] else ids.get(token, -1) for at, token in enumerate(now)]
            unknown = next(
                (at for at, token in enumerate(then) if token in (was.node.settings.get("oov_token"), "[UNK]")), -1
            )
            readers = [
                each for each in _readers(new, step) if len(new.calls[each.node.identity]) <= len(new.calls[identity])
            ]
            found.append(NewVocabulary(step, np.array(index), len(then), unknown, readers))
    return found


def _tokens(step: Step) -> list[Any]:
    layer = step.node.original and step.node.original.layer
    return list(layer.get_vocabulary()) if layer is not None and hasattr(layer, "get_vocabulary") else []


def _readers(flat: FlatGraph, lookup: Step) -> Iterator[Step]:
    pending = [
        step.outputs[0] for step in flat.calls[lookup.node.identity] if lookup.node.settings.get("output_mode") == "int"
    ]
    while pending:
        for step in flat.users[pending.pop()]:
            if step.node.class_name in _COUNTS:
                yield step
            elif step.node.class_name in _KEEP_IDS:
                pending += step.outputs
