"""In a workspace, a sublayer that Keras has named goes by its class, so its holder may rename its attributes."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph, Node
from regraft.model.check import check
from regraft.model.variables import paths_by_class

T = TypeVar("T")


def to_stored(node: Node, by_path: Mapping[str, T]) -> dict[str, T]:
    """The same under the paths that a workspace has for those within the layer."""
    paths = paths_by_class(node.original.layer) if by_path and node.original else {}
    return {paths.get(path, path): each for path, each in by_path.items()}


def from_stored(node: Node, by_path: Mapping[str, T]) -> dict[str, T]:
    paths = paths_by_class(node.original.layer) if by_path and node.original else {}
    here = {stored: path for path, stored in paths.items()}
    renumbered = {_without_number(stored): path for stored, path in here.items()}
    return {here.get(path) or renumbered.get(_without_number(path), path): each for path, each in by_path.items()}


def _without_number(path: str) -> str:
    """A Bidirectional that a block makes gets other numbers each time, as in `forward_gru_4`."""
    return re.sub(r"^(.*\b(?:forward|backward)_\w+?)(?:_\d+)?(?=/|$)", r"\1", path)


def with_flags_in_place(checked: CheckedGraph) -> CheckedGraph:
    """For a graph that has just been read. Its flags can find their sublayers only once those are made."""

    def placed(node: Node) -> Node:
        if node.inner:
            return node.with_inner(visit(node.inner))
        return node if (flags := from_stored(node, node.flags)) == node.flags else replace(node, flags=flags)

    def visit(graph: Graph) -> Graph:
        return graph.with_nodes(map(placed, graph.nodes.values()))

    return checked if (graph := visit(checked.graph)) is checked.graph else check(graph, checked)
