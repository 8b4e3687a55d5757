"""What a layer itself holds: its sublayers and variables, and which of those are frozen."""

from typing import Any

import keras


def sublayers(layer: Any) -> list[Any]:
    return list(layer._layers)


def layers_within(layer: Any) -> list[Any]:
    """The layer or model, and every layer in it at any depth. An operation has none."""
    if not isinstance(layer, keras.Layer):
        return []
    return list(layer._flatten_layers())


def own_variables(layer: Any) -> list[Any]:
    """A layer's weights, without those of its sublayers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def random_states(layer: Any) -> list[Any]:
    return [each.state for each in layer._seed_generators]


def running_states(layer: Any) -> list[Any]:
    """Those of a stateful RNN, which Keras does not list among its variables."""
    states = keras.tree.flatten(vars(layer).get("states")) if isinstance(layer, keras.layers.RNN) else ()
    return [each for each in states if isinstance(each, keras.Variable)]


def trainable_kind(layer: Any) -> list[Any]:
    """The variables, at any depth, that train when nothing is frozen."""
    return [variable for part in layers_within(layer) for variable in part._trainable_variables]


def set_own_flag(layer: Any, trainable: bool) -> None:
    """Keras' setter would overwrite the flag of each sublayer and variable."""
    vars(layer)["_trainable"] = trainable
