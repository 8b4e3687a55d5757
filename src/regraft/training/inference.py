"""Choosing a loss and a metric from an output and its labels, for a model that was not compiled."""

from typing import Any

import keras
import numpy as np

from regraft.data.matching import is_whole, kind_of_loss, shape_of, shapes_fit, values_of
from regraft.errors import EditError
from regraft.graph.shapes import Shape
from regraft.training.heads import PROBABILITIES, UNKNOWN, takes_logits

_ASK = "Choose the loss: editor.compile(loss=…)."


def infer(labels: Any, output: Shape, activation: str) -> tuple[Any, Any]:
    """A loss and a metric. If none fits, those that the labels suggest, so that the refusal can name both shapes."""
    values, shape = values_of(labels), shape_of(labels)
    known = values if values is None or np.isfinite(values).all() else values[np.isfinite(values)]
    whole = known is not None and is_whole(known)
    binary = whole and known is not None and known.min(initial=0) >= 0 and known.max(initial=0) <= 1
    alike = shapes_fit(shape, output) and not (activation == "softmax" and output[-1] == 1)
    logits = activation not in PROBABILITIES
    if whole and activation == UNKNOWN and (binary or not alike):
        raise EditError(f"it cannot be told whether the model gives probabilities or logits. {_ASK}")
    if binary and alike and logits and known is not None and known.size and known.min() == known.max():
        raise EditError(f"the labels at hand are all {known.min():g}, so they may be classes or amounts. {_ASK}")
    if whole and not alike and (len(shape) == 1 or shape[-1] == 1 or shapes_fit(shape, output[:-1])):
        return keras.losses.SparseCategoricalCrossentropy(from_logits=logits), "accuracy"
    one_hot = binary and values is not None and values.ndim > 1 and shape[-1] != 1 and bool(np.all(values.sum(-1) == 1))
    if activation == "softmax" or (one_hot and logits):
        return keras.losses.CategoricalCrossentropy(from_logits=logits), "accuracy"
    if binary or (whole and activation == "sigmoid"):
        accuracy = keras.metrics.BinaryAccuracy("accuracy", threshold=0.0 if logits else 0.5)
        return keras.losses.BinaryCrossentropy(from_logits=logits), accuracy
    return keras.losses.MeanSquaredError(), "mae"


def check_still_fits(labels: Any, loss: Any) -> None:
    """For a later batch of a data set, of which `infer` saw the first."""
    values, kind = values_of(labels), str(kind_of_loss(loss))
    if values is None or "crossentropy" not in kind:
        return
    values = np.nan_to_num(values)
    if kind.startswith("sparse"):
        fits = is_whole(values)
    else:
        fits = values.min(initial=0) >= 0 and values.max(initial=0) <= 1
        fits &= not takes_logits(loss) or (
            is_whole(values) and (kind.startswith("binary") or values.sum(-1).max() <= 1)
        )
    if not fits:
        raise EditError(
            f"the loss was inferred to be {loss.name} from the first batch, and a later one has other labels. {_ASK}"
        )
