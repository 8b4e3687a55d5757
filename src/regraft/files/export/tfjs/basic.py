"""Dense, normalising, reshaping, merging and regularising layers."""

from typing import Any

import keras
import numpy as np

from regraft.files.export.tfjs.activations import activate, affine, name_of
from regraft.files.export.tfjs.site import Rule, Site, array, settings_of
from regraft.files.export.tfjs.topology import Port

# They change nothing when a model predicts, and TensorFlow.js lacks them.
_IDLE = ["Identity", "ActivityRegularization", "RandomFlip", "RandomRotation", "RandomZoom", "RandomTranslation"]
_IDLE += ["RandomContrast", "RandomBrightness"]
_MERGES = ("Add", "Multiply", "Average", "Maximum", "Minimum")


def same(site: Site, _layer: Any, x: Port) -> Port:
    return site.add("Activation", x, activation="linear")


def subtract(site: Site, left: Port, right: Port) -> Port:
    return site.add("Add", [left, site.aid("Rescaling", right, scale=-1, offset=0)])


def _copied(*keys: str) -> Rule:
    return lambda site, layer, x: site.add(type(layer).__name__, x, **settings_of(layer, *keys))


def _dense(site: Site, layer: Any, x: Port) -> Port:
    name, weights = name_of(layer.activation), {"kernel": layer.kernel, "bias": layer.bias}
    y = site.add("Dense", x, weights, activation=name or "linear", **settings_of(layer, "units", "use_bias"))
    return y if name else activate(site, layer.activation, y)


def _normalized(site: Site, kind: str, x: Port, axes: list[int], weights: dict[str, Any], **settings: Any) -> Port:
    rank = len(site.shape)
    if 0 in (axes := [axis % rank for axis in axes]):
        site.refuse("it works across the batch.")
    if rank <= 4 and kind == "LayerNormalization":
        return site.add(kind, x, weights, axis=axes, **settings)
    if len(axes) > 1:
        site.refuse("beyond four axes, it normalises along one only.")
    # Its batch normalisation is right only along the last of at most four axes.
    x, others = site.moved(x, rank, axes[0], -1), [size for at, size in enumerate(site.shape) if at not in (0, *axes)]
    width = site.shape[axes[0]]
    y = site.add(kind, x if rank <= 4 else site.reshaped(x, [None, width]), weights, axis=-1, **settings)
    return site.moved(y if rank <= 4 else site.reshaped(y, [*others, width]), rank, -1, axes[0])


def _batch_norm(site: Site, layer: Any, x: Port) -> Port:
    weights = {name: getattr(layer, name, None) for name in ("gamma", "beta", "moving_mean", "moving_variance")}
    settings = settings_of(layer, "momentum", "epsilon", "center", "scale")
    return _normalized(site, "BatchNormalization", x, [layer.axis], weights, **settings)


def _layer_norm(site: Site, layer: Any, x: Port) -> Port:
    site.require(layer, rms_scaling=False)
    axes, weights = keras.tree.flatten(layer.axis), settings_of(layer, "gamma", "beta")
    return _normalized(site, "LayerNormalization", x, axes, weights, **settings_of(layer, "epsilon", "center", "scale"))


def _normalization(site: Site, layer: Any, x: Port) -> Port:
    mean, spread = np.broadcast_arrays(array(layer.mean), np.sqrt(array(layer.variance)))
    spread = np.maximum(spread, keras.config.epsilon())
    if layer.invert:
        return affine(site, x, spread, mean)
    if mean.size == 1:
        centred = site.aid("Rescaling", x, scale=1, offset=-mean.item())
        return site.add("Rescaling", centred, scale=1 / spread.item(), offset=0)
    if mean.size != max(mean.shape):
        site.refuse("it normalises along one axis only.")
    weights = {"moving_mean": mean.ravel(), "moving_variance": spread.ravel() ** 2}
    settings = {"epsilon": 0.0, "momentum": 1.0, "center": False, "scale": False, "trainable": False}
    return _normalized(site, "BatchNormalization", x, [mean.shape.index(mean.size) - mean.ndim], weights, **settings)


def _rescaling(site: Site, layer: Any, x: Port) -> Port:
    if np.ndim(layer.scale) and keras.config.image_data_format() == "channels_first":
        site.refuse("its constant varies along another axis than the last.")
    return affine(site, x, np.asarray(layer.scale, "float32"), np.asarray(layer.offset, "float32"))


def _flatten(site: Site, layer: Any, x: Port) -> Port:
    if (rank := len(site.shape)) < 3:
        return site.add("Reshape", x, target_shape=site.result[1:])
    x = site.moved(x, rank, 1, -1) if layer.data_format == "channels_first" else x
    return site.add("Reshape", x, target_shape=[-1]) if None in site.shape[1:] else site.add("Flatten", x)


def _dropout(site: Site, layer: Any, x: Port) -> Port:
    return site.add("Dropout", x, **settings_of(layer, "rate", "noise_shape"))


def _dot(site: Site, layer: Any, inputs: list[Port]) -> Port:
    if len(site.shape) > 3 or len(site.result) != len(site.shape):
        site.refuse("it takes two tensors that both have two axes, or both three.")
    return site.add("Dot", inputs, **settings_of(layer, "axes", "normalize"))


RULES: dict[str, Rule] = {
    **dict.fromkeys(_IDLE, same),
    **dict.fromkeys(_MERGES, _copied()),
    **dict.fromkeys(("Dropout", "SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D"), _dropout),
    "AlphaDropout": _copied("rate"),
    "GaussianDropout": _copied("rate"),
    "GaussianNoise": _copied("stddev"),
    "Dense": _dense,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "Normalization": _normalization,
    "Rescaling": _rescaling,
    "Flatten": _flatten,
    "Reshape": _copied("target_shape"),
    "Permute": _copied("dims"),
    "RepeatVector": _copied("n"),
    "Concatenate": _copied("axis"),
    "Subtract": lambda site, layer, inputs: subtract(site, *inputs),
    "Dot": _dot,
}
