"""How much each of a layer's units matters to the layers that read them."""

from functools import partial
from typing import Any

import numpy as np

from regraft.channels.axes import Units
from regraft.model.forward_passes import LayerRunner, on_host
from regraft.repair import importance
from regraft.repair.carrying import as_floats
from regraft.repair.least_squares import RefitBudget
from regraft.repair.refit import RefitSample
from regraft.weights.revision import Revision

_ROWS = 256


def unit_importance(revision: Revision, identity: int, sample: RefitSample | None) -> Any | None:
    """A share for each unit of the layer's first width, in the order in which a narrowing keeps them.

    With a sample, that is what the unit adds to those before it. Without, it is the size of its weights. None if a
    narrowing has no choice, as for an output's units.
    """
    layout, flat = revision.channel_layout, revision.flat
    if identity not in flat.calls:
        return None
    widths = (layout.ties.resolve(each.layout) for each in layout.layer(identity).settings.values() if each.chosen)
    if not isinstance(units := next(widths, None), Units) or units in layout.ordered:
        return None
    readers, variables = importance.readers_of(layout, units), revision.variables()
    budget = RefitBudget(layout, sample.batch_size, sample.open_size(flat)) if sample else None
    if sample and budget and readers and budget.can_choose(units.size, units.size):
        wires = {reader.projection.wire for reader in readers}
        steps, runner = flat.leading_to(wires, flat.inputs), LayerRunner(flat, sample.layers, variables, {})
        rows = budget.rows(sum(budget.cost(layout, step) for step in steps), [flat.spec_of(w).shape for w in wires])
        arrays = sample.inputs(flat.spec_of(flat.inputs[0]).shape[0] or min(rows, _ROWS))
        seen = {wire: on_host(x) for wire, x in runner.run(steps, runner.input_tensors(arrays), wires).items()}
        moments = list(importance.reader_moments(layout, units, variables.__getitem__, readers, seen))
        shares = np.maximum(importance.recovery_order(moments, units.size)[1], 0)
    else:
        shares = -np.sort(-importance.magnitudes(layout, units, partial(as_floats, revision)))
    return shares / (shares.sum() or 1)
