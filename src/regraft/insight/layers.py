"""From a layer's path to its weights and its output."""

from functools import cached_property

from regraft.graph.flat import Wire
from regraft.weights.revision import Place, Revision


class LayerIndex:
    def __init__(self, revision: Revision) -> None:
        self.revision, self.flat = revision, revision.flat
        self.nodes = dict(revision.checked.graph.walk())
        self._places: dict[str, list[Place]] = {}

    def places(self, path: str) -> list[Place]:
        """A layer's weights, or all those in a nested model, each once. Random state is left out."""
        if path not in self._places and (node := self.nodes.get(path)):
            nodes = [inner for _, inner in node.inner.walk()] if node.inner else [node]
            keys = [(each.identity, name) for each in nodes for name in self.revision.checked.variables_of(each)]
            distinct = {self.revision.weights[key]: self.revision.places[key] for key in keys}
            self._places[path] = [place for place in distinct.values() if place.spec.is_weight]
        return self._places.get(path, [])

    def wire(self, path: str) -> Wire | None:
        """The first output of a layer's first call."""
        if (node := self.nodes.get(path)) is None:
            return None
        steps = self.flat.calls.get(node.identity)
        return steps[0].outputs[0] if steps else self.flat.passed_on.get(node.identity)

    def is_channels_first(self, wire: Wire) -> bool:
        """A layer with no `data_format` of its own, such as an activation, goes by the rest of the model."""
        own = self.flat.steps[wire.step].node.settings.get("data_format")
        return bool(own == "channels_first") if own else self._has_channels_first

    def is_numeric(self, wire: Wire) -> bool:
        spec = self.flat.spec_of(wire)
        return not (spec.sparse or spec.ragged or spec.dtype == "string" or "complex" in spec.dtype)

    @cached_property
    def _has_channels_first(self) -> bool:
        return any(node.settings.get("data_format") == "channels_first" for node in self.nodes.values())
