"""Working out what edits would do. Nothing here changes the editor, so a preview and the edit itself share it."""

from dataclasses import dataclass, field
from typing import Any

from regraft.errors import EditError, some
from regraft.graph.edits import Assign, Edit, Insert, Rename, Replace, Reset, SetTrainable
from regraft.graph.ends import with_inputs_in_use
from regraft.graph.flat import flatten
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph
from regraft.graph.wiring import settled
from regraft.graph.write import config_text
from regraft.keras_bridge.check import check, check_uses
from regraft.keras_bridge.describe import LiveVariables
from regraft.keras_bridge.running import Layers
from regraft.training.interrupts import raise_held
from regraft.training.sampling import training_sample
from regraft.training.trainer import Trainer
from regraft.versions.damage import masks_of, quiet_damage
from regraft.versions.initializers import without_outgrown_initializers
from regraft.versions.new_heads import with_heads_reset
from regraft.versions.vetting import check_still_shared, dropped_losses, new_mismatches, vet
from regraft.weights.cache import WeightCache
from regraft.weights.channels.following import followed, with_values
from regraft.weights.recall import Recall
from regraft.weights.repair.fitting import noise_for
from regraft.weights.repair.lineage import Lineage
from regraft.weights.repair.notes import CHANGED
from regraft.weights.repair.repairing import Repair, repair
from regraft.weights.repair.vocabularies import sizes_for_vocabularies
from regraft.weights.revision import Place, next_revision


@dataclass
class Draft:
    """A graph, the edits that led to it, and the weights that they brought."""

    graph: Graph
    edits: list[Edit] = field(default_factory=list)
    donors: LiveVariables = field(default_factory=dict)

    @property
    def action(self) -> str:
        actions = [edit.action for edit in self.edits]
        return ", ".join(actions[:3]) + (f" and {len(actions) - 3} more edits" if len(actions) > 3 else "")

    def only(self, *kinds: type) -> bool:
        return all(isinstance(edit, kinds) for edit in self.edits)

    def has(self, *kinds: type) -> bool:
        return any(isinstance(edit, kinds) for edit in self.edits)


def checked_draft(draft: Draft, trainer: Trainer, repairs: bool) -> tuple[CheckedGraph, list[str]]:
    live = trainer.live

    def checked(graph: Graph) -> CheckedGraph:
        return check(settled(with_inputs_in_use(live.revision.checked.graph, graph)), live.revision.checked)

    with live.context.active():
        follows = repairs and not draft.only(Rename, Reset, SetTrainable)
        result, notes = followed(live.revision.survey, draft.graph, checked) if follows else (checked(draft.graph), [])
        if follows and any("vocabulary" in node.spec.get("config", ()) for _, node in result.graph.walk()):
            result = checked(with_values(result.graph, sizes_for_vocabularies(live.revision.flat, flatten(result))))
        graph, heads = (
            with_heads_reset(live.revision.survey, result, live.recipe, live.sample) if follows else (None, [])
        )
        if graph and heads:
            result = checked(graph)
            notes.append(f"Starts afresh, since it is for other classes: {some(heads)}.")
        graph, outgrown = without_outgrown_initializers(live.revision.checked, result)
        if outgrown:
            result = checked(graph)
            notes.append(f"An initializer's array no longer fits, so the layer's default takes over: {some(outgrown)}.")
    return result, notes


def plan(draft: Draft, trainer: Trainer, cache: WeightCache, repairs: bool) -> Repair | None:
    """The next revision, or None if there is no change. Raises `EditError` if the edits cannot work."""
    if not draft.edits:
        return None
    live, before = trainer.live, trainer.live.revision
    checked, notes = checked_draft(draft, trainer, repairs)
    raise_held()
    if draft.only(Assign) and config_text(checked) == config_text(before.checked):
        return None
    if draft.only(Insert) and any(
        isinstance(e, Insert) and e.node.identity not in checked.tensors for e in draft.edits
    ):
        raise EditError("nothing would use its output. Say with before= which layer is to take it.")
    edited = live.recipe.after_edit(checked)
    check_uses(checked.graph, "a loss or metric", edited.uses)
    notes += dropped_losses(live.recipe, edited, live.sample) + vet(live.recipe, edited, trainer.data)
    notes += new_mismatches(live.recipe, edited, live.sample)
    recalls = draft.has(Assign) and not draft.has(Insert, Replace, Reset)
    recall = Recall(before, cache, live.step_count, repairs) if recalls else None
    plain = next_revision(before, checked, draft.donors, recall, live.context)
    check_still_shared(before, plain)
    remaining = {path for path, _ in checked.graph.walk()}
    if cut_off := [path for path, _ in draft.graph.walk() if path not in remaining]:
        notes.append(f"Removed as well, since they no longer reach an output: {some(cut_off)}.")
    offered = [place for key, place in plain.places.items() if key in draft.donors] if draft.donors else []
    if unfit := [place.path for place in offered if _misfits(draft.donors[place.key], place)]:
        notes.append(f"The layer's own weights have other shapes, so these are drawn anew: {some(unfit)}.")
    if draft.only(Rename, Reset, SetTrainable):
        return Repair(plain, notes=notes + [CHANGED] * (repairs and draft.has(Reset)))
    masks = masks_of(before, live.context), masks_of(plain, live.context)
    notes += quiet_damage(before, plain, *masks)
    if not repairs:
        return Repair(plain, notes=notes)
    donated = [place.key for place in offered if place.spec.is_weight and not _misfits(draft.donors[place.key], place)]
    places = plain.places.values() if recall else ()
    recalled = [place.key for place in places if place.spec.is_weight and cache.holds(plain.weights[place.key])]
    sample = training_sample(trainer)
    lineage = Lineage(
        before.survey, plain.survey, donated, recalled, masks[0].users ^ masks[1].users, sample is not None
    )
    if sample is None and lineage.greyed:
        sample = noise_for(lineage, Layers(before.checked, live.layers))
    raise_held()
    with live.context.active():
        repaired = repair(before, plain, lineage, sample, live.gather_slots())
    repaired.notes[:0] = notes
    return repaired


def _misfits(donor: Any, place: Place) -> bool:
    return tuple(donor.shape) != place.spec.shape
