"""Whether an output gives probabilities, and losses and metrics that go with what it gives."""

import copy
import math
from typing import Any

import keras
import numpy as np

from regraft.data.matching import kind_of_loss
from regraft.graph.structure import Graph, Node, Ref
from regraft.keras_bridge.exhaustion import exhaustion_in
from regraft.keras_bridge.instantiate import arguments
from regraft.keras_bridge.internals import function_arguments, set_function_arguments, wrapped_function
from regraft.keras_bridge.running import run_with_random_weights
from regraft.keras_bridge.stock import is_stock

PROBABILITIES = ("softmax", "sigmoid")
UNKNOWN = "unknown"
_PLAIN = (*PROBABILITIES, "linear", "relu", "tanh")
_PASSES_VALUES_ON = ("Dropout", "Reshape", "Flatten", "Identity", "Permute")
_MOST_TRIED, _ROWS = 8, 16
_CROSS_ENTROPIES = ("SparseCategorical", "Categorical", "CategoricalFocal", "Binary", "BinaryFocal")
_LOSSES = {f"{name}crossentropy".lower(): f"{name}Crossentropy" for name in _CROSS_ENTROPIES}
_LOSSES |= {"bce": "BinaryCrossentropy", "cce": "CategoricalCrossentropy"}


def last_activation(graph: Graph, ref: Ref) -> str:
    """An output that is like a softmax's or a sigmoid's, such as an average of them, counts as one.

    It is `UNKNOWN` if that cannot be found out.
    """
    node = graph.nodes[ref.layer]
    if node.inner:
        return last_activation(node.inner, _output_of(node.inner, ref))
    if node.class_name in _PASSES_VALUES_ON and not node.is_loose:
        return last_activation(graph, graph.call_at(ref.source).refs[0])
    name = str(node.own_settings.get("activation", node.class_name.lower()))
    if node.is_input or node.original is None or node.is_loose or (name in _PLAIN and _projects(node)):
        return name
    known = vars(graph).setdefault("last_activations", {})
    if ref not in known:
        known[ref] = _judged(graph, ref) or ("linear" if name in PROBABILITIES else name)
    return str(known[ref])


def takes_logits(loss: Any) -> bool | None:
    """None for one that has no choice."""
    if isinstance(loss, keras.Loss):
        setting: bool | None = (function_arguments(loss) or vars(loss)).get("from_logits")
        return setting
    return False if kind_of_loss(loss) in _LOSSES else None


def loss_for(logits: bool, loss: Any) -> Any:
    """The same cross-entropy, of logits or of probabilities."""
    if not isinstance(loss, keras.Loss):
        return getattr(keras.losses, _LOSSES[str(kind_of_loss(loss))])(from_logits=logits)
    other = copy.copy(loss)
    if "from_logits" in vars(loss):
        other.from_logits = logits
    if "from_logits" in (arguments := function_arguments(loss) or {}):
        set_function_arguments(other, {**arguments, "from_logits": logits})
    return other


def metric_for(logits: bool, metric: Any, loss: Any) -> Any:
    """One that gives the same score. Those that go by the largest output need no change."""
    is_binary = str(kind_of_loss(loss)).startswith("b")
    if isinstance(metric, str) and metric in ("accuracy", "acc"):
        made = keras.metrics.BinaryAccuracy(metric) if is_binary else None
    elif kind_of_loss(metric) in _LOSSES:
        made = getattr(keras.metrics, _LOSSES[str(kind_of_loss(metric))], None)
        made = made and made(name=getattr(metric, "__name__", metric))
    else:
        made = keras.metrics.get(metric)
        made = (
            keras.metrics.BinaryAccuracy(made.name if hasattr(made, "name") else made.__name__)
            if _is_binary_accuracy(made)
            else made
        )
    if not isinstance(made, keras.Metric) or not is_stock(type(made)):
        return metric
    config = made.get_config()
    if "from_logits" in config or isinstance(made, keras.metrics.AUC):
        return type(made).from_config({**config, "from_logits": logits})
    key = next((key for key in ("threshold", "thresholds") if key in config), None)
    if key is None or not is_binary or isinstance(config[key], list):
        return metric
    threshold = 0.5 if config[key] is None else config[key]
    if logits and (threshold == 0.5 or (key == "threshold" and 0 < threshold < 1)):
        return type(made).from_config({**config, key: math.log(threshold / (1 - threshold))})
    return metric if logits else type(made).from_config({**config, key: 1 / (1 + math.exp(-threshold))})


def _is_binary_accuracy(metric: Any) -> bool:
    function = wrapped_function(metric)
    return function is keras.metrics.binary_accuracy and not isinstance(metric, keras.metrics.BinaryAccuracy)


def _projects(node: Node) -> bool:
    """Whether it is one of Keras' layers whose activation is given values of any size."""
    assert node.original is not None
    layer = node.original.layer
    return is_stock(type(layer)) and (bool(getattr(layer, "weights", None)) or _is_softmax(node))


def _is_softmax(node: Node) -> bool:
    return node.class_name.lower() in PROBABILITIES or node.settings.get("activation") in PROBABILITIES


def _output_of(inner: Graph, ref: Ref) -> Ref:
    return inner.output_refs[min(ref.output, len(inner.output_refs) - 1)]


def _judged(graph: Graph, ref: Ref) -> str | None:
    """By running the last layers on random values."""
    try:
        values = keras.ops.convert_to_numpy(_sampled(graph, ref, _MOST_TRIED, np.random.default_rng(0)))
    except Exception as error:
        if exhaustion_in(error):
            raise
        return UNKNOWN
    values = values.astype(np.float64)
    if not (values.min() >= 0 and values.max() <= 1.01):
        return None
    return "softmax" if values.shape[-1] > 1 and np.allclose(values.sum(-1), 1, atol=0.02) else "sigmoid"


def _sampled(graph: Graph, ref: Ref, depth: int, generator: np.random.Generator) -> Any:
    node = graph.nodes[ref.layer]
    if node.inner:
        return _sampled(node.inner, _output_of(node.inner, ref), depth, generator)
    assert node.original is not None
    outputs = node.original.calls[min(ref.call, len(node.original.calls) - 1)][1]
    if depth and not node.is_input and not _projects(node):
        given = graph.call_at(ref.source)
        args, kwargs = arguments(
            given.args, given.kwargs, Ref, lambda each: _sampled(graph, each, depth - 1, generator)
        )
        return run_with_random_weights(node.original, args, kwargs, generator)[ref.output]
    spec = outputs[ref.output]
    shape = [size or (_ROWS if axis == 0 else 4) for axis, size in enumerate(spec.shape)]
    values = 3 * generator.standard_normal(shape) if "float" in spec.dtype else np.zeros(shape)
    layer = node.original.layer.layer if node.class_name == "TimeDistributed" else node.original.layer
    tensor, activation = keras.ops.convert_to_tensor(values, spec.dtype), getattr(layer, "activation", None)
    if activation is None and _is_softmax(node):
        activation = layer.call
    return activation(tensor) if callable(activation) and not isinstance(activation, keras.Layer) else tensor
