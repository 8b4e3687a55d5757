"""From a layer's path to its weights and its output."""

from collections.abc import Sequence
from functools import cached_property

from regraft.graph.flat import Wire
from regraft.graph.structure import Call, Graph, Ref
from regraft.weights.revision import Place, Revision

# The graphs from the outermost inwards, each with the call that feeds it.
Nesting = Sequence[tuple[Graph, Call | None]]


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
        if path not in self.nodes:
            return None
        nesting: list[tuple[Graph, Call | None]] = [(self.revision.checked.graph, None)]
        for outer, node in self.nodes.items():
            if node.inner and path.startswith(f"{outer}/"):
                nesting.append((node.inner, node.calls[0]))
        return self._traced_back(nesting, Ref(self.nodes[path].name))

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

    def _traced_back(self, nesting: Nesting, ref: Ref) -> Wire | None:
        graph, call = nesting[-1]
        node = graph.nodes[ref.layer]
        if node.inner:
            outputs = node.inner.output_refs
            inside = [*nesting, (node.inner, node.calls[ref.call])]
            return self._traced_back(inside, outputs[min(ref.output, len(outputs) - 1)])
        if node.is_input and call is not None:
            return self._traced_back(nesting[:-1], call.refs[graph.input_refs.index(ref)])
        steps = self.flat.calls.get(node.identity)
        return steps[min(ref.call, len(steps) - 1)].outputs[ref.output] if steps else None
