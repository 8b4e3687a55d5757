"""A model's parameters or FLOPs, as what a budget is for."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from regraft.editing.model_widths import ModelWidths
from regraft.editing.width_costs import WidthCosts
from regraft.errors import EditError
from regraft.graph.flops import flops_of, total_flops
from regraft.graph.shapes import CheckedGraph
from regraft.repair.block_widths import BlockWidth
from regraft.repair.width_errors import Width
from regraft.state.editor_state import EditorState


class ModelSize:
    """Counts parameters or FLOPs as a report does."""

    def __init__(self, state: EditorState, is_flops: bool) -> None:
        self._state, self.is_flops = state, is_flops
        self.noun = "FLOPs" if is_flops else "parameters"

    @cached_property
    def present(self) -> int:
        return self.total(self._state.revision.checked)

    def total(self, checked: CheckedGraph) -> int:
        if not self.is_flops:
            return sum(self.by_layer(checked).values())
        with self._state.context.local():
            return total_flops(checked, self._state.data_shapes(checked))

    def by_layer(self, checked: CheckedGraph) -> dict[int, int]:
        if self.is_flops:
            with self._state.context.local():
                return {key: each or 0 for key, each in flops_of(checked, self._state.data_shapes(checked)).items()}
        weights, found, seen = self._state.revision.weights, dict[int, int](), set[Any]()
        for _, node in checked.graph.layers():
            own = {weights.get(key := (node.identity, name), key): s for name, s in checked.variables_of(node).items()}
            found[node.identity] = sum(spec.params for weight, spec in own.items() if weight not in seen)
            seen |= own.keys()
        return found

    def by_widths(self, widths: ModelWidths, allowed: Mapping[Width, Sequence[int]]) -> WidthCosts:
        """A block's widths are tried one setting at a time, in all blocks at once."""
        revision = self._state.revision
        now, per_unit = self.by_layer(revision.checked), dict[BlockWidth, float]()
        in_blocks = [width for width in allowed if isinstance(width, BlockWidth) and len(allowed[width]) > 1]
        for setting in dict.fromkeys(width.setting for width in in_blocks):
            tried = [width for width in in_blocks if width.setting == setting]
            then = self.by_layer(widths.checked({width: allowed[width][-1] for width in tried}))
            per_unit |= {w: (now[w.identity] - then[w.identity]) / (w.size - allowed[w][-1]) for w in tried}
        return WidthCosts(revision.channel_layout, now, per_unit, widths.backward, self.is_flops)

    def check_can_meet(self, budget: int, narrowest: CheckedGraph, limits: Sequence[str], notes: Sequence[str]) -> None:
        if (least := self.total(narrowest)) > budget:
            within = f", with {' and '.join(limits)}," if limits else ""
            can = f"{'flops' if self.is_flops else 'params'}={math.ceil(1000 * (least + 0.5) / self.present) / 1000:g}"
            rest = [f"The least that can be met is {can}."] * (least < 0.999 * self.present)
            has = f"at its narrowest{within} the model has {least:,} of its {self.present:,} {self.noun}."
            raise EditError(" ".join([has, *rest, *notes]))
