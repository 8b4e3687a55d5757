"""Joining neighbours, and clearing away what no longer reaches an output."""

from dataclasses import replace

from regraft.errors import EditError
from regraft.graph.nests import leaves
from regraft.graph.order import behind_outputs, call_order, in_keras_order, upstream
from regraft.graph.structure import Call, Graph, Node, Ref

_OPERATIONS_ON_A_LIST = ("Concatenate", "Stack", "Hstack", "Vstack")
_TAKE_SEPARATE_ARGUMENTS = ("MultiHeadAttention", "GroupedQueryAttention", "GroupQueryAttention")


def call_on(node: Node, refs: list[Ref]) -> Call:
    """How a layer of this type takes these inputs."""
    if node.class_name in _TAKE_SEPARATE_ARGUMENTS:
        return Call(refs * 2 if len(refs) == 1 else refs)
    if node.is_operation and node.class_name not in _OPERATIONS_ON_A_LIST:
        return Call(refs)
    if node.inner and isinstance(node.inner.inputs, dict) and len(node.inner.inputs) == len(refs):
        return Call([dict(zip(node.inner.inputs, refs, strict=True))])
    return Call.on(refs if len(refs) > 1 else refs[0])


def main_input(graph: Graph, source: tuple[str, int]) -> Ref:
    """The tensor that stands in for a call that is removed. Of a merge's inputs, the one with most behind it."""
    call = graph.call_at(source)
    merged = call.args if graph.nodes[source[0]].is_operation else call.args[:1]
    refs = list(leaves(merged, Ref)) or [call.kwargs[key] for key in call.kwargs if call.kwargs[key] in call.refs][:1]
    if len(refs) > 1:
        return max(refs, key=lambda ref: len(upstream(graph, [ref])[0]))
    return refs[0] if refs else call.refs[0]


def bypass(graph: Graph, name: str) -> Graph:
    """Takes a layer out, and hands its input to whatever took its output."""
    if graph.nodes[name].is_loose:
        return _without_loose(graph, name)

    def past(ref: Ref) -> Ref:
        while ref.layer == name:
            if ref.output:
                raise EditError(f'nothing can stand in for output {ref.output} of "{name}". Remove its users first.')
            ref = main_input(graph, ref.source)
        return ref

    return replace(graph, nodes={key: node for key, node in graph.nodes.items() if key != name}).rewired(past, name)


def _without_loose(graph: Graph, name: str) -> Graph:
    if any(ref.layer == name for ref in graph.output_refs):
        raise EditError(f'"{name}" is an output, and has no input to take its place. Choose another output first.')

    def without(node: Node, call: Call) -> Call:
        left = [ref for ref in call.refs if ref.layer != name]
        return call if len(left) == len(call.refs) else call_on(node, left) if left else Call()

    nodes = (node for node in graph.nodes.values() if node.name != name)
    return replace(graph, nodes={n.name: replace(n, calls=tuple(without(n, c) for c in n.calls)) for n in nodes})


def settled(graph: Graph) -> Graph:
    """The graph without calls that lead nowhere, in Keras' order. Refuses one that Keras could not build."""
    if graph.began_empty and graph.is_bare:
        return graph
    order, used = call_order(graph), set(behind_outputs(graph)[0])
    if loose := next((name for name, node in graph.nodes.items() if node.is_loose and (name, 0) in used), None):
        raise EditError(f'"{loose}" would have no input. Name at least one layer to feed it.')
    for ref in graph.input_refs:
        if ref.source not in used:
            raise EditError(f'the input "{ref.layer}" would not reach any output. Connect it, or remove it too.')
    if len(used) == len(graph.input_refs):
        raise EditError("no layer would be left between input and output. Use replace instead.")
    if len(used) == len(order) and all(node.calls for node in graph.nodes.values()):
        return in_keras_order(graph.with_nodes(map(_settled_inside, graph.nodes.values())))
    nodes, numbers = {}, {}
    for name, node in graph.nodes.items():
        kept = [index for index in range(len(node.calls)) if (name, index) in used]
        numbers.update({(name, index): number for number, index in enumerate(kept)})
        if kept:
            pruning = len(kept) < len(node.calls)
            nodes[name] = _settled_inside(
                replace(node, calls=tuple(node.calls[at] for at in kept)) if pruning else node
            )
    pruned = replace(graph, nodes=nodes).rewired(lambda ref: Ref(ref.layer, numbers[ref.source], ref.output))
    return in_keras_order(pruned)


def _settled_inside(node: Node) -> Node:
    return node.with_inner(settled(node.inner)) if node.inner else node
