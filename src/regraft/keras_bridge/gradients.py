"""Gradients that touch neither the variables nor the optimizer."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import keras

from regraft.keras_bridge.fetching import tensor_of
from regraft.keras_bridge.privates import get_loss

LossAndRest = Callable[[dict[int, Any]], tuple[Any, list[Any]]]


def squared_gradients(function: LossAndRest, variables: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Each variable's sum of squared gradients, and whatever else `function` gives.

    `function` takes values that stand in for the variables, by id.
    """

    def call(values: Sequence[Any]) -> tuple[Any, list[Any]]:
        return function(dict(zip(map(id, variables), values, strict=True)))

    values = list(map(tensor_of, variables))
    match keras.backend.backend():
        case "tensorflow":
            tf = sys.modules["tensorflow"]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(values)
                loss, rest = call(values)
            found = tape.gradient(loss, values, unconnected_gradients="zero")
            # An embedding's gradient comes as rows that may repeat, which converting adds up.
            return [tf.nn.l2_loss(tf.cast(tf.convert_to_tensor(each), "float32")) * 2 for each in found], rest
        case "torch":
            torch = sys.modules["torch"]
            with torch.enable_grad():
                loss, rest = call([value.requires_grad_() for value in values])
                found = torch.autograd.grad(loss, values, materialize_grads=True)
            return [each.float().square().sum() for each in found], rest
        case _:
            found, rest = sys.modules["jax"].grad(call, has_aux=True)(values)
            return [(each.astype("float32") ** 2).sum() for each in found], rest


def loss_value(loss: Any, labels: Any, output: Any, sample_weight: Any) -> Any:
    """`loss` is in any form that `compile` takes for one output."""
    made = get_loss(loss, labels, output)
    return made(labels, output, sample_weight)
