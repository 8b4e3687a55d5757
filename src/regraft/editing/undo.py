"""Undo, redo and rewind: the plans that lead back to an earlier revision."""

from dataclasses import replace
from typing import Literal

from regraft.errors import EditError
from regraft.graph.structure import Graph, Json, Node
from regraft.model.attribute_following import with_direct_changes
from regraft.model.check import check
from regraft.report import Report
from regraft.state.editor_state import EditorState
from regraft.state.journal import Called
from regraft.state.plan import Plan
from regraft.weights.revision import Revision, WeightPlace, places_of


def undo_or_redo(state: EditorState, verb: Literal["undo", "redo"]) -> Report:
    steps = state.undoable if verb == "undo" else state.redoable
    if any(step.training for step in steps[-1:]) and not state.lock.is_mine:
        state.run.stop()
    with state.outside_batch(verb):
        if not steps:
            raise EditError(f"there is nothing to {verb}.")
        with state.context.active():
            plan = _with_direct_changes(steps[-1], state.revision)
        state.memory_retry.attempt(lambda: state.cache.bring_back(plan.revision.tags))
        return state.commit(plan)


def rewind(state: EditorState, name: str) -> Report:
    action = f'rewind to "{name}"'
    with state.outside_batch(action):
        state.checkpoints.find(name)  # A wrong name does not stop training.
    state.run.stop()
    with state.outside_batch(action):
        snapshot = state.checkpoints.find(name).snapshot
        revision = state.memory_retry.attempt(lambda: snapshot.new_revision(state.context))
        state.checkpoints.weight_snapshots.remember(revision, snapshot.weights)
        with state.context.active():
            training = snapshot.training.copy()
        entry, report_groups = Called("rewind", {}, (name,)), dict.fromkeys(revision.tags, "kept")
        return state.commit(
            Plan(action, revision, entry, report_groups=report_groups, training=training, draws=snapshot.draws)
        )


def _with_direct_changes(step: Plan, present: Revision) -> Plan:
    """What has been done to the model directly since the step is no edit, and stays, as training does."""
    if step.start is None or step.start is present or step.training:
        return step
    changes = _DirectChanges(step.start, present, step.revision)
    try:
        graph = changes.made_in(step.revision.checked.graph, step.start.checked.graph, present.checked.graph)
        checked = check(graph, step.revision.checked)
    except EditError:
        return step
    weights = {}
    for place in places_of(checked):
        holders = (each for each in (step.revision, present) if place.key in each.places)
        fitting = [each for each in holders if _form(each.places[place.key]) == _form(place)]
        if not fitting:
            return step
        weights[place.key] = fitting[0].weights[place.key]
    return replace(step, revision=Revision(checked, weights))


class _DirectChanges:
    """From `start` to `present`, to be made in `target` too."""

    def __init__(self, start: Revision, present: Revision, target: Revision) -> None:
        self._start, self._present, self._target = start, present, target

    def made_in(self, graph: Graph, then: Graph, now: Graph) -> Graph:
        own = with_direct_changes(graph.own, then.own, now.own)
        settings = _merged(graph.settings, then.settings, now.settings)
        graph = replace(
            graph, settings=settings, own=own, arguments=_merged(graph.arguments, then.arguments, now.arguments)
        )
        return graph.with_nodes(map(self._node, graph.nodes.values()))

    def _node(self, node: Node) -> Node:
        then, now = (each.checked.graph.by_identity.get(node.identity) for each in (self._start, self._present))
        if then is None or now is None or then.identity != node.identity:
            return node
        if node.inner and then.inner and now.inner:
            return node.with_inner(self.made_in(node.inner, then.inner, now.inner))
        if then.original is now.original:
            return node
        target, start, present = (
            {name: each.weights[node.identity, name] for name in each.checked.facts[node.identity].variables}
            for each in (self._target, self._start, self._present)
        )
        if target != start != present:  # A LoRA or a quantised kernel is for the weights that the edit gave it.
            return node
        node = node.with_settings(_merged(node.settings, then.settings, now.settings))
        flags = node.flags if then.flags == now.flags else now.flags
        return replace(node, original=now.original, objects={**node.objects, **now.objects}, flags=flags)


def _merged(settings: Json, then: Json, now: Json) -> Json:
    return settings | {key: value for key, value in now.items() if key != "name" and then.get(key) != value}


def _form(place: WeightPlace) -> object:
    return place.spec.shape, place.spec.dtype
