"""The layers within a live model, in the order and under the names that its file has for them."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import keras

from regraft.keras_bridge.variables import parts_of


@dataclass(frozen=True)
class Outline:
    """Conversion renames layers and adds some, after which Keras may list them in another order."""

    old_names: Mapping[str, str] = field(default_factory=dict)
    places: Mapping[tuple[str, str], int] = field(default_factory=dict)
    classes: Mapping[tuple[str, str], str] = field(default_factory=dict)
    held_frozen: Container[str] = ()

    def name_of(self, layer: Any) -> str:
        return self.old_names.get(layer.name, layer.name)

    def class_of(self, model: Any, layer: Any) -> str:
        """A nested Sequential that is handed a mask becomes Functional."""
        was_sequential = self.classes.get((model.name, layer.name)) == "Sequential"
        return "Sequential" if was_sequential else type(layer).__name__

    def was_trainable(self, layer: Any) -> bool:
        """By its own flag, though the model around it may have been frozen."""
        return bool(layer.trainable) or layer.name in self.held_frozen

    def weighted(self, model: Any) -> list[Any]:
        layers = [layer for layer in model.layers if layer.weights]
        return sorted(layers, key=lambda layer: self.places.get((model.name, layer.name), 0))

    def leaves(self, layer: Any, above: tuple[str, ...] = ()) -> Iterator[tuple[Any, tuple[str, ...]]]:
        """The layers with weights that are not models, each with the names of the models that it is in."""
        if (model := model_in(layer)) is None:
            yield layer, above
            return
        for each in self.weighted(model):
            yield from self.leaves(each, (*above, self.name_of(layer)))

    def distinct_leaves(self, layer: Any) -> list[Any]:
        return distinct(leaf for leaf, _ in self.leaves(layer))


def model_in(layer: Any) -> Any | None:
    """The graph of layers that a layer is or wraps."""
    if isinstance(layer, keras.layers.TimeDistributed):
        return model_in(layer.layer)
    return layer if isinstance(layer, keras.Sequential | keras.Function) else None


def everything_in(layer: Any) -> list[Any]:
    return [part for part in parts_of(layer).values() if isinstance(part, keras.Layer)]


def distinct(things: Any) -> list[Any]:
    return list({id(each): each for each in things}.values())
