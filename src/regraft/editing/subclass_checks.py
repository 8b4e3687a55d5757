"""Whether an edit leaves a subclassed model's own code doing what the graph shows."""

from regraft.errors import EditError
from regraft.graph.structure import Graph


def check_still_one_block(before: Graph, after: Graph) -> None:
    """A model whose `call` cannot be followed is its one layer, so nothing can come before, after or in its place."""
    if (block := before.block) is None:
        return
    now = after.by_identity.get(block.identity)
    is_itself = now is not None and (now.identity == block.identity or now.was_reset)
    if not is_itself or _wiring(before) != _wiring(after):
        raise EditError(
            f"{block.label} is the whole model, as one block. Its settings can be updated, and its sublayers frozen "
            f"and reset. {block.unfollowed}",
            layer=block.name,
        )


def _wiring(graph: Graph) -> object:
    """Whatever the names are."""
    places = {ref.layer: place for place, ref in enumerate(graph.input_refs)}
    feeds = [[places.get(name) for name in node.feeders] for node in graph.nodes.values() if not node.is_input]
    return len(places), feeds, [(places.get(ref.layer), ref.output) for ref in graph.output_refs]
