"""One layer or operation of each type that has a rule, in a small model: before, between, it, out."""

import re

import keras
from keras import layers, ops
from keras.src.applications.convnext import LayerScale, StochasticDepth
from keras.src.applications.inception_resnet_v2 import CustomScaleLayer
from zoo import chain, dense

WIDTH = 4
_SAME = {"kernel_size": 3, "padding": "same"}


class Yours(layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer="ones", name="scale")
        self.shift = self.add_weight(shape=(1,), initializer="zeros", name="shift")

    def call(self, x):
        return x * self.scale + self.shift


def _layer(kind):
    """It gives the shape that it takes, where its type allows that."""
    kind, _, arguments = kind.partition("(")
    family = re.sub(r"\dD", "", kind)
    if family.endswith("Cell"):
        return layers.RNN(getattr(layers, kind)(WIDTH), return_sequences=True, name="it")
    sequences = {"return_sequences": True}
    given = {
        "Activation": {"activation": "tanh"},
        "AdaptiveAveragePooling AdaptiveMaxPooling": {"output_size": 2},
        "AlphaDropout Dropout GaussianDropout SpatialDropout": {"rate": 0.5},
        "AveragePooling MaxPooling": {"pool_size": 2},
        "Bidirectional": {"layer": layers.LSTM(WIDTH // 2, **sequences)},
        "CenterCrop Resizing": {"height": 2, "width": 2},
        "RandomCrop": {"height": 3, "width": 3},  # The input's size, since Keras 3.16 crops only in training.
        "Cropping": {"cropping": 1},
        "Conv ConvTranspose SeparableConv": {"filters": WIDTH, **_SAME},
        "ConvLSTM": {"filters": WIDTH, **_SAME, **sequences},
        "CustomScaleLayer": {"scale": 0.5},
        "Dense": {"units": WIDTH},
        "DepthwiseConv": _SAME,
        "Dot": {"axes": -1},
        "EinsumDense": {"equation": "abc,cd->abd", "output_shape": (3, WIDTH), "bias_axes": "d"},
        "Embedding": {"input_dim": 9, "output_dim": WIDTH},
        "GaussianNoise": {"stddev": 0.1},
        "GroupNormalization": {"groups": 2},
        "GroupQueryAttention": {"head_dim": 3, "num_query_heads": 4, "num_key_value_heads": 2},
        "GRU LSTM SimpleRNN": {"units": WIDTH, **sequences},
        "LayerScale": {"init_values": 0.5, "projection_dim": WIDTH},
        "MultiHeadAttention": {"num_heads": 2, "key_dim": 3},
        "Permute": {"dims": (2, 1)},
        "RandomRotation": {"factor": 0.1},
        "RandomTranslation RandomZoom": {"height_factor": 0.1, "width_factor": 0.1},
        "RepeatVector": {"n": 2},
        "Rescaling": {"scale": 0.5},
        "Reshape": {"target_shape": (3, 1, WIDTH)},
        "RNN": {"cell": layers.GRUCell(WIDTH), **sequences},
        "SpectralNormalization TimeDistributed": {"layer": layers.Dense(WIDTH)},
        "StochasticDepth": {"drop_path_rate": 0.5},
        "AdditiveAttention Attention": {"use_scale": True},
    }
    settings = next((each for families, each in given.items() if family in families.split()), {})
    settings = settings | eval(f"dict({arguments or ')'}")
    others = {each.__name__: each for each in (CustomScaleLayer, LayerScale, StochasticDepth, Yours)}
    return (others.get(kind) or getattr(layers, kind))(**settings, name="it")


def _operation(name):
    def call(x):
        function = getattr(ops, name, None)
        if name == "x[…]":
            return x[:, 1:]
        if name in ("all", "any"):
            return ops.cast(function(x > 0, axis=-1), "float32")
        if re.fullmatch(r"a?(max|min)|mean|average|sum|std|var", name):
            return function(x, axis=-1)
        if re.search("equal|greater|less", name):
            return ops.cast(function(x, x * x), "float32")
        if name.startswith("logical"):
            return ops.cast(function(x > 0, x < 0.5), "float32")
        if name in ("split", "unstack"):
            return ops.multiply(*(function(x, 2, -1) if name == "split" else function(x, axis=1)[:2]))
        if name == "dot_product_attention":
            return function(*[ops.reshape(x, (-1, 3, 2, WIDTH // 2))] * 3)
        positive = ops.abs(x) + 1
        arguments = {
            "cast": (x, "float32"),
            "clip": (x, -0.5, 0.5),
            "concatenate": ([x, x], -1),
            "einsum": ("bic,bjc->bij", x, x),
            "matmul": (x, ops.swapaxes(x, 1, 2)),
            "moveaxis": (x, 1, 2),
            "repeat": (x, 2, -1),
            "swapaxes": (x, 1, 2),
            "expand_dims": (x, 1),
            "reshape": (x, (-1, 3, 1, WIDTH)),
            "squeeze": (ops.expand_dims(x, 1), 1),
            "stack": ([x, x], 1),
            "transpose": (x, (0, 2, 1)),
            "where": (x > 0, x, positive),
        }
        if re.fullmatch("add|subtract|multiply|maximum|minimum|(true_)?divide|power", name):
            return function(positive, positive + 1)
        return function(*arguments.get(name, (positive if re.fullmatch("log(1p)?|r?sqrt|reciprocal", name) else x,)))

    return call


def operands(kind):
    """How many it is given. Each is the same tensor."""
    twice = "Add Subtract Multiply Average Maximum Minimum Concatenate Dot CustomScaleLayer"
    return 2 if kind in twice.split() or "Attention" in kind else 1


def part(kind):
    """A layer, or for a name from `keras.ops` a function."""
    return _operation(kind) if kind[0].islower() else _layer(kind)


def model_with(kind):
    it = part(kind)
    if kind.endswith("Embedding"):
        return chain((3,), it, dtype="int32")
    rank = int(found[1]) if (found := re.search(r"(\d)D", kind)) and kind[0].isupper() else 1
    rank += kind.startswith(("ConvLSTM", "Random", "CenterCrop", "Resizing")) - (kind == "RepeatVector")

    def call(x):
        if operands(kind) == 1:
            return it(x)
        return it(x, x) if kind in ("MultiHeadAttention", "GroupQueryAttention") else it([x, x])

    return chain((*[3] * rank, 5), dense(WIDTH, "before", "tanh"), dense(WIDTH, "between", "tanh"), call)


def is_in_this_keras(kind):
    ours = ("x[…]", "CustomScaleLayer", "LayerScale", "StochasticDepth", "Yours")
    return kind in ours or hasattr(keras.layers, kind.partition("(")[0]) or hasattr(ops, kind)
