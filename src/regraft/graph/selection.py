"""The selected layers, across edits."""

from typing import NamedTuple

from regraft.graph.names import find, follow
from regraft.graph.structure import Graph


class Selection(NamedTuple):
    """Names with the graph that they were chosen in, so that an edit on another thread cannot outdate them."""

    names: tuple[str, ...]
    graph: Graph

    @staticmethod
    def of(names: tuple[str, ...], graph: Graph) -> "Selection":
        for name in names:
            find(graph, name)
        return Selection(names, graph)

    def moved_to(self, graph: Graph) -> "Selection":
        return self if graph is self.graph else Selection(follow(self.names, self.graph, graph), graph)
