"""The layers within a live model, in the order and under the names that its file has for them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras

from regraft.keras_bridge.variables import parts_of


@dataclass
class Outline:
    """Conversion renames layers and adds some, after which Keras may list them in another order.

    Attributes:
        old_names: What the file calls each layer, by its new name.
        places: Where the file lists each layer, by the names of its model and itself.
        classes: The class that each layer stands for in the file, by the same names.
        held_frozen: The layers that were set to train within a frozen model, where Keras 2 did not train them.
    """

    old_names: dict[str, str] = field(default_factory=dict)
    places: dict[tuple[str, str], int] = field(default_factory=dict)
    classes: dict[tuple[str, str], str] = field(default_factory=dict)
    held_frozen: set[str] = field(default_factory=set)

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
