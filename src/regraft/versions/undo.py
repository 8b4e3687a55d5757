"""One step of undo or redo."""

from dataclasses import replace
from typing import Any, NamedTuple

from regraft.errors import EditError
from regraft.graph.structure import Graph, Json, Node
from regraft.keras_bridge.check import check
from regraft.training.course import Course
from regraft.weights.revision import Place, Revision, places_of


class Elsewhere(NamedTuple):
    """The training on the other side of a rewind, and the state of the editor's generator there."""

    course: Course
    draws: Any


class Step(NamedTuple):
    """An edit that can be undone or redone, and the revision on its other side. A rewind has more there.

    Attributes:
        untrained: Whether that revision has taken no step since an edit made it.
        start: The revision on this side, as the edit left it.
    """

    action: str
    revision: Revision
    same_architecture: bool
    elsewhere: Elsewhere | None = None
    untrained: bool = True
    start: Revision | None = None

    def with_direct_changes(self, present: Revision) -> "Step":
        """What has been done to the model directly since is no edit, and stays, as training does."""
        if self.start is None or self.start is present or self.elsewhere:
            return self
        changes = _DirectChanges(self.start, present, self.revision)
        try:
            graph = changes.made_in(self.revision.checked.graph, self.start.checked.graph, present.checked.graph)
            checked = check(graph, self.revision.checked)
        except EditError:
            return self
        weights = {}
        for place in places_of(checked):
            holders = (each for each in (self.revision, present) if place.key in each.places)
            fitting = [each for each in holders if _form(each.places[place.key]) == _form(place)]
            if not fitting:
                return self
            weights[place.key] = fitting[0].weights[place.key]
        return self._replace(revision=Revision(checked, weights))


class _DirectChanges:
    """From `start` to `present`, to be made in `target` too."""

    def __init__(self, start: Revision, present: Revision, target: Revision) -> None:
        self._start, self._present, self._target = start, present, target

    def made_in(self, graph: Graph, then: Graph, now: Graph) -> Graph:
        own = now.own if now.own is not then.own else graph.own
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


def _form(place: Place) -> object:
    return place.spec.shape, place.spec.dtype
