"""The settings in which a layer with no rule repeats the width of its input, as a block's `embed_dim` does."""

from collections.abc import Callable, Iterator
from itertools import combinations

from regraft.channels.channel_layout import rule_for
from regraft.channels.tied_widths import with_values
from regraft.errors import EditError
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph

_MOST_SETTINGS = 3


def check_with_input_widths(
    before: CheckedGraph, graph: Graph, check: Callable[[Graph], CheckedGraph], followed: set[str]
) -> CheckedGraph:
    """Where such a layer refuses a new width, the fewest of its settings that make it take that get the new width.

    Its path is added to `followed`.
    """
    try:
        return check(graph)
    except EditError as refusal:
        for other in _with_new_width(before, graph, refusal):
            try:
                found = check(other)
            except EditError as error:
                if error.layer == refusal.layer:
                    continue
                found = check_with_input_widths(before, other, check, followed)
            followed.add(refusal.layer)
            return found
        raise


def _with_new_width(before: CheckedGraph, graph: Graph, refusal: EditError) -> Iterator[Graph]:
    node = dict(graph.walk()).get(refusal.layer)
    if node is None or node.inner or node.identity not in before.facts or rule_for(node.spec):
        return
    then = [spec.shape[-1] for spec in before.facts[node.identity].first_inputs[:1] if spec.shape]
    if then and refusal.input_width and then[0] != refusal.input_width:
        keys = [key for key, value in node.settings.items() if type(value) is int and value == then[0]]
        keys = [key for key in keys if key not in node.assigned][:_MOST_SETTINGS]
        for chosen in (each for count in range(len(keys)) for each in combinations(keys, count + 1)):
            yield with_values(graph, {node.identity: {(key,): refusal.input_width for key in chosen}})
