"""Convolutions, pooling, padding, cropping and upsampling.

TensorFlow.js has most of these only in two dimensions, and gets several wrong when channels come first. So channels
are always moved last, and a sequence is treated as an image one pixel wide.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from regraft.files.export.tfjs import masking
from regraft.files.export.tfjs.activations import activate, name_of
from regraft.files.export.tfjs.site import Rule, Shape, Site, array, settings_of
from regraft.files.export.tfjs.topology import Port

Simple = Callable[[Site, Any, Port], Port]


def _is_first(layer: Any) -> bool:
    return getattr(layer, "data_format", None) == "channels_first"


def _channels_last(rule: Simple) -> Simple:
    def last(shape: Shape) -> Shape:
        return (shape[0], *shape[2:], shape[1])

    def wrapped(site: Site, layer: Any, x: Port) -> Port:
        if not _is_first(layer):
            return rule(site, layer, x)
        inner = replace(site, shape=last(site.shape), result=last(site.result))
        return site.moved(rule(inner, layer, site.moved(x, len(site.shape), 1, -1)), len(site.result), -1, 1)

    return wrapped


def _as_image(site: Site, x: Port, make: Callable[[Port], Port]) -> Port:
    return site.reshaped(make(site.reshaped(x, [site.shape[1], 1, site.shape[2]])), site.result[1:])


def _convolution(site: Site, layer: Any, x: Port) -> Port:
    # Softmax goes along the last axis, wherever the channels are.
    fused = name_of(layer.activation) if not _is_first(layer) or "softmax" not in str(layer.activation) else None
    y = _channels_last(lambda site, layer, x: _convolved(site, layer, x, fused or "linear"))(site, layer, x)
    return y if fused else activate(site, layer.activation, y)


def _convolved(site: Site, layer: Any, x: Port, activation: str) -> Port:
    kind, rank = type(layer).__name__, len(site.shape) - 2
    kernels, dilation, padding = _kernels(layer), list(layer.dilation_rate), layer.padding
    if "Transpose" in kind:
        site.require(layer, output_padding=None)
    if kind not in ("Conv1D", "Conv2D"):  # The others ignore a dilation, so it goes into the kernel as zeros.
        first = next(iter(kernels))
        kernels[first], dilation = _dilated(kernels[first], dilation), [1] * rank
    size, strides = list(next(iter(kernels.values())).shape[:rank]), list(layer.strides)
    if padding == "causal":
        x, padding = site.padded_in_front(x, dilation[0] * (size[0] - 1), site.shape[2]), "valid"
    widened = rank == 1 and kind != "Conv1D"
    if widened:
        kernels = {name: kernel[:, np.newaxis] for name, kernel in kernels.items()}
        kind, size, strides, dilation = kind.replace("1D", "2D"), [*size, 1], strides * 2, dilation * 2
        strides[1] = 1 if "Transpose" in kind else strides[1]  # Keras wants those of a depthwise kernel equal.
    settings = {"kernel_size": size, "strides": strides, "dilation_rate": dilation, "padding": padding}
    settings |= {key: getattr(layer, key) for key in ("filters", "depth_multiplier", "use_bias") if hasattr(layer, key)}

    def make(x: Port) -> Port:
        return site.add(kind, x, {**kernels, "bias": layer.bias}, activation=activation, **settings)

    return _as_image(site, x, make) if widened else make(x)


def _kernels(layer: Any) -> dict[str, Any]:
    kind = type(layer).__name__
    if "Separable" in kind:
        return {name: array(getattr(layer, name)) for name in ("depthwise_kernel", "pointwise_kernel")}
    if "Depthwise" in kind:
        return {"depthwise_kernel": array(layer.kernel)}
    # There are no groups, so the kernel gets zeros between the channels of different ones.
    kernel, groups = array(layer.kernel), getattr(layer, "groups", 1)
    within = np.kron(
        np.eye(groups, dtype="float32"), np.ones((kernel.shape[-2], kernel.shape[-1] // groups), "float32")
    )
    return {"kernel": np.concatenate([kernel] * groups, axis=-2) * within}


def _dilated(kernel: Any, rates: list[int]) -> Any:
    sizes = [(size - 1) * rate + 1 for size, rate in zip(kernel.shape, rates, strict=False)]
    spread = np.zeros((*sizes, *kernel.shape[-2:]), kernel.dtype)
    spread[tuple(slice(None, None, rate) for rate in rates)] = kernel
    return spread


@_channels_last
def _pooling(site: Site, layer: Any, x: Port) -> Port:
    rank = len(site.shape) - 2
    sizes = {key: np.broadcast_to(getattr(layer, key), rank) for key in ("pool_size", "strides")}
    return site.add(type(layer).__name__, x, padding=layer.padding, **sizes)


@_channels_last
def _global_pooling(site: Site, layer: Any, x: Port) -> Port:
    kind = type(layer).__name__
    if site.masked and kind == "GlobalAveragePooling1D":
        return masking.refuse_mask(site) if _is_first(layer) else masking.mean_of_unmasked(site, x)
    if kind.endswith("3D"):
        kind, x = kind.replace("3D", "1D"), site.reshaped(x, [None, site.shape[-1]])
    y = site.add(kind, x)
    return site.reshaped(y, site.result[1:]) if layer.keepdims else y


def _resizing(key: str, neutral: Any) -> Simple:
    @_channels_last
    def rule(site: Site, layer: Any, x: Port) -> Port:
        kind = type(layer).__name__
        site.require(layer, interpolation="nearest")  # Its bilinear samples at other points than Keras'.
        if kind.endswith("2D"):
            return site.add(kind, x, **settings_of(layer, key))
        return _as_image(site, x, lambda x: site.add(f"{kind[:-2]}2D", x, **{key: [getattr(layer, key), neutral]}))

    return rule


@_channels_last
def _center_crop(site: Site, layer: Any, x: Port) -> Port:
    spare = [(size or 0) - kept for size, kept in zip(site.shape[1:3], (layer.height, layer.width), strict=True)]
    if len(site.shape) != 4 or min(spare) < 0:
        site.refuse("it can only crop images of a fixed, larger size.")
    return site.add("Cropping2D", x, cropping=[[each // 2, each - each // 2] for each in spare])


def _named(pattern: str, rule: Rule, ranks: str = "123") -> dict[str, Rule]:
    return {name: rule for rank in ranks if hasattr(keras.layers, name := pattern.format(f"{rank}D"))}


RULES: dict[str, Rule] = {
    **_named("Conv{}", _convolution),
    **_named("Conv{}Transpose", _convolution),
    **_named("DepthwiseConv{}", _convolution),
    **_named("SeparableConv{}", _convolution),
    **_named("MaxPooling{}", _pooling),
    **_named("AveragePooling{}", _pooling),
    **_named("GlobalMaxPooling{}", _global_pooling),
    **_named("GlobalAveragePooling{}", _global_pooling),
    **_named("ZeroPadding{}", _resizing("padding", [0, 0]), "12"),
    **_named("Cropping{}", _resizing("cropping", [0, 0]), "12"),
    **_named("UpSampling{}", _resizing("size", 1), "12"),
    "CenterCrop": _center_crop,
}
