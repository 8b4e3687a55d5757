"""Keeping narrow 1x1 convolutions with a stride away from a fault in oneDNN, which TensorFlow and PyTorch use on CPUs.

With fewer input channels than a vector register holds, the kernel's gradient is written out of bounds. The process
then dies, or learns from wrong gradients: https://github.com/uxlfoundation/oneDNN/issues/6035. That is the shortcut of
any small residual network. Picking the pixels first, and then convolving with no stride, gives the same result. In a
transposed one it is the filters that count, and the pixels are spread out afterwards.
"""

from functools import partial
from typing import Any

from keras import layers, ops

_SAFE_CHANNELS = 16  # The float32 values in an AVX-512 register.
_PLAIN = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_RECURRENT = layers.ConvLSTM2D.__mro__[1]


def separate_strides(layer: Any) -> None:
    """Changes how this one object computes, if it is at risk. Its class and config stay as they are."""
    method: Any
    if isinstance(layer, _PLAIN) and type(layer).convolution_op is _PLAIN[0].convolution_op:
        name, method, weighted = "convolution_op", _convolve, layer
    elif isinstance(layer, _TRANSPOSED) and type(layer).call is _TRANSPOSED[0].call:
        name, method, weighted = "call", _convolve_transposed, layer
    elif isinstance(layer, _RECURRENT):
        name, method, weighted = "input_conv", _convolve_input, layer.cell
    else:
        return
    if weighted.built and max(weighted.kernel_size) == 1 < max(weighted.strides) and name not in vars(weighted):
        kernel = next(each for each in weighted.weights if each.name == "kernel")
        vars(weighted).update({name: partial(method, weighted)} if kernel.shape[-2] < _SAFE_CHANNELS else {})


def restore_strides(layer: Any) -> None:
    """Undoes that, for an object that is never trained. A runtime is quicker with one strided convolution."""
    for name in [name for name, each in vars(layer).items() if is_stride_workaround(each)]:
        del vars(layer)[name]


def is_stride_workaround(attribute: Any) -> bool:
    return isinstance(attribute, partial) and attribute.func in (_convolve, _convolve_transposed, _convolve_input)


def _convolve(layer: Any, inputs: Any, kernel: Any) -> Any:
    whole = [slice(None)] * (2 if layer.data_format == "channels_first" else 1)
    picked = inputs[(*whole, *(slice(None, None, stride) for stride in layer.strides))]
    return ops.conv(picked, kernel, data_format=layer.data_format)


def _convolve_input(cell: Any, x: Any, w: Any, b: Any = None, padding: str = "valid") -> Any:
    return _with_bias(cell, _convolve(cell, x, w), b)


def _convolve_transposed(layer: Any, inputs: Any) -> Any:
    outputs = ops.conv(inputs, ops.swapaxes(layer.kernel, -1, -2), data_format=layer.data_format)
    first = 2 if layer.data_format == "channels_first" else 1
    # How many positions follow the last pixel: the length that Keras gives for an input of one pixel, less that one.
    one = [1 if first <= axis < first + layer.rank else size for axis, size in enumerate(inputs.shape)]
    lengths = layer.compute_output_shape(one)[first : first + layer.rank]
    for axis, (stride, length) in enumerate(zip(layer.strides, lengths, strict=True), first):
        shape = list(ops.shape(outputs))
        spread = ops.stack([outputs, *[ops.zeros_like(outputs)] * (stride - 1)], axis + 1)
        outputs = ops.reshape(spread, [*shape[:axis], shape[axis] * stride, *shape[axis + 1 :]])
        outputs = outputs[(*[slice(None)] * axis, slice((length - stride) or None))]
    return layer.activation(_with_bias(layer, outputs, layer.bias if layer.use_bias else None))


def _with_bias(layer: Any, outputs: Any, bias: Any | None) -> Any:
    if bias is None:
        return outputs
    return outputs + ops.reshape(bias, (-1, *[1] * layer.rank) if layer.data_format == "channels_first" else (-1,))
