"""Floating-point operations of a forward pass on one row. A multiply-add counts as two.

A bias, an activation, a comparison and an addition each count as one per value. Most rules go by the shapes of the
weights, which already reflect groups, gates and heads.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

from regraft.graph.nests import leaves
from regraft.graph.shapes import CheckedGraph, Shape
from regraft.graph.structure import Graph, Json, Node, Ref, is_keras_class, setting_at


class _CallShapes(NamedTuple):
    """One call of a layer. Shapes are without the batch axis."""

    settings: Json
    inputs: list[Shape]
    output: Shape
    weights: Mapping[str, tuple[int, ...]]


def flops_of(checked: CheckedGraph) -> dict[int, int | None]:
    """By node identity, summed over a layer's calls. None where a size is unknown or the type has no rule."""
    found: dict[int, int | None] = {}

    def visit(graph: Graph, times: int) -> int | None:
        for node in graph.nodes.values():
            runs = times * len(node.calls)
            if node.inner:
                found[node.identity] = visit(node.inner, runs)
            else:
                count = _of_layer(checked, graph, node)
                found[node.identity] = None if count is None else times * count
        counts = [found[node.identity] for node in graph.nodes.values()]
        return None if None in counts else sum(count or 0 for count in counts)

    visit(checked.graph, 1)
    return found


def _of_layer(checked: CheckedGraph, graph: Graph, node: Node) -> int | None:
    rule = _rule_for(node.spec)
    if rule is None or rule is _free:
        return rule and 0
    weights = {path: spec.shape for path, spec in checked.facts[node.identity].variables.items() if spec.is_weight}
    total = 0
    for index, call in enumerate(node.calls):
        refs: Iterable[Ref] = call.refs
        if call.kwargs:
            named = [call.kwargs.get(key) for key in ("query", "value", "key")]
            refs = list(leaves([call.args, named], Ref)) or refs
        inputs = [checked.spec_of(ref, graph).shape[1:] for ref in refs]
        try:
            total += rule(
                _CallShapes(node.spec["config"], inputs, checked.tensors[node.identity][index][0].shape[1:], weights)
            )
        except (TypeError, LookupError):  # A size is None, or what it wraps has no rule.
            return None
    return total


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


def _dot(use: _CallShapes) -> int:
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


def _wrapped(use: _CallShapes) -> int:
    inner = use.settings["layer"]
    if (rule := _rule_for(inner)) is None:
        raise LookupError
    weights = {path.rpartition("/")[2] if path.count("/") == 1 else path: shape for path, shape in use.weights.items()}
    return rule(use._replace(settings=inner["config"], weights=weights))


def _time_distributed(use: _CallShapes) -> int:
    step = use._replace(inputs=[shape[1:] for shape in use.inputs], output=use.output[1:])
    return _size(use.output[:1]) * _wrapped(step)


_RULES: dict[str, Callable[[_CallShapes], int]] = {
    r"(Ternary)?Dense|(Depthwise|Separable)?Conv\dD": _linear,
    r"Conv\dDTranspose": _transposed,
    r"EinsumDense": _einsum,
    r"(Simple)?RNN|GRU|LSTM|ConvLSTM\dD|Bidirectional": _recurrent,
    r"TimeDistributed": _time_distributed,
    r"SpectralNormalization": _wrapped,
    r"(MultiHead|Group(ed)?Query)Attention": _multi_head,
    r"(Additive)?Attention": _attention,
    r"(Batch)?Normalization|Rescaling": _each(2),
    r"(Layer|Group)Normalization": _each(7),
    r"RMSNormalization": _each(4),
    r"UnitNormalization": _each(3),
    r"(Max|Average)Pooling\dD": _pooling,
    r"(Global|Adaptive)(Max|Average)Pooling\dD|Mean|Sum|Max|Min": _each_input,
    r"Activation": _activation,
    r"(Leaky|P)?ReLU|ELU|Softmax|(Leaky)?Relu6?|[GS]?[Ee]lu|Silu|(Hard)?Sigmoid|Tanh|Exp|Log|Sqrt|Square": _each(1),
    r"Add|Subtract|Multiply|(True)?Divide|Maximum|Minimum|Power|Negative|Abs(olute)?": _merge,
    r"Average": lambda use: max(_size(use.output) * len(use.inputs), _each_input(use)),  # A merge, or `ops.average`.
    r"Dot": _dot,
    r"InputLayer|Identity|Flatten|Reshape|Permute|RepeatVector|Concatenate|(Cropping|ZeroPadding|UpSampling)\dD": _free,
    r"Transpose|ExpandDims|Squeeze|GetItem|Split|Stack|Pad|Cast|(Reversible)?Embedding|Masking": _free,
    # These do nothing outside training.
    r"\w*Dropout(\dD)?|GaussianNoise|ActivityRegularization|Random(?!Crop)[A-Z]\w+": _free,
}


def _rule_for(entry: Json) -> Callable[[_CallShapes], int] | None:
    return _rule_named(entry["class_name"]) if is_keras_class(entry) else None


@cache
def _rule_named(class_name: str) -> Callable[[_CallShapes], int] | None:
    return next((rule for pattern, rule in _RULES.items() if re.fullmatch(pattern, class_name)), None)
