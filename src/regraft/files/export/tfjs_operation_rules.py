"""For those of `keras.ops` that layers can do, the layers of TensorFlow.js that compute the same."""

import math
from typing import Any

import keras
import numpy as np

from regraft.files.export import tfjs_layer_rules
from regraft.files.export.tfjs_layer_rules import activate, affine, same, subtract
from regraft.files.export.tfjs_model import CallTranslation, TfjsRule, TfjsTensor, float_array

_ACTIVATIONS = {"Relu": "relu", "Relu6": "relu6", "Sigmoid": "sigmoid", "Tanh": "tanh", "Softplus": "softplus"}
_ACTIVATIONS |= {"Softsign": "softsign", "Silu": "silu", "Selu": "selu", "Mish": "mish"}
_ACTIVATIONS |= {"HardSigmoid": "hard_sigmoid", "HardSilu": "hard_silu"}


def _activation(site: CallTranslation, operation: Any, x: TfjsTensor) -> TfjsTensor:
    return activate(site, getattr(keras.activations, _ACTIVATIONS[type(operation).__name__]), x)


def _gelu(site: CallTranslation, operation: Any, x: TfjsTensor) -> TfjsTensor:
    if operation.approximate:
        site.refuse("it has only the exact GELU.", 'Use Activation("gelu") in its place.')
    return activate(site, keras.activations.gelu, x)


def _arithmetic(site: CallTranslation, operation: Any, left: Any, right: Any) -> TfjsTensor:
    kind, is_left = type(operation).__name__, isinstance(left, TfjsTensor)
    if is_left and isinstance(right, TfjsTensor):
        if kind == "Subtract":
            return subtract(site, left, right)
        if "Divide" in kind:
            site.refuse("it cannot divide by a tensor.")
        return site.add(kind, [left, right])
    x, constant = (left, _constant(right)) if is_left else (right, _constant(left))
    match kind:
        case "Add":
            return affine(site, x, 1.0, constant)
        case "Subtract":
            return affine(site, x, 1.0, -constant) if is_left else affine(site, x, -1.0, constant)
        case "Multiply":
            return affine(site, x, constant, 0.0)
        case "Divide" | "TrueDivide" if is_left:
            return affine(site, x, 1 / constant, 0.0)
    site.refuse("it cannot do that with a constant.")


def _constant(value: Any) -> Any:
    return float_array(value) if keras.ops.is_tensor(value) else np.asarray(value, "float32")


def _concatenate(site: CallTranslation, operation: Any, inputs: list[Any]) -> TfjsTensor:
    if operation.axis % len(site.shape) == 0 or not all(isinstance(each, TfjsTensor) for each in inputs):
        site.refuse("it joins neither constants nor batches.")
    return site.add("Concatenate", inputs, axis=operation.axis)


def _reshape(site: CallTranslation, operation: Any, x: TfjsTensor) -> TfjsTensor:
    """Also for adding and dropping axes of size 1."""
    before, after = site.shape[1:], site.result[1:]
    if type(operation).__name__ == "Reshape":
        keeps_batch = None not in before + after and math.prod(filter(None, before)) == math.prod(filter(None, after))
    else:
        rank = max(len(site.shape), len(site.result))
        keeps_batch = all(axis is not None and axis % rank for axis in keras.tree.flatten(operation.axis))
    if not keeps_batch or not after:
        site.refuse("it must leave the batch as it is, and at least one axis beside it.")
    return site.reshaped(x, after)


def _transpose(site: CallTranslation, operation: Any, x: TfjsTensor) -> TfjsTensor:
    axes = [axis % len(site.shape) for axis in operation.axes or [-1]]
    if axes[0] != 0:
        site.refuse("it works across the batch.")
    return site.add("Permute", x, dims=axes[1:])


def _reduction(site: CallTranslation, operation: Any, x: TfjsTensor) -> TfjsTensor:
    kind, rank = type(operation).__name__, len(site.shape)
    axes = sorted((axis or 0) % rank for axis in keras.tree.flatten(operation.axis))
    kept = [axis for axis in range(1, rank) if axis not in axes]
    width, count = (math.prod(site.shape[axis] or 0 for axis in each) for each in (kept, axes))
    if 0 in axes or len(site.result) < 2 or getattr(operation, "initial", None) is not None:
        site.refuse("it must leave the batch as it is, and at least one axis beside it.")
    if not width or (kind == "Sum" and not count):
        site.refuse("it needs to know the sizes.", "Give the input a fixed shape.")
    if axes + kept != list(range(1, rank)):
        x = site.aid("Permute", x, dims=axes + kept)
    y = site.add("GlobalMaxPooling1D" if kind == "Max" else "GlobalAveragePooling1D", site.reshaped(x, [None, width]))
    y = site.aid("Rescaling", y, scale=count, offset=0) if kind == "Sum" else y
    return y if len(site.result) == 2 else site.reshaped(y, site.result[1:])


def _index(site: CallTranslation, _operation: Any, x: TfjsTensor, key: Any) -> TfjsTensor:
    """Each axis is cropped in turn, as the width of an image."""
    keys = list(key) if isinstance(key, list | tuple) else [key]
    if not all(isinstance(each, int | slice | None) or each is Ellipsis for each in keys):
        site.refuse("it indexes with numbers and slices only.")
    keys = [each for each in keys if each is not None]
    if Ellipsis in keys:
        at = keys.index(Ellipsis)
        keys[at : at + 1] = [slice(None)] * (len(site.shape) - len(keys) + 1)
    if keys[:1] != [slice(None)] or site.result[0] != site.shape[0] or len(site.result) < 2:
        site.refuse("it must leave the batch as it is, and at least one axis beside it.")
    if None in site.shape[1:]:
        site.refuse("it needs to know the sizes.", "Give the input a fixed shape.")
    sizes = [size or 0 for size in site.shape[1:]]
    for axis, each in enumerate(keys[1:]):
        span = range(sizes[axis])[each if isinstance(each, slice) else slice(each, each + 1 or None)]
        if span.step != 1:
            site.refuse("it cannot slice in steps.")
        if len(span) < sizes[axis]:
            x = site.reshaped(x, [math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])])
            x = site.aid("Cropping2D", x, cropping=[[0, 0], [span.start, sizes[axis] - span.stop]])
            sizes[axis] = len(span)
    return site.add("Reshape", x, target_shape=site.result[1:])


OPERATION_RULES: dict[str, TfjsRule] = {
    **dict.fromkeys(_ACTIVATIONS, _activation),
    **dict.fromkeys(("Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Maximum", "Minimum"), _arithmetic),
    **dict.fromkeys(("Reshape", "ExpandDims", "Squeeze"), _reshape),
    **dict.fromkeys(("Mean", "Sum", "Max"), _reduction),
    "ReLU": tfjs_layer_rules.relu,
    "LeakyRelu": tfjs_layer_rules.leaky,
    "Elu": tfjs_layer_rules.elu,
    "Gelu": _gelu,
    "Softmax": tfjs_layer_rules.softmax,
    "LogSoftmax": lambda site, operation, x: tfjs_layer_rules.softmax(site, operation, x, "log_softmax"),
    "Negative": lambda site, _, x: affine(site, x, -1.0, 0.0),
    "Square": lambda site, _, x: site.add("Multiply", [x, x]),
    "Cast": same,
    "Concatenate": _concatenate,
    "Transpose": _transpose,
    "GetItem": _index,
}
