"""From a revision in which every changed weight is freshly drawn to one that keeps what was learned, with notes."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import numpy as np

from regraft.channels.axes import Units
from regraft.channels.channel_layout import ChannelLayout
from regraft.channels.channel_maps import AxisMap, Choices
from regraft.errors import EditError, cause_of, some
from regraft.graph.flat_graph import StepKey
from regraft.graph.structure import Graph, setting_at
from regraft.model.forward_passes import takes_training
from regraft.model.out_of_memory import out_of_memory_in
from regraft.model.quantization import quantized
from regraft.model.variables import copy_of
from regraft.repair import importance
from regraft.repair.added_blocks import added_blocks
from regraft.repair.block_gaps import gaps_in
from regraft.repair.block_repair import BlockRepair
from regraft.repair.carrying import as_floats, carried_slots, carried_value, is_quantized, quantized_part
from regraft.repair.dead_units import signs_that_fire
from regraft.repair.function_change import FunctionChange
from regraft.repair.graph_match import GraphMatch, WeightMap
from regraft.repair.identity_start import StartValues, start_values, started
from regraft.repair.refit import Refit, RefitResult, RefitSample
from regraft.repair.refit_origin import ComparedGraphs, RefitOrigin, only_takes_away, solved_steps
from regraft.repair.removed_blocks import GapRefit
from regraft.weights.revision import Key, Revision
from regraft.weights.weight_cache import Weight

_NOT_RANDOM, _INCOMING = ("Zeros", "Ones", "Constant", "Identity"), ("kernel", "embeddings")
CHANGED = "The function changed."


@dataclass
class Repair:
    """`report_groups` says "resized" or "refitted" of each weight that is one of them. `origin` is for the next one."""

    revision: Revision
    report_groups: Mapping[Weight, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    origin: RefitOrigin | None = None


def repair(
    before: Revision,
    plain: Revision,
    match: GraphMatch,
    blocks: BlockRepair,
    sample: RefitSample | None,
    mirrors: Collection[str],
    earlier: RefitOrigin | None,
) -> Repair:
    """Writes only into variables that this edit has made. `mirrors` are the slots that hold a version of a weight."""
    starts = start_values(match)
    weight_maps = match.weight_maps()
    added, gaps = added_blocks(before, plain, match, starts, sample), gaps_in(before, plain, match)
    change = FunctionChange(match, starts, weight_maps)
    change.expect_changes_in({key[0] for key in added.values} | {gap.step.node.identity for gap in gaps})
    solved, failures = solved_steps(change), list[str]()
    joins_run = bool(sample and (solved or blocks.narrowed) and not gaps and only_takes_away(match, blocks.narrowed))
    continues = joins_run and earlier is not None and earlier.holds_for(before)

    def refit(compared: ComparedGraphs, to: Revision, only: Collection[StepKey], chooses: bool) -> Refit | None:
        with _noting_failure(failures):
            return Refit(*compared, to.variables(), sample, only, chooses) if sample and solved else None
        return None

    latest, fitted = ComparedGraphs(match, change, starts), RefitResult()
    fitting = refit(latest, before, () if continues else solved, chooses=True)
    choices = _choose_channels(before, match, fitting, sample.rankings if sample else {})
    origin = earlier.with_edit(match, change, choices) if earlier and continues else None
    whole = origin.matched(match, blocks.narrowed) if origin else None
    if origin and whole:
        solved = whole.steps_after(change)
        fitting = refit(whole, origin.revision, solved, chooses=False)
    else:
        origin = RefitOrigin(before).with_edit(match, change, choices) if joins_run else None
        fitting = refit(latest, before, solved, chooses=False) if continues else fitting
    solvable = {key[0] for key in solved}
    if choices or fitting:
        weight_maps = match.weight_maps(also=solvable if fitting else ())
    weight_maps = {**match.summing(weight_maps, choices), **blocks.weight_maps(match, sample)}
    draft = _RepairedWeights(before, plain, blocks)
    draft.carry(weight_maps)
    origin = origin.with_blocks(blocks.kept()) if origin else None
    if origin and whole:
        in_blocks = blocks.refit_to(origin.revision, origin.kept_in_blocks, whole.match, draft.revision())
    else:
        in_blocks = blocks.refit(draft.revision())
    weight_maps = draft.adjust(in_blocks) | weight_maps
    draft.start(starts, plain.channel_layout)
    if sample is not None:
        with _noting_failure([]):  # The new units then stay as they were drawn.
            variables = draft.revision().variables()
            draft.refit(signs_that_fire(match, starts, weight_maps, change.same, variables, sample), ())
    weight_maps = draft.adjust(added.values) | weight_maps
    afterwards = partial(fitting.fit, weight_maps=weight_maps) if fitting else None
    bridging = GapRefit(before, draft.revision(), change.same, sample, gaps, afterwards)
    weight_maps = draft.adjust(bridging.values) | weight_maps
    if fitting is not None:
        with _noting_failure(failures):
            maps = whole.match.weight_maps(also=solvable) if whole else weight_maps
            fitted = fitting.fit(draft.revision().variables(), maps)
    draft.refit(fitted.values, match.carried)
    draft.carry_slots(weight_maps, mirrors)
    rows = fitting.rows if fitting else None if sample is None else 0
    change.changed, change.reaches_output = change.changed or blocks.differs, change.reaches_output or blocks.differs
    notes = _notes_on(match, starts, change, draft.drawn(), fitted, rows, failures[-1] if failures else None)
    notes = list(dict.fromkeys([*added.notes, *blocks.notes, *bridging.notes, *notes]))
    revision = draft.revision()
    if origin is None and not change.changed and revision.tags.keys() >= before.tags.keys():
        return Repair(revision, draft.report_groups, notes, earlier)
    return Repair(revision, draft.report_groups, notes, origin.ending_in(revision) if origin and not failures else None)


def _choose_channels(
    before: Revision, match: GraphMatch, fitting: Refit | None, rankings: Mapping[Units, Any]
) -> Choices:
    """For each narrowing: by a ranking if there is one, or else on the sample, or else by the size of the weights."""
    if not (narrowed := match.maps.narrowed()):
        return {}
    choices = dict(fitting.choices(narrowed)) if fitting else {}
    choices |= {key: np.sort(rankings[old][: key[0].size]) for key, old in narrowed.items() if old in rankings}
    for key in narrowed.keys() - choices.keys():
        choices[key] = importance.by_magnitude(match.old, narrowed[key], key[0].size, partial(as_floats, before))
    match.maps.choose(choices)
    return choices


@contextmanager
def _noting_failure(causes: list[str]) -> Iterator[None]:
    """For where the user's layers run, on the user's data.

    Lack of memory is no reason to go without: the edit offloads the cache, and tries again.
    """
    try:
        yield
    except Exception as error:
        if out_of_memory_in(error):
            raise EditError(
                f"The refit does not fit; set editor.repair = False to do without. {cause_of(error)}"
            ) from error
        causes.append(cause_of(error))


def _carried(old: Any, weight_map: WeightMap, drawn: Any) -> Any:
    assert weight_map.indices is not None
    value = carried_value(old, weight_map.indices, drawn, weight_map.gain)
    return sum(
        (carried_value(old, axes, keras.ops.zeros_like(value), weight_map.gain) for axes in weight_map.summed), value
    )


class _RepairedWeights:
    """The new revision's weights, while they are being worked out."""

    def __init__(self, before: Revision, plain: Revision, blocks: BlockRepair) -> None:
        self._before, self._plain, self._blocks = before, plain, blocks
        self._weights = dict(plain.weights)
        self.report_groups: dict[Weight, str] = {}

    def revision(self) -> Revision:
        return self._plain.with_weights(self._weights)

    def drawn(self) -> list[Key]:
        """The weights that carry nothing over."""
        old, places = self._before.tags, self._plain.places
        return [
            key
            for key, weight in self._weights.items()
            if weight not in old and weight not in self.report_groups and places[key].spec.is_weight
        ]

    def carry(self, weight_maps: Mapping[Key, WeightMap]) -> None:
        for key, weight_map in weight_maps.items():
            old, new = self._before.weights[weight_map.old], self._weights[key]
            if new in self.report_groups or weight_map.indices is None or (new is old and not weight_map.moves):
                continue
            assert old.variable is not None and new.variable is not None
            if is_quantized(self._before, weight_map.old) or is_quantized(self._plain, key):
                self._carry_quantized(key, weight_map)
                continue
            if not weight_map.moves and old.variable.dtype == new.variable.dtype:
                self._swap(new, old)
            else:
                self._set(
                    key, _carried(old.variable, weight_map, self._blocks.new_entries(key, self._fresh(key))), "resized"
                )

    def _carry_quantized(self, key: Key, weight_map: WeightMap) -> None:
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

    def start(self, starts: StartValues, channel_layout: ChannelLayout) -> None:
        for identity, values in starts.values.items():
            for role, weight in channel_layout.layer(identity).weights.items():
                if role in values:
                    key = identity, weight.path
                    self._set(key, started(self._weights[key].variable, values[role]), None)

    def refit(self, values: Mapping[Key, Any], carried: Collection[int]) -> None:
        for key, value in values.items():
            self._set(key, value, "refitted" if key[0] in carried else None)

    def adjust(self, values: Mapping[Key, Any]) -> dict[Key, WeightMap]:
        """Gives weights other values of the same shape. Returns maps for the slots of those that the model had."""
        keys = {weight: key for key, weight in self._before.weights.items()} if values else {}
        had = {key: keys[self._weights[key]] for key in values if self._weights[key] in keys}
        for key, value in values.items():
            is_carried = key in had or self._weights[key] in self.report_groups
            value = keras.ops.convert_to_tensor(value, self._plain.places[key].spec.dtype)
            self._set(key, value, "refitted" if is_carried else None)
        return {
            key: WeightMap(old, tuple(AxisMap(None, size) for size in self._plain.places[key].spec.shape), 1.0)
            for key, old in had.items()
        }

    def carry_slots(self, weight_maps: Mapping[Key, WeightMap], mirrors: Collection[str]) -> None:
        for key, weight_map in weight_maps.items():
            old, new = self._before.weights[weight_map.old], self._weights[key]
            if new is not old:
                new.skips_decay = old.skips_decay
            if (
                new in self.report_groups
                and not new.slots
                and not weight_map.is_foreign
                and not is_quantized(self._plain, key)
            ):
                new.guessed_moments = old.guessed_moments
                new.slots = carried_slots(old, new.variable, weight_map.axes, weight_map.gain, mirrors)
                for stale in mirrors if self.report_groups[new] == "refitted" else ():
                    new.slots.pop(stale, None)

    def _set(self, key: Key, value: Any, group: str | None) -> None:
        weight = self._weights[key]
        variable: Any = weight.variable
        if weight in self._before.tags:
            self._swap(weight, weight := Weight(copy_of(variable, value)))
        else:
            variable.assign(value)
        if group:
            self.report_groups[weight], weight.repaired = group, True

    def _swap(self, old: Weight, new: Weight) -> None:
        """Layers that shared the one share the other."""
        self._weights = {key: new if weight is old else weight for key, weight in self._weights.items()}


def _notes_on(
    match: GraphMatch,
    starts: StartValues,
    change: FunctionChange,
    drawn: Sequence[Key],
    fitted: RefitResult,
    rows: int | None,
    failure: str | None,
) -> list[str]:
    """`rows` is the size of the sample, or None if there is no data."""
    channel_layout = match.new

    def paths(identities: Iterable[int]) -> str:
        wanted = set(identities)
        return some([calls[0].path for identity, calls in channel_layout.flat.calls.items() if identity in wanted])

    solved = {identity for identity, _ in fitted.values}
    redrawn = {key[0] for key in drawn if key[0] in match.carried and key not in match.given} - starts.near
    heads = (new for new, old in match.carried.items() if new != old and channel_layout.layer(new).weights)
    listed = {
        "Starts as the identity: {}.": starts.passing & starts.values.keys(),
        "Starts at zero, so that the new branch adds nothing until it has trained: {}.": starts.zero,
        "Keeps the weights of the old head's units, unless you reset it: {}.": set(heads),
        "Starts from a fit to the layer that it replaces: {}.": solved & match.solved.keys(),
        "The axes of {} cannot be told, so weights whose shape changed are new.": {
            identity for identity in redrawn if channel_layout.layer(identity).guessed
        },
    }
    notes = [text.format(paths(identities)) for text, identities in listed.items() if identities]
    fits = [fit for target, fit in fitted.fits if target.step.node.identity in match.carried]
    exact = len(fitted.fits) == len(change.targets) and fits and all(fit and fit.was_exact for fit in fits)
    if match.greyed:
        notes.append("The kernels of the three colours are summed, so that a grey image does what its colour copy did.")
    beyond_repair = list(_changes_beyond_repair(match))
    if beyond_repair or (change.changed and (change.reaches_output or match.restarted or not exact)):
        causes = "; ".join(list(dict.fromkeys([*beyond_repair, *change.causes]))[:2])
        notes.append(f"The function changed: {causes}." if causes else CHANGED)
        notes += _refit_notes(paths(solved & match.carried.keys()), fitted, change, match, rows, failure)
    elif change.changed:
        notes.append(f"On the {rows:,} rows that were tried, the outputs are unchanged.")
    return notes


def _changes_beyond_repair(match: GraphMatch) -> Iterator[str]:
    """Those that no refit is to make up for, and that its sample would not show."""
    for each in match.vocabularies.values():
        is_embedded = each.readers and all(step.node.class_name == "Embedding" for step in each.readers)
        if each.loses_tokens or not is_embedded or each.unknown < 0:
            yield f"{each.lookup.label} has other tokens"
    then, now = (_in_training(channel_layout.checked.graph) for channel_layout in (match.old, match.new))
    if then != now:
        yield "what is called with training=True is not the same"
    for identity in match.carried.keys() - match.unaffected:
        step, was = match.new.flat.calls[identity][0], match.old.flat.calls[match.carried[identity]][0]
        policies = [
            each.node.original and getattr(each.node.original.layer, "dtype_policy", None) for each in (step, was)
        ]
        if len({policy and policy.name for policy in policies}) > 1:
            yield f"{step.label} computes with other precision"


def _in_training(graph: Graph, is_inside: bool = False) -> list[Any]:
    """The settings of the layers that act as in training even when the model predicts."""
    found: list[Any] = []
    for node in graph.nodes.values():
        is_training = is_inside or any(call.kwargs.get("training") for call in node.calls)
        if node.inner:
            found += _in_training(node.inner, is_training)
        elif is_training and node.original and takes_training(node.original.layer.__class__):
            found.append((node.class_name, {**node.settings, "name": None}))
    return found


def _refit_notes(
    refitted: str, fitted: RefitResult, change: FunctionChange, match: GraphMatch, rows: int | None, failure: str | None
) -> list[str]:
    if not change.targets:
        return []
    if failure:
        return [f"There is no refit, since the model could not be run on the data. {failure}"]
    if rows is None:
        return ["There is no refit, since there is no training data that fits the model."]
    if not fitted.fits:
        return ["There is no refit, since the data is for the inputs as they were."]
    fits = [fit for target, fit in fitted.fits if fit and target.step.node.identity in match.carried]
    if not fits:
        return ["There is no refit, since the data gives too little to compare the two models on."]
    if not refitted:
        return [f"A refit on {rows:,} rows did no better than the weights that were carried over."]
    before, after = (sum(errors) / len(fits) for errors in zip(*((f.error_before, f.error) for f in fits), strict=True))
    return [f"Refitted {refitted} on {rows:,} rows. The squared error there fell from {before:.1%} to {after:.1%}."]
