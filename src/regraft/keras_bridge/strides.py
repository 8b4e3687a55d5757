"""Keeping narrow 1x1 convolutions with a stride away from a fault in oneDNN, which TensorFlow and PyTorch use on CPUs.

With fewer input channels than a vector register holds, the kernel's gradient is written out of bounds. The process
then dies, or learns from wrong gradients: https://github.com/uxlfoundation/oneDNN/issues/6035. That is the shortcut of
any small residual network. Picking the pixels first, and then convolving with no stride, gives the same result.
"""

from functools import partial
from typing import Any

import keras

_SAFE_CHANNELS = 16  # The float32 values in an AVX-512 register.
_KINDS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)


def stride_first(layer: Any) -> None:
    """Changes how this one object computes, if it is at risk. Its class and config stay as they are."""
    if not (isinstance(layer, _KINDS) and layer.built and type(layer).convolution_op is _KINDS[0].convolution_op):
        return
    if max(layer.kernel_size) == 1 < max(layer.strides) and layer.kernel.shape[-2] < _SAFE_CHANNELS:
        layer.convolution_op = partial(_convolve, tuple(layer.strides), layer.data_format)


def _convolve(strides: tuple[int, ...], data_format: str, inputs: Any, kernel: Any) -> Any:
    whole = [slice(None)] * (2 if data_format == "channels_first" else 1)
    picked = inputs[(*whole, *(slice(None, None, stride) for stride in strides))]
    return keras.ops.conv(picked, kernel, data_format=data_format)
