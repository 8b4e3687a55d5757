"""Copying the weights that fit into a model or an editor, whole or not at all."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache
from typing import Any

import keras
import numpy as np

from regraft.backend import backend
from regraft.errors import EditError, refusing, refusing_file, some
from regraft.files.read.assembly import scalings_for
from regraft.files.read.legacy import hard_sigmoid
from regraft.graph.flat import flatten
from regraft.graph.wiring import settled
from regraft.keras_bridge.check import check
from regraft.keras_bridge.describe import describe_model
from regraft.keras_bridge.internals import layers_within
from regraft.keras_bridge.placement import Placement
from regraft.keras_bridge.statistics import normalizers, refresh_statistics
from regraft.keras_bridge.variables import copy_of, value_for, write
from regraft.training.editor_state import EditorState
from regraft.training.interrupts import uninterrupted
from regraft.training.journal import Unwritten
from regraft.training.plan import Plan
from regraft.transplants.anatomy import Part, check_is_model, part_of_model, part_of_revision
from regraft.transplants.matching import Matching
from regraft.transplants.reporting import TransferReport, report_of
from regraft.transplants.stored import part_of_file
from regraft.transplants.vocabularies import values_by_token
from regraft.weights.cache import Weight
from regraft.weights.revision import Revision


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
        pairs, report = _plan(part_of_model(target, "target"), origin, mapping or {}, action, lambda: target)
    # All are read before any is written, as two may swap.
    variables, values = [variable for variable, _ in pairs], [value_for(*pair) for pair in pairs]
    with uninterrupted(), place.local():
        write(variables, values)
        refresh_statistics(target, normalizers(layers_within(target)))
    return report


def _read(source: Any) -> Part:
    if isinstance(source, str | os.PathLike):
        return part_of_file(source)
    if not isinstance(source, EditorState):
        return part_of_model(source, "source")
    with source.locked():
        revision = source.revision
        return part_of_revision(revision, {weight: backend.read(weight.variable) for weight in revision.tags})


def _into_editor(source: Part, state: EditorState, mapping: Mapping[str, str | None], action: str) -> TransferReport:
    def planned() -> tuple[Revision, TransferReport]:
        revision = state.revision
        if source.file:
            state.model()  # Building may give the revision other variables.
        with state.context.active():
            pairs, report = _plan(part_of_revision(revision), source, mapping, action, state.model)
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
        revision, report = state.out_of_memory.attempt(planned)
        state.commit(Plan(action, revision, entry, report=report))
    return report


def _plan(
    target: Part, source: Part, mapping: Mapping[str, str | None], action: str, model: Callable[[], Any]
) -> tuple[list[tuple[Any, Any]], TransferReport]:
    """Each variable to write, once, with what goes into it. `model` gives the target as a Keras model."""
    matching, notes = Matching(target, source, mapping), []
    if unbuilt := [part.path for part in target.walk() if not getattr(part.origin, "built", True)]:
        notes.append(f"Not built yet, so nothing could be copied into them: {some(unbuilt)}.")
    by_token = values_by_token(matching, cache(lambda: flatten(check(settled(describe_model(model(), None)[0])))))
    if by_token:
        notes.append(f"Their rows were matched by token, since the vocabularies differ: {some(list(by_token))}.")
    weights = target.all_weights
    variables = {path: weights[path].value for path in matching.sources}
    factors = _factors(source, {id(each) for each in variables.values()}, model) if variables else {}
    if scaled := [path for path, each in variables.items() if id(each) in factors]:
        notes.append(f"Scaled so that hard_sigmoid gives what it gave in Keras 2: {some(scaled)}.")
    report = report_of(matching, action.replace("t", "T", 1), notes)
    pairs: dict[int, tuple[Any, Any]] = {}
    for path, variable in variables.items():
        value = by_token.get(path, matching.sources[path].value)
        value = keras.ops.convert_to_numpy(value) * factors[id(variable)] if id(variable) in factors else value
        pairs.setdefault(id(variable), (variable, value))
    return list(pairs.values()), report


def _factors(source: Part, copied: set[int], model: Callable[[], Any]) -> dict[int, Any]:
    """By the id of a target's variable, what makes up for the steeper `hard_sigmoid` of Keras 2."""

    def matters(layer: Any) -> bool:
        return not layer.weights or any(id(weight) in copied for weight in layer.weights)

    with refusing_file("transfer from", source.name):
        if source.file and not source.file.from_keras_3:
            return {id(variable): each for variable, each in scalings_for(model(), source.file, matters)}
        # A model that was read from Keras 2 has its weights scaled, but for a layer that stands before the activation.
        if any(map(_makes_up_for_keras_2, source.walk())):
            return {id(variable): each for variable, each in hard_sigmoid.feeder_scalings(model())}
    return {}


def _makes_up_for_keras_2(part: Part) -> bool:
    """Whether it is the Rescaling that reading puts before a `hard_sigmoid`, and names after it."""
    if part.kind not in ("Rescaling", "TimeDistributed") or part.origin is None or part.weights:
        return False
    settings = part.settings["layer"]["config"] if part.kind == "TimeDistributed" else part.settings
    return not part.automatic and np.array_equal(settings.get("scale", 1), hard_sigmoid.SCALE)
