"""For those of `keras.ops` that layers can do, the layers of TensorFlow.js that compute the same."""

import math
from typing import Any

import keras
import numpy as np

from regraft.files.export.tfjs_layer_rules import activate, affine, elu, leaky, relu, same, softmax, subtract
from regraft.files.export.tfjs_model import CallTranslation, TfjsRule, TfjsTensor, float_array

_ACTIVATIONS = {"Relu": "relu", "Relu6": "relu6", "Sigmoid": "sigmoid", "Tanh": "tanh", "Softplus": "softplus"}
_ACTIVATIONS |= {"Softsign": "softsign", "Silu": "silu", "Selu": "selu", "Mish": "mish"}
_ACTIVATIONS |= {"HardSigmoid": "hard_sigmoid", "HardSilu": "hard_silu"}


def _activation(call: CallTranslation, operation: Any, x: TfjsTensor) -> TfjsTensor:
    return activate(call, getattr(keras.activations, _ACTIVATIONS[type(operation).__name__]), x)


def _gelu(call: CallTranslation, operation: Any, x: TfjsTensor) -> TfjsTensor:
    if operation.approximate:
        call.refuse("it has only the exact GELU.", 'Use Activation("gelu") in its place.')
    return activate(call, keras.activations.gelu, x)


def _arithmetic(call: CallTranslation, operation: Any, left: Any, right: Any) -> TfjsTensor:
    kind, is_left = type(operation).__name__, isinstance(left, TfjsTensor)
    if is_left and isinstance(right, TfjsTensor):
        if kind == "Subtract":
            return subtract(call, left, right)
        if "Divide" in kind:
            call.refuse("it cannot divide by a tensor.")
        return call.add(kind, [left, right])
    x, constant = (left, _constant(right)) if is_left else (right, _constant(left))
    match kind:
        case "Add":
            return affine(call, x, 1.0, constant)
        case "Subtract":
            return affine(call, x, 1.0, -constant) if is_left else affine(call, x, -1.0, constant)
        case "Multiply":
            return affine(call, x, constant, 0.0)
        case "Divide" | "TrueDivide" if is_left:
            return affine(call, x, 1 / constant, 0.0)
    call.refuse("it cannot do that with a constant.")


def _constant(value: Any) -> Any:
    return float_array(value) if keras.ops.is_tensor(value) else np.asarray(value, "float32")


def _concatenate(call: CallTranslation, operation: Any, inputs: list[Any]) -> TfjsTensor:
    if operation.axis % len(call.shape) == 0 or not all(isinstance(each, TfjsTensor) for each in inputs):
        call.refuse("it joins neither constants nor batches.")
    return call.add("Concatenate", inputs, axis=operation.axis)


def _reshape(call: CallTranslation, operation: Any, x: TfjsTensor) -> TfjsTensor:
    """Also for adding and dropping axes of size 1."""
    before, after = call.shape[1:], call.result[1:]
    if type(operation).__name__ == "Reshape":
        keeps_batch = None not in before + after and math.prod(filter(None, before)) == math.prod(filter(None, after))
    else:
        rank = max(len(call.shape), len(call.result))
        keeps_batch = all(axis is not None and axis % rank for axis in keras.tree.flatten(operation.axis))
    if not keeps_batch or not after:
        call.refuse("it must leave the batch as it is, and at least one axis beside it.")
    return call.reshaped(x, after)


def _transpose(call: CallTranslation, operation: Any, x: TfjsTensor) -> TfjsTensor:
    axes = [axis % len(call.shape) for axis in operation.axes or [-1]]
    if axes[0] != 0:
        call.refuse("it works across the batch.")
    return call.add("Permute", x, dims=axes[1:])


def _reduction(call: CallTranslation, operation: Any, x: TfjsTensor) -> TfjsTensor:
    kind, rank = type(operation).__name__, len(call.shape)
    axes = sorted((axis or 0) % rank for axis in keras.tree.flatten(operation.axis))
    kept = [axis for axis in range(1, rank) if axis not in axes]
    width, count = (math.prod(call.shape[axis] or 0 for axis in each) for each in (kept, axes))
    if 0 in axes or len(call.result) < 2 or getattr(operation, "initial", None) is not None:
        call.refuse("it must leave the batch as it is, and at least one axis beside it.")
    if not width or (kind == "Sum" and not count):
        call.refuse("it needs to know the sizes.", "Give the input a fixed shape.")
    if axes + kept != list(range(1, rank)):
        x = call.extra("Permute", x, dims=axes + kept)
    y = call.add("GlobalMaxPooling1D" if kind == "Max" else "GlobalAveragePooling1D", call.reshaped(x, [None, width]))
    y = call.extra("Rescaling", y, scale=count, offset=0) if kind == "Sum" else y
    return y if len(call.result) == 2 else call.reshaped(y, call.result[1:])


def _index(call: CallTranslation, _operation: Any, x: TfjsTensor, key: Any) -> TfjsTensor:
    """Each axis is cropped in turn, as the width of an image."""
    keys = list(key) if isinstance(key, list | tuple) else [key]
    if not all(isinstance(each, int | slice | None) or each is Ellipsis for each in keys):
        call.refuse("it indexes with numbers and slices only.")
    keys = [each for each in keys if each is not None]
    if Ellipsis in keys:
        at = keys.index(Ellipsis)
        keys[at : at + 1] = [slice(None)] * (len(call.shape) - len(keys) + 1)
    if keys[:1] != [slice(None)] or call.result[0] != call.shape[0] or len(call.result) < 2:
        call.refuse("it must leave the batch as it is, and at least one axis beside it.")
    if None in call.shape[1:]:
        call.refuse("it needs to know the sizes.", "Give the input a fixed shape.")
    sizes = [size or 0 for size in call.shape[1:]]
    for axis, each in enumerate(keys[1:]):
        span = range(sizes[axis])[each if isinstance(each, slice) else slice(each, each + 1 or None)]
        if span.step != 1:
            call.refuse("it cannot slice in steps.")
        if len(span) < sizes[axis]:
            x = call.reshaped(x, [math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])])
            x = call.extra("Cropping2D", x, cropping=[[0, 0], [span.start, sizes[axis] - span.stop]])
            sizes[axis] = len(span)
    return call.add("Reshape", x, target_shape=call.result[1:])


OPERATION_RULES: dict[str, TfjsRule] = {
    **dict.fromkeys(_ACTIVATIONS, _activation),
    **dict.fromkeys(("Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Maximum", "Minimum"), _arithmetic),
    **dict.fromkeys(("Reshape", "ExpandDims", "Squeeze"), _reshape),
    **dict.fromkeys(("Mean", "Sum", "Max"), _reduction),
    "ReLU": relu,
    "LeakyRelu": leaky,
    "Elu": elu,
    "Gelu": _gelu,
    "Softmax": softmax,
    "LogSoftmax": lambda call, operation, x: softmax(call, operation, x, "log_softmax"),
    "Negative": lambda call, _, x: affine(call, x, -1.0, 0.0),
    "Square": lambda call, _, x: call.add("Multiply", [x, x]),
    "Cast": same,
    "Concatenate": _concatenate,
    "Transpose": _transpose,
    "GetItem": _index,
}
