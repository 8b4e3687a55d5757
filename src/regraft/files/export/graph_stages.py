"""Dividing a long graph into a few stages, so that its picture fits on one page."""

from itertools import groupby

from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph
from regraft.graph.wiring import CallKey, upstream

Stage = list[CallKey]


def stages_of(checked: CheckedGraph, graph: Graph, most: float) -> list[Stage]:
    """The calls, each after those that feed it. Inputs and outputs are stages of their own.

    If they are more than `most`, neighbours that end in one shape are joined, or failing that in one resolution.
    """
    order = upstream(graph, [*graph.input_refs, *graph.output_refs])[1]
    stages = [[source] for source in order]
    for axes in (slice(None), slice(-1)):
        if len(stages) > most:
            stages = _joined(checked, graph, _blocks(graph, order), axes)
    return stages


def _blocks(graph: Graph, order: list[CallKey]) -> list[Stage]:
    """Cuts wherever one wire passes. An input's does not count, nor one past a third of the model, as in a U-Net."""
    places = {source: at for at, source in enumerate(order)}
    ends = {ref.source for ref in (*graph.input_refs, *graph.output_refs)}
    used_until = list(range(len(order)))
    for at, source in enumerate(order):
        for ref in graph.call_at(source).refs:
            if ref.source not in ends and at - places[ref.source] <= len(order) / 3:
                used_until[places[ref.source]] = at
    blocks: list[Stage] = [[]]
    reach = 0
    for at, source in enumerate(order):
        blocks[-1:] = [blocks[-1], [source]] if source in ends else [[*blocks[-1], source]]
        if source in ends or reach <= at:
            blocks.append([])
        reach = max(reach, used_until[at])
    return list(filter(None, blocks))


def _joined(checked: CheckedGraph, graph: Graph, blocks: list[Stage], axes: slice) -> list[Stage]:
    ends = {ref.source for ref in (*graph.input_refs, *graph.output_refs)}

    def likeness(block: Stage) -> object:
        name, call = last = block[-1]
        if last in ends:
            return last
        return [spec.shape[axes] for spec in checked.tensors[graph.nodes[name].identity][call]]

    # Padding only prepares for the next layer, and has a shape that nothing else has.
    alike: list[Stage] = []
    for block in blocks:
        follows_padding = alike and "Padding" in graph.nodes[alike[-1][-1][0]].class_name and alike[-1][-1] not in ends
        alike += [alike.pop() + block] if follows_padding and block[-1] not in ends else [block]
    return [[source for block in run for source in block] for _, run in groupby(alike, likeness)]
