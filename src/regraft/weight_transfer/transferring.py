"""Copying the weights that fit into a model or an editor, whole or not at all, and the report of that."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import keras
import numpy as np

from regraft.backend import backend
from regraft.errors import EditError, refusing, refusing_file, some
from regraft.files.read.keras2 import weight_conversion
from regraft.files.read.model_assembly import scalings_for
from regraft.graph.flat_graph import FlatGraph, Step, flatten
from regraft.graph.flops import flops_remark, total_flops
from regraft.graph.wiring import pruned
from regraft.model.check import check
from regraft.model.compilation import normalizers, refresh_statistics
from regraft.model.describe import describe_model
from regraft.model.internals import layers_within
from regraft.model.keras_context import KerasContext, Placement, throwaway_objects
from regraft.model.variables import copy_of, value_for, write
from regraft.report import Report
from regraft.state.editor_state import EditorState
from regraft.state.journal import Unwritten
from regraft.state.locking import uninterrupted
from regraft.state.plan import Plan
from regraft.weight_transfer.layer_tree import (
    MODEL,
    LayerTree,
    check_is_model,
    tree_of_file,
    tree_of_model,
    tree_of_revision,
)
from regraft.weight_transfer.weight_matching import WeightMatching, by_structure, in_common
from regraft.weights.revision import Revision
from regraft.weights.weight_cache import Weight

_SHOWN = 12
_KEEP_TOKENS = ("Reshape", "Flatten", "Dropout", "Identity")


@dataclass(frozen=True, repr=False)
class TransferReport(Report):
    """The `Report` of a transfer, with three more attributes.

    `kept` are the target's weights that were copied, and `new` those that were not. `dropped` is `unused` without the
    paths that the target has too, so that each path is in one group.

    Attributes:
        copied: `{target path: source path}` for each of `kept`.
        skipped: `{target path: reason}` for each of `new`.
        unused: All the weights of the source that went nowhere.
    """

    copied: dict[str, str] = field(default_factory=dict, hash=False)
    skipped: dict[str, str] = field(default_factory=dict, hash=False)
    unused: tuple[str, ...] = ()

    def _headline(self) -> str:
        return f"{self._title}: copied {len(self.kept)} of {len(self.kept) + len(self.new)} weights"

    def _rows(self) -> list[tuple[str, str]]:
        pairs = [path if path == source else f"{path} ← {source}" for path, source in self.copied.items()]
        by_reason: dict[str, list[str]] = {}
        for path, reason in self.skipped.items():
            by_reason.setdefault(reason, []).append(path)
        skipped = [f"{_listed(paths)}: {reason}" for reason, paths in by_reason.items()]
        if len(skipped) > _SHOWN:
            skipped[_SHOWN:] = [f"for {len(skipped) - _SHOWN} more reasons, see report.skipped"]
        rows = [("copied", _listed(pairs)), *(("skipped", text) for text in skipped)]
        rows += [("unused", _listed(list(self.unused)))] * bool(self.unused)
        rows += [self._flops_row()] * bool(self.flops_after)
        return rows + [("note", note) for note in self.notes]


def transfer(source: Any, target: Any, mapping: Mapping[str, str | None] | None) -> TransferReport:
    """An editor is given as its state. The source is read first, so two editors' locks are never held at once."""
    with refusing("transfer"):
        if not isinstance(target, EditorState):
            check_is_model(target, "target")
        if not isinstance(mapping, Mapping | None):
            raise EditError(f"a mapping is a dict {{target: source}}, but this is a {type(mapping).__name__}.")
        # A file's model is made beside the target, and not on the default device.
        place = target.context.placement if isinstance(target, EditorState) else Placement.of(target)
        with place.local() if isinstance(source, str | os.PathLike) else nullcontext():
            origin = _read(source)
    action = f'transfer from "{origin.name}"'
    if isinstance(target, EditorState):
        return _into_editor(origin, target, mapping or {}, action)
    with refusing(action):
        pairs, report = _plan(tree_of_model(target, "target"), origin, mapping or {}, action, lambda: target)
    report = _with_flops_of(target, report)
    # All are read before any is written, as two may swap.
    variables, values = [variable for variable, _ in pairs], [value_for(*pair) for pair in pairs]
    with uninterrupted(), place.local():
        write(variables, values)
        refresh_statistics(target, normalizers(layers_within(target)))
    return report


def _with_flops_of(model: Any, report: TransferReport) -> TransferReport:
    """They stay 0 for a model that has no graph to count, such as one that is not built."""
    with suppress(EditError), throwaway_objects(KerasContext(model, None, None)):
        checked = check(pruned(describe_model(model, None)[0]))
        flops = total_flops(checked)
        return replace(report, flops_before=flops, flops_after=flops, _flops_remark=flops_remark(checked))
    return report


def _read(source: Any) -> LayerTree:
    if isinstance(source, str | os.PathLike):
        return tree_of_file(source)
    if not isinstance(source, EditorState):
        return tree_of_model(source, "source")
    with source.locked():
        revision = source.revision
        return tree_of_revision(revision, {weight: backend.read(weight.variable) for weight in revision.tags})


def _into_editor(
    source: LayerTree, state: EditorState, mapping: Mapping[str, str | None], action: str
) -> TransferReport:
    def planned() -> tuple[Revision, TransferReport]:
        revision = state.revision
        if source.file:
            state.model()  # Building may give the revision other variables.
        with state.context.active():
            pairs, report = _plan(tree_of_revision(revision), source, mapping, action, state.model)
            copies = {id(old): copy_of(old, value_for(old, value)) for old, value in pairs}
        state.gather_slots()  # To learn which weights skip decay.
        # With no slots, as for a drawn weight: the old moments would push towards where the old values were going.
        new = {
            weight: Weight(copies[id(weight.variable)], skips_decay=weight.skips_decay)
            for weight in revision.tags
            if id(weight.variable) in copies
        }
        return revision.with_weights({key: new.get(each, each) for key, each in revision.weights.items()}), report

    entry = Unwritten(f'regraft.transfer copied weights from "{source.name}" into the model here.')
    with state.outside_batch(action):
        revision, report = state.memory_retry.attempt(planned)
        report = replace(report, **state.flops_between(revision, revision))
        state.commit(Plan(action, revision, entry, report=report))
    return report


def _plan(
    target: LayerTree, source: LayerTree, mapping: Mapping[str, str | None], action: str, model: Callable[[], Any]
) -> tuple[list[tuple[Any, Any]], TransferReport]:
    """Each variable to write, once, with what goes into it. `model` gives the target as a Keras model."""
    matching, notes = WeightMatching(target, source, mapping), []
    if unbuilt := [part.path for part in target.walk() if not getattr(part.origin, "built", True)]:
        notes.append(f"Not built yet, so nothing could be copied into them: {some(unbuilt)}.")
    by_token = _values_by_token(matching, cache(lambda: flatten(check(pruned(describe_model(model(), None)[0])))))
    if by_token:
        notes.append(f"Their rows were matched by token, since the vocabularies differ: {some(list(by_token))}.")
    weights = target.all_weights
    variables = {path: weights[path].value for path in matching.sources}
    factors = _factors(source, {id(each) for each in variables.values()}, model) if variables else {}
    if scaled := [path for path, each in variables.items() if id(each) in factors]:
        notes.append(f"Scaled so that hard_sigmoid gives what it gave in Keras 2: {some(scaled)}.")
    report = _report_of(matching, action.replace("t", "T", 1), notes)
    pairs: dict[int, tuple[Any, Any]] = {}
    for path, variable in variables.items():
        value = by_token.get(path, matching.sources[path].value)
        value = keras.ops.convert_to_numpy(value) * factors[id(variable)] if id(variable) in factors else value
        pairs.setdefault(id(variable), (variable, value))
    return list(pairs.values()), report


def _factors(source: LayerTree, copied: set[int], model: Callable[[], Any]) -> dict[int, Any]:
    """By the id of a target's variable, what makes up for the steeper `hard_sigmoid` of Keras 2."""

    def matters(layer: Any) -> bool:
        return not layer.weights or any(id(weight) in copied for weight in layer.weights)

    with refusing_file("transfer from", source.name):
        if source.file and not source.file.from_keras_3:
            return {id(variable): each for variable, each in scalings_for(model(), source.file, matters)}
        # A model that was read from Keras 2 has its weights scaled, but for a layer that stands before the activation.
        if any(map(_makes_up_for_keras_2, source.walk())):
            return {id(variable): each for variable, each in weight_conversion.feeder_scalings(model())}
    return {}


def _makes_up_for_keras_2(part: LayerTree) -> bool:
    """Whether it is the Rescaling that reading puts before a `hard_sigmoid`, and names after it."""
    if part.kind not in ("Rescaling", "TimeDistributed") or part.origin is None or part.weights:
        return False
    settings = part.settings["layer"]["config"] if part.kind == "TimeDistributed" else part.settings
    return not part.automatic and np.array_equal(settings.get("scale", 1), weight_conversion.HARD_SIGMOID_SCALE)


def _values_by_token(matching: WeightMatching, flat: Callable[[], FlatGraph]) -> dict[str, Any]:
    """By path, copied weights with the source's row for each of the target's tokens. `flat` gives its calls."""
    ours, theirs = ([part for part in root.walk() if part.vocabulary()] for root in (matching.target, matching.source))
    parts, values = {part.path: part for part in matching.target.walk()}, {}
    for place, lookup in enumerate(ours):
        others = [part for part in theirs if part.name == lookup.name and not part.automatic]
        others = others or (theirs[place : place + 1] if len(theirs) == len(ours) else theirs)
        if not others or lookup.vocabulary() in (part.vocabulary() for part in others):
            continue
        for step, is_direct in _first_with_weights(flat(), lookup.path, parts):
            weights = parts[step.path].weights
            if not any(weight.path in matching.sources for weight in weights.values()):
                continue
            gives_ids = lookup.settings.get("output_mode") == "int"
            kind, name = ("Embedding", "embeddings") if gives_ids else ("Dense", "kernel")
            if not (is_direct and len(others) == 1 and step.node.class_name == kind):
                raise EditError(
                    f"{lookup.label} has another vocabulary than the source, so the weights of {step.label} would "
                    f'stand for other tokens. Give it the same, or leave them out: mapping={{"{step.path}": None}}.'
                )
            if source := matching.sources.get(weights[name].path):
                values[weights[name].path] = _rows(lookup, others[0], weights[name].value, source.value)
    return values


def _first_with_weights(flat: FlatGraph, path: str, parts: dict[str, LayerTree]) -> Iterator[tuple[Step, bool]]:
    """The layers with weights that a lookup feeds, and whether each gets its tokens as they are."""
    waiting = [(step, True) for step in flat.steps.values() if step.path == path]
    seen = set(waiting)
    for step, is_direct in waiting:
        for user in (each for wire in step.outputs for each in flat.users[wire]):
            if user.path in parts and parts[user.path].weights:
                yield user, is_direct
            elif any(spec.dtype != "bool" for spec in user.specs):  # A mask says nothing of which token it is.
                following = user, is_direct and user.node.class_name in _KEEP_TOKENS
                waiting += [] if following in seen else [following]
                seen.add(following)


def _rows(target: LayerTree, source: LayerTree, own: Any, copied: Any) -> Any:
    """A token that the source does not know gets the row that it got there: that for unknown tokens."""
    rows, theirs = np.array(keras.ops.convert_to_numpy(own)), keras.ops.convert_to_numpy(copied)
    places: dict[Any, list[int]] = {}
    for place, token in enumerate(source.vocabulary()[: len(theirs)]):
        places.setdefault(token, []).append(place)
    unknown = places.get(source.settings.get("oov_token", "[UNK]"), [])[:1]
    for place, token in enumerate(target.vocabulary()[: len(rows)]):
        if found := places.get(token) or unknown:
            rows[place] = theirs[found.pop(0) if len(found) > 1 else found[0]]
    return rows


def _report_of(matching: WeightMatching, title: str, notes: list[str]) -> TransferReport:
    """Raises `EditError` if there is nothing to copy."""
    if not matching.sources:
        raise EditError(_why_nothing(matching))
    weights = matching.target.all_weights
    taken, theirs = {weight.path for weight in matching.sources.values()}, matching.source.all_weights
    used = {id(weight.value) for weight in theirs.values() if weight.path in taken}
    unused = tuple(path for path, weight in theirs.items() if id(weight.value) not in used)
    params = sum({id(weight.value): math.prod(weight.shape) for weight in weights.values()}.values())
    return TransferReport(
        kept=tuple(matching.sources),
        new=tuple(matching.reasons),
        dropped=tuple(path for path in unused if path not in weights),
        params_before=params,
        params_after=params,
        notes=(*_notes(matching), *notes),
        _title=title,
        copied=_paths(matching),
        skipped=matching.reasons,
        unused=unused,
    )


def _notes(matching: WeightMatching) -> list[str]:
    notes, sources, weights = [], matching.sources, matching.target.all_weights
    if matching.placed:
        names = some([target.path for target, _ in matching.placed])
        notes.append(f"Matched by their place, since Keras numbered them differently: {names}.")
    layers = [part for part in matching.target.walk() if part.kind != MODEL]
    if half := [part.path for part in layers if len({weight.path in sources for weight in part.weights.values()}) > 1]:
        notes.append(f"Only some of their weights were copied, so these do not compute what they did: {some(half)}.")
    if cast := [
        path for path, weight in sources.items() if weight.dtype != weights[path].dtype and "int" not in weight.dtype
    ]:
        notes.append(f"Converted from {sources[cast[0]].dtype} to {weights[cast[0]].dtype}: {some(cast)}.")
    return notes


def _why_nothing(matching: WeightMatching) -> str:
    for role, root in (("source", matching.source), ("target", matching.target)):
        if not root.all_weights:
            return f'the {role} "{root.name}" has no weights.'
    path, reason = next(iter(matching.reasons.items()))
    opening = f'no weight matches. For "{path}", {reason}.'
    if mapping := _likely_mapping(matching.target, matching.source):
        return f"{opening} By their shapes, try mapping={json.dumps(mapping, ensure_ascii=False)}."
    ours, theirs = (some([part.path for part in _layers(root)]) for root in (matching.target, matching.source))
    return (
        f"{opening} No layers have the same shapes either: the target has {ours}, and the source {theirs}. "
        'Make them equally wide, or copy what fits of a layer with mapping={"target layer": "source layer"}.'
    )


def _likely_mapping(target: LayerTree, source: LayerTree) -> dict[str, str]:
    """Only what would be copied. A whole model is offered where it says the same in one entry."""
    ours, theirs = _layers(target), _layers(source)
    pairs = [(one, other) for one, other in by_structure(ours, theirs) if one.shapes == other.shapes]
    pairs = pairs or list(in_common(ours, theirs, lambda part: part.shapes))
    mapping = {one.path: other.path for one, other in pairs}
    copied = _paths(WeightMatching(target, source, mapping))
    nested = [
        [part.path for part in root.walk() if part.kind == MODEL and part.all_weights] for root in (target, source)
    ]
    for short in (*({path: source.name} for path in nested[0]), *({target.name: path} for path in nested[1])):
        if copied and _paths(WeightMatching(target, source, short)) == copied:
            return short
    return {
        one.path: other.path for one, other in pairs if any(weight.path in copied for weight in one.weights.values())
    }


def _paths(matching: WeightMatching) -> dict[str, str]:
    return {path: weight.path for path, weight in matching.sources.items()}


def _layers(root: LayerTree) -> list[LayerTree]:
    return [part for part in root.walk() if part.weights and part.kind != MODEL]


def _listed(items: list[str]) -> str:
    return ", ".join(items[:_SHOWN]) + (f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else "")
