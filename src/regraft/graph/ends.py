"""Changing a model's inputs and outputs, and reaching a tensor that is inside a nested model."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from regraft.errors import EditError
from regraft.graph.names import find, free_name
from regraft.graph.nests import leaves
from regraft.graph.order import call_order, upstream
from regraft.graph.structure import Call, Graph, Ref
from regraft.graph.wiring import bypass


def reach(graph: Graph, paths: Iterable[str]) -> tuple[Graph, list[Ref]]:
    """The output of each layer. A nested model gets a further output for each one that is inside it."""
    refs = []
    for path in paths:
        find(graph, path)
        name, _, rest = path.partition("/")
        node = graph.nodes[name]
        ref = next((ref for ref in graph.output_refs if ref.layer == name), Ref(name))
        if node.inner and rest:
            inner, (wanted,) = reach(node.inner, [rest])
            if wanted not in inner.output_refs:
                inner = replace(inner, outputs=[*inner.output_refs, wanted])
            graph = graph.with_node(replace(node, inner=inner))
            ref = Ref(name, ref.call, inner.output_refs.index(wanted))
        refs.append(ref)
    return graph, refs


def with_port(ports: Any, ref: Ref) -> Any:
    """A model's inputs or outputs, with one more."""
    if isinstance(ports, dict):
        return {**ports, free_name(ref.layer, ports): ref}
    return [ports, ref] if isinstance(ports, Ref) else type(ports)([*ports, ref])


def without_ports(ports: Any, gone: Collection[Ref]) -> Any:
    """None if no port is left. A list of one becomes that one."""
    if isinstance(ports, Ref):
        return None if ports in gone else ports
    if isinstance(ports, dict):
        return {key: left for key, port in ports.items() if (left := without_ports(port, gone))} or None
    rest = [left for port in ports if (left := without_ports(port, gone))]
    return rest[0] if len(rest) == 1 < len(ports) else type(ports)(rest) or None


def continued(graph: Graph, refs: Iterable[Ref]) -> Graph:
    """The end of a new branch is an output only until something takes it as input."""
    ends = [ref for ref in refs if graph.nodes[ref.layer].ends_branch]
    outputs = without_ports(graph.outputs, ends) if ends else None
    if outputs is None:
        return graph
    for ref in ends:
        graph = graph.with_node(replace(graph.nodes[ref.layer], ends_branch=False))
    return replace(graph, outputs=outputs)


def trimmed(before: Graph, after: Graph) -> Graph:
    """Drops the outputs of nested models that the edit has left unused, and with them the layers behind them."""
    used_before, used = _used(before), _used(after)
    for name, node in after.nodes.items():
        if node.inner is None or name not in before.nodes:
            continue
        refs = node.inner.output_refs
        kept = [index for index in range(len(refs)) if (name, index) in used or (name, index) not in used_before]
        inner = node.inner
        if kept and len(kept) < len(refs):
            gone = [ref for index, ref in enumerate(refs) if index not in kept]
            inner = replace(inner, outputs=without_ports(inner.outputs, gone))
            after = _renumbered(after, name, kept)
        if (earlier := before.nodes[name].inner) is not None and earlier is not inner:
            after = after.with_node(replace(after.nodes[name], inner=trimmed(earlier, inner)))
    return after


def without_idle_inputs(before: Graph, after: Graph) -> Graph:
    """Drops the inputs that the edit has left unused, unless a layer is still waiting to be connected."""
    earlier, reached = (set(upstream(graph, graph.output_refs)[0]) for graph in (before, after))
    if any(after.nodes[name].is_loose for name, _ in reached):
        return after
    idle = [ref for ref in after.input_refs if ref.source in earlier - reached]
    return replace(after, inputs=without_ports(after.inputs, idle))


def with_inputs_in_use(before: Graph, graph: Graph) -> Graph:
    """Takes back an input that was dropped as idle, and that a later edit of the batch uses again, in its old place."""
    declared = graph.input_refs
    dropped = [Ref(name) for name, node in graph.nodes.items() if node.is_input and Ref(name) not in declared]
    reached = set(upstream(graph, graph.output_refs)[0]) if dropped else set()
    if not (returning := [ref for ref in dropped if ref.source in reached]):
        return graph
    inputs = without_ports(before.inputs, [ref for ref in before.input_refs if ref not in declared + returning])
    for ref in (ref for ref in declared + returning if ref not in before.input_refs):
        inputs = ref if inputs is None else with_port(inputs, ref)
    return replace(graph, inputs=inputs)


def without_input(graph: Graph, name: str) -> Graph:
    """Takes out an input, the layers that only it feeds, and their places in the merges that follow."""
    gone = {name}
    for layer, index in call_order(graph):
        call = graph.call_at((layer, index))
        if layer in gone or not any(ref.layer in gone for ref in call.refs):
            continue
        node, left = graph.nodes[layer], [ref for ref in call.refs if ref.layer not in gone]
        merged = call.args[0] if call.args and isinstance(call.args[0], list) and not node.inner else None
        if len(node.calls) == 1 and not left:
            gone.add(layer)
        elif len(node.calls) == 1 and merged is not None and tuple(merged) == call.refs:
            graph = graph.with_node(replace(node, calls=(Call([left, *call.args[1:]], call.kwargs),)))
        else:
            raise EditError(f'{node.label} needs what comes from the input "{name}". Connect it to something else.')
        if len(left) == 1:
            return without_input(bypass(graph, layer), name)
    inputs = without_ports(graph.inputs, [Ref(name)])
    outputs = without_ports(graph.outputs, [ref for ref in graph.output_refs if ref.layer in gone])
    if inputs is None or outputs is None:
        raise EditError(f'"{name}" is an input, and the layers after it would have nothing to work on.')
    nodes = {key: node for key, node in graph.nodes.items() if key not in gone}
    return replace(graph, nodes=nodes, inputs=inputs, outputs=outputs)


def _used(graph: Graph) -> set[tuple[str, int]]:
    calls = [graph.call_at(source).refs for source in upstream(graph, graph.output_refs)[0]]
    return {(ref.layer, ref.output) for ref in leaves([graph.output_refs, calls], Ref)}


def _renumbered(graph: Graph, name: str, kept: list[int]) -> Graph:
    numbers = {index: number for number, index in enumerate(kept)}
    return graph.rewired(lambda ref: replace(ref, output=numbers.get(ref.output, 0)) if ref.layer == name else ref)
