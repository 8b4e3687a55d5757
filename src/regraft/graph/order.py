"""The order in which layers are called, and the order in which Keras lists them."""

from collections.abc import Iterable
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from regraft.errors import EditError, quoted
from regraft.graph.structure import Graph, Ref

Source = tuple[str, int]


def call_order(graph: Graph) -> list[Source]:
    """Every call, after those that feed it and after earlier calls of the same layer."""
    sorter: TopologicalSorter[Source] = TopologicalSorter()
    for name, node in graph.nodes.items():
        for index, call in enumerate(node.calls):
            sorter.add((name, index), *(ref.source for ref in call.refs), *([(name, index - 1)] if index else []))
    try:
        return list(sorter.static_order())
    except CycleError as error:
        names = dict.fromkeys(name for name, _ in error.args[1])
        raise EditError(
            f"there would be a cycle through {quoted(names)}. Feed each layer only from layers that come before it."
        ) from None


def upstream(graph: Graph, refs: Iterable[Ref]) -> tuple[list[Source], list[Source]]:
    """The calls that `refs` depend on, depth first: in the order they are reached, and the order they are left."""
    reached: dict[Source, None] = {}
    left: list[Source] = []
    stack = [(ref.source, False) for ref in reversed(list(refs))]
    while stack:
        source, leaving = stack.pop()
        if leaving:
            left.append(source)
        elif source not in reached:
            reached[source] = None
            stack.append((source, True))
            stack.extend((ref.source, False) for ref in reversed(graph.call_at(source).refs))
    return list(reached), left


def in_keras_order(graph: Graph) -> Graph:
    """Lists the nodes as `model.operations` would: farthest from the outputs first, ties by first visit."""
    reached, left = upstream(graph, graph.output_refs)
    depths: dict[Source, int] = {}
    layer_depths: dict[str, int] = {}
    for source in reversed(left):
        depth = layer_depths[source[0]] = max(depths.get(source, 0), layer_depths.get(source[0], 0))
        for ref in graph.call_at(source).refs:
            depths[ref.source] = max(depths.get(ref.source, 0), depth + 1)
    names = sorted(dict.fromkeys(name for name, _ in reached), key=lambda name: -layer_depths[name])
    unused = [name for name in graph.nodes if name not in layer_depths]
    return replace(graph, nodes={name: graph.nodes[name] for name in names + unused})
