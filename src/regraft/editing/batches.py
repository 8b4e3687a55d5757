"""The way of an edit: into the pending edits, then a plan, then a commit or only a report."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, cast

from regraft.editing.planning import checked_graph, plan_of
from regraft.errors import EditError, refusing
from regraft.graph.edits import Assign, Edit
from regraft.graph.model_config import config_text, unchecked_config_text
from regraft.graph.nests import as_json
from regraft.graph.structure import Call, Node
from regraft.model.describe import LiveVariables
from regraft.model.steps import Logs
from regraft.repair.progress import advance, reporting_to
from regraft.report import Report
from regraft.state.editor_state import EditorState
from regraft.state.locking import raise_held
from regraft.state.plan import BatchResult, PendingEdits, Plan, title_of
from regraft.training.evaluation import score_revision
from regraft.weights.revision import report_change, restored_in


def make_edit(state: EditorState, edit: Edit, donors: LiveVariables, *, preview: bool = False) -> Report:
    """In a batch, a preview is of the batch so far together with this edit."""
    with state.locked():
        state.catch_up()
        raise_held()
        pending = _so_far(state).with_edit(edit, donors)
        if preview:
            return preview_of(state, pending)
        if state.pending is None:
            return apply(state, pending)
        state.pending, params = pending, state.revision.params
        flops = state.flops_between(state.revision, state.revision)
    waiting = "It takes effect when the batch ends, and is in the batch's report."
    return Report(params_before=params, params_after=params, notes=(waiting,), _title=title_of(edit.action), **flops)


@contextmanager
def open_batch(state: EditorState, preview: bool) -> Iterator[BatchResult]:
    result = BatchResult()
    with state.locked():
        state.catch_up()
        outer, state.pending = state.pending, (start := _so_far(state))
        try:
            yield result
            pending = replace(state.pending, results=(*state.pending.results, result))
        finally:
            state.pending = outer
        if outer is not None and not preview:
            state.pending = pending
            return
        state.catch_up()  # The block may have changed the model directly, too.
        report = preview_of(state, pending) if preview else apply(state, pending)
        for each in pending.results[len(start.results) :]:
            each.report = report


def apply(state: EditorState, pending: PendingEdits) -> Report:
    """Plans the edits and commits them. The caller holds the lock."""
    with refusing(pending.action), _draws_undone_on_error(state):
        if plan := _planned(state, pending):
            return state.commit(plan)
        same = state.revision, state.revision
        return report_change("No change", *same, state.flops_between(*same))


def preview_of(state: EditorState, pending: PendingEdits) -> Report:
    """The report that `apply` would give, with metrics. The caller holds the lock."""
    before = state.revision
    scores: list[Logs] = []
    reasons: dict[str, list[str]] = {}
    with draws_undone(state):
        with refusing(pending.action):
            plan = _planned(state, pending)
        after, notes, report_groups = (plan.revision, [*plan.notes], plan.report_groups) if plan else (before, [], None)
        for moment, revision in (("before", before), ("after", after)):
            try:
                scores.append(score_revision(state, revision))
            except EditError as error:
                scores.append({})
                reasons.setdefault(str(error), []).append(moment)
    notes += [f"No metrics {' or '.join(moments)} the edit: {reason}" for reason, moments in reasons.items()]
    title = f"Preview of {pending.action or 'no change'}"
    flops = state.flops_between(before, after)
    report = report_change(title, before, after, flops, restored_in(after, state.cache), notes, report_groups)
    return replace(report, before=scores[0], after=scores[1])


def assign_config(state: EditorState, config: Any) -> None:
    """As text, since the caller may go on changing a dict that the journal holds."""
    if not isinstance(config, str):
        with suppress(ValueError, TypeError, RecursionError):  # The edit says what is wrong with it.
            try:
                config = json.dumps(config)
            except TypeError:
                config = json.dumps(as_json(config))
    make_edit(state, Assign(config, state.known_objects), {})


def present_config(state: EditorState) -> str:
    """The model's or, for the thread that is in a batch, the batch's."""
    if not state.lock.is_mine or state.pending is None:
        return config_text(state.revision.checked)
    try:
        return config_text(checked_graph(state, state.pending)[0])
    except EditError:
        return unchecked_config_text(state.pending.graph, state.revision.checked.config_format)


def first_call_after(state: EditorState, edit: Edit, node: Node) -> Call | None:
    """What the edit's node would be called with, as `TensorSpec`s. None if the graph would not work yet."""
    with state.locked(), suppress(EditError):
        state.catch_up()
        facts = checked_graph(state, _so_far(state).with_edit(edit, {}))[0].facts.get(node.identity)
        return Call(*cast(list[Any], facts.first_call)) if facts else None
    return None


def _so_far(state: EditorState) -> PendingEdits:
    return state.pending or PendingEdits.none_in(state.revision.checked.graph)


def _planned(state: EditorState, pending: PendingEdits) -> Plan | None:
    """A second try, after memory has run out, draws what the first did."""
    moved = pending.moved_to(state.revision.checked.graph)
    with reporting_to(lambda *_: raise_held()):
        plan = state.memory_retry.attempt(_draws_undone_on_error(state)(lambda: plan_of(state, moved)))
        advance("Finishing")
    return plan


@contextmanager
def draws_undone(state: EditorState) -> Iterator[None]:
    """For trying something out: the next edit draws what it would have drawn anyway."""
    undo_draws = state.context.draws_restorer()
    try:
        yield
    finally:
        undo_draws()


@contextmanager
def _draws_undone_on_error(state: EditorState) -> Iterator[None]:
    undo_draws = state.context.draws_restorer()
    try:
        yield
    except BaseException:
        undo_draws()
        raise
