"""Repeating layers: the copy comes after the original, and starts with new weights."""

from collections.abc import Container, Sequence
from dataclasses import replace

from regraft.errors import EditError, quoted
from regraft.graph.names import find, free_name, relative, within
from regraft.graph.structure import Graph, Ref, new_identity


def _copy_name(name: str, taken: Container[str]) -> str:
    return free_name(f"{name.partition('_copy')[0]}_copy", taken)


def duplicated(graph: Graph, paths: Sequence[str]) -> tuple[Graph, dict[str, str]]:
    """The graph, and for each copy's path that of the layer before it. Joined layers are repeated as a block."""
    if not paths:
        raise EditError("name at least one layer.")
    for path in paths:
        if find(graph, path).is_input or find(graph, path).is_loose:
            raise EditError(f'nothing feeds "{path}", so its copy would have no place.')
    names, copies = relative(paths, paths[0]), dict[str, str]()
    if any("/" in name for name in names):
        raise EditError(f"{quoted(paths)} are not in the same model.")

    def repeat(holder: Graph, _: str) -> Graph:
        for block in _blocks(holder, names):
            holder, made = _with_copy(holder, block)
            copies.update(made)
        return holder

    prefix = paths[0].removesuffix(names[0])
    return within(graph, paths[0], repeat), {prefix + name: prefix + after for name, after in copies.items()}


def _blocks(graph: Graph, names: Sequence[str]) -> list[list[str]]:
    blocks: list[list[str]] = []
    for name in (name for name in graph.nodes if name in names):
        fed_by = set(graph.nodes[name].feeders)
        joined = [block for block in blocks if fed_by.intersection(block)]
        blocks = [block for block in blocks if block not in joined] + [[*(n for block in joined for n in block), name]]
    return blocks


def _with_copy(graph: Graph, block: list[str]) -> tuple[Graph, dict[str, str]]:
    feeds = {ref for name in block for call in graph.nodes[name].calls for ref in call.refs}
    ends = [name for name in block if Ref(name) not in feeds]
    if any(len(graph.nodes[name].calls) > 1 for name in block):
        raise EditError("a layer that is called more than once has no single place for its copy.")
    if len(ends) != 1 or len({ref for ref in feeds if ref.layer not in block}) != 1:
        raise EditError("a block needs one way in and one way out. Select all the layers between two others.")
    names: dict[str, str] = {}
    for name in block:
        names[name] = _copy_name(name, {*graph.nodes, *names.values()})
    end = ends[0]
    result = graph.rewired(lambda ref: replace(ref, layer=names[end]) if ref.layer == end else ref)
    for name in block:
        copy = replace(graph.nodes[name].named(names[name]), identity=new_identity(), shared_as=None)
        result = result.with_node(
            copy.rewired(lambda ref: replace(ref, layer=names[ref.layer]) if ref.layer in names else Ref(end))
        )
    return result, dict(zip(names.values(), [end, *names.values()], strict=False))
