"""What an output predicts: classes, yes or no, or values. The labels, the loss and the last activation tell."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from keras import ops

from regraft.data.data_checks import shape_of, shapes_fit
from regraft.errors import EditError
from regraft.graph.flat_graph import Wire
from regraft.graph.shapes import Shape
from regraft.insight.data_sample import LossTerm
from regraft.insight.layer_views import LayerIndex
from regraft.state.losses import PROBABILITIES, last_activation


class OutputTask(NamedTuple):
    """`classes` is 0 for regression. With "binary", each value of the output is a decision of its own."""

    kind: Literal["classes", "binary", "values"]
    classes: int = 0
    logits: bool = False
    channels_first: bool = False

    def answers(self, output: Any) -> Sequence[Any]:
        """On the device: the winning class and its probability, or else the values themselves."""
        if self.kind != "classes":
            return [output]
        output = ops.cast(ops.moveaxis(output, 1, -1) if self.channels_first else output, "float32")
        return [ops.argmax(output, axis=-1), ops.max(ops.softmax(output) if self.logits else output, axis=-1)]

    def as_labels(self, values: Any) -> Any:
        """On the host: values of the output in the units of the labels."""
        return (1 + np.tanh(values / 2)) / 2 if self.logits else values

    def read(self, answers: Sequence[Any]) -> tuple[Any, Any | None]:
        """On the host: predictions, with NaN where the model gives that, and their probabilities."""
        if self.kind == "values":
            return answers[0], None
        if self.kind == "classes":
            predicted, confidence = answers
        else:
            chance = self.as_labels(answers[0])
            predicted, confidence = chance > 0.5, np.maximum(chance, 1 - chance)
        return np.where(np.isfinite(confidence), predicted, np.nan), np.clip(confidence, 0, 1)


def task_of(index: LayerIndex, output: int, labels: Any, term: LossTerm) -> tuple[OutputTask, Any]:
    """The task, and the right answers: rows by positions, with NaN for those that do not count."""
    if labels is None:
        raise EditError("the data has no labels for this output.")
    if labels.dtype.kind not in "biuf":
        raise EditError("the labels are not numbers.")
    graph, wire = index.flat.checked.graph, index.flat.outputs[output]
    shape, activation = index.flat.spec_of(wire).shape, last_activation(graph, graph.output_refs[output])
    if not has_channels_first(index, wire, term):
        return _judged(labels, shape, activation, term)
    moved = np.moveaxis(labels, 1, -1) if labels.ndim == len(shape) else labels
    task, truth = _judged(moved, (shape[0], *shape[2:], shape[1]), activation, term)
    if task.kind != "classes" and shape[1] != 1:  # Each value is a position, in the order of the output.
        truth = np.moveaxis(truth.reshape(moved.shape), -1, 1).reshape(len(truth), -1)
    return task._replace(channels_first=True), truth


def has_channels_first(index: LayerIndex, wire: Wire, term: LossTerm) -> bool:
    """Of an output. Its softmax decides, then its loss, then the last layer that orders the axes, then its shape."""
    shape = index.flat.spec_of(wire).shape
    if len(shape) < 3:
        return False
    step, first_axis = index.flat.steps[wire.step], (1, 1 - len(shape))
    if step.node.class_name == "Softmax" and step.node.settings.get("axis") in first_axis:
        return True
    if term.is_cross_entropy and "categorical" in term.kind:
        return term.setting("axis") in first_axis
    while step.inputs and index.flat.spec_of(step.main).shape == shape and "data_format" not in step.node.settings:
        step = index.flat.steps[step.main.step]
    if given := step.node.settings.get("data_format"):
        return bool(given == "channels_first")
    return len(shape) == 4 and shape[1] in (1, 3) and shape[-1] not in (1, 3)


def _judged(labels: Any, output: Shape, activation: str, term: LossTerm) -> tuple[OutputTask, Any]:
    values, alike = labels.astype(np.float64), shapes_fit(shape_of(labels), output)
    width, loss = (output[-1] or 1) if len(output) > 1 else 1, term.kind
    logits = activation not in PROBABILITIES and not (term.is_cross_entropy and not term.setting("from_logits"))
    rows = len(values)
    if width > 1 and shapes_fit(shape_of(labels), output[:-1]) and (not alike or "sparse" in loss):
        if (ignored := term.setting("ignore_class")) is not None:
            values[values == ignored] = np.nan
        known = values[np.isfinite(values)]
        if np.any((known != np.round(known)) | (known < 0) | (known >= width)):
            raise EditError(
                f"the output has {width} classes, but the labels go from {known.min():g} to {known.max():g}."
            )
        return OutputTask("classes", width, logits), values.reshape(rows, -1)
    if not alike:
        raise EditError(f"the output has shape {output}, but the labels have {shape_of(labels)}.")
    zero_or_one = bool(np.all((values == 0) | (values == 1)))
    binary_loss = "binary" in loss or loss in ("bce", "hinge", "squaredhinge")
    if width > 1 and values.shape[-1] == width:
        one_hot = zero_or_one and bool(np.all(values.sum(-1) == 1))
        if one_hot or activation == "softmax" or "categorical" in loss:
            truth = np.where(values.sum(-1) > 0, values.argmax(-1), np.nan)
            return OutputTask("classes", width, logits), truth.reshape(rows, -1)
    if (zero_or_one and (binary_loss or activation == "sigmoid")) or (binary_loss and np.all(np.abs(values) == 1)):
        return OutputTask("binary", 2, logits), (values > 0).astype(np.float32).reshape(rows, -1)
    return OutputTask("values"), values.reshape(rows, -1)
