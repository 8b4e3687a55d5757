"""From a revision in which every changed weight is freshly drawn, to one that keeps what was learned."""

import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras

from regraft.errors import EditError, cause_of
from regraft.graph.settings import setting_at
from regraft.keras_bridge.exhaustion import exhaustion_in
from regraft.keras_bridge.quantization import quantized
from regraft.keras_bridge.variables import copy_of
from regraft.weights.cache import Weight
from regraft.weights.channels.survey import Survey
from regraft.weights.repair import importance
from regraft.weights.repair.carry import as_floats, carried_slots, carried_value, is_quantized, quantized_part
from regraft.weights.repair.drift import Drift
from regraft.weights.repair.fitting import Fitted, Fitting, Sample
from regraft.weights.repair.identity import Starts, started, starts_of
from regraft.weights.repair.lineage import Lineage, Passage
from regraft.weights.repair.notes import notes_on
from regraft.weights.revision import Key, Revision

_NOT_RANDOM, _INCOMING = ("Zeros", "Ones", "Constant", "Identity"), ("kernel", "embeddings")


@dataclass
class Repair:
    """`fates` says "resized" or "refitted" of each weight that is one of them."""

    revision: Revision
    fates: Mapping[Weight, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def repair(
    before: Revision, plain: Revision, match: Lineage, sample: Sample | None, mirrors: Collection[str]
) -> Repair:
    """Writes only into variables that this edit has made. `mirrors` are the slots that hold a version of a weight."""
    starts, old = starts_of(match), before.variables()
    weight_maps = match.weight_maps()
    change = Drift(match, starts, weight_maps)
    solvable = {step.node.identity for step in (*change.stale_norms, *(target.step for target in change.targets))}
    fitting, fitted, failure = None, Fitted(), None
    if sample is not None and (change.targets or change.stale_norms):
        try:
            fitting = Fitting(match, change, starts, old, sample)
        except Exception as error:  # The user's layers run here, on the user's data.
            failure = _why_no_refit(error)
    choices = {}
    if narrowed := match.maps.narrowed():
        choices = dict(fitting.choices(narrowed)) if fitting else {}
        for key in narrowed.keys() - choices.keys():
            choices[key] = importance.by_magnitude(
                before.survey, narrowed[key], key[0].size, partial(as_floats, before)
            )
        match.maps.choose(choices)
    if narrowed or fitting:
        weight_maps = match.weight_maps(also=solvable if fitting else ())
    weight_maps = match.summing(weight_maps, choices)
    draft = _Draft(before, plain)
    draft.carry(weight_maps)
    draft.start(starts, plain.survey)
    if fitting is not None:
        try:
            fitted = fitting.fit(draft.revision().variables(), weight_maps)
        except Exception as error:
            failure = _why_no_refit(error)
    draft.refit(fitted.values, match.carried)
    draft.carry_slots(weight_maps, mirrors)
    rows = fitting.rows if fitting else None if sample is None else 0
    return Repair(draft.revision(), draft.fates, notes_on(match, starts, change, draft.drawn(), fitted, rows, failure))


def _why_no_refit(error: Exception) -> str:
    """Lack of memory is no reason to go without: the edit offloads the cache, and tries again."""
    if exhaustion_in(error):
        raise EditError(
            f"The refit does not fit; set editor.repair = False to do without. {cause_of(error)}"
        ) from error
    return cause_of(error)


def _carried(old: Any, weight_map: Passage, drawn: Any) -> Any:
    assert weight_map.indices is not None
    value = carried_value(old, weight_map.indices, drawn, weight_map.gain)
    return sum(
        (carried_value(old, axes, keras.ops.zeros_like(value), weight_map.gain) for axes in weight_map.summed), value
    )


class _Draft:
    """The new revision's weights, while they are being worked out."""

    def __init__(self, before: Revision, plain: Revision) -> None:
        self._before, self._plain = before, plain
        self._weights = dict(plain.weights)
        self.fates: dict[Weight, str] = {}

    def revision(self) -> Revision:
        return self._plain.with_weights(self._weights)

    def drawn(self) -> list[Key]:
        """The weights that carry nothing over."""
        old, places = self._before.tags, self._plain.places
        return [
            key
            for key, weight in self._weights.items()
            if weight not in old and weight not in self.fates and places[key].spec.is_weight
        ]

    def carry(self, weight_maps: Mapping[Key, Passage]) -> None:
        for key, weight_map in weight_maps.items():
            old, new = self._before.weights[weight_map.old], self._weights[key]
            if new in self.fates or weight_map.indices is None or (new is old and not weight_map.moves):
                continue
            assert old.variable is not None and new.variable is not None
            if is_quantized(self._before, weight_map.old) or is_quantized(self._plain, key):
                self._carry_quantized(key, weight_map)
                continue
            if not weight_map.moves and old.variable.dtype == new.variable.dtype:
                self._swap(new, old)
            else:
                self._set(key, _carried(old.variable, weight_map, self._fresh(key)), "resized")

    def _carry_quantized(self, key: Key, weight_map: Passage) -> None:
        """By way of floats. The scales that go with the kernel are resized with it."""
        value = _carried(as_floats(self._before, weight_map.old), weight_map, as_floats(self._plain, key))
        prefix, part = quantized_part(self._plain, key)
        for name, each in quantized(part, value).items() if part else [(key[1], value)]:
            self._set((key[0], prefix + name), each, "resized")

    def _fresh(self, key: Key) -> Any:
        """Values for new units. With incoming weights that are zero, or all alike, they would never come to differ."""
        place, variable = self._plain.places[key], self._weights[key].variable
        kind = setting_at(place.node.settings, (f"{key[1].rpartition('/')[2]}_initializer", "class_name"))
        is_head = any(wire.identity == key[0] for wire in self._plain.flat.outputs)
        if kind not in _NOT_RANDOM or len(place.spec.shape) < 2 or is_head or not key[1].endswith(_INCOMING):
            return variable
        seed = zlib.crc32(f"{place.path}{place.spec.shape}".encode()) % 2**31
        return keras.initializers.GlorotUniform(seed=seed)(place.spec.shape, place.spec.dtype)

    def start(self, starts: Starts, channel_layout: Survey) -> None:
        for identity, values in starts.values.items():
            for role, weight in channel_layout.layer(identity).weights.items():
                if role in values:
                    key = identity, weight.path
                    self._set(key, started(self._weights[key].variable, values[role]), None)

    def refit(self, values: Mapping[Key, Any], carried: Collection[int]) -> None:
        for key, value in values.items():
            self._set(key, value, "refitted" if key[0] in carried else None)

    def carry_slots(self, weight_maps: Mapping[Key, Passage], mirrors: Collection[str]) -> None:
        for key, weight_map in weight_maps.items():
            old, new = self._before.weights[weight_map.old], self._weights[key]
            if new is not old:
                new.skips_decay = old.skips_decay
            if new in self.fates and not new.slots and not weight_map.is_foreign and not is_quantized(self._plain, key):
                new.guessed_moments = old.guessed_moments
                new.slots = carried_slots(old, new.variable, weight_map.axes, weight_map.gain, mirrors)
                for stale in mirrors if self.fates[new] == "refitted" else ():
                    new.slots.pop(stale, None)

    def _set(self, key: Key, value: Any, fate: str | None) -> None:
        weight = self._weights[key]
        variable: Any = weight.variable
        if weight in self._before.tags:
            self._swap(weight, weight := Weight(copy_of(variable, value)))
        else:
            variable.assign(value)
        if fate:
            self.fates[weight], weight.repaired = fate, True

    def _swap(self, old: Weight, new: Weight) -> None:
        """Layers that shared the one share the other."""
        self._weights = {key: new if weight is old else weight for key, weight in self._weights.items()}
