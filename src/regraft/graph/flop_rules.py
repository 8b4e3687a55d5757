"""The floating-point operations of one call of a layer or operation of Keras. A multiply-add counts as two.

A bias, an activation, a comparison and an addition each count as one per value. Most rules go by the shapes of the
weights, which already reflect groups, gates and heads.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from regraft.graph.shapes import InnerCall, Shape
from regraft.graph.structure import Json, is_keras_class, setting_at


class _CallShapes(NamedTuple):
    """One call of a layer. Shapes are without their first axis, but for those in `whole_inputs`."""

    settings: Json
    inputs: list[Shape]
    output: Shape
    weights: Mapping[str, tuple[int, ...]]
    whole_inputs: Sequence[Shape]


def flops_by_rule(call: InnerCall) -> int | None:
    """None if there is no rule for it, or a size is unknown."""
    if (rule := _rule_named(call.class_name)) is None or rule is _free:
        return rule and 0
    use = _CallShapes(call.settings, [shape[1:] for shape in call.inputs], call.output[1:], call.weights, call.inputs)
    try:
        return _size(call.output[:1]) * rule(use)
    except (TypeError, LookupError):  # A size is None, or a cell is the user's.
        return None


def flops_by_weights(call: InnerCall) -> int:
    """An estimate for code that cannot be followed: each kernel is applied once at each position."""
    on_input, on_output = (
        math.prod(size or 1 for size in shape[:-1]) for shape in ((*call.inputs, ())[0], call.output)
    )
    return sum(
        2 * math.prod(shape) * (max(on_input, on_output) if len(shape) == 2 else on_output)
        for path, shape in call.weights.items()
        if sum(size > 1 for size in shape) > 1 and "embedding" not in path.rpartition("/")[2]
    )


def _size(shape: Iterable[Any]) -> int:
    return int(math.prod(shape))


def _places(use: _CallShapes, shape: Shape) -> int:
    """How many times the weights are applied: every axis but the channels."""
    return _size(shape[1:] if use.settings.get("data_format") == "channels_first" else shape[:-1])


def _products(use: _CallShapes) -> int:
    """Applying each kernel once."""
    kernels = (shape for path, shape in use.weights.items() if path.endswith("kernel"))
    return 2 * sum(map(math.prod, kernels))


def _finish(use: _CallShapes) -> int:
    has_bias = any(path.endswith("bias") for path in use.weights)
    return _size(use.output) * (has_bias + (use.settings.get("activation") not in (None, "linear")))


def _free(use: _CallShapes) -> int:
    return 0


def _each(count: int) -> Callable[[_CallShapes], int]:
    return lambda use: count * _size(use.output)


def _each_input(use: _CallShapes) -> int:
    return _size(use.inputs[0])


def _activation(use: _CallShapes) -> int:
    return 0 if use.settings["activation"] == "linear" else _size(use.output)


def _linear(use: _CallShapes) -> int:
    return _places(use, use.output) * _products(use) + _finish(use)


def _transposed(use: _CallShapes) -> int:
    return _places(use, use.inputs[0]) * _products(use) + _finish(use)


def _einsum(use: _CallShapes) -> int:
    _, kernel, output = re.split(",|->", use.settings["equation"])
    summed = (size for letter, size in zip(kernel, use.weights["kernel"], strict=False) if letter not in output)
    return 2 * _size(use.output) * _size(summed) + _finish(use)


def _pooling(use: _CallShapes) -> int:
    return _size(use.output) * _size(use.settings["pool_size"])


def _merge(use: _CallShapes) -> int:
    return _size(use.output) * max(len(use.inputs) - 1, 1)


def _matmul(use: _CallShapes) -> int:
    return 2 * _size(use.output) * _size(use.whole_inputs[0][-1:])


def _einsum_operation(use: _CallShapes) -> int:
    operands, _, output = use.settings["subscripts"].replace(" ", "").partition("->")
    sizes: dict[str, int | None] = {}
    for letters, shape in zip(operands.split(","), use.whole_inputs, strict=False):
        first, _, last = letters.partition("...")
        sizes |= dict(zip(first, shape, strict=False)) | dict(zip(last[::-1], shape[::-1], strict=False))
    kept = output or [letter for letter in sizes if operands.count(letter) == 1]
    return 2 * _size(use.output) * _size(size for letter, size in sizes.items() if letter not in kept)


def _reversible_embedding(use: _CallShapes) -> int:
    """A look-up adds an axis. In reverse it is a product."""
    return _matmul(use) if len(use.output) == len(use.inputs[0]) else 0


def _dot_product_attention(use: _CallShapes) -> int:
    query, key, value = use.inputs[:3]
    return _size([*query[:-1], key[0]]) * (2 * _size(query[-1:]) + 1 + 2 * _size(value[-1:]))


def _dot(use: _CallShapes) -> int:
    if "axes" not in use.settings:  # `ops.dot`
        return _matmul(use)
    axes = use.settings["axes"]
    axis = axes if isinstance(axes, int) else axes[0]
    return 2 * _size(use.output) * _size([use.inputs[0][axis - 1 if axis > 0 else axis]])


def _recurrent(use: _CallShapes) -> int:
    """Products and biases. The few operations per unit that combine the gates are left out."""
    inner = setting_at(use.settings, ("layer", "config")) or use.settings
    parts = (use.settings.get("layer"), use.settings.get("backward_layer"), inner.get("cell"))
    if any(part and not is_keras_class(part) for part in parts):
        raise LookupError
    places = 1
    if "filters" in inner:
        grid = use.output[1:] if inner["return_sequences"] else use.output
        places = _places(use._replace(settings=inner), grid)
    biases = sum(math.prod(shape) for path, shape in use.weights.items() if path.endswith("bias"))
    return _size(use.inputs[0][:1]) * places * (_products(use) + biases)


def _multi_head(use: _CallShapes) -> int:
    """The projections, the scores, their softmax and the weighted sum."""
    query, value = use.inputs[0], use.inputs[min(1, len(use.inputs) - 1)]
    queries, values = _size(query[:-1]), _size(value[:-1])
    total = 0
    for path, shape in use.weights.items():
        places = values if "key" in path or "value" in path else queries
        total += places * math.prod(shape) * (2 if path.endswith("kernel") else 1)
    settings = use.settings
    axes = settings.get("attention_axes") or range(1, len(value))
    pairs = queries * _size(value[axis - 1 if axis > 0 else axis] for axis in axes)
    key_width = settings.get("key_dim") or settings["head_dim"]
    heads = settings.get("num_heads") or settings["num_query_heads"]
    return int(total + pairs * heads * (2 * key_width + 1 + 2 * (settings.get("value_dim") or key_width)))


def _attention(use: _CallShapes) -> int:
    query, value = use.inputs[:2]
    return _size([*query[:-1], value[-2]]) * (2 * _size(query[-1:]) + 1 + 2 * _size(value[-1:]))


_RULES: dict[str, Callable[[_CallShapes], int]] = {
    r"(Ternary)?Dense|(Depthwise|Separable)?Conv\dD": _linear,
    r"Conv\dDTranspose": _transposed,
    r"EinsumDense": _einsum,
    r"(Simple)?RNN|GRU|LSTM|ConvLSTM\dD|Bidirectional": _recurrent,
    r"Einsum": _einsum_operation,
    r"Matmul": _matmul,
    r"Conv": lambda use: _places(use, use.output) * 2 * _size(use.whole_inputs[1]),
    r"ReversibleEmbedding": _reversible_embedding,
    r"DotProductAttention": _dot_product_attention,
    r"(MultiHead|Group(ed)?Query)Attention": _multi_head,
    r"(Additive)?Attention": _attention,
    r"(Batch)?Normalization|Rescaling": _each(2),
    r"(Layer|Group)Normalization": _each(7),
    r"RMSNormalization": _each(4),
    r"UnitNormalization": _each(3),
    r"(Max|Average)Pooling\dD": _pooling,
    r"(Global|Adaptive)(Max|Average)Pooling\dD|Mean|Sum|Max|Min|Any|All|Argm(ax|in)": _each_input,
    r"Activation": _activation,
    r"(Leaky|P)?ReLU|ELU|Softmax|(Leaky)?Relu6?|[GS]?[Ee]lu|Silu|(Hard)?Sigmoid|Tanh|Exp|Log|Sqrt|Square": _each(1),
    r"Add|Subtract|Multiply|(True)?Divide|Maximum|Minimum|Power|Negative|Abs(olute)?": _merge,
    r"(Not)?Equal|(Less|Greater)(Equal)?|Logical[A-Z]\w+|Where|Clip|Sign|Floor|Ceil|Round": _each(1),
    r"Rsqrt|Reciprocal|Erf|Sin|Cos|Softplus|LogSoftmax|HardSilu|Cumsum": _each(1),
    r"Average": lambda use: max(_size(use.output) * len(use.inputs), _each_input(use)),  # A merge, or `ops.average`.
    r"Dot": _dot,
    r"InputLayer|Identity|Flatten|Reshape|Permute|RepeatVector|Concatenate|(Cropping|ZeroPadding|UpSampling)\dD": _free,
    r"Transpose|ExpandDims|Squeeze|GetItem|Split|Stack|Pad|Cast|Embedding|Masking": _free,
    r"ConvertToTensor|BroadcastTo|Tile|Repeat|Roll|Flip|Slice|Take(AlongAxis)?|Unstack|(Swap|Move)ax[ei]s": _free,
    r"(Ones|Zeros|Full)Like|StopGradient": _free,
    # These do nothing outside training.
    r"\w*Dropout(\dD)?|GaussianNoise|ActivityRegularization|Random(?!Crop)[A-Z]\w+": _free,
}


@cache
def _rule_named(class_name: str) -> Callable[[_CallShapes], int] | None:
    return next((rule for pattern, rule in _RULES.items() if re.fullmatch(pattern, class_name)), None)
