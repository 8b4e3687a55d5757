"""For each type of Keras layer, the layers of TensorFlow.js that compute the same."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import keras
import numpy as np

from regraft.files.export.tfjs_model import CallTranslation, TfjsRule, TfjsTensor, attributes_of, float_array
from regraft.graph.shapes import Shape
from regraft.graph.structure import Json

# Activations, and the layers that only scale and shift.

_SAME = ["linear", "relu", "relu6", "elu", "selu", "sigmoid", "tanh", "softmax", "log_softmax", "softplus"]
_SAME += ["softsign", "gelu", "mish"]
_NAMES = {getattr(keras.activations, name): name for name in _SAME} | {keras.activations.silu: "swish"}

_HARD_SLOPE = 5 / 6
"""Keras 3 has x / 6 + 0.5 in its hard sigmoid, and TensorFlow.js x / 5 + 0.5. This scales one's x to the other's."""


def _activation_name(function: Any) -> str | None:
    """What TensorFlow.js calls the same function, if it has it."""
    return next((name for each, name in _NAMES.items() if each is function), None)


def activate(call: CallTranslation, function: Any, x: TfjsTensor) -> TfjsTensor:
    """As layers of its own."""
    if name := _activation_name(function):
        return call.add("Activation", x, activation=name)
    if function in (keras.activations.hard_sigmoid, keras.activations.hard_silu):
        gate = call.extra("Activation", call.extra("Rescaling", x, scale=1, offset=3), activation="relu6")
        if function is keras.activations.hard_silu:
            gate = call.extra("Multiply", [x, gate])
        return call.add("Rescaling", gate, scale=1 / 6, offset=0)
    if function is keras.activations.leaky_relu:
        return call.add("LeakyReLU", x, alpha=0.2)
    if (kind := type(function).__name__) in _ACTIVATION_RULES and type(function) is getattr(keras.layers, kind):
        result = _ACTIVATION_RULES[kind](call, function, x)
        assert isinstance(result, TfjsTensor)
        return result
    call.refuse(f'it has no activation "{getattr(function, "__name__", kind)}".')


def affine(call: CallTranslation, x: TfjsTensor, scale: Any, offset: Any) -> TfjsTensor:
    """`x * scale + offset`, with numbers, or with one for each channel."""
    scale, offset = np.broadcast_arrays(float_array(scale), float_array(offset))
    if scale.ndim > len(call.shape) or call.result != call.shape:
        call.refuse("its constant makes the tensor larger.")
    if (scale == scale.flat[0]).all() and (offset == offset.flat[0]).all():
        return call.add("Rescaling", x, scale=scale.flat[0], offset=offset.flat[0])
    if scale.size != scale.shape[-1]:
        call.refuse("its constant varies along another axis than the last.")
    scale, offset = scale.ravel(), offset.ravel()
    if len(call.shape) == 4:
        weights = {"depthwise_kernel": scale.reshape(1, 1, -1, 1), "bias": offset}
        return call.add("DepthwiseConv2D", x, weights, kernel_size=[1, 1], trainable=False)
    return call.add("Dense", x, {"kernel": np.diag(scale), "bias": offset}, units=scale.size, trainable=False)


def relu(call: CallTranslation, layer: Any, x: TfjsTensor) -> TfjsTensor:
    slope, most, threshold = float(layer.negative_slope), layer.max_value, float(layer.threshold)
    if not slope and not threshold:
        return call.add("ReLU", x, max_value=most)
    if most is not None or (slope and threshold):
        call.refuse("it has only one of negative_slope, threshold and max_value at a time.")
    return call.add("LeakyReLU", x, alpha=slope) if slope else call.add("ThresholdedReLU", x, theta=threshold)


def elu(call: CallTranslation, layer: Any, x: TfjsTensor) -> TfjsTensor:
    call.require(layer, alpha=1.0)
    return call.add("Activation", x, activation="elu")


def leaky(call: CallTranslation, layer: Any, x: TfjsTensor) -> TfjsTensor:
    return call.add("LeakyReLU", x, alpha=layer.negative_slope)


def softmax(call: CallTranslation, layer: Any, x: TfjsTensor, name: str = "softmax") -> TfjsTensor:
    """Not as its Softmax layer, which takes the last axis only, and whatever mask it last saw."""
    axes, rank = keras.tree.flatten(layer.axis), len(call.shape)
    if len(axes) != 1 or axes[0] is None:
        call.refuse("it works along one axis only.")
    y = call.add("Activation", call.moved(x, rank, axes[0], -1), activation=name)
    return call.moved(y, rank, -1, axes[0])


_ACTIVATION_RULES: dict[str, TfjsRule] = {
    "Activation": lambda call, layer, x: activate(call, layer.activation, x),
    "ReLU": relu,
    "LeakyReLU": leaky,
    "ELU": elu,
    "Softmax": softmax,
    "PReLU": lambda call, layer, x: call.add("PReLU", x, {"alpha": layer.alpha}, **attributes_of(layer, "shared_axes")),
}


# Dense, normalising, reshaping, merging and regularising layers.

# They change nothing when a model predicts, and TensorFlow.js lacks them.
_TRAINING_ONLY = ["Identity", "ActivityRegularization", "RandomFlip", "RandomRotation", "RandomZoom"]
_TRAINING_ONLY += ["RandomTranslation", "RandomContrast", "RandomBrightness"]
_MERGES = ("Add", "Multiply", "Average", "Maximum", "Minimum")


def same(call: CallTranslation, _layer: Any, x: TfjsTensor) -> TfjsTensor:
    return call.add("Activation", x, activation="linear")


def subtract(call: CallTranslation, left: TfjsTensor, right: TfjsTensor) -> TfjsTensor:
    return call.add("Add", [left, call.extra("Rescaling", right, scale=-1, offset=0)])


def _copied(*keys: str) -> TfjsRule:
    return lambda call, layer, x: call.add(type(layer).__name__, x, **attributes_of(layer, *keys))


def _dense(call: CallTranslation, layer: Any, x: TfjsTensor) -> TfjsTensor:
    name, weights = _activation_name(layer.activation), {"kernel": layer.kernel, "bias": layer.bias}
    y = call.add("Dense", x, weights, activation=name or "linear", **attributes_of(layer, "units", "use_bias"))
    return y if name else activate(call, layer.activation, y)


def _normalized(
    call: CallTranslation, kind: str, x: TfjsTensor, axes: list[int], weights: dict[str, Any], **settings: Any
) -> TfjsTensor:
    rank = len(call.shape)
    if 0 in (axes := [axis % rank for axis in axes]):
        call.refuse("it works across the batch.")
    if rank <= 4 and kind == "LayerNormalization":
        return call.add(kind, x, weights, axis=axes, **settings)
    if len(axes) > 1:
        call.refuse("beyond four axes, it normalises along one only.")
    # Its batch normalisation is right only along the last of at most four axes.
    x, others = call.moved(x, rank, axes[0], -1), [size for at, size in enumerate(call.shape) if at not in (0, *axes)]
    width = call.shape[axes[0]]
    y = call.add(kind, x if rank <= 4 else call.reshaped(x, [None, width]), weights, axis=-1, **settings)
    return call.moved(y if rank <= 4 else call.reshaped(y, [*others, width]), rank, -1, axes[0])


def _batch_norm(call: CallTranslation, layer: Any, x: TfjsTensor) -> TfjsTensor:
    weights = {name: getattr(layer, name, None) for name in ("gamma", "beta", "moving_mean", "moving_variance")}
    settings = attributes_of(layer, "momentum", "epsilon", "center", "scale")
    return _normalized(call, "BatchNormalization", x, [layer.axis], weights, **settings)


def _layer_norm(call: CallTranslation, layer: Any, x: TfjsTensor) -> TfjsTensor:
    call.require(layer, rms_scaling=False)
    axes, weights = keras.tree.flatten(layer.axis), attributes_of(layer, "gamma", "beta")
    return _normalized(
        call, "LayerNormalization", x, axes, weights, **attributes_of(layer, "epsilon", "center", "scale")
    )


def _normalization(call: CallTranslation, layer: Any, x: TfjsTensor) -> TfjsTensor:
    mean, spread = np.broadcast_arrays(float_array(layer.mean), np.sqrt(float_array(layer.variance)))
    spread = np.maximum(spread, keras.config.epsilon())
    if layer.invert:
        return affine(call, x, spread, mean)
    if mean.size == 1:
        centred = call.extra("Rescaling", x, scale=1, offset=-mean.item())
        return call.add("Rescaling", centred, scale=1 / spread.item(), offset=0)
    if mean.size != max(mean.shape):
        call.refuse("it normalises along one axis only.")
    weights = {"moving_mean": mean.ravel(), "moving_variance": spread.ravel() ** 2}
    settings = {"epsilon": 0.0, "momentum": 1.0, "center": False, "scale": False, "trainable": False}
    return _normalized(call, "BatchNormalization", x, [mean.shape.index(mean.size) - mean.ndim], weights, **settings)


def _rescaling(call: CallTranslation, layer: Any, x: TfjsTensor) -> TfjsTensor:
    if np.ndim(layer.scale) and keras.config.image_data_format() == "channels_first":
        call.refuse("its constant varies along another axis than the last.")
    return affine(call, x, np.asarray(layer.scale, "float32"), np.asarray(layer.offset, "float32"))


def _flatten(call: CallTranslation, layer: Any, x: TfjsTensor) -> TfjsTensor:
    if (rank := len(call.shape)) < 3:
        return call.add("Reshape", x, target_shape=call.result[1:])
    x = call.moved(x, rank, 1, -1) if layer.data_format == "channels_first" else x
    return call.add("Reshape", x, target_shape=[-1]) if None in call.shape[1:] else call.add("Flatten", x)


def _dropout(call: CallTranslation, layer: Any, x: TfjsTensor) -> TfjsTensor:
    return call.add("Dropout", x, **attributes_of(layer, "rate", "noise_shape"))


def _dot(call: CallTranslation, layer: Any, inputs: list[TfjsTensor]) -> TfjsTensor:
    if len(call.shape) > 3 or len(call.result) != len(call.shape):
        call.refuse("it takes two tensors that both have two axes, or both three.")
    return call.add("Dot", inputs, **attributes_of(layer, "axes", "normalize"))


# Making masks do what they do in Keras.
#
# TensorFlow.js passes a mask through other layers than Keras does, and uses one only in recurrent layers. Once it has
# met a mask, it hands it to each later layer that has none.


_NEVER = 3e38
_WITHOUT_MASK = "Do without the mask (mask_zero=False), and train again."


def _recurrent_input(call: CallTranslation, x: TfjsTensor) -> TfjsTensor:
    """`x` with the mask that Keras gives the layer, or with one that hides nothing."""
    if not call.masked:
        return replace(call.extra("Masking", x, mask_value=_NEVER), masked=True) if call.amid_masks else x
    return x if x.masked else _remasked(call, x, call.shape[-1], _mask_as_numbers(call))


def _mask_as_numbers(call: CallTranslation) -> TfjsTensor:
    """The mask as one channel of 1 and 0: how much a count has gone up that stands still at masked steps."""
    if call.mask is None:
        refuse_mask(call)
    source, width = call.mask
    counting = {"kernel": np.zeros((width, 1)), "recurrent_kernel": np.ones((1, 1)), "bias": np.ones(1)}
    count = call.extra("SimpleRNN", source, counting, units=1, activation="linear", return_sequences=True)
    rise = {"kernel": np.reshape([-1, 1], (2, 1, 1))}
    return call.extra("Conv1D", call.padded_in_front(count, 1, 1), rise, filters=1, kernel_size=[2], use_bias=False)


def _remasked(call: CallTranslation, x: TfjsTensor, width: Any, numbers: TfjsTensor) -> TfjsTensor:
    """`x` with zeros at masked steps, and the mask. An extra channel keeps a true step of zeros from being masked."""
    marked = call.extra("Concatenate", [call.extra("Multiply", [x, numbers]), numbers], axis=-1)
    masked = replace(call.extra("Masking", marked, mask_value=0), masked=True)
    return call.extra("Dense", masked, {"kernel": np.eye(width + 1, width)}, units=width, use_bias=False)


def _mean_of_unmasked(call: CallTranslation, x: TfjsTensor) -> TfjsTensor:
    """A softmax gives each true step an equal share, and the others none."""
    scores = call.extra("Rescaling", call.reshaped(_mask_as_numbers(call), [1, call.shape[1]]), scale=1e4, offset=-1e4)
    shares = call.extra("Activation", scores, activation="softmax")
    return call.reshaped(call.add("Dot", [shares, x], axes=[2, 1]), call.result[1:])


def refuse_mask(call: CallTranslation) -> NoReturn:
    call.refuse("it would treat the mask otherwise than Keras does.", _WITHOUT_MASK)


def _embedding(call: CallTranslation, layer: Any, x: TfjsTensor) -> TfjsTensor:
    masks, weights = layer.mask_zero and call.amid_masks, {"embeddings": layer.embeddings}
    y = call.add("Embedding", x, weights, mask_zero=masks, **attributes_of(layer, "input_dim", "output_dim"))
    return replace(y, masked=masks)


def _masking(call: CallTranslation, layer: Any, x: TfjsTensor) -> TfjsTensor:
    return replace(call.add("Masking", x, mask_value=layer.mask_value), masked=True)


MASK_RULES: dict[str, TfjsRule] = {"Embedding": _embedding, "Masking": _masking}


# Recurrent layers.

# Which blocks of a kernel feed gates, and which the new state.
_GATES = {"SimpleRNN": [False], "GRU": [True, True, False], "LSTM": [True, True, False, True]}
_SETTINGS = ["units", "use_bias", "dropout", "recurrent_dropout"]
_SETTINGS += ["return_sequences", "return_state", "go_backwards", "stateful"]


def _described(call: CallTranslation, layer: Any) -> tuple[Json, dict[str, Any]]:
    """The settings and weights of one recurrent layer."""
    if (kind := type(layer).__name__) not in _GATES or type(layer) is not getattr(keras.layers, kind):
        call.refuse(f"it has no {kind}.")
    call.require(layer, reset_after=False)
    settings, scales = attributes_of(layer, *_SETTINGS), np.ones(len(_GATES[kind]), "float32")
    for key in ("activation", "recurrent_activation")[: 1 + (kind != "SimpleRNN")]:
        function = getattr(layer, key)
        settings[key] = _activation_name(function)
        if function is keras.activations.hard_sigmoid and (key, kind) != ("activation", "LSTM"):
            settings[key] = "hard_sigmoid"
            scales[np.equal(_GATES[kind], key == "recurrent_activation")] = _HARD_SLOPE
        if settings[key] is None:
            call.refuse(f'it has no {key} "{getattr(function, "__name__", type(function).__name__)}".')
    if kind == "GRU":
        settings["reset_after"] = False
    names = ("kernel", "recurrent_kernel", "bias")[: 2 + layer.use_bias]
    return settings, {name: float_array(getattr(layer.cell, name)) * scales.repeat(layer.units) for name in names}


def _recurrent(call: CallTranslation, layer: Any, x: TfjsTensor, initial_state: Any = None) -> list[TfjsTensor]:
    settings, weights = _described(call, layer)
    y = call.add(type(layer).__name__, _inputs(call, x, initial_state), weights, **settings)
    return _outputs(call, layer, y)


def _bidirectional(call: CallTranslation, layer: Any, x: TfjsTensor, initial_state: Any = None) -> list[TfjsTensor]:
    (settings, forward), (other, backward) = (
        _described(call, each) for each in (layer.forward_layer, layer.backward_layer)
    )
    kind = type(layer.forward_layer).__name__
    if type(layer.backward_layer).__name__ != kind or other != {
        **settings,
        "go_backwards": not settings["go_backwards"],
    }:
        call.refuse("its backward_layer must be like the forward one.")
    name = kind.lower()
    weights = {f"forward_{name}/{path}": value for path, value in forward.items()}
    weights |= {f"backward_{name}/{path}": value for path, value in backward.items()}
    inner = {"class_name": kind, "config": {"name": name, "trainable": call.trainable, **settings}}
    y = call.add("Bidirectional", _inputs(call, x, initial_state), weights, layer=inner, merge_mode=layer.merge_mode)
    return _outputs(call, layer.forward_layer, y)


def _inputs(call: CallTranslation, x: TfjsTensor, initial_state: Any) -> list[TfjsTensor]:
    states = [each for each in keras.tree.flatten(initial_state) if each is not None]
    if states and call.amid_masks:
        call.refuse("in a model with masks, it would hand the initial_state on to other layers.", _WITHOUT_MASK)
    return [_recurrent_input(call, x), *states]


def _outputs(call: CallTranslation, layer: Any, y: TfjsTensor) -> list[TfjsTensor]:
    masked = call.amid_masks and layer.return_sequences  # The states get the sequence's mask too.
    tensors = [TfjsTensor(y.call, at, masked) for at in range(len(call.step.specs))]
    if not (call.masked and layer.zero_output_for_mask):
        return tensors
    if layer.go_backwards or not layer.return_sequences:
        refuse_mask(call)
    # At a masked step it repeats the last output, where Keras gives zeros.
    numbers, is_sequence = _mask_as_numbers(call), [len(spec.shape) == 3 for spec in call.step.specs]
    return [
        call.extra("Multiply", [x, numbers]) if zeroed else x for x, zeroed in zip(tensors, is_sequence, strict=True)
    ]


RECURRENT_RULES: dict[str, TfjsRule] = {**dict.fromkeys(_GATES, _recurrent), "Bidirectional": _bidirectional}


# Convolutions, pooling, padding, cropping and upsampling.
#
# TensorFlow.js has most of these only in two dimensions, and gets several wrong when channels come first. So channels
# are always moved last, and a sequence is treated as an image one pixel wide.


_SimpleRule = Callable[[CallTranslation, Any, TfjsTensor], TfjsTensor]


def _is_first(layer: Any) -> bool:
    return getattr(layer, "data_format", None) == "channels_first"


def _channels_last(rule: _SimpleRule) -> _SimpleRule:
    def last(shape: Shape) -> Shape:
        return (shape[0], *shape[2:], shape[1])

    def wrapped(call: CallTranslation, layer: Any, x: TfjsTensor) -> TfjsTensor:
        if not _is_first(layer):
            return rule(call, layer, x)
        inner = replace(call, shape=last(call.shape), result=last(call.result))
        return call.moved(rule(inner, layer, call.moved(x, len(call.shape), 1, -1)), len(call.result), -1, 1)

    return wrapped


def _as_image(call: CallTranslation, x: TfjsTensor, make: Callable[[TfjsTensor], TfjsTensor]) -> TfjsTensor:
    return call.reshaped(make(call.reshaped(x, [call.shape[1], 1, call.shape[2]])), call.result[1:])


def _convolution(call: CallTranslation, layer: Any, x: TfjsTensor) -> TfjsTensor:
    # Softmax goes along the last axis, wherever the channels are.
    fused = (
        _activation_name(layer.activation) if not _is_first(layer) or "softmax" not in str(layer.activation) else None
    )
    y = _channels_last(lambda call, layer, x: _convolved(call, layer, x, fused or "linear"))(call, layer, x)
    return y if fused else activate(call, layer.activation, y)


def _convolved(call: CallTranslation, layer: Any, x: TfjsTensor, activation: str) -> TfjsTensor:
    kind, rank = type(layer).__name__, len(call.shape) - 2
    kernels, dilation, padding = _kernels(layer), list(layer.dilation_rate), layer.padding
    if "Transpose" in kind:
        call.require(layer, output_padding=None)
    if kind not in ("Conv1D", "Conv2D"):  # The others ignore a dilation, so it goes into the kernel as zeros.
        first = next(iter(kernels))
        kernels[first], dilation = _dilated(kernels[first], dilation), [1] * rank
    size, strides = list(next(iter(kernels.values())).shape[:rank]), list(layer.strides)
    if padding == "causal":
        x, padding = call.padded_in_front(x, dilation[0] * (size[0] - 1), call.shape[2]), "valid"
    widened = rank == 1 and kind != "Conv1D"
    if widened:
        kernels = {name: kernel[:, np.newaxis] for name, kernel in kernels.items()}
        kind, size, strides, dilation = kind.replace("1D", "2D"), [*size, 1], strides * 2, dilation * 2
        strides[1] = 1 if "Transpose" in kind else strides[1]  # Keras wants those of a depthwise kernel equal.
    settings = {"kernel_size": size, "strides": strides, "dilation_rate": dilation, "padding": padding}
    settings |= {key: getattr(layer, key) for key in ("filters", "depth_multiplier", "use_bias") if hasattr(layer, key)}

    def make(x: TfjsTensor) -> TfjsTensor:
        return call.add(kind, x, {**kernels, "bias": layer.bias}, activation=activation, **settings)

    return _as_image(call, x, make) if widened else make(x)


def _kernels(layer: Any) -> dict[str, Any]:
    kind = type(layer).__name__
    if "Separable" in kind:
        return {name: float_array(getattr(layer, name)) for name in ("depthwise_kernel", "pointwise_kernel")}
    if "Depthwise" in kind:
        return {"depthwise_kernel": float_array(layer.kernel)}
    # There are no groups, so the kernel gets zeros between the channels of different ones.
    kernel, groups = float_array(layer.kernel), getattr(layer, "groups", 1)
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
def _pooling(call: CallTranslation, layer: Any, x: TfjsTensor) -> TfjsTensor:
    rank = len(call.shape) - 2
    sizes = {key: np.broadcast_to(getattr(layer, key), rank) for key in ("pool_size", "strides")}
    return call.add(type(layer).__name__, x, padding=layer.padding, **sizes)


@_channels_last
def _global_pooling(call: CallTranslation, layer: Any, x: TfjsTensor) -> TfjsTensor:
    kind = type(layer).__name__
    if call.masked and kind == "GlobalAveragePooling1D":
        return refuse_mask(call) if _is_first(layer) else _mean_of_unmasked(call, x)
    if kind.endswith("3D"):
        kind, x = kind.replace("3D", "1D"), call.reshaped(x, [None, call.shape[-1]])
    y = call.add(kind, x)
    return call.reshaped(y, call.result[1:]) if layer.keepdims else y


def _resizing(key: str, neutral: Any) -> _SimpleRule:
    @_channels_last
    def rule(call: CallTranslation, layer: Any, x: TfjsTensor) -> TfjsTensor:
        kind = type(layer).__name__
        call.require(layer, interpolation="nearest")  # Its bilinear samples at other points than Keras'.
        if kind.endswith("2D"):
            return call.add(kind, x, **attributes_of(layer, key))
        return _as_image(call, x, lambda x: call.add(f"{kind[:-2]}2D", x, **{key: [getattr(layer, key), neutral]}))

    return rule


@_channels_last
def _center_crop(call: CallTranslation, layer: Any, x: TfjsTensor) -> TfjsTensor:
    spare = [(size or 0) - kept for size, kept in zip(call.shape[1:3], (layer.height, layer.width), strict=True)]
    if len(call.shape) != 4 or min(spare) < 0:
        call.refuse("it can only crop images of a fixed, larger size.")
    return call.add("Cropping2D", x, cropping=[[each // 2, each - each // 2] for each in spare])


def _named(pattern: str, rule: TfjsRule, ranks: str = "123") -> dict[str, TfjsRule]:
    return {name: rule for rank in ranks if hasattr(keras.layers, name := pattern.format(f"{rank}D"))}


LAYER_RULES: dict[str, TfjsRule] = {
    **_ACTIVATION_RULES,
    **MASK_RULES,
    **RECURRENT_RULES,
    **dict.fromkeys(_TRAINING_ONLY, same),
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
    "Subtract": lambda call, layer, inputs: subtract(call, *inputs),
    "Dot": _dot,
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
