"""Looking at a graph that may be half wired."""

from dataclasses import replace
from typing import Literal, NamedTuple

from regraft.graph.names import find, holder_of
from regraft.graph.nests import leaves
from regraft.graph.order import call_order
from regraft.graph.structure import Graph, Ref


class Problem(NamedTuple):
    """Why a layer keeps a draft from being a model."""

    kind: Literal["no input", "unused", "invalid"]
    text: str


NO_INPUT = Problem("no input", "Has no input")
UNUSED = Problem("unused", "Nothing uses it")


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


def without_downstream(graph: Graph, paths: list[str]) -> Graph:
    """The layers that do not depend on these, with no outputs."""
    gone = {path.partition("/")[0] for path in paths}
    count = -1
    while count < len(gone):  # A layer that is called twice can pass the loss back to an earlier one.
        count = len(gone)
        for source in call_order(graph):
            if any(ref.layer in gone for ref in graph.call_at(source).refs):
                gone.add(source[0])
    return replace(graph, nodes={name: node for name, node in graph.nodes.items() if name not in gone}, outputs=[])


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
