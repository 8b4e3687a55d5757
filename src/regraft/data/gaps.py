"""Finding NaN and infinity in data. A ReLU may turn NaN into 0, and then no score shows it."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from regraft.data.arrays import is_composite
from regraft.data.matching import values_of
from regraft.data.sources import Arrays, Batch, Source
from regraft.graph.flat import Flat, Wire

_PARTS = ("inputs", "labels", "sample weights")
_ROWS_AT_ONCE = 1024
_FOR_GAPS = ("isnan", "isinf", "isfinite", "nantonum", "where", "masking", "lambda", "discretization")


def gap_in(source: Source, latest: Iterable[Batch] = ()) -> str | None:
    """Where the first is, as in "NaN in row 5 of its inputs". Of a stream, only the `latest` batches are known."""
    if isinstance(source, Arrays):
        return gap_in_batch(source.sample, 0)
    return next(filter(None, (gap_in_batch(batch, None) for batch in latest)), None)


def gap_in_batch(batch: Batch, first_row: int | None) -> str | None:
    """`first_row` is the number that its first row has in all the data, if that is known."""
    for part, name in zip(batch, _PARTS, strict=True):
        for array in keras.tree.flatten(part):
            if (found := _first_gap(array)) is not None:
                (row, *rest), value = found
                where = [] if first_row is None else [f"row {first_row + row}"]
                if len(rest) == 1 and array.shape[1] != 1:
                    columns = getattr(array, "columns", ())
                    where.append(f'column "{columns[rest[0]]}"' if columns else f"column {rest[0]}")
                what = "NaN" if np.isnan(value) else "infinity"
                return f"{what} in {', '.join(where)} of its {name}" if where else f"{what} in its {name}"
    return None


def deals_with_gaps(flat: Flat, wire: Wire) -> bool:
    """Whether an input first meets something that may be there to fill or mask them."""
    pending = [wire]
    while pending:
        for step in flat.users[pending.pop()]:
            if step.node.objects or step.node.class_name.lower() in _FOR_GAPS:
                return True
            if step.node.class_name == "Normalization" or not flat.checked.params_of(step.node):
                pending += step.outputs
    return False


def _first_gap(array: Any) -> tuple[tuple[int, ...], float] | None:
    if array is None or is_composite(array) or not len(getattr(array, "shape", ())):
        return None
    for start in range(0, array.shape[0], _ROWS_AT_ONCE):
        rows = array[start : start + _ROWS_AT_ONCE]
        values = values_of(rows.toarray() if hasattr(rows, "toarray") else rows)
        if values is None or values.dtype.kind != "f":
            return None
        with np.errstate(over="ignore"):  # What is too large for the model's floats is infinite to it.
            is_finite = np.isfinite(values.astype(keras.config.floatx(), copy=False))
        if not is_finite.all():
            row, *rest = place = tuple(map(int, np.argwhere(~is_finite)[0]))
            return (start + row, *rest), values[place]
    return None
