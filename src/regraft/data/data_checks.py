"""Whether arrays fit a model's inputs and labels its outputs, where they hold NaN, and why a model fails on them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from regraft.data.sources import Arrays, Batch, Source, is_composite
from regraft.errors import EditError, cause_of
from regraft.graph.flat_graph import FlatGraph, Wire
from regraft.graph.shapes import Shape, TensorSpec, sizes_agree
from regraft.model.internals import function_arguments
from regraft.model.out_of_memory import out_of_memory_in

_SPARSE = "sparsecategoricalcrossentropy"
_BINARY = ("binarycrossentropy", "binaryfocalcrossentropy", "bce")
_LABELS_LIKE_OUTPUT = {
    *_BINARY,
    *("meansquarederror", "meanabsoluteerror", "meanabsolutepercentageerror", "meansquaredlogarithmicerror"),
    *("mse", "mae", "mape", "msle", "huber", "logcosh", "poisson", "cosinesimilarity", "kldivergence", "kld"),
    *("categoricalcrossentropy", "categoricalfocalcrossentropy", "cce", "hinge", "squaredhinge", "categoricalhinge"),
}
_MOST_JUDGED = 2**16
"""Labels are judged at each edit, and those of an autoencoder are as large as its inputs."""
_PARTS = ("inputs", "labels", "sample weights")
_ROWS_AT_ONCE = 1024
_HANDLE_NAN = ("isnan", "isinf", "isfinite", "nantonum", "where", "masking", "lambda", "discretization")


def shape_of(array: Any) -> Shape:
    return (None, *tuple(array.shape)[1:])


def is_text(array: Any) -> bool:
    dtype = getattr(array, "dtype", None)
    return getattr(dtype, "kind", "") in ("O", "S", "U") or getattr(dtype, "name", "") == "string"


def shapes_fit(one: Shape, other: Shape) -> bool:
    """Equal apart from the batch axis, unknown sizes, and a last axis of 1, which Keras adds or drops as needed."""
    short, long = sorted((one, other), key=len)
    if len(long) == len(short) + 1 and long[-1] == 1:
        long = long[:-1]
    return len(short) == len(long) and sizes_agree(short[1:], long[1:])


def input_needs(array: Any, spec: TensorSpec) -> str | None:
    """What an input takes, if this array will not do."""
    if array is not None and not shapes_fit(shape_of(array), spec.shape):
        shape, remedy = tuple(array.shape), ""
        if sizes_agree(shape, spec.shape[1:]):
            remedy = " If that is one row, add an axis for the rows: x[None], or dataset.batch(32)."
        elif len(shape) > 2 and sizes_agree(shape[1:], spec.shape[1:-1]):
            remedy = f" It has no axis for the {spec.shape[-1] or 'last'} channels."
        return f"takes shape {spec.shape}, but the data has {shape}.{remedy}"
    if is_text(array) and spec.dtype != "string":
        return "takes numbers, but the data is text."
    if spec.dtype == "string" and array is not None and not is_text(array):
        return "takes text, but the data is numbers."
    return None


def labels_need(labels: Any, output: Shape, loss: Any) -> str | None:
    """What the labels need of an output, if this one will not do. Only Keras' own losses are judged."""
    kind, shape = kind_of_loss(loss), shape_of(labels)
    if kind in (_SPARSE, *_LABELS_LIKE_OUTPUT) and is_text(labels):
        return "the labels are text, and they must be numbers. np.unique(y, return_inverse=True) numbers them."
    if kind == _SPARSE:
        settings = function_arguments(loss) or {}  # Before Keras 3.16, the config has no axis.
        return (
            _class_numbers_need(labels, output, settings.get("ignore_class"))
            if settings.get("axis", -1) == -1
            else None
        )
    if kind in _LABELS_LIKE_OUTPUT and not shapes_fit(shape, output):
        numbered = kind.startswith("categorical") and shapes_fit(shape, output[:-1])
        return (
            f"the labels need {shape}.{' For class numbers, use sparse_categorical_crossentropy.' if numbered else ''}"
        )
    if kind in _BINARY and (values := values_of(labels)) is not None and values.size:
        values = values.flat[:_MOST_JUDGED]
        if is_whole(values := values[np.isfinite(values)]) and (values.min(initial=0) < 0 or values.max(initial=0) > 1):
            return f"binary cross-entropy takes labels from 0 to 1, and these go {_span_of(values)}."
    return None


def _class_numbers_need(labels: Any, output: Shape, ignored: int | None) -> str | None:
    shape, classes, remedy = shape_of(labels), None, ""
    if (values := values_of(labels)) is not None and shapes_fit(shape, output[:-1]):
        if not (finite := np.isfinite(values)).all():
            place = tuple(np.argwhere(~finite)[0])
            return f"the label in row {place[0]} is {values[place]}, which is no class. Drop such rows."
        values = values[values != ignored]
        if not is_whole(values):
            return f"class numbers are whole, and the labels have {values[values != np.round(values)][0]:g}."
        if values.min(initial=0) < 0:
            return f"class numbers go from 0 up, and the labels have {values.min():g}."
        classes = int(values.max(initial=0)) + 1
        remedy = f" They go {_span_of(values)}, and class numbers start at 0." if values.size and values.min() else ""
    elif values is not None:
        classes = highest_of(values) + 1
        remedy = " For one-hot labels, use categorical_crossentropy." if shape[1:] == output[1:] != () else ""
    if len(output) < 2 or not shapes_fit(shape, output[:-1]) or (output[-1] or np.inf) < (classes or 0):
        rows = shape[:-1] if len(shape) > 1 and shape[-1] == 1 else shape
        return f"the labels, of shape {shape}, need {(*rows, classes)}.{remedy}"
    return None


def values_of(labels: Any) -> Any | None:
    """The labels as a NumPy array of numbers, if they can be."""
    try:
        values = labels if isinstance(labels, np.ndarray) else np.asarray(labels)
    except (TypeError, ValueError):
        return None
    return values if values.dtype.kind in "biuf" else None


def highest_of(values: Any) -> int:
    return int(values.max(initial=0, where=np.isfinite(values)))


def is_whole(values: Any) -> bool:
    return values.dtype.kind != "f" or bool(np.all(values == np.round(values)))


def _span_of(values: Any) -> str:
    return f"from {int(values.min())} to {int(values.max())}"


def kind_of_loss(loss: Any) -> str | None:
    """The name of one of Keras' own, however it is given, in lower case and with no underscores."""
    if not isinstance(loss, str):
        named: Any = type(loss) if isinstance(loss, keras.Loss) else loss
        if not str(getattr(named, "__module__", "")).startswith("keras."):
            return None
        loss = getattr(named, "__name__", "")
    return str(loss).replace("_", "").lower()


def non_finite_in(source: Source, latest: Iterable[Batch] = ()) -> str | None:
    """Where the first NaN or infinity is, as in "NaN in row 5 of its inputs".

    A ReLU may turn NaN into 0, and then no score shows it. Of a stream, only the `latest` batches are known.
    """
    if isinstance(source, Arrays):
        return non_finite_in_batch(source.sample, 0)
    return next(filter(None, (non_finite_in_batch(batch, None) for batch in latest)), None)


def non_finite_in_batch(batch: Batch, first_row: int | None) -> str | None:
    """`first_row` is the number that its first row has in all the data, if that is known."""
    for part, name in zip(batch, _PARTS, strict=True):
        for array in keras.tree.flatten(part):
            if (found := _first_non_finite(array)) is not None:
                (row, *rest), value = found
                where = [] if first_row is None else [f"row {first_row + row}"]
                if len(rest) == 1 and array.shape[1] != 1:
                    columns = getattr(array, "columns", ())
                    where.append(f'column "{columns[rest[0]]}"' if columns else f"column {rest[0]}")
                what = "NaN" if np.isnan(value) else "infinity"
                return f"{what} in {', '.join(where)} of its {name}" if where else f"{what} in its {name}"
    return None


def handles_nan(flat: FlatGraph, wire: Wire) -> bool:
    """Whether an input first meets something that may be there to fill or mask NaN."""
    pending = [wire]
    while pending:
        for step in flat.users[pending.pop()]:
            if step.node.objects or step.node.class_name.lower() in _HANDLE_NAN:
                return True
            if step.node.class_name == "Normalization" or not flat.checked.params_of(step.node):
                pending += step.outputs
    return False


def _first_non_finite(array: Any) -> tuple[tuple[int, ...], float] | None:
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


@contextmanager
def running_on_data() -> Iterator[None]:
    """Each backend has errors of its own for a value that a layer cannot take, and the user's layers raise anything."""
    try:
        yield
    except Exception as error:
        if isinstance(error, EditError) or out_of_memory_in(error):
            raise
        kinds = re.findall(r"Exception encountered when calling (\w+)\.call", str(error))
        where = f", in a {kinds[-1]}" if kinds else ""
        raise EditError(f"the model fails on this data{where}. {cause_of(error)}") from error
