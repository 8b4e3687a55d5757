"""How layers are connected: the order of calls, joining neighbours, a model's inputs and outputs, and loose ends."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal, NamedTuple

from regraft.errors import EditError, some_layers
from regraft.graph.layer_paths import find, free_name, holder_of
from regraft.graph.nests import leaves
from regraft.graph.structure import Call, Graph, Node, Ref

_OPERATIONS_ON_A_LIST = ("Concatenate", "Stack", "Hstack", "Vstack")
_TAKE_SEPARATE_ARGUMENTS = ("MultiHeadAttention", "GroupedQueryAttention", "GroupQueryAttention")

CallKey = tuple[str, int]


class Problem(NamedTuple):
    """Why a layer keeps a draft from being a model."""

    kind: Literal["no input", "unused", "invalid"]
    text: str


NO_INPUT = Problem("no input", "Has no input")
UNUSED = Problem("unused", "Nothing uses it")


def call_order(graph: Graph) -> Sequence[CallKey]:
    """Every call, after those that feed it and after earlier calls of the same layer."""
    order: Sequence[CallKey] | None = graph.memo.get("call order")
    if order is None:
        order = graph.memo["call order"] = _sorted_calls(graph)
    return order


def _sorted_calls(graph: Graph) -> Sequence[CallKey]:
    waits: dict[CallKey, int] = {}
    users: defaultdict[CallKey, list[CallKey]] = defaultdict(list)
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
    sorter: TopologicalSorter[CallKey] = TopologicalSorter()
    for name, node in graph.nodes.items():
        for index, call in enumerate(node.calls):
            sorter.add((name, index), *(ref.source for ref in call.refs), *([(name, index - 1)] if index else []))
    try:
        sorter.prepare()
    except CycleError as error:
        names = dict.fromkeys(name for name, _ in error.args[1])
        raise EditError(
            f"there would be a cycle through {some_layers(list(names))}. "
            "Feed each layer only from layers that come before it."
        ) from None


def upstream(graph: Graph, refs: Iterable[Ref]) -> tuple[list[CallKey], list[CallKey]]:
    """The calls that `refs` depend on, depth first: in the order they are reached, and the order they are left."""
    reached: dict[CallKey, None] = {}
    left: list[CallKey] = []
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


def _behind_outputs(graph: Graph) -> tuple[Sequence[CallKey], Sequence[CallKey]]:
    """`upstream` of the graph's outputs."""
    found: tuple[Sequence[CallKey], Sequence[CallKey]] | None = graph.memo.get("behind outputs")
    if found is None:
        found = graph.memo["behind outputs"] = upstream(graph, graph.output_refs)
    return found


def _in_keras_order(graph: Graph) -> Graph:
    """Lists the nodes as `model.operations` would: farthest from the outputs first, ties by first visit."""
    if graph.memo.get("in Keras' order"):
        return graph
    reached, left = _behind_outputs(graph)
    depths: dict[CallKey, int] = {}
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
    """The tensor that stands in for a call that is removed. Of a merge's inputs, the one with most behind it.

    A block that takes a list takes its side inputs last.
    """
    node, call = graph.nodes[source[0]], graph.call_at(source)
    merged = call.args if node.is_operation else call.args[:1]
    refs = list(leaves(merged, Ref)) or [call.kwargs[key] for key in call.kwargs if call.kwargs[key] in call.refs][:1]
    if len(refs) > 1 and not (node.parts.are_listed and isinstance(merged[0], list)):
        return max(refs, key=lambda ref: len(upstream(graph, [ref])[0]))
    return refs[0] if refs else call.refs[0]


def bypass(graph: Graph, name: str) -> Graph:
    """Takes a layer out, and hands its input to whatever took its output."""
    if graph.nodes[name].is_loose:
        return _without_loose(graph, name)

    def past(ref: Ref) -> Ref:
        while ref.layer == name:
            ref = _handed_on(graph, ref) if ref.output else main_input(graph, ref.source)
        return ref

    return replace(graph, nodes={key: node for key, node in graph.nodes.items() if key != name}).rewired(past, name)


def _handed_on(graph: Graph, output: Ref) -> Ref:
    """The input that a block's further output stands for, where each block of a stack hands it to the next."""
    node, refs = graph.nodes[output.layer], graph.call_at(output.source).refs
    alike = (each for each in graph.nodes.values() if each.class_name == node.class_name and node.is_block)
    for call in (call for each in alike for call in each.calls if len(call.refs) == len(refs)):
        for ref, own in zip(call.refs, refs, strict=True):
            if ref.output == output.output and graph.nodes[ref.layer].class_name == node.class_name:
                return own
    raise EditError(f'nothing can stand in for output {output.output} of "{output.layer}". Remove its users first.')


def _without_loose(graph: Graph, name: str) -> Graph:
    if any(ref.layer == name for ref in graph.output_refs):
        raise EditError(f'"{name}" is an output, and has no input to take its place. Choose another output first.')

    def without(node: Node, call: Call) -> Call:
        left = [ref for ref in call.refs if ref.layer != name]
        return call if len(left) == len(call.refs) else call_on(node, left) if left else Call()

    nodes = (node for node in graph.nodes.values() if node.name != name)
    return replace(graph, nodes={n.name: replace(n, calls=tuple(without(n, c) for c in n.calls)) for n in nodes})


def pruned(graph: Graph) -> Graph:
    """The graph without calls that lead nowhere, in Keras' order. Refuses one that Keras could not build."""
    if graph.began_empty and graph.is_bare:
        return graph
    order, used = call_order(graph), set(_behind_outputs(graph)[0])
    if loose := next((name for name, node in graph.nodes.items() if node.is_loose and (name, 0) in used), None):
        raise EditError(f'"{loose}" would have no input. Name at least one layer to feed it.')
    for ref in graph.input_refs:
        if ref.source not in used:
            raise EditError(f'the input "{ref.layer}" would not reach any output. Connect it, or remove it too.')
    if len(used) == len(graph.input_refs):
        raise EditError("no layer would be left between input and output. Use replace instead.")
    if len(used) == len(order) and all(node.calls for node in graph.nodes.values()):
        return _in_keras_order(graph.with_nodes(map(_pruned_inside, graph.nodes.values())))
    nodes, numbers = {}, {}
    for name, node in graph.nodes.items():
        kept = [index for index in range(len(node.calls)) if (name, index) in used]
        numbers.update({(name, index): number for number, index in enumerate(kept)})
        if kept:
            pruning = len(kept) < len(node.calls)
            nodes[name] = _pruned_inside(replace(node, calls=tuple(node.calls[at] for at in kept)) if pruning else node)
    renumbered = replace(graph, nodes=nodes).rewired(lambda ref: Ref(ref.layer, numbers[ref.source], ref.output))
    return _in_keras_order(renumbered)


def _pruned_inside(node: Node) -> Node:
    return node.with_inner(pruned(node.inner)) if node.inner else node


def outputs_at(graph: Graph, paths: Iterable[str]) -> tuple[Graph, list[Ref]]:
    """The output of each layer. A nested model gets a further output for each one that is inside it."""
    refs = []
    for path in paths:
        find(graph, path)
        name, _, rest = path.partition("/")
        node = graph.nodes[name]
        ref = next((ref for ref in graph.output_refs if ref.layer == name), Ref(name))
        if node.inner and rest:
            inner, (wanted,) = outputs_at(node.inner, [rest])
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


def without_branch_outputs(graph: Graph, refs: Iterable[Ref]) -> Graph:
    """The end of a new branch is an output only until something takes it as input."""
    ends = [ref for ref in refs if graph.nodes[ref.layer].ends_branch]
    outputs = without_ports(graph.outputs, ends) if ends else None
    if outputs is None:
        return graph
    for ref in ends:
        graph = graph.with_node(replace(graph.nodes[ref.layer], ends_branch=False))
    return replace(graph, outputs=outputs)


def without_unused_outputs(before: Graph, after: Graph) -> Graph:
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
            after = after.with_node(replace(after.nodes[name], inner=without_unused_outputs(earlier, inner)))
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


def loose_ends(graph: Graph, prefix: str = "") -> dict[str, Problem]:
    """What is missing at each layer that is not wired in, by path."""
    used = {ref.layer for node in graph.nodes.values() for call in node.calls for ref in call.refs}
    used |= {ref.layer for ref in graph.output_refs}
    ends = {}
    for name, node in graph.nodes.items():
        if node.is_loose:
            ends[prefix + name] = NO_INPUT
        elif name not in used:
            ends[prefix + name] = UNUSED
        if node.inner:
            ends |= loose_ends(node.inner, f"{prefix}{name}/")
    return ends


def sources_of(graph: Graph, path: str) -> list[str]:
    """The paths of the layers that feed this one, each once. Masks are left out."""
    node, (parent, slash, _) = find(graph, path), path.rpartition("/")
    holder, call = holder_of(graph, path), node.calls[0]
    named = [value for key, value in call.kwargs.items() if not key.endswith("mask")]
    return list(dict.fromkeys(parent + slash + _path_of(holder, ref) for ref in leaves([call.args, named], Ref)))


def outputs_of(graph: Graph) -> list[str]:
    return [_path_of(graph, ref) for ref in graph.output_refs]


def _path_of(graph: Graph, ref: Ref) -> str:
    """One of a nested model's several outputs goes by the layer that gives it."""
    inner = graph.nodes[ref.layer].inner
    if inner is None or len(inner.output_refs) == 1:
        return ref.layer
    return f"{ref.layer}/{_path_of(inner, inner.output_refs[ref.output])}"
