"""The one path that every edit takes: check, apply, publish. It happens whole or not at all, between two batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from regraft.errors import EditError, refusing
from regraft.graph.edits import Assign, Edit, Insert, Replace, Reset, SetTrainable
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph
from regraft.graph.wiring import settled
from regraft.graph.write import config_text, unchecked_config_text
from regraft.keras_bridge.check import check
from regraft.keras_bridge.describe import LiveVariables
from regraft.report import Report
from regraft.training.interrupts import uninterrupted
from regraft.training.trainer import Trainer
from regraft.versions.vetting import vet
from regraft.weights.cache import WeightCache
from regraft.weights.changes import report_change, some
from regraft.weights.revision import Place, Revision, next_revision, refill


class Step(NamedTuple):
    """An edit that can be undone or redone, and the revision on its other side."""

    action: str
    revision: Revision
    same_architecture: bool


class Change(NamedTuple):
    before: Revision
    after: Revision
    report: Report


@dataclass
class BatchResult:
    """What `with editor.batch() as result` gives. `report` is set when the block ends."""

    report: Report | None = None


@dataclass
class _Draft:
    graph: Graph
    edits: list[Edit] = field(default_factory=list)
    donors: LiveVariables = field(default_factory=dict)
    results: list[BatchResult] = field(default_factory=list)


class Surgery:
    """`listener` hears of each change once the turn is over."""

    def __init__(self, trainer: Trainer, cache: WeightCache) -> None:
        self.trainer = trainer
        self.cache = cache
        self.listener: Callable[[Change], None] | None = None
        self.undoable: list[Step] = []
        self.redoable: list[Step] = []
        self.known_objects: dict[str, Mapping[str, Any]] = {}
        self._draft: _Draft | None = None
        self._remember_objects()

    @property
    def revision(self) -> Revision:
        return self.trainer.live.revision

    def graph(self) -> Graph:
        """The current graph or, for the thread that is in a batch, the batch's."""
        return self._draft.graph if self._draft and self.trainer.turns.mine else self.revision.checked.graph

    def config_text(self) -> str:
        if not (self._draft and self.trainer.turns.mine):
            return config_text(self.revision.checked)
        try:
            return config_text(self._check(self._draft.graph))
        except EditError:
            return unchecked_config_text(self._draft.graph, self.revision.checked.dialect)

    def edit(self, edit: Edit, donors: LiveVariables | None = None) -> Report:
        with self.batch() as result:
            assert self._draft is not None
            with refusing(edit.action):
                self._draft.graph = edit.apply(self._draft.graph)
            self._draft.edits.append(edit)
            self._draft.donors.update(donors or {})
        params = self.revision.params
        waiting = "It takes effect when the batch ends, and is in the batch's report."
        return result.report or Report(
            params_before=params, params_after=params, notes=(waiting,), _title=_title(edit.action)
        )

    @contextmanager
    def batch(self) -> Iterator[BatchResult]:
        result = BatchResult()
        with self.trainer.turns.take():
            if (outer := self._draft) is not None:
                graph, count = outer.graph, len(outer.edits)
                try:
                    yield result
                except BaseException:
                    outer.graph, outer.edits[count:] = graph, []
                    raise
                outer.results.append(result)
                return
            draft = self._draft = _Draft(self.revision.checked.graph, results=[result])
            try:
                yield result
            finally:
                self._draft = None
            change = self._commit(draft)
            report = change.report if change else report_change("No change", self.revision, self.revision)
            for each in draft.results:
                each.report = report
        if change:
            self._publish(change)

    def undo(self) -> Report:
        return self._travel("undo", self.undoable, self.redoable)

    def redo(self) -> Report:
        return self._travel("redo", self.redoable, self.undoable)

    def _check(self, graph: Graph) -> CheckedGraph:
        with self.trainer.live.context.active():
            return check(settled(graph), self.revision.checked)

    def _commit(self, draft: _Draft) -> Change | None:
        if not draft.edits:
            return None
        before, live = self.revision, self.trainer.live
        actions = [edit.action for edit in draft.edits]
        action = ", ".join(actions[:3]) + (f" and {len(actions) - 3} more edits" if len(actions) > 3 else "")
        assigned = [isinstance(edit, Assign) for edit in draft.edits]
        with refusing(action):
            checked = self._check(draft.graph)
            if all(assigned) and config_text(checked) == config_text(before.checked):
                return None
            notes = vet(live.recipe, checked, self.trainer.data)
            draws = any(isinstance(edit, Insert | Replace | Reset) for edit in draft.edits)
            recall = self.cache.recall if any(assigned) and not draws else None
            after = next_revision(before, checked, draft.donors, recall, live.context)
        remaining = {path for path, _ in checked.graph.walk()}
        if cut_off := [path for path, _ in draft.graph.walk() if path not in remaining]:
            notes.append(f"Removed as well, since they no longer reach an output: {some(cut_off)}.")
        if unfit := [place.path for key, place in after.places.items() if _misfits(draft.donors.get(key), place)]:
            notes.append(f"The layer's own weights have other shapes, so these are drawn anew: {some(unfit)}.")
        same_architecture = all(isinstance(edit, SetTrainable) for edit in draft.edits)
        with uninterrupted():
            change = self._switch(_title(action), after, same_architecture, notes)
            self.redoable.clear()
            self.undoable.append(Step(action, before, same_architecture))
        return change

    def _travel(self, verb: str, source: list[Step], target: list[Step]) -> Report:
        with self.trainer.turns.take():
            with refusing(verb):
                if self._draft is not None:
                    raise EditError("a batch is open.")
                if not source:
                    raise EditError(f"there is nothing to {verb}.")
                step = source[-1]
                lost = [
                    place.path for place in refill(step.revision, self.trainer.live.context) if place.spec.is_weight
                ]
            note = f"Could not bring back {some(lost)}: they were freed to stay within cache_bytes, and are new."
            with uninterrupted():
                change = self._switch(
                    f"{_title(verb)} {step.action}", step.revision, step.same_architecture, [note] if lost else []
                )
                target.append(source.pop()._replace(revision=change.before))
        self._publish(change)
        return change.report

    def _switch(self, title: str, after: Revision, same_architecture: bool, notes: Sequence[str]) -> Change:
        before = self.revision
        restored = {weight for weight in after.tags if self.cache.holds(weight)}
        self.trainer.live.switch(after, same_architecture)
        for key, place in after.places.items():
            variable = after.weights[key].variable
            assert variable is not None
            variable.trainable = place.spec.trainable
        freed = self.cache.exchange(
            {weight: tag for weight, tag in before.tags.items() if weight not in after.tags}, restored
        )
        if lost := [
            place.path for key, place in before.places.items() if before.weights[key] in freed and place.spec.is_weight
        ]:
            notes = [*notes, f"No room within cache_bytes, so these cannot come back: {some(lost)}."]
        self._remember_objects()
        self.trainer.history.mark(title)
        return Change(before, after, report_change(title, before, after, restored, notes))

    def _remember_objects(self) -> None:
        """A config names custom classes and functions, and may bring back a layer that is long gone."""
        self.known_objects.update(
            {node.name: node.objects for _, node in self.revision.checked.graph.walk() if node.objects}
        )

    def _publish(self, change: Change) -> None:
        self.cache.collect()
        if self.listener:
            self.listener(change)


def _misfits(donor: Any | None, place: Place) -> bool:
    return donor is not None and tuple(donor.shape) != place.spec.shape


def _title(action: str) -> str:
    return action[0].upper() + action[1:]
