"""The edit that `shrink` and `scale` come to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from regraft.channels.axes import Units
from regraft.channels.tied_widths import Values, with_values
from regraft.graph.edits import Update
from regraft.graph.structure import Graph


@dataclass(frozen=True, eq=False)
class Resize:
    """New values for many widths at once.

    Attributes:
        method: The editor's method that was called, with `positional` and `arguments`, which the script repeats.
        values: The settings of layers with a rule, tied ones included.
        in_blocks: Those of other layers.
        rankings: As in `RefitSample`.
    """

    action: str
    method: str
    positional: tuple[Any, ...]
    arguments: Mapping[str, Any]
    values: Values = field(default_factory=dict)
    in_blocks: Sequence[Update] = ()
    rankings: Mapping[Units, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()

    def apply(self, graph: Graph) -> Graph:
        graph = with_values(graph, self.values)
        for update in self.in_blocks:
            graph = update.apply(graph)
        return graph
