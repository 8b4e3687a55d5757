"""The order in which layers are called, and the order in which Keras lists them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter

from regraft.errors import EditError, quoted
from regraft.graph.structure import Graph, Ref

Source = tuple[str, int]


def call_order(graph: Graph) -> Sequence[Source]:
    """Every call, after those that feed it and after earlier calls of the same layer."""
    order: Sequence[Source] | None = graph.memo.get("call order")
    if order is None:
        order = graph.memo["call order"] = _sorted(graph)
    return order


def _sorted(graph: Graph) -> Sequence[Source]:
    waits: dict[Source, int] = {}
    users: defaultdict[Source, list[Source]] = defaultdict(list)
    for name, node in graph.nodes.items():
        for index, call in enumerate(node.calls):
            source = name, index
            waits[source] = len(call.refs) + (index > 0)
            for ref in call.refs:
                waits.setdefault(ref.source, 0)
                users[ref.source].append(source)
            if index:
                users[name, index - 1].append(source)
    order = [source for source, count in waits.items() if not count]
    for source in order:
        for user in users.get(source, ()):
            waits[user] -= 1
            if not waits[user]:
                order.append(user)
    if len(order) < len(waits):
        _refuse_cycle(graph)
    return order


def _refuse_cycle(graph: Graph) -> None:
    sorter: TopologicalSorter[Source] = TopologicalSorter()
    for name, node in graph.nodes.items():
        for index, call in enumerate(node.calls):
            sorter.add((name, index), *(ref.source for ref in call.refs), *([(name, index - 1)] if index else []))
    try:
        sorter.prepare()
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
            for ref in reversed(graph.nodes[source[0]].calls[source[1]].refs):
                stack.append((ref.source, False))
    return list(reached), left


def behind_outputs(graph: Graph) -> tuple[Sequence[Source], Sequence[Source]]:
    """`upstream` of the graph's outputs."""
    found: tuple[Sequence[Source], Sequence[Source]] | None = graph.memo.get("behind outputs")
    if found is None:
        found = graph.memo["behind outputs"] = upstream(graph, graph.output_refs)
    return found


def in_keras_order(graph: Graph) -> Graph:
    """Lists the nodes as `model.operations` would: farthest from the outputs first, ties by first visit."""
    if graph.memo.get("in Keras' order"):
        return graph
    reached, left = behind_outputs(graph)
    depths: dict[Source, int] = {}
    layer_depths: dict[str, int] = {}
    for source in reversed(left):
        name, index = source
        depth = layer_depths[name] = max(depths.get(source, 0), layer_depths.get(name, 0))
        for ref in graph.nodes[name].calls[index].refs:
            if depths.get(ref.source, 0) <= depth:
                depths[ref.source] = depth + 1
    names = sorted({name: None for name, _ in reached}, key=layer_depths.__getitem__, reverse=True)
    unused = [name for name in graph.nodes if name not in layer_depths]
    ordered = graph.with_nodes(map(graph.nodes.__getitem__, names + unused))
    ordered.memo.update({"behind outputs": (reached, left), "in Keras' order": True})
    return ordered
