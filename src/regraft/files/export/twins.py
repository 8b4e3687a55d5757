"""Nodes that stand for one layer, which is in several models of a graph."""

from collections.abc import Hashable
from dataclasses import replace

from regraft.errors import FormatError, some
from regraft.files.read.settings import layer_entry
from regraft.graph.flat import Wire
from regraft.graph.names import free_name
from regraft.graph.nests import substitute
from regraft.graph.structure import Call, Graph, Node, Ref, map_refs
from regraft.graph.wiring import settled
from regraft.weights.revision import Revision


def first_twins(revision: Revision) -> dict[int, int]:
    """For the identity of each such node that has weights, that of the first."""
    groups: dict[Hashable, list[int]] = {}
    for _, node in revision.checked.graph.walk():
        if weights := tuple(revision.weights[node.identity, name] for name in revision.checked.variables_of(node)):
            groups.setdefault((weights, repr(node.spec)), []).append(node.identity)
    return {identity: group[0] for group in groups.values() if len(group) > 1 for identity in group}


def refuse_twins(revision: Revision, cause: str) -> None:
    twins = first_twins(revision)
    if paths := [path for path, node in revision.checked.graph.walk() if node.identity in twins]:
        raise FormatError(f"{some(paths)} are one layer, {cause}. Export a .py file, in which they stay one.")


def opened_up(revision: Revision) -> Graph:
    """The graph with its nested models opened, so that twins are one layer that is called several times."""
    graph, flat, twins = revision.checked.graph, revision.flat, first_twins(revision)
    for path, node in graph.walk():
        arguments = [value for call in node.calls for key, value in call.kwargs.items() if key != "inputs"]
        if node.inner and (node.inner.model_class or node.inner.own or any(each is not None for each in arguments)):
            refuse_twins(revision, f'and Keras loads that only without nested models, but "{path}" cannot be opened up')
    nodes: dict[str, Node] = {}
    names: dict[int, str] = {}
    refs: dict[Wire, Ref] = {}
    taken = set(graph.nodes)
    # A layer that is in the outermost model too keeps the name that it has there.
    outermost = {twins.get(node.identity, node.identity): name for name, node in graph.nodes.items()}
    for step in flat.steps.values():
        if (first := twins.get(step.node.identity, step.node.identity)) not in names:
            name = names[first] = outermost.get(first) or free_name(step.path.replace("/", "_"), taken)
            nodes[name] = replace(step.node.named(name), calls=())
            taken.add(name)
        node = nodes[names[first]]
        call = Call(*substitute([step.args, dict(step.kwargs)], lambda part: isinstance(part, Wire), refs.get))
        nodes[node.name] = replace(node, calls=(*node.calls, call))
        refs |= {wire: Ref(node.name, len(node.calls), wire.output) for wire in step.outputs}
    outputs = {}
    for old, wire in zip(graph.output_refs, flat.outputs, strict=True):
        outputs[old] = refs[wire]
        if refs[wire].layer != old.layer:  # Losses and labels go by an output's name.
            node = nodes.get(old.layer) or Node(old.layer, layer_entry("Identity", name=old.layer))
            nodes[old.layer] = replace(node, calls=(*node.calls, Call.on(refs[wire])))
            outputs[old] = Ref(old.layer, len(node.calls))
    return settled(replace(graph, nodes=nodes, outputs=map_refs(graph.outputs, outputs.get)))
