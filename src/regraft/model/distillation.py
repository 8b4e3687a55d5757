"""A training step that learns from a teacher's outputs as well as from the labels.

It is the model's own `train_step`, with another `compute_loss`. That has the gradient of a blend of the two losses, and
the value of the plain one, so the history means what it did.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import keras
from keras import ops

from regraft.errors import EditError
from regraft.graph.shapes import Shape, sizes_agree
from regraft.model.internals import loss_value, set_mask

TEMPERATURE = 2.0
TEACHER_SHARE = 0.75


class TaughtOutput(NamedTuple):
    """How one of the model's outputs is compared with the teacher's.

    Attributes:
        place: Among the model's outputs, as Keras flattens them.
        kind: Whether it holds one distribution over classes, a probability in each entry, or other values.
        loss: For values, what takes the teacher's in place of labels. None is the mean squared error.
        weight: As in `loss_weights`.
        logits: Whether the model gives logits, and whether the teacher does.
    """

    place: int
    name: str
    kind: Literal["classes", "binary", "values"]
    loss: Any
    weight: float
    logits: tuple[bool, bool]
    axis: int
    reduction: str | None

    def check_shapes(self, own: Shape, teachers: Shape) -> None:
        if not sizes_agree(own[1:], teachers[1:]):
            raise EditError(
                f'the output "{self.name}" has shape {(None, *own[1:])}, but the teacher gives {(None, *teachers[1:])}.'
            )


class TeacherTargets(NamedTuple):
    """For one batch.

    Attributes:
        arrays: For each of `outputs`, the teacher's "values", any "sample_weight", and any "mask" of what has a label.
    """

    outputs: tuple[TaughtOutput, ...]
    arrays: Sequence[Mapping[str, Any]]


class TeacherUnused(EditError):
    """A step of the user's has had no use for the teacher. If it was eager, it has trained all the same."""


class DistillingStep:
    """Like `model.train_step`, but its data is a pair of the batch and the `arrays` of `TeacherTargets`."""

    def __init__(self, model: Any, outputs: Sequence[TaughtOutput]) -> None:
        self._model, self._outputs = model, outputs
        self._own_step, self._own_loss = model.train_step, model.compute_loss
        self._step = threading.local()  # Each replica of a strategy has a thread, and they take turns within a step.

    @contextmanager
    def in_place(self, **others: Any) -> Iterator[None]:
        """In here it is the model's `train_step`. Keras tracks neither it nor the `others`, and all are put back."""
        held, attributes = vars(self._model), {"train_step": self._train, "compute_loss": self._loss, **others}
        before = {name: held[name] for name in attributes if name in held}
        held.update(attributes)
        try:
            yield
        finally:
            for name in attributes:
                del held[name]
            held.update(before)

    def _train(self, *arguments: Any) -> Any:
        *state, (batch, arrays) = arguments  # Only JAX has a state.
        labels = keras.tree.flatten(batch[1]) if isinstance(batch, tuple) and len(batch) > 1 else []
        self._step.labels, self._step.arrays, self._step.is_taught = set(map(id, labels)), arrays, False
        try:
            result = self._own_step(*state, batch)
        finally:
            del self._step.arrays
        if not self._step.is_taught:
            raise TeacherUnused(
                "the model's own train_step cannot learn from a teacher. To do so, it must give the batch's labels, "
                "unchanged, and the model's outputs to self.compute_loss(x, y, y_pred)."
            )
        return result

    def _loss(self, *args: Any, **kwargs: Any) -> Any:
        plain, step = self._own_loss(*args, **kwargs), self._step
        given = dict(zip(("x", "y", "y_pred"), args, strict=False)) | kwargs
        if not hasattr(step, "arrays") or given.get("y_pred") is None:
            return plain
        # A step that makes labels of its own has mixed or moved the rows, which the teacher has not seen.
        if step.labels and not step.labels.issuperset(map(id, keras.tree.flatten(given.get("y")))):
            return plain
        step.is_taught, predicted = True, keras.tree.flatten(given["y_pred"])
        terms = (_loss_of(each, predicted[each.place], of) for each, of in zip(self._outputs, step.arrays, strict=True))
        blend = (1 - TEACHER_SHARE) * plain + TEACHER_SHARE * sum(ops.cast(each, plain.dtype) for each in terms)
        return ops.stop_gradient(plain) + (blend - ops.stop_gradient(blend))


def _loss_of(output: TaughtOutput, predicted: Any, arrays: Mapping[str, Any]) -> Any:
    output.check_shapes(tuple(predicted.shape), tuple(arrays["values"].shape))
    if output.kind == "values":
        loss = output.loss or keras.losses.MeanSquaredError(output.reduction)
    else:
        loss = _SoftenedCrossentropy(output, arrays.get("mask"))
    return output.weight * loss_value(loss, arrays["values"], predicted, arrays.get("sample_weight"))


class _SoftenedCrossentropy(keras.losses.Loss):
    """Hinton's loss. As for any of Keras' losses, the output's mask and the sample weights apply to it."""

    def __init__(self, output: TaughtOutput, mask: Any | None) -> None:
        super().__init__(name="distillation", reduction=output.reduction)
        self._output, self._labelled = output, mask

    def call(self, y_true: Any, y_pred: Any) -> Any:
        own, teachers = map(self._softened_logits, (y_pred, y_true), self._output.logits)
        if self._output.kind == "classes":
            axis = self._output.axis
            losses = -ops.sum(ops.softmax(teachers, axis) * ops.log_softmax(own, axis), axis)
        else:
            losses = ops.softplus(own) - ops.sigmoid(teachers) * own
            losses = ops.mean(losses, self._output.axis) if len(own.shape) > 1 else losses
        losses *= TEMPERATURE**2  # Its gradient then has the size of the labels'.
        if self._labelled is not None:
            set_mask(losses, ops.reshape(self._labelled, ops.shape(losses)))
        return losses

    def _softened_logits(self, values: Any, are_logits: bool) -> Any:
        if are_logits:
            return values / TEMPERATURE
        least = keras.config.epsilon()
        against = ops.log(ops.maximum(1 - values, least)) if self._output.kind == "binary" else 0
        return (ops.log(ops.maximum(values, least)) - against) / TEMPERATURE
