"""Copying the weights that fit into a model or an editor, whole or not at all."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from regraft.errors import EditError, refusing, some
from regraft.keras_bridge.blending import value_for
from regraft.keras_bridge.parts import layers_within
from regraft.keras_bridge.placement import Placement
from regraft.keras_bridge.statistics import normalizers, refresh_statistics
from regraft.keras_bridge.variables import copy_of, read, write
from regraft.training.interrupts import uninterrupted
from regraft.training.journal import Unwritten
from regraft.transplants.anatomy import Part, check_is_model, part_of_model, part_of_revision
from regraft.transplants.matching import Matching
from regraft.transplants.reporting import TransferReport, report_of
from regraft.transplants.stored import part_of_file
from regraft.versions.surgery import Surgery
from regraft.weights.cache import Weight
from regraft.weights.revision import Revision

_LOOKUPS = ("StringLookup", "IntegerLookup", "TextVectorization")


def transfer(source: Any, target: Any, mapping: Mapping[str, str | None] | None) -> TransferReport:
    """An editor is given as its `Surgery`. The source is read first, so two turns are never held at once."""
    with refusing("transfer"):
        if not isinstance(target, Surgery):
            check_is_model(target, "target")
        if not isinstance(mapping, Mapping | None):
            raise EditError(f"a mapping is a dict {{target: source}}, but this is a {type(mapping).__name__}.")
        # A file's model is made beside the target, and not on the default device.
        place = target.trainer.live.context.placement if isinstance(target, Surgery) else Placement.of(target)
        with place.local() if isinstance(source, str | os.PathLike) else nullcontext():
            origin = _read(source)
    action = f'transfer from "{origin.name}"'
    if isinstance(target, Surgery):
        return _into_editor(origin, target, mapping or {}, action)
    with refusing(action):
        matching, report = _plan(part_of_model(target, "target"), origin, mapping or {}, action)
    variables, values = _values(matching)
    with uninterrupted(), place.local():
        write(variables, values)
        refresh_statistics(target, normalizers(layers_within(target)))
    return report


def _read(source: Any) -> Part:
    if isinstance(source, str | os.PathLike):
        return part_of_file(source)
    if not isinstance(source, Surgery):
        return part_of_model(source, "source")
    with source.trainer.turns.take():
        revision = source.revision
        return part_of_revision(revision, {weight: read(weight.variable) for weight in revision.tags})


def _into_editor(source: Part, surgery: Surgery, mapping: Mapping[str, str | None], action: str) -> TransferReport:
    live = surgery.trainer.live

    def choose(revision: Revision) -> tuple[Revision, TransferReport]:
        matching, report = _plan(part_of_revision(revision), source, mapping, action)
        with live.context.active():
            copies = {id(old): copy_of(old, value) for old, value in zip(*_values(matching), strict=True)}
        live.gather_slots()  # To learn which weights skip decay.
        # With no slots, as for a drawn weight: the old moments would push towards where the old values were going.
        new = {
            weight: Weight(copies[id(weight.variable)], skips_decay=weight.skips_decay)
            for weight in revision.tags
            if id(weight.variable) in copies
        }
        return revision.with_weights({key: new.get(each, each) for key, each in revision.weights.items()}), report

    record = Unwritten(f'regraft.transfer copied weights from "{source.name}" into the model here.')
    report = surgery.replace_weights(action, choose, record)
    assert isinstance(report, TransferReport)
    return report


def _plan(
    target: Part, source: Part, mapping: Mapping[str, str | None], action: str
) -> tuple[Matching, TransferReport]:
    matching, notes = Matching(target, source, mapping), []
    if unbuilt := [part.path for part in target.walk() if not getattr(part.origin, "built", True)]:
        notes.append(f"Not built yet, so nothing could be copied into them: {some(unbuilt)}.")
    theirs = list(_vocabularies(source).values())
    if theirs and (other := [path for path, words in _vocabularies(target).items() if words not in theirs]):
        notes.append(
            f"A vocabulary is not a weight, and these have another than the source: {some(other)}. "
            "Give them the source's, or the rows that were copied stand for other words."
        )
    return matching, report_of(matching, action.replace("t", "T", 1), notes)


def _vocabularies(root: Part) -> dict[str, list[Any]]:
    lookups = [part for part in root.walk() if part.kind in _LOOKUPS and part.origin is not None]
    return {part.path: list(part.layer().get_vocabulary()) for part in lookups}


def _values(matching: Matching) -> tuple[list[Any], list[Any]]:
    """Each variable to write, once, and its value. All are read before any is written, as two may swap."""
    weights = matching.target.all_weights
    pairs = {id(weights[path].value): (weights[path].value, held.value) for path, held in matching.sources.items()}
    return [variable for variable, _ in pairs.values()], [value_for(*pair) for pair in pairs.values()]
