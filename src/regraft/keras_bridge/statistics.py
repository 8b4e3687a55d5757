"""Normalization computes with a copy of its weights, and a traced step holds that copy as a constant."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from regraft.keras_bridge.internals import layers_within


def normalizers(layers: Iterable[Any]) -> list[Any]:
    """Those that keep their statistics in weights."""
    return [each for each in layers if isinstance(each, keras.layers.Normalization) and each.weights]


def refresh_statistics(model: Any, layers: Iterable[Any]) -> None:
    """After the weights of these `normalizers` of the model have been written."""
    if not (stale := [layer for layer in layers if is_stale(layer, layer.adapt_mean, layer.adapt_variance)]):
        return
    for layer in stale:
        layer.finalize_state()
    for part in layers_within(model):
        if isinstance(part, keras.Model):
            # A running `fit` or `predict` goes on calling its function, so each is made anew and not just dropped.
            for kind in ("train", "test", "predict"):
                if getattr(part, f"{kind}_function", None) is not None:
                    getattr(part, f"make_{kind}_function")(force=True)


def is_stale(layer: Any, mean: Any, variance: Any) -> bool:
    """Whether the layer computes with other statistics than these variables hold."""
    for used, held in ((layer.mean, mean), (layer.variance, variance)):
        one, other = (
            keras.ops.convert_to_numpy(keras.ops.cast(each, layer.compute_dtype)) for each in (used, held.value)
        )
        if not np.array_equal(one.ravel().astype("float64"), other.ravel().astype("float64"), equal_nan=True):
            return True
    return False
