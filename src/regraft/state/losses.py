"""Whether an output gives probabilities, the losses and metrics that go with it, and inferring them from labels."""

import copy
import math
from typing import Any

import keras
import numpy as np

from regraft.data.data_checks import is_whole, kind_of_loss, shape_of, shapes_fit, values_of
from regraft.errors import EditError
from regraft.graph.shapes import Shape
from regraft.graph.structure import Graph, Node, Ref
from regraft.model.config_names import is_stock
from regraft.model.forward_passes import run_with_random_weights
from regraft.model.internals import function_arguments, set_function_arguments, wrapped_function
from regraft.model.out_of_memory import out_of_memory_in
from regraft.model.remaking import arguments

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
        if out_of_memory_in(error):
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


_ASK = "Choose the loss: editor.compile(loss=…)."


def infer_loss(labels: Any, output: Shape, activation: str) -> tuple[Any, Any]:
    """A loss and a metric. If none fits, those that the labels suggest, so that the refusal can name both shapes."""
    values, shape = values_of(labels), shape_of(labels)
    known = values if values is None or np.isfinite(values).all() else values[np.isfinite(values)]
    whole = known is not None and is_whole(known)
    binary = whole and known is not None and known.min(initial=0) >= 0 and known.max(initial=0) <= 1
    alike = shapes_fit(shape, output) and not (activation == "softmax" and output[-1] == 1)
    logits = activation not in PROBABILITIES
    if whole and activation == UNKNOWN and (binary or not alike):
        raise EditError(f"it cannot be told whether the model gives probabilities or logits. {_ASK}")
    if binary and alike and logits and known is not None and known.size and known.min() == known.max():
        raise EditError(f"the labels at hand are all {known.min():g}, so they may be classes or amounts. {_ASK}")
    if whole and not alike and (len(shape) == 1 or shape[-1] == 1 or shapes_fit(shape, output[:-1])):
        return keras.losses.SparseCategoricalCrossentropy(from_logits=logits), "accuracy"
    one_hot = binary and values is not None and values.ndim > 1 and shape[-1] != 1 and bool(np.all(values.sum(-1) == 1))
    if activation == "softmax" or (one_hot and logits):
        return keras.losses.CategoricalCrossentropy(from_logits=logits), "accuracy"
    if binary or (whole and activation == "sigmoid"):
        accuracy = keras.metrics.BinaryAccuracy("accuracy", threshold=0.0 if logits else 0.5)
        return keras.losses.BinaryCrossentropy(from_logits=logits), accuracy
    return keras.losses.MeanSquaredError(), "mae"


def check_still_fits(labels: Any, loss: Any) -> None:
    """For a later batch of a data set, of which `infer` saw the first."""
    values, kind = values_of(labels), str(kind_of_loss(loss))
    if values is None or "crossentropy" not in kind:
        return
    values = np.nan_to_num(values)
    if kind.startswith("sparse"):
        fits = is_whole(values)
    else:
        fits = values.min(initial=0) >= 0 and values.max(initial=0) <= 1
        fits &= not takes_logits(loss) or (
            is_whole(values) and (kind.startswith("binary") or values.sum(-1).max() <= 1)
        )
    if not fits:
        raise EditError(
            f"the loss was inferred to be {loss.name} from the first batch, and a later one has other labels. {_ASK}"
        )
