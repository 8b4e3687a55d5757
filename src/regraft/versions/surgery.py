"""The one path that every edit takes: check, apply, publish. It happens whole or not at all, between two batches."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, TypeVar

from regraft.errors import EditError, refusing
from regraft.graph.edits import Assign, Edit, Insert, SetTrainable
from regraft.graph.nests import as_json
from regraft.graph.structure import Graph, Node
from regraft.graph.write import config_text, unchecked_config_text
from regraft.keras_bridge import leftovers
from regraft.keras_bridge.describe import LiveVariables
from regraft.keras_bridge.variables import is_weight
from regraft.report import Report
from regraft.training.interrupts import indivisible, raise_held, uninterrupted
from regraft.training.journal import Applied, Called, Setting
from regraft.training.journal import Change as Entry
from regraft.training.trainer import Trainer
from regraft.versions.checkpoints import Checkpoints
from regraft.versions.planning import Draft, checked_draft, plan
from regraft.versions.preview import preview_of
from regraft.versions.undo import Elsewhere, Step
from regraft.weights.cache import Departure, Weight, WeightCache
from regraft.weights.changes import report_change, restored_in
from regraft.weights.repair.repairing import Repair
from regraft.weights.revision import Revision

T = TypeVar("T")


class Change(NamedTuple):
    """`rates` are the learning rates before and after, where the optimizer was replaced.

    What was done to the model directly has no `report`.
    """

    before: Revision
    after: Revision
    report: Report | None
    earlier_report: Report | None
    rates: tuple[float, float] | None = None


@dataclass
class BatchResult:
    """What `with editor.batch() as result` gives.

    Attributes:
        report: The report of the whole batch. It is `None` until the block ends.
    """

    report: Report | None = None


class Surgery:
    """`listener` hears of each change once the turn is over, so changes on two threads may reach it in either order.

    Attributes:
        version: Goes up as the last step of each change, for those who read with no turn.
    """

    def __init__(self, trainer: Trainer, cache: WeightCache) -> None:
        self.trainer = trainer
        self.cache = cache
        self.checkpoints = Checkpoints(trainer.live, cache)
        trainer.before_step = self.checkpoints.before_training
        self._room = trainer.live.room
        self._room.clear = self._clear_device
        self.listener: Callable[[Change], None] | None = None
        self.version = 0
        self.last_report: Report | None = None
        self.undoable: list[Step] = []
        self.redoable: list[Step] = []
        self.known_objects: dict[str, Node] = {}
        self.repairs = True
        self._unpublished: list[Change] = []
        self._draft: Draft | None = None
        self._graph_before_draft = self.revision.checked.graph
        self._results: list[BatchResult] = []
        self._applied: list[Applied] = []
        trainer.live.on_direct_change = self._note_direct_change
        self.cache.follow(self.revision.live_bytes)
        self._remember_objects()

    @property
    def revision(self) -> Revision:
        return self.trainer.live.revision

    def catch_up(self) -> None:
        """Takes up what has been done to the model directly, and publishes that."""
        with self._changing():
            self.trainer.live.catch_up()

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
        with self.batch(preview, runs_users_code=False) as result:
            assert self._draft is not None
            raise_held()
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
    def batch(self, preview: bool = False, *, runs_users_code: bool = True) -> Iterator[BatchResult]:
        """A preview inside a batch is of the batch so far together with its own edits."""
        result = BatchResult()
        with self._changing():
            self.trainer.live.catch_up()
            outer, waiting = self._draft, len(self._results)
            start = outer or Draft(self.revision.checked.graph)
            self._graph_before_draft = self._graph_before_draft if outer else start.graph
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
            if runs_users_code:  # It may have changed the model directly, too.
                self.trainer.live.catch_up()
            if self.revision.checked.graph is not self._graph_before_draft:
                draft.graph = reduce(lambda graph, edit: edit.apply(graph), draft.edits, self.revision.checked.graph)
            report = self._preview(draft) if preview else self._commit(draft, tuple(applied))
            for each in (*inner, result):
                each.report = report

    def replace_weights(
        self, action: str, choose: Callable[[Revision], tuple[Revision, Report]], record: Entry
    ) -> Report:
        """An edit that leaves the graph alone. `choose` gives the next revision and its report, in a turn."""
        with self.outside_batch(action):
            after, report = self._room.attempt(lambda: choose(self.revision))
            with _point_of_no_return():
                change = self._advance(Step(action, after, same_architecture=False), Repair(after))
                self.trainer.journal.add(record)
                return self._conclude(change._replace(report=report))

    def rewind(self, name: str) -> Report:
        action, context = f'rewind to "{name}"', self.trainer.live.context
        with self.outside_batch(action):
            self.checkpoints.find(name)
        self.trainer.stop()
        with self.outside_batch(action):
            snapshot = self.checkpoints.find(name).snapshot
            revision = self._room.attempt(lambda: snapshot.thaw(context))
            self.checkpoints.freezer.remember(revision, snapshot.weights)
            with context.active():
                elsewhere = Elsewhere(snapshot.course.copy(), snapshot.draws)
            planned = Repair(revision, fates=dict.fromkeys(revision.tags, "kept"))
            with _point_of_no_return():
                change = self._advance(Step(action, revision, False, elsewhere), planned)
                self.trainer.journal.add(Called("rewind", {}, (name,)))
                return self._conclude(change)

    @contextmanager
    def outside_batch(self, action: str) -> Iterator[None]:
        """A turn for something that cannot be part of a batch."""
        with self._changing(), refusing(action):
            if self._draft is not None:
                raise EditError("a batch is open.")
            self.trainer.live.catch_up()
            yield

    def undo(self) -> Report:
        return self._travel("undo", self.undoable, self.redoable)

    def redo(self) -> Report:
        return self._travel("redo", self.redoable, self.undoable)

    def _as_applied(self, edit: Edit, draft: Draft, donors: LiveVariables) -> Applied:
        name = None
        if isinstance(edit, Insert) and edit.automatic_name:
            name = next(node.name for _, node in draft.graph.walk() if node.identity == edit.node.identity)
        base = self.revision.checked.graph if isinstance(edit, Assign) and not draft.edits else None
        return Applied(edit, name, any(map(is_weight, donors.values())), base)

    def _preview(self, draft: Draft) -> Report:
        rewind = self.trainer.live.context.bookmark()
        try:
            with refusing(draft.action):
                planned = self._plan(draft) or Repair(self.revision)
            return preview_of(draft.action or "no change", planned, self.trainer, self.cache)
        finally:
            rewind()

    def _commit(self, draft: Draft, applied: tuple[Applied, ...]) -> Report:
        draws = self.trainer.live.context.draws
        with refusing(draft.action), self._drawing():
            if (planned := self._plan(draft)) is None:
                return report_change("No change", self.revision, self.revision)
            with _point_of_no_return():
                change = self._advance(Step(draft.action, planned.revision, draft.only(SetTrainable)), planned, draws)
                self.trainer.journal.add_edits(applied)
                return self._conclude(change)

    def _plan(self, draft: Draft) -> Repair | None:
        return self._attempt(lambda: plan(draft, self.trainer, self.cache, self.repairs))

    def _attempt(self, work: Callable[[], T]) -> T:
        """A second try draws what the first did."""
        return self._room.attempt(self._drawing()(work))

    @contextmanager
    def _drawing(self) -> Iterator[None]:
        """What fails in here has used up no random numbers."""
        rewind = self.trainer.live.context.bookmark()
        try:
            yield
        except BaseException:
            rewind()
            raise

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """A turn, after which the changes that were made in it are published, even if an interrupt has come."""
        with uninterrupted():
            is_outermost, changes = not self.trainer.turns.mine, list[Change]()
            try:
                with self.trainer.turns.take():
                    try:
                        yield
                    finally:
                        if is_outermost or self._draft is None:
                            changes, self._unpublished = self._unpublished, []
            finally:
                for change in changes:
                    self._publish(change)

    def _advance(self, step: Step, planned: Repair, draws: Any = None) -> Change:
        change, back = self._switch(step.action, step, planned, draws)
        self.redoable.clear()
        self.undoable.append(back)
        return change

    def _travel(self, verb: str, source: list[Step], target: list[Step]) -> Report:
        if any(step.elsewhere for step in source[-1:]) and not self.trainer.turns.mine:
            self.trainer.stop()
        with self.outside_batch(verb):
            if not source:
                raise EditError(f"there is nothing to {verb}.")
            with self.trainer.live.context.active():
                step = source[-1].with_direct_changes(self.revision)
            self._room.attempt(lambda: self.cache.bring_back(step.revision.tags))
            with _point_of_no_return():
                change, back = self._switch(f"{verb} {step.action}", step, Repair(step.revision))
                self.trainer.journal.add_edits(verb)
                source.pop()
                target.append(back)
                return self._conclude(change)

    def _switch(self, action: str, step: Step, planned: Repair, draws: Any = None) -> tuple[Change, Step]:
        """Also gives the step that leads back. `draws` is the generator's state from before the edit was planned."""
        live, there, title = self.trainer.live, step.elsewhere, _title(action)
        before, after, notes = self.revision, step.revision, planned.notes
        restored, rates, untrained = restored_in(after, self.cache), None, live.course.just_edited
        here = self._room.attempt(lambda: self._let_go(step))
        self.checkpoints.note_edit(action, draws or live.context.draws)
        departure = Departure(live.journal.step, live.course.token, whole=there is not None)
        if there is None:
            live.switch(after, step.same_architecture)
            live.course.just_edited = step.untrained
            live.course.history.mark(title)
        else:
            self.trainer.stop(waits=False)  # What is left of a run goes into the course that it began in.
            rate = live.learning_rate
            live.switch(after, step.same_architecture, there.course)
            live.context.draws, rates = there.draws, (rate, live.learning_rate)
        after.set_trainable()
        self._retire(before, after, restored, departure)
        for earlier in (*self.undoable[-1:], *self.redoable[-1:]):  # `before` stays ready: undo often comes next.
            if earlier.revision is not after:
                earlier.revision.shelve()
        self._remember_objects()
        report = report_change(title, before, after, restored, notes, planned.fates)
        back = step._replace(revision=before, elsewhere=here, untrained=untrained, start=after)
        return Change(before, after, report, self.last_report, rates), back

    def _retire(self, before: Revision, after: Revision, restored: set[Weight], departure: Departure) -> None:
        """Hands the cache the weights that have left the model."""
        self.cache.follow(after.live_bytes)
        leaving = {weight: tag for weight, tag in before.tags.items() if weight not in after.tags}
        if self.cache.exchange(leaving, restored, {tag: weight for weight, tag in after.tags.items()}, departure):
            self.trainer.live.spares.drop_gutted()
        self.checkpoints.keep_to_budget()

    def _note_direct_change(self, before: Revision, after: Revision) -> None:
        live = self.trainer.live
        self._retire(before, after, set(), Departure(live.journal.step, live.course.token, whole=False))
        self._remember_objects()
        self._unpublished.append(Change(before, after, None, None))
        self.version += 1

    def _conclude(self, change: Change) -> Report:
        assert change.report is not None
        self._unpublished.append(change)
        self.last_report = change.report
        self.version += 1
        return change.report

    def _let_go(self, step: Step) -> Elsewhere | None:
        live = self.trainer.live
        self.cache.bring_back(step.revision.tags)  # If making room has just offloaded them.
        here = Elsewhere(live.course, live.context.draws) if step.elsewhere else None
        live.let_go(None if step.elsewhere else step.revision)
        return here

    def _clear_device(self) -> None:
        self.trainer.live.spares.clear()
        self.checkpoints.clear_device()

    def _remember_objects(self) -> None:
        """A config names custom classes and functions, and may bring back a layer that is long gone."""
        self.known_objects.update(
            {node.name: node for _, node in self.revision.checked.graph.walk() if _has_own_objects(node)}
        )

    def _publish(self, change: Change) -> None:
        if self.listener:
            self.listener(change)
        self.cache.collect()
        leftovers.count_edit()
        leftovers.sweep_if_due(before_trace=False)


def _has_own_objects(node: Node) -> bool:
    return bool(node.objects or (node.original and not node.original.is_its_config))


def _point_of_no_return() -> AbstractContextManager[None]:
    """An interrupt that has come so far cancels the change. A later one waits until it is made."""
    raise_held()
    return indivisible()


def _as_text(config: Any) -> str:
    try:
        return json.dumps(config)
    except TypeError:
        return json.dumps(as_json(config))


def _title(action: str) -> str:
    return action[0].upper() + action[1:]
