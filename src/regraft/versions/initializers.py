"""An initializer that holds an array, such as pretrained word vectors, serves only a weight of that shape."""

from dataclasses import replace
from typing import Any

from regraft.graph.settings import setting_at
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph, Node


def without_outgrown_initializers(before: CheckedGraph, after: CheckedGraph) -> tuple[Graph, list[str]]:
    """The graph with the layers' defaults in the place of those that no longer fit, and their paths."""
    outgrown: list[str] = []

    def fitting(node: Node, path: str) -> Node:
        if node.inner:
            return node.with_inner(visit(node.inner, f"{path}/"))
        if node.identity not in before.facts or before.facts[node.identity] is after.facts[node.identity]:
            return node
        settings, then = node.settings, before.variables_of(node)
        for name, spec in after.variables_of(node).items():
            key = f"{name.rpartition('/')[2]}_initializer"
            held = _shape_held(settings.get(key))
            if held and name in then and _fills(held, then[name].shape) and not _fills(held, spec.shape):
                del settings[key]
                outgrown.append(f"{path}/{name}")
        return node if len(settings) == len(node.settings) else replace(node, spec={**node.spec, "config": settings})

    def visit(graph: Graph, prefix: str) -> Graph:
        return graph.with_nodes(fitting(node, prefix + name) for name, node in graph.nodes.items())

    return visit(after.graph, ""), outgrown


def _shape_held(initializer: Any) -> tuple[int, ...]:
    value = setting_at(initializer, ("config", "value"))
    value = setting_at(value, ("config", "value")) if isinstance(value, dict) else value
    shape = []
    while isinstance(value, list) and value:
        shape.append(len(value))
        value = value[0]
    return tuple(shape)


def _fills(held: tuple[int, ...], shape: tuple[int | None, ...]) -> bool:
    return all(size in (1, wanted) for size, wanted in zip(reversed(held), reversed(shape), strict=False))
