"""An activation in any of its forms: a layer's setting, a layer of its own, or an operation."""

from typing import Any

import keras

from regraft.errors import EditError, cause_of
from regraft.graph.structure import Node, is_keras_class, paths_of, setting_at
from regraft.model.keras_context import KerasContext

_ACTIVATIONS = {
    **{"ReLU": "relu", "LeakyReLU": "leaky_relu", "ELU": "elu", "Softmax": "softmax"},
    **{"Relu": "relu", "Relu6": "relu6", "LeakyRelu": "leaky_relu", "Elu": "elu", "Selu": "selu", "Gelu": "gelu"},
    **{"Silu": "silu", "HardSilu": "hard_silu", "Sigmoid": "sigmoid", "HardSigmoid": "hard_sigmoid", "Tanh": "tanh"},
}
"""By class, the layers and operations that are nothing but an activation."""


def is_only_activation(node: Node) -> bool:
    """Whether it is one that has no `activation` to set, such as a ReLU layer."""
    return not node.inner and is_keras_class(node.spec) and node.class_name in _ACTIVATIONS


def activation_of(node: Node) -> str | None:
    settings = node.settings
    if not is_only_activation(node):
        name = next((setting_at(settings, path) for path in paths_of("activation", settings)), None)
        return name if isinstance(name, str) else None
    if node.class_name != "ReLU":
        return _ACTIVATIONS[node.class_name]
    form = settings.get("max_value"), settings.get("negative_slope") or 0, settings.get("threshold") or 0
    return {(None, 0, 0): "relu", (6, 0, 0): "relu6"}.get(form)


def activation_in_place_of(node: Node, activation: Any, context: KerasContext) -> Any:
    """An Activation with the node's name and dtype policy."""
    dtype = node.original and getattr(node.original.layer, "dtype_policy", None)
    try:
        with context.local():
            return keras.layers.Activation(activation, name=node.name, dtype=dtype, trainable=node.trainable)
    except (TypeError, ValueError) as error:
        raise EditError(cause_of(error)) from error
