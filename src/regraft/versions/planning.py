"""Working out what edits would do. Nothing here changes the editor, so a preview and the edit itself share it."""

from dataclasses import dataclass, field
from typing import Any

from regraft.errors import some
from regraft.graph.edits import Assign, Edit, Insert, Rename, Replace, Reset, SetTrainable
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph
from regraft.graph.wiring import settled
from regraft.graph.write import config_text
from regraft.keras_bridge.check import check
from regraft.keras_bridge.describe import LiveVariables
from regraft.training.sampling import training_sample
from regraft.training.trainer import Trainer
from regraft.versions.damage import quiet_damage
from regraft.versions.vetting import dropped_losses, vet
from regraft.weights.cache import WeightCache
from regraft.weights.channels.following import followed
from regraft.weights.repair.lineage import Lineage
from regraft.weights.repair.repairing import Repair, repair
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
        return check(settled(graph), live.revision.checked)

    with live.context.active():
        if repairs and not draft.only(Rename, Reset, SetTrainable):
            return followed(live.revision.survey, draft.graph, checked)
        return checked(draft.graph), []


def plan(draft: Draft, trainer: Trainer, cache: WeightCache, repairs: bool) -> Repair | None:
    """The next revision, or None if there is no change. Raises `EditError` if the edits cannot work."""
    if not draft.edits:
        return None
    live, before = trainer.live, trainer.live.revision
    checked, notes = checked_draft(draft, trainer, repairs)
    if draft.only(Assign) and config_text(checked) == config_text(before.checked):
        return None
    notes += dropped_losses(live.recipe, checked, live.sample) + vet(live.recipe, checked, trainer.data)
    recalls = draft.has(Assign) and not draft.has(Insert, Replace, Reset)
    plain = next_revision(before, checked, draft.donors, cache if recalls else None, live.context)
    remaining = {path for path, _ in checked.graph.walk()}
    if cut_off := [path for path, _ in draft.graph.walk() if path not in remaining]:
        notes.append(f"Removed as well, since they no longer reach an output: {some(cut_off)}.")
    if unfit := [place.path for key, place in plain.places.items() if _misfits(draft.donors.get(key), place)]:
        notes.append(f"The layer's own weights have other shapes, so these are drawn anew: {some(unfit)}.")
    if draft.only(Rename, Reset, SetTrainable):
        return Repair(plain, notes=notes)
    with live.context.active():
        notes += quiet_damage(before, plain)
    if not repairs:
        return Repair(plain, notes=notes)
    places = [place for place in plain.places.values() if place.spec.is_weight]
    donated = [
        place.key for place in places if place.key in draft.donors and not _misfits(draft.donors[place.key], place)
    ]
    recalled = [place.key for place in places if cache.holds(plain.weights[place.key])]
    sample = training_sample(trainer)
    lineage = Lineage(before.survey, plain.survey, donated, recalled, has_data=sample is not None)
    with live.context.allocating():
        repaired = repair(before, plain, lineage, sample, live.gather_slots())
    repaired.notes[:0] = notes
    return repaired


def _misfits(donor: Any | None, place: Place) -> bool:
    return donor is not None and tuple(donor.shape) != place.spec.shape
