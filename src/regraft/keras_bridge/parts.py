"""What a layer itself holds: its sublayers and variables, and which of those are frozen."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras

from regraft.keras_bridge.verdict import shares


def sublayers(layer: Any) -> list[Any]:
    if shares():
        return list(layer._layers)
    return [each for each in _held(layer) if isinstance(each, keras.Layer) and each is not layer]


def layers_within(layer: Any) -> list[Any]:
    """The layer or model, and every layer in it at any depth. An operation has none."""
    if not isinstance(layer, keras.Layer):
        return []
    if shares():
        return list(layer._flatten_layers())
    found, pending = dict[int, Any](), [layer]
    while pending:
        if id(part := pending.pop()) not in found:
            found[id(part)] = part
            pending.extend(reversed(sublayers(part)))
    return list(found.values())


def own_variables(layer: Any) -> list[Any]:
    """A layer's weights, without those of its sublayers."""
    if shares():
        return [*layer._trainable_variables, *layer._non_trainable_variables]
    held = set(map(id, _held(layer)))
    return [each for each in layer.weights if id(each) in held]


def random_states(layer: Any) -> list[Any]:
    held = layer._seed_generators if shares() else _held(layer)
    return [each.state for each in held if isinstance(each, keras.random.SeedGenerator)]


def trainable_kind(layer: Any) -> list[Any]:
    """The variables, at any depth, that train when nothing is frozen."""
    if shares():
        return [variable for part in layers_within(layer) for variable in part._trainable_variables]
    if not isinstance(layer, keras.Layer):
        return []
    with _flags_kept(layer):
        layer.trainable = True
        return [each for each in layer.weights if each.trainable]


def set_own_flag(layer: Any, trainable: bool) -> None:
    """Keras' setter would overwrite the flag of each sublayer and variable."""
    if shares():
        vars(layer)["_trainable"] = trainable
    elif layer.trainable != trainable:
        with _flags_kept(layer, first=1):
            layer.trainable = trainable


@contextmanager
def _flags_kept(layer: Any, first: int = 0) -> Iterator[None]:
    """From the outside in, since a layer passes its flag on."""
    flags = [(each, each.trainable) for each in (*layers_within(layer)[first:], *layer.weights)]
    try:
        yield
    finally:
        for each, flag in flags:
            each.trainable = flag


def _held(layer: Any) -> list[Any]:
    """What is in its attributes, whatever they are called, and in their lists and dicts. Each comes once."""
    found: dict[int, Any] = {}

    def visit(value: Any) -> None:
        if id(value) not in found:
            found[id(value)] = value
            items = list(value.values()) if isinstance(value, Mapping) else value
            for item in items if isinstance(items, list | tuple) else ():
                visit(item)

    visit(list(vars(layer).values()))
    return list(found.values())
