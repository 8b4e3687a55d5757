"""The one path that every edit takes: check, apply, publish. It happens whole or not at all, between two batches."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from regraft.errors import EditError, refusing, some
from regraft.graph.edits import Assign, Edit, Insert, SetTrainable
from regraft.graph.nests import as_json
from regraft.graph.structure import Graph
from regraft.graph.write import config_text, unchecked_config_text
from regraft.keras_bridge.describe import LiveVariables
from regraft.keras_bridge.variables import is_random_state
from regraft.report import Report
from regraft.training.interrupts import uninterrupted
from regraft.training.journal import Applied, Setting
from regraft.training.journal import Change as Entry
from regraft.training.trainer import Trainer
from regraft.versions.planning import Draft, checked_draft, plan
from regraft.versions.preview import preview_of
from regraft.weights.cache import WeightCache
from regraft.weights.changes import report_change, restored_in
from regraft.weights.repair.repairing import Repair
from regraft.weights.revision import Revision, refill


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


class Surgery:
    """`listener` hears of each change once the turn is over."""

    def __init__(self, trainer: Trainer, cache: WeightCache) -> None:
        self.trainer = trainer
        self.cache = cache
        self.listener: Callable[[Change], None] | None = None
        self.undoable: list[Step] = []
        self.redoable: list[Step] = []
        self.known_objects: dict[str, Mapping[str, Any]] = {}
        self.repairs = True
        self._draft: Draft | None = None
        self._results: list[BatchResult] = []
        self._applied: list[Applied] = []
        self._remember_objects()

    @property
    def revision(self) -> Revision:
        return self.trainer.live.revision

    def set_repairs(self, repairs: bool) -> None:
        with self.trainer.turns.take():
            self.repairs = repairs
            self.trainer.journal.add(Setting("repair", repairs))

    def assign(self, config: Any) -> None:
        """As text, since the caller may go on changing a dict that the journal holds."""
        if not isinstance(config, str):
            with suppress(ValueError, TypeError, RecursionError):  # The edit says what is wrong with it.
                config = _as_text(config)
        self.edit(Assign(config, self.known_objects))

    def graph(self) -> Graph:
        """The current graph or, for the thread that is in a batch, the batch's."""
        return self._draft.graph if self._draft and self.trainer.turns.mine else self.revision.checked.graph

    def config_text(self) -> str:
        if not (self._draft and self.trainer.turns.mine):
            return config_text(self.revision.checked)
        try:
            return config_text(checked_draft(self._draft, self.trainer, self.repairs)[0])
        except EditError:
            return unchecked_config_text(self._draft.graph, self.revision.checked.dialect)

    def edit(self, edit: Edit, donors: LiveVariables | None = None, *, preview: bool = False) -> Report:
        with self.batch(preview) as result:
            assert self._draft is not None
            with refusing(edit.action):
                self._draft.graph = edit.apply(self._draft.graph)
            self._applied.append(self._as_applied(edit, self._draft, donors or {}))
            self._draft.edits.append(edit)
            self._draft.donors.update(donors or {})
        params = self.revision.params
        waiting = "It takes effect when the batch ends, and is in the batch's report."
        return result.report or Report(
            params_before=params, params_after=params, notes=(waiting,), _title=_title(edit.action)
        )

    @contextmanager
    def batch(self, preview: bool = False) -> Iterator[BatchResult]:
        """A preview inside a batch is of the batch so far together with its own edits."""
        result, change = BatchResult(), None
        with self.trainer.turns.take():
            outer, waiting = self._draft, len(self._results)
            start = outer or Draft(self.revision.checked.graph)
            draft = self._draft = Draft(start.graph, list(start.edits), dict(start.donors))
            earlier, self._applied = self._applied, list(self._applied)
            try:
                yield result
            finally:
                applied, self._applied = self._applied, earlier
                self._draft, inner, self._results[waiting:] = outer, self._results[waiting:], []
            if outer is not None and not preview:
                outer.graph, outer.edits, outer.donors = draft.graph, draft.edits, draft.donors
                self._applied = applied
                self._results += [*inner, result]
                return
            if preview:
                report = self._preview(draft)
            else:
                change = self._commit(draft, tuple(applied))
                report = change.report if change else report_change("No change", self.revision, self.revision)
            for each in (*inner, result):
                each.report = report
        if change:
            self._publish(change)

    def replace_weights(
        self, action: str, choose: Callable[[Revision], tuple[Revision, Report]], record: Entry
    ) -> Report:
        """An edit that leaves the graph alone. `choose` gives the next revision and its report, in a turn."""
        with self.trainer.turns.take():
            with refusing(action):
                if self._draft is not None:
                    raise EditError("a batch is open.")
                after, report = choose(self.revision)
            with uninterrupted():
                change = self._switch(_title(action), Repair(after), same_architecture=False)._replace(report=report)
                self.trainer.journal.add(record)
                self.redoable.clear()
                self.undoable.append(Step(action, change.before, same_architecture=False))
        self._publish(change)
        return report

    def undo(self) -> Report:
        return self._travel("undo", self.undoable, self.redoable)

    def redo(self) -> Report:
        return self._travel("redo", self.redoable, self.undoable)

    def _as_applied(self, edit: Edit, draft: Draft, donors: LiveVariables) -> Applied:
        name = None
        if isinstance(edit, Insert) and edit.automatic_name:
            name = next(node.name for _, node in draft.graph.walk() if node.identity == edit.node.identity)
        base = self.revision.checked.graph if isinstance(edit, Assign) and not draft.edits else None
        return Applied(edit, name, not all(map(is_random_state, donors.values())), base)

    def _preview(self, draft: Draft) -> Report:
        rewind = self.trainer.live.context.bookmark()
        try:
            with refusing(draft.action):
                planned = plan(draft, self.trainer, self.cache, self.repairs) or Repair(self.revision)
            return preview_of(draft.action or "no change", planned, self.trainer, self.cache)
        finally:
            rewind()

    def _commit(self, draft: Draft, applied: tuple[Applied, ...]) -> Change | None:
        before, rewind = self.revision, self.trainer.live.context.bookmark()
        try:
            with refusing(draft.action):
                planned = plan(draft, self.trainer, self.cache, self.repairs)
        except BaseException:
            rewind()
            raise
        if planned is None:
            return None
        same_architecture = draft.only(SetTrainable)
        with uninterrupted():
            change = self._switch(_title(draft.action), planned, same_architecture)
            self.trainer.journal.add_edits(applied)
            self.redoable.clear()
            self.undoable.append(Step(draft.action, before, same_architecture))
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
                back = Repair(step.revision, notes=[note] if lost else [])
                change = self._switch(f"{_title(verb)} {step.action}", back, step.same_architecture)
                self.trainer.journal.add_edits(verb)
                target.append(source.pop()._replace(revision=change.before))
        self._publish(change)
        return change.report

    def _switch(self, title: str, planned: Repair, same_architecture: bool) -> Change:
        before, after, notes = self.revision, planned.revision, planned.notes
        restored = restored_in(after, self.cache)
        self.trainer.live.switch(after, same_architecture)
        for key, place in after.places.items():
            variable = after.weights[key].variable
            assert variable is not None
            variable.trainable = place.spec.trainable
        leaving = {weight: tag for weight, tag in before.tags.items() if weight not in after.tags}
        in_use = {tag: weight for weight, tag in after.tags.items()}
        step_count = self.trainer.live.step_count
        self.trainer.journal.account_for(step_count)
        freed = self.cache.exchange(leaving, restored, in_use, step_count)
        if lost := [
            place.path for key, place in before.places.items() if before.weights[key] in freed and place.spec.is_weight
        ]:
            notes = [*notes, f"No room within cache_bytes, so these cannot come back: {some(lost)}."]
        for step in (*self.undoable[-1:], *self.redoable[-1:]):  # `before` stays ready, since undo often comes next.
            if step.revision is not after:
                step.revision.shelve()
        self._remember_objects()
        self.trainer.history.mark(title)
        return Change(before, after, report_change(title, before, after, restored, notes, planned.fates))

    def _remember_objects(self) -> None:
        """A config names custom classes and functions, and may bring back a layer that is long gone."""
        self.known_objects.update(
            {node.name: node.objects for _, node in self.revision.checked.graph.walk() if node.objects}
        )

    def _publish(self, change: Change) -> None:
        self.cache.collect()
        if self.listener:
            self.listener(change)


def _as_text(config: Any) -> str:
    try:
        return json.dumps(config)
    except TypeError:
        return json.dumps(as_json(config))


def _title(action: str) -> str:
    return action[0].upper() + action[1:]
