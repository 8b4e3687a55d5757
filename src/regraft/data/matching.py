"""Whether arrays fit a model's inputs, and labels its outputs."""

from typing import Any

import keras
import numpy as np

from regraft.graph.shapes import Shape, TensorSpec, sizes_agree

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
        settings = loss.get_config() if isinstance(loss, keras.Loss) else {}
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
