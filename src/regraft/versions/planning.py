"""Working out what edits would do. Nothing here changes the editor, so a preview and the edit itself share it."""

from typing import Any

from regraft.errors import EditError, some
from regraft.graph.edits import Assign, Insert, Rename, Replace, Reset, SetTrainable
from regraft.graph.ends import with_inputs_in_use
from regraft.graph.flat import flatten
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph
from regraft.graph.wiring import settled
from regraft.graph.write import config_text
from regraft.keras_bridge.check import check, check_uses
from regraft.keras_bridge.running import Layers
from regraft.training.editor_state import EditorState
from regraft.training.interrupts import raise_held
from regraft.training.journal import Edited
from regraft.training.plan import PendingEdits, Plan
from regraft.training.sampling import training_sample
from regraft.versions.damage import masks_of, quiet_damage
from regraft.versions.initializers import without_outgrown_initializers
from regraft.versions.new_heads import with_heads_reset
from regraft.versions.vetting import check_still_shared, dropped_losses, new_mismatches, vet
from regraft.weights.channels.following import followed, with_values
from regraft.weights.recall import Recall
from regraft.weights.repair.fitting import noise_for
from regraft.weights.repair.lineage import Lineage
from regraft.weights.repair.notes import CHANGED
from regraft.weights.repair.repairing import Repair, repair
from regraft.weights.repair.vocabularies import sizes_for_vocabularies
from regraft.weights.revision import Place, next_revision


def checked_graph(state: EditorState, pending: PendingEdits) -> tuple[CheckedGraph, list[str]]:
    """With new widths carried to the layers that depend on them, and notes on that."""

    def checked(graph: Graph) -> CheckedGraph:
        return check(settled(with_inputs_in_use(state.revision.checked.graph, graph)), state.revision.checked)

    with state.context.active():
        follows = state.repair and not pending.only(Rename, Reset, SetTrainable)
        result, notes = (
            followed(state.revision.survey, pending.graph, checked) if follows else (checked(pending.graph), [])
        )
        if follows and any("vocabulary" in node.spec.get("config", ()) for _, node in result.graph.walk()):
            result = checked(with_values(result.graph, sizes_for_vocabularies(state.revision.flat, flatten(result))))
        graph, heads = (
            with_heads_reset(state.revision.survey, result, state.recipe, state.sample) if follows else (None, [])
        )
        if graph and heads:
            result = checked(graph)
            notes.append(f"Starts afresh, since it is for other classes: {some(heads)}.")
        graph, outgrown = without_outgrown_initializers(state.revision.checked, result)
        if outgrown:
            result = checked(graph)
            notes.append(f"An initializer's array no longer fits, so the layer's default takes over: {some(outgrown)}.")
    return result, notes


def plan_of(state: EditorState, pending: PendingEdits) -> Plan | None:
    """None if there is no change. Raises `EditError` if the edits cannot work."""
    draws = state.context.draws
    if (found := _next_weights(state, pending)) is None:
        return None
    return Plan(
        pending.action,
        found.revision,
        Edited(pending.applied),
        same_architecture=pending.only(SetTrainable),
        notes=found.notes,
        fates=found.fates,
        earlier_draws=draws,
    )


def _next_weights(state: EditorState, pending: PendingEdits) -> Repair | None:
    if not pending.edits:
        return None
    before, cache = state.revision, state.cache
    checked, notes = checked_graph(state, pending)
    raise_held()
    if pending.only(Assign) and config_text(checked) == config_text(before.checked):
        return None
    if pending.only(Insert) and any(
        isinstance(e, Insert) and e.node.identity not in checked.tensors for e in pending.edits
    ):
        raise EditError("nothing would use its output. Say with before= which layer is to take it.")
    edited = state.recipe.after_edit(checked)
    check_uses(checked.graph, "a loss or metric", edited.uses)
    notes += dropped_losses(state.recipe, edited, state.sample) + vet(state.recipe, edited, state.data)
    notes += new_mismatches(state.recipe, edited, state.sample)
    recalls = pending.has(Assign) and not pending.has(Insert, Replace, Reset)
    recall = Recall(before, cache, state.course.step_count, state.repair) if recalls else None
    plain = next_revision(before, checked, pending.donors, recall, state.context)
    check_still_shared(before, plain)
    remaining = {path for path, _ in checked.graph.walk()}
    if cut_off := [path for path, _ in pending.graph.walk() if path not in remaining]:
        notes.append(f"Removed as well, since they no longer reach an output: {some(cut_off)}.")
    offered = [place for key, place in plain.places.items() if key in pending.donors] if pending.donors else []
    if unfit := [place.path for place in offered if _misfits(pending.donors[place.key], place)]:
        notes.append(f"The layer's own weights have other shapes, so these are drawn anew: {some(unfit)}.")
    if pending.only(Rename, Reset, SetTrainable):
        return Repair(plain, notes=notes + [CHANGED] * (state.repair and pending.has(Reset)))
    masks = masks_of(before, state.context), masks_of(plain, state.context)
    notes += quiet_damage(before, plain, *masks)
    if not state.repair:
        return Repair(plain, notes=notes)
    donated = [
        place.key for place in offered if place.spec.is_weight and not _misfits(pending.donors[place.key], place)
    ]
    places = plain.places.values() if recall else ()
    recalled = [place.key for place in places if place.spec.is_weight and cache.holds(plain.weights[place.key])]
    sample = training_sample(state)
    lineage = Lineage(
        before.survey, plain.survey, donated, recalled, masks[0].users ^ masks[1].users, sample is not None
    )
    if sample is None and lineage.greyed:
        sample = noise_for(lineage, Layers(before.checked, state.layers))
    raise_held()
    with state.context.active():
        repaired = repair(before, plain, lineage, sample, state.gather_slots())
    repaired.notes[:0] = notes
    return repaired


def _misfits(donor: Any, place: Place) -> bool:
    return tuple(donor.shape) != place.spec.shape
