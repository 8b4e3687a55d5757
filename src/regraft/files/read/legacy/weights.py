"""Weights that meant something else to the Keras that stored them."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from regraft.files.read.legacy.layers import HARD_SIGMOID_SCALE
from regraft.files.read.parts import everything_in

Scaling = tuple[Any, Any]
"""A variable, and the factors along its last axis."""

# Whether each block of a recurrent layer's weights feeds a gate.
_GATES = {"LSTMCell": (True, True, False, True), "GRUCell": (True, True, False), "SimpleRNNCell": (False,)}
_CONVOLUTIONS = ("Conv1D", "Conv2D", "Conv3D", "Conv2DTranspose", "Conv3DTranspose", "ConvLSTM2D")


def hard_sigmoid_scalings(layer: Any) -> Iterator[Scaling]:
    """What makes the `hard_sigmoid` of Keras 3 in a layer give what that of Keras 2 gave."""
    for part in everything_in(layer):
        kind = type(part).__name__
        gates = _GATES.get("LSTMCell" if kind.startswith("ConvLSTM") and kind.endswith("Cell") else kind, (False,))
        if hasattr(part, "cell") or not type(part).__module__.startswith("keras."):
            continue
        used = [getattr(part, "recurrent_activation" if gate else "activation", None) for gate in gates]
        blocks = [HARD_SIGMOID_SCALE if each is keras.activations.hard_sigmoid else 1.0 for each in used]
        for variable in part.weights if max(blocks) > 1 else ():
            if not (kind.startswith("Separable") and variable.name == "depthwise_kernel"):
                yield variable, np.repeat(blocks, variable.shape[-1] // len(blocks))


def in_new_layout(layer: Any, values: list[Any], backend: str) -> list[Any]:
    """One layer's arrays, which may come from cuDNN or Theano."""
    inner = getattr(layer, "forward_layer", None) or getattr(layer, "layer", layer)
    if isinstance(inner, keras.layers.LSTM | keras.layers.GRU) and len(values) % 3 == 0:
        gates = 4 if isinstance(inner, keras.layers.LSTM) else 3
        if all(bias.shape == (2 * gates * inner.units,) for bias in values[2::3]):
            return [each for at in range(0, len(values), 3) for each in _from_cudnn(values[at : at + 3], gates)]
    if backend == "theano" and type(inner).__name__ in _CONVOLUTIONS:  # It convolved, where the others correlate.
        return [np.flip(each, tuple(range(each.ndim - 2))) if each.ndim > 2 else each for each in values]
    return values


def _from_cudnn(values: list[Any], gates: int) -> list[Any]:
    """cuDNN keeps each gate's matrix transposed in a buffer of the same shape, and has a second bias."""

    def turned(matrix: Any) -> Any:
        return np.hstack([block.reshape(block.shape[::-1]).T for block in np.hsplit(matrix, gates)])

    kernel, recurrent, bias = values
    biases = bias.reshape(2, -1)
    return [turned(kernel), turned(recurrent), biases.sum(axis=0) if gates == 4 else biases]
