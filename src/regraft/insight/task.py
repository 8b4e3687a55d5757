"""What an output predicts, and reading its answers."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from keras import ops

from regraft.data.matching import shape_of, shapes_fit
from regraft.errors import EditError
from regraft.graph.shapes import Shape
from regraft.insight.objective import Term
from regraft.training.heads import PROBABILITIES


class Task(NamedTuple):
    """`classes` is 0 for regression. With "binary", each value of the output is a decision of its own."""

    kind: Literal["classes", "binary", "values"]
    classes: int = 0
    logits: bool = False

    def answers(self, output: Any) -> Sequence[Any]:
        """On the device: the winning class and its probability, or else the values themselves."""
        if self.kind != "classes":
            return [output]
        output = ops.cast(output, "float32")
        return [ops.argmax(output, axis=-1), ops.max(ops.softmax(output) if self.logits else output, axis=-1)]

    def read(self, answers: Sequence[Any]) -> tuple[Any, Any | None]:
        """On the host: predictions, with NaN where the model gives that, and their probabilities."""
        if self.kind == "values":
            return answers[0], None
        if self.kind == "classes":
            predicted, confidence = answers
        else:
            chance = (1 + np.tanh(answers[0] / 2)) / 2 if self.logits else answers[0]
            predicted, confidence = chance > 0.5, np.maximum(chance, 1 - chance)
        return np.where(np.isfinite(confidence), predicted, np.nan), np.clip(confidence, 0, 1)


def task_of(labels: Any, output: Shape, activation: str, term: Term) -> tuple[Task, Any]:
    """The task, and the right answers: rows by positions, with NaN for those that do not count."""
    if labels.dtype.kind not in "biuf":
        raise EditError("the labels are not numbers.")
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
        return Task("classes", width, logits), values.reshape(rows, -1)
    if not alike:
        raise EditError(f"the output has shape {output}, but the labels have {shape_of(labels)}.")
    zero_or_one = bool(np.all((values == 0) | (values == 1)))
    binary_loss = "binary" in loss or loss in ("bce", "hinge", "squaredhinge")
    if width > 1 and values.shape[-1] == width:
        one_hot = zero_or_one and bool(np.all(values.sum(-1) == 1))
        if one_hot or activation == "softmax" or "categorical" in loss:
            truth = np.where(values.sum(-1) > 0, values.argmax(-1), np.nan)
            return Task("classes", width, logits), truth.reshape(rows, -1)
    if (zero_or_one and (binary_loss or activation == "sigmoid")) or (binary_loss and np.all(np.abs(values) == 1)):
        return Task("binary", 2, logits), (values > 0).astype(np.float32).reshape(rows, -1)
    return Task("values"), values.reshape(rows, -1)
