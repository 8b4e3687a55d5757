"""Activations, and the layers that only scale and shift."""

from typing import Any

import keras
import numpy as np

from regraft.files.export.tfjs.site import Rule, Site, array, settings_of
from regraft.files.export.tfjs.topology import Port

_SAME = ["linear", "relu", "relu6", "elu", "selu", "sigmoid", "tanh", "softmax", "log_softmax", "softplus"]
_SAME += ["softsign", "gelu", "mish"]
_NAMES = {getattr(keras.activations, name): name for name in _SAME} | {keras.activations.silu: "swish"}

HARD_SLOPE = 5 / 6
"""Keras 3 has x / 6 + 0.5 in its hard sigmoid, and TensorFlow.js x / 5 + 0.5. This scales one's x to the other's."""


def name_of(function: Any) -> str | None:
    """What TensorFlow.js calls the same function, if it has it."""
    return next((name for each, name in _NAMES.items() if each is function), None)


def activate(site: Site, function: Any, x: Port) -> Port:
    """As layers of its own."""
    if name := name_of(function):
        return site.add("Activation", x, activation=name)
    if function in (keras.activations.hard_sigmoid, keras.activations.hard_silu):
        gate = site.aid("Activation", site.aid("Rescaling", x, scale=1, offset=3), activation="relu6")
        if function is keras.activations.hard_silu:
            gate = site.aid("Multiply", [x, gate])
        return site.add("Rescaling", gate, scale=1 / 6, offset=0)
    if function is keras.activations.leaky_relu:
        return site.add("LeakyReLU", x, alpha=0.2)
    if (kind := type(function).__name__) in RULES and type(function) is getattr(keras.layers, kind):
        result = RULES[kind](site, function, x)
        assert isinstance(result, Port)
        return result
    site.refuse(f'it has no activation "{getattr(function, "__name__", kind)}".')


def affine(site: Site, x: Port, scale: Any, offset: Any) -> Port:
    """`x * scale + offset`, with numbers, or with one for each channel."""
    scale, offset = np.broadcast_arrays(array(scale), array(offset))
    if scale.ndim > len(site.shape) or site.result != site.shape:
        site.refuse("its constant makes the tensor larger.")
    if (scale == scale.flat[0]).all() and (offset == offset.flat[0]).all():
        return site.add("Rescaling", x, scale=scale.flat[0], offset=offset.flat[0])
    if scale.size != scale.shape[-1]:
        site.refuse("its constant varies along another axis than the last.")
    scale, offset = scale.ravel(), offset.ravel()
    if len(site.shape) == 4:
        weights = {"depthwise_kernel": scale.reshape(1, 1, -1, 1), "bias": offset}
        return site.add("DepthwiseConv2D", x, weights, kernel_size=[1, 1], trainable=False)
    return site.add("Dense", x, {"kernel": np.diag(scale), "bias": offset}, units=scale.size, trainable=False)


def relu(site: Site, layer: Any, x: Port) -> Port:
    slope, most, threshold = float(layer.negative_slope), layer.max_value, float(layer.threshold)
    if not slope and not threshold:
        return site.add("ReLU", x, max_value=most)
    if most is not None or (slope and threshold):
        site.refuse("it has only one of negative_slope, threshold and max_value at a time.")
    return site.add("LeakyReLU", x, alpha=slope) if slope else site.add("ThresholdedReLU", x, theta=threshold)


def elu(site: Site, layer: Any, x: Port) -> Port:
    site.require(layer, alpha=1.0)
    return site.add("Activation", x, activation="elu")


def leaky(site: Site, layer: Any, x: Port) -> Port:
    return site.add("LeakyReLU", x, alpha=layer.negative_slope)


def softmax(site: Site, layer: Any, x: Port, name: str = "softmax") -> Port:
    """Not as its Softmax layer, which takes the last axis only, and whatever mask it last saw."""
    axes, rank = keras.tree.flatten(layer.axis), len(site.shape)
    if len(axes) != 1 or axes[0] is None:
        site.refuse("it works along one axis only.")
    y = site.add("Activation", site.moved(x, rank, axes[0], -1), activation=name)
    return site.moved(y, rank, -1, axes[0])


RULES: dict[str, Rule] = {
    "Activation": lambda site, layer, x: activate(site, layer.activation, x),
    "ReLU": relu,
    "LeakyReLU": leaky,
    "ELU": elu,
    "Softmax": softmax,
    "PReLU": lambda site, layer, x: site.add("PReLU", x, {"alpha": layer.alpha}, **settings_of(layer, "shared_axes")),
}
