"""Weights that were laid out otherwise by the Keras that stored them."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from regraft.files.read.parts import everything_in

_CONVOLUTIONS = ("Conv1D", "Conv2D", "Conv3D", "Conv2DTranspose", "Conv3DTranspose", "ConvLSTM2D")


def in_new_layout(layer: Any, stored: Mapping[int, Any], backend: str) -> dict[int, Any]:
    """Arrays for a layer's weights, by their ids. They may come from cuDNN, from Theano or from an early release."""
    values = dict(stored)
    for part in everything_in(layer):
        own = [id(weight) for weight in part.weights if id(weight) in values]
        if isinstance(part, keras.layers.LSTM | keras.layers.GRU) and len(own) == 3:
            gates = 4 if isinstance(part, keras.layers.LSTM) else 3
            if [values[key].shape for key in own[1:]] == [(part.units, gates * part.units), (2 * gates * part.units,)]:
                values.update(zip(own, _from_cudnn([values[key] for key in own], gates), strict=True))
        for key in own if type(part).__name__ in _CONVOLUTIONS else ():
            value = values[key]
            if isinstance(part, keras.layers.Conv1D) and value.ndim == 4 and value.shape[1] == 1:
                value = value[:, 0]  # Early releases ran Conv1D as Conv2D.
            # Theano convolved, where the others correlate.
            values[key] = np.flip(value, tuple(range(value.ndim - 2))) if backend == "theano" else value
    return values


def _from_cudnn(values: list[Any], gates: int) -> list[Any]:
    """cuDNN keeps each gate's matrix transposed in a buffer of the same shape, and has a second bias."""

    def turned(matrix: Any) -> Any:
        return np.hstack([block.reshape(block.shape[::-1]).T for block in np.hsplit(matrix, gates)])

    kernel, recurrent, bias = values
    biases = bias.reshape(2, -1)
    return [turned(kernel), turned(recurrent), biases.sum(axis=0) if gates == 4 else biases]
