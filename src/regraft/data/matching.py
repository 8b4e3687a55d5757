"""Whether arrays fit a model's inputs, and labels its outputs."""

from typing import Any

import keras
import numpy as np

from regraft.graph.shapes import Shape, sizes_agree

_SPARSE = "sparsecategoricalcrossentropy"
_LABELS_LIKE_OUTPUT = {
    *("meansquarederror", "meanabsoluteerror", "meanabsolutepercentageerror", "meansquaredlogarithmicerror"),
    *("mse", "mae", "mape", "msle", "huber", "logcosh", "poisson", "cosinesimilarity", "kldivergence", "kld"),
    *("binarycrossentropy", "binaryfocalcrossentropy", "categoricalcrossentropy", "categoricalfocalcrossentropy"),
    *("bce", "cce", "hinge", "squaredhinge", "categoricalhinge"),
}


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


def labels_need(labels: Any, output: Shape, loss: Any) -> str | None:
    """What the labels need of an output, if this one will not do. Only Keras' own losses are judged."""
    kind, shape = _kind_of(loss), shape_of(labels)
    if kind in (_SPARSE, *_LABELS_LIKE_OUTPUT) and is_text(labels):
        return "the labels are text, and they must be numbers."
    if kind == _SPARSE:
        settings = loss.get_config() if isinstance(loss, keras.Loss) else {}
        if settings.get("axis", -1) != -1:
            return None
        classes = None
        if (values := values_of(labels)) is not None:
            values = values[np.isfinite(values) & (values != settings.get("ignore_class"))]
            if values.size and values.min() < 0:
                return f"class numbers go from 0 up, and the labels have {values.min()}."
            classes = int(values.max(initial=0)) + 1
        rows = shape[:-1] if len(shape) > 1 and shape[-1] == 1 else shape
        if len(output) < 2 or not shapes_fit(shape, output[:-1]) or (output[-1] or np.inf) < (classes or 0):
            one_hot = " For one-hot labels, use categorical_crossentropy." if shape[1:] == output[1:] != () else ""
            return f"the labels, of shape {shape}, need {(*rows, classes)}.{one_hot}"
    elif kind in _LABELS_LIKE_OUTPUT and not shapes_fit(shape, output):
        numbered = kind.startswith("categorical") and shapes_fit(shape, output[:-1])
        return (
            f"the labels need {shape}.{' For class numbers, use sparse_categorical_crossentropy.' if numbered else ''}"
        )
    return None


def values_of(labels: Any) -> Any | None:
    """The labels as a NumPy array of numbers, if they can be."""
    try:
        values = labels if isinstance(labels, np.ndarray) else np.asarray(labels)
    except (TypeError, ValueError):
        return None
    return values if values.dtype.kind in "biuf" and not np.isnan(values).all() else None


def _kind_of(loss: Any) -> str | None:
    if not isinstance(loss, str):
        named: Any = type(loss) if isinstance(loss, keras.Loss) else loss
        if not str(getattr(named, "__module__", "")).startswith("keras."):
            return None
        loss = named.__name__
    return str(loss).replace("_", "").lower()
