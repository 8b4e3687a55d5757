"""Choosing a loss and a metric from an output and its labels, for a model that was not compiled."""

from typing import Any

import keras
import numpy as np

from regraft.data.matching import is_whole, shape_of, shapes_fit, values_of
from regraft.graph.shapes import Shape
from regraft.graph.structure import Graph, Ref

PROBABILITIES = ("softmax", "sigmoid")
_PASSES_VALUES_ON = ("Dropout", "Reshape", "Flatten", "Identity", "Permute")


def infer(labels: Any, output: Shape, activation: str) -> tuple[Any, Any]:
    """A loss and a metric. If none fits, those that the labels suggest, so that the refusal can name both shapes."""
    values, shape = values_of(labels), shape_of(labels)
    known = values if values is None or np.isfinite(values).all() else values[np.isfinite(values)]
    whole = known is not None and is_whole(known)
    binary = whole and known is not None and known.min(initial=0) >= 0 and known.max(initial=0) <= 1
    alike = shapes_fit(shape, output) and not (activation == "softmax" and output[-1] == 1)
    logits = activation not in PROBABILITIES
    if whole and not alike and (len(shape) == 1 or shape[-1] == 1 or shapes_fit(shape, output[:-1])):
        return keras.losses.SparseCategoricalCrossentropy(from_logits=logits), "accuracy"
    one_hot = binary and values is not None and values.ndim > 1 and shape[-1] != 1 and bool(np.all(values.sum(-1) == 1))
    if activation == "softmax" or (one_hot and logits):
        return keras.losses.CategoricalCrossentropy(from_logits=logits), "accuracy"
    if binary or (whole and activation == "sigmoid"):
        accuracy = keras.metrics.BinaryAccuracy("accuracy", threshold=0.0 if logits else 0.5)
        return keras.losses.BinaryCrossentropy(from_logits=logits), accuracy
    return keras.losses.MeanSquaredError(), "mae"


def last_activation(graph: Graph, ref: Ref) -> str:
    node = graph.nodes[ref.layer]
    if node.inner:
        return last_activation(node.inner, node.inner.output_refs[min(ref.output, len(node.inner.output_refs) - 1)])
    if node.class_name in _PASSES_VALUES_ON:
        return last_activation(graph, graph.call_at(ref.source).refs[0])
    return str(node.own_settings.get("activation", node.class_name.lower()))
