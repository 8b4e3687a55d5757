"""Finding NaN and infinity in data, once a loss has shown that there may be some."""

from collections.abc import Iterable

import keras
import numpy as np

from regraft.data.matching import values_of
from regraft.data.sources import Arrays, Batch, Source

_PARTS = ("inputs", "labels", "sample weights")
_ROWS_AT_ONCE = 1024


def gap_in(source: Source, latest: Iterable[Batch] = ()) -> str | None:
    """Where the first is, as in "NaN in row 5 of its inputs". Of a stream, only the `latest` batches are known."""
    whole = isinstance(source, Arrays)
    with np.errstate(over="ignore"):  # What is too large for the model's floats is infinite to it.
        for number, batch in enumerate(source.batches(_ROWS_AT_ONCE, None) if whole else latest):
            for part, name in zip(batch, _PARTS, strict=True):
                for values in map(values_of, keras.tree.flatten(part)):
                    if values is None or not values.ndim or np.isfinite(values).all():
                        continue
                    row, *rest = place = tuple(np.argwhere(~np.isfinite(values))[0])
                    where = [f"row {number * _ROWS_AT_ONCE + row}"] * whole
                    where += [f"column {rest[0]}"] if len(rest) == 1 and values.shape[1] > 1 else []
                    what = "NaN" if np.isnan(values[place]) else "infinity"
                    return f"{what} in {', '.join(where)} of its {name}" if where else f"{what} in its {name}"
    return None
