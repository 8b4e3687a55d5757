"""What a block takes besides the tensor that runs through it, such as a padding mask or an encoder's output."""

import inspect

from regraft.graph.nests import leaves
from regraft.graph.structure import Call, Graph, Node, Ref, without_masks
from regraft.graph.wiring import CallKey, call_on, main_input, upstream


def ways_in(graph: Graph, source: CallKey) -> list[Ref]:
    """A call's inputs other than its side inputs."""
    if graph.nodes[source[0]].is_block:
        return [main_input(graph, source)]
    call = graph.call_at(source)
    return list(leaves([call.args, without_masks(call.kwargs)], Ref))


def call_like_neighbour(graph: Graph, node: Node, edge: Ref) -> Call:
    """How a layer is called on an edge. A block gets the side inputs and options of the block before or after it."""
    readers = [
        (name, index)
        for name, each in graph.nodes.items()
        for index, call in enumerate(each.calls)
        if edge in call.refs and ways_in(graph, (name, index)) == [edge]
    ]
    # What the block before hands on, such as a position bias, is only among the inputs of the one after.
    handed = [each for each in readers if any(r.source == edge.source and r.output for r in graph.call_at(each).refs)]
    neighbours = [source for source in (*handed, edge.source, *readers) if _takes_call(node, graph, source)]
    for source in sorted(neighbours, key=lambda source: graph.nodes[source[0]].class_name != node.class_name):
        main = main_input(graph, source)
        call = graph.call_at(source).rewired(lambda ref: edge if ref == main else ref)  # noqa: B023
        behind = upstream(graph, [ref for ref in call.refs if ref != edge])[0]
        if not any(edge in graph.call_at(each).refs for each in behind):
            return call.with_argument("training", len(call.args), None)
    return call_on(node, [edge])


def _takes_call(node: Node, graph: Graph, source: CallKey) -> bool:
    """Whether that is the call of a block of the same class, or of one whose parameters have the same names."""
    other, call = graph.nodes[source[0]], graph.call_at(source)
    if not other.is_block or not call.refs:
        return False
    if node.inner or other.inner:
        return bool(node.inner and other.inner and 1 < len(node.inner.input_refs) == len(other.inner.input_refs))
    if node.class_name == other.class_name:
        return True
    own, theirs, count = _parameters(node), _parameters(other), len(call.args)
    takes_one_first = not call.args or isinstance(call.args[0], Ref)
    is_keras_layer = str(node.spec.get("module")).startswith("keras.")
    return not is_keras_layer and takes_one_first and own[1:count] == theirs[1:count] and set(call.kwargs) <= set(own)


def _parameters(node: Node) -> list[str]:
    return list(inspect.signature(node.original.layer.call).parameters) if node.original else []
