"""Nodes that stand for one layer, which is in several models of a graph."""

from collections.abc import Hashable

from regraft.weights.revision import Revision


def first_twins(revision: Revision) -> dict[int, int]:
    """For the identity of each such node that has weights, that of the first."""
    groups: dict[Hashable, list[int]] = {}
    for _, node in revision.checked.graph.walk():
        if weights := tuple(revision.weights[node.identity, name] for name in revision.checked.variables_of(node)):
            groups.setdefault((weights, repr(node.spec)), []).append(node.identity)
    return {identity: group[0] for group in groups.values() if len(group) > 1 for identity in group}
