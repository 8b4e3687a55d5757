"""A graph together with its weights, which weights pass from one revision to the next, and the report of that."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from regraft.channels.channel_layout import ChannelLayout
from regraft.errors import EditError, some
from regraft.graph.flat_graph import FlatGraph, flatten
from regraft.graph.shapes import CheckedGraph, VariableSpec
from regraft.graph.structure import Node
from regraft.graph.sublayers import is_within, reset_since
from regraft.host_memory import host_memory
from regraft.model.build import draw_variables
from regraft.model.describe import LiveVariables
from regraft.model.internals import set_path
from regraft.model.keras_context import KerasContext
from regraft.model.variables import copy_of
from regraft.report import Report, ReportedFlops
from regraft.weights.weight_cache import Weight, WeightCache

_DERIVED = ("places", "tags", "params", "flat", "channel_layout", "_earlier")

Key = tuple[int, str]


class WeightPlace(NamedTuple):
    """Where a graph needs a variable. A weight must have its `tag` to return there from the cache."""

    key: Key
    path: str
    node: Node
    spec: VariableSpec
    tag: Hashable


def places_of(checked: CheckedGraph, earlier: Mapping[Key, WeightPlace] | None = None) -> Iterator[WeightPlace]:
    """A place that is as it was in `earlier` is the same object."""
    for prefix, node in checked.graph.layers():
        for name, spec in checked.facts[node.identity].variables.items():
            key, whole = (node.identity, name), prefix + name
            old = earlier.get(key) if earlier else None
            if old is not None and old.node is node and old.spec is spec and old.path == whole:
                yield old
            else:
                yield WeightPlace(key, whole, node, spec, (whole, node.class_name, spec.shape, spec.dtype))


@dataclass(frozen=True, eq=False)
class Revision:
    checked: CheckedGraph
    weights: Mapping[Key, Weight]

    @cached_property
    def places(self) -> dict[Key, WeightPlace]:
        return {place.key: place for place in places_of(self.checked)}

    @cached_property
    def tags(self) -> dict[Weight, Hashable]:
        """Each distinct weight. One that layers share is in several places."""
        return {self.weights[key]: place.tag for key, place in self.places.items()}

    @cached_property
    def params(self) -> int:
        return sum({self.weights[key]: place.spec.params for key, place in self.places.items()}.values())

    @property
    def live_bytes(self) -> int:
        weights = {self.weights[key] for key, place in self.places.items() if place.spec.is_weight}
        return sum(weight.variable_bytes for weight in weights)

    @cached_property
    def channel_layout(self) -> ChannelLayout:
        return ChannelLayout(self.flat, self._earlier_derived("channel_layout"))

    @cached_property
    def flat(self) -> FlatGraph:
        return flatten(self.checked, self._earlier_derived("flat"))

    def derived_from(self, previous: Revision, places: list[WeightPlace]) -> Revision:
        """Lets it derive its flat graph and channel layout from those of `previous`, for as long as that holds them."""
        earlier = dict(vars(previous).get("_earlier", {}))
        derived = {name: vars(previous).get(name) for name in ("flat", "channel_layout")}
        earlier |= {name: weakref.ref(value) for name, value in derived.items() if value}
        vars(self).update(places={place.key: place for place in places}, _earlier=earlier)
        return self

    def with_weights(self, weights: Mapping[Key, Weight]) -> Revision:
        revision = Revision(self.checked, dict(weights))
        known = (name for name in _DERIVED if name in vars(self) and name not in ("tags", "params"))
        vars(revision).update({name: vars(self)[name] for name in known})
        return revision

    def drop_derived(self) -> None:
        """Lets go of what can be worked out again, since undo may hold many revisions."""
        for name in _DERIVED:
            vars(self).pop(name, None)
        self.checked.drop_derived()

    def _earlier_derived(self, name: str) -> Any:
        reference = vars(self).get("_earlier", {}).get(name)
        return reference and reference()

    def set_trainable(self) -> None:
        for key, place in self.places.items():
            variable = self.weights[key].variable
            assert variable is not None
            if variable.trainable != place.spec.trainable:
                variable.trainable = place.spec.trainable

    def variables(self) -> LiveVariables:
        return {key: weight.variable for key, weight in self.weights.items()}


def first_revision(checked: CheckedGraph, source: LiveVariables, copy: bool, context: KerasContext) -> Revision:
    """Adopts or copies the variables of the user's model. Those that it has not built yet are drawn."""
    places = list(places_of(checked))
    weights = _taken_from(source, places, context, copy)
    revision = _completed(checked, places, weights, context)
    _keep_paths(None, revision, places)
    with context.local():  # The first edit would otherwise wait for it.
        _ = revision.channel_layout
    return revision


def next_revision(
    previous: Revision,
    checked: CheckedGraph,
    donors: LiveVariables,
    recall: Callable[[list[WeightPlace], Mapping[Key, Weight]], Mapping[Key, Weight]] | None,
    context: KerasContext,
) -> Revision:
    """Keeps each weight whose layer and shape stay. Others come from an inserted layer, by `recall`, or are drawn."""
    known = previous.places
    places, weights, changed = list(places_of(checked, known)), {}, []
    for place in places:
        if known.get(place.key) is place:
            weights[place.key] = previous.weights[place.key]
            continue
        changed.append(place)
        if (old := _earlier_place(previous, checked, place)) and _stays(old, place):
            weights[place.key] = previous.weights[old.key]
    weights |= _taken_from(
        donors, [place for place in changed if place.key not in weights and place.spec.is_weight], context, copy=True
    )
    weights |= recall(places, weights) if recall else {}
    # A new initializer is tried now, so that it does not fail in a later reset or undo.
    _drawn(checked, [place for place in changed if place.key in weights and _new_initializer(previous, place)], context)
    revision = _completed(checked, changed, weights, context).derived_from(previous, places)
    _keep_paths(previous, revision, changed)
    return revision


def with_sublayers_reset(previous: Revision, revision: Revision, context: KerasContext) -> Revision:
    """Draws the weights of the sublayers that have been reset since `previous`. Layers that shared one still do."""
    if not (reset := reset_since(previous.checked.graph, revision.checked.graph)):
        return revision
    places = [
        place
        for (identity, name), place in revision.places.items()
        if any(identity == holder and is_within(name, sublayer) for holder, sublayer in reset)
    ]
    drawn = {revision.weights[key]: weight for key, weight in _drawn(revision.checked, places, context).items()}
    for old, new in drawn.items():
        assert old.variable is not None
        set_path(new.variable, old.variable.path)
    return revision.with_weights({key: drawn.get(weight, weight) for key, weight in revision.weights.items()})


def revision_of(previous: Revision, checked: CheckedGraph, variables: LiveVariables) -> Revision:
    """For the model of `previous`, after it has been changed directly and so has these `variables`."""
    known, places = {id(weight.variable): weight for weight in previous.tags}, list(places_of(checked))
    weights = {key: known.setdefault(id(each), Weight(each)) for key, each in variables.items()}
    return Revision(checked, weights).derived_from(previous, places)


@dataclass(frozen=True)
class Recall:
    """Chooses the weights that an assigned config brings back from the cache.

    `step` is the optimizer's step count, and `repairs` says whether the edit is repaired.
    """

    previous: Revision
    cache: WeightCache
    step: int
    repairs: bool

    def __call__(self, places: Sequence[WeightPlace], kept: Mapping[Key, Weight]) -> dict[Key, Weight]:
        wanted = [place for place in places if place.key not in kept]
        by_tag = self.cache.recall(place.tag for place in wanted)
        found = {place.key: by_tag[place.tag] for place in wanted if place.tag in by_tag}
        if self.repairs and not self._takes_an_edit_back(wanted, found):
            # A layer that has stayed has learned since, and is better resized than put back.
            left_with = {weight.removal for key, weight in found.items() if key[0] not in self.previous.checked.facts}
            found = {key: weight for key, weight in found.items() if weight.removal in left_with}
        before_repair = self.cache.before_repair(found.values())
        return {place.key: before_repair[place.tag] for place in places if place.tag in before_repair} | found

    def _takes_an_edit_back(self, wanted: Sequence[WeightPlace], found: Mapping[Key, Weight]) -> bool:
        """Whether all that is wanted left in one edit, with no training since."""
        removals = {weight.removal for weight in found.values()}
        untrained = all(removal is not None and removal.step == self.step for removal in removals)
        return len(found) == len(wanted) and len(removals) == 1 and untrained


def report_change(
    title: str,
    before: Revision,
    after: Revision,
    flops: ReportedFlops,
    restored: Collection[Weight] = (),
    notes: Sequence[str] = (),
    report_groups: Mapping[Weight, str] | None = None,
) -> Report:
    """`restored` weights come back from the cache. `report_groups` has those that are resized or refitted."""
    groups: dict[str, list[str]] = {"kept": [], "resized": [], "refitted": [], "new": []}
    had, back = before.tags, []
    for key, place in after.places.items():
        if place.spec.is_weight:
            weight = after.weights[key]
            groups["kept" if weight in had or weight in restored else (report_groups or {}).get(weight, "new")].append(
                place.path
            )
            if restored and weight in restored:
                back.append(place.path)
    gone = (place for key, place in before.places.items() if key not in after.places and place.spec.is_weight)
    shorter = {
        node.identity for _, node in after.checked.graph.walk() if node.moved
    }  # Its last block's paths are gone.
    dropped = [place.path for place in gone if before.weights[place.key] not in after.tags or place.key[0] in shorter]
    present = {path for group in groups.values() for path in group} if dropped else set()
    return Report(
        kept=tuple(groups["kept"]),
        resized=tuple(groups["resized"]),
        refitted=tuple(groups["refitted"]),
        new=tuple(groups["new"]),
        dropped=tuple(path for path in dropped if path not in present),
        params_before=before.params,
        params_after=after.params,
        notes=(*([f"Back from the cache: {some(back)}."] if back else []), *notes),
        _title=title,
        **flops,
    )


def restored_in(revision: Revision, cache: WeightCache) -> set[Weight]:
    return set(filter(cache.holds, revision.tags))


def _keep_paths(previous: Revision | None, revision: Revision, places: list[WeightPlace]) -> None:
    """A new variable has the path of the one whose place it takes. No two have one: PyTorch and Muon go by paths."""
    had = previous.tags if previous else {}
    new = {revision.weights[place.key]: place for place in places if revision.weights[place.key] not in had}
    taken = (
        {weight.variable.path for weight in revision.tags if weight not in new and weight.variable is not None}
        if new
        else set()
    )
    for weight, place in new.items():
        earlier = (
            (identity, place.key[1]) for identity in (place.key[0], *place.node.replaces[: place.node.was_reset])
        )
        old = next((previous.weights[key] for key in earlier if previous and key in previous.weights), weight)
        assert old.variable is not None
        wanted = old.variable.path if old is not weight else _scope_of(previous, revision, place) + old.variable.path
        head, _, name = wanted.rpartition("/")
        paths = (f"{head or place.node.name}_{number}/{name}" for number in itertools.count(1))
        taken.add(path := next(each for each in itertools.chain([wanted], paths) if each not in taken))
        set_path(weight.variable, path)


def _scope_of(previous: Revision | None, revision: Revision, place: WeightPlace) -> str:
    """What a new weight's path begins with. A Sequential puts its name there, and a MultiOptimizer goes by that."""
    prefix, _, _ = place.path.removesuffix(f"/{place.key[1]}").rpartition("/")
    graphs = {"": revision.checked.graph} | {path: node.inner for path, node in revision.checked.graph.walk() if prefix}
    graph = graphs.get(prefix) if previous else None
    return f"{graph.settings['name']}/" if graph and graph.began_sequential else ""


def _completed(
    checked: CheckedGraph, places: list[WeightPlace], weights: dict[Key, Weight], context: KerasContext
) -> Revision:
    """Draws a weight for each place that has none."""
    empty = [place for place in places if place.key not in weights]
    return Revision(checked, weights | _drawn(checked, empty, context))


def _earlier_place(previous: Revision, checked: CheckedGraph, place: WeightPlace) -> WeightPlace | None:
    identity, name = place.key
    if (moved := place.node.moved) and previous.checked.graph.by_identity.get(identity, place.node).moved is not moved:
        return previous.places.get((identity, moved.get(name, name)))
    if place.key in previous.places or identity not in previous.checked.facts:
        return previous.places.get(place.key)
    # A layer may name its sublayers after itself, and then a rename changes their paths.
    old, new = (list(each.facts[identity].variables) for each in (previous.checked, checked))
    match = previous.places[identity, old[new.index(name)]] if len(old) == len(new) else None
    return match if match and match.node.name != place.node.name else None


def _stays(old: WeightPlace, new: WeightPlace) -> bool:
    if (old.spec.shape, old.spec.dtype) != (new.spec.shape, new.spec.dtype):
        return False
    return new.spec.is_weight or old.node.settings.get("seed") == new.node.settings.get("seed")


def _new_initializer(previous: Revision, place: WeightPlace) -> bool:
    old, key = previous.places.get(place.key), f"{place.key[1].rpartition('/')[2]}_initializer"
    return old is not None and old.node.settings.get(key) != place.node.settings.get(key)


def _taken_from(
    source: LiveVariables, places: list[WeightPlace], context: KerasContext, copy: bool
) -> dict[Key, Weight]:
    by_variable: dict[int, Weight] = {}
    weights = {}
    with context.active() if source else nullcontext():
        for place in places:
            variable = source.get(place.key)
            if variable is not None and (tuple(variable.shape), variable.dtype) == (place.spec.shape, place.spec.dtype):
                if id(variable) not in by_variable:
                    by_variable[id(variable)] = Weight(copy_of(variable) if copy else variable)
                weights[place.key] = by_variable[id(variable)]
    return weights


def _drawn(checked: CheckedGraph, places: list[WeightPlace], context: KerasContext) -> dict[Key, Weight]:
    if not places:
        return {}
    needed, (free, total) = sum(place.spec.nbytes for place in places), host_memory()
    if context.device.startswith("cpu") and needed > free:
        largest = max(places, key=lambda place: place.spec.nbytes)
        raise EditError(
            f'"{largest.path}" would have shape {largest.spec.shape}. The new weights need {needed / 2**30:,.1f} GiB, '
            f"and {free / 2**30:,.1f} GiB is free."
        ) from (MemoryError() if needed < total else None)  # Offloading may be enough.
    weights: dict[Key, Weight] = {}
    shared: dict[Hashable, Weight] = {}
    by_layer: dict[int, list[WeightPlace]] = {}
    for place in places:
        by_layer.setdefault(place.key[0], []).append(place)
    for identity, own in by_layer.items():
        node, names = own[0].node, [place.key[1] for place in own]
        with context.active(), context.seeded():
            drawn = draw_variables(checked, node, names)
        for name, variable in drawn.items():
            shared_key = (identity if node.shared_as is None else node.shared_as, name, tuple(variable.shape))
            weights[identity, name] = shared.setdefault(shared_key, Weight(variable))
    return weights
