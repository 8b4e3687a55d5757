"""Refusing a layer that holds something which would not survive being made again from its config."""

from typing import Any

import keras
import numpy as np

from regraft.errors import EditError
from regraft.graph.shapes import CheckedGraph
from regraft.keras_bridge.check import build_alone
from regraft.keras_bridge.describe import LiveLayers
from regraft.keras_bridge.stock import is_stock
from regraft.keras_bridge.variables import parts_of


def check_nothing_is_lost(checked: CheckedGraph, layers: LiveLayers) -> None:
    for path, node in checked.graph.walk():
        layer = layers.get(node.identity)
        if not isinstance(layer, keras.Layer):
            continue
        if not hasattr(layer, "get_vocabulary") and any(_is_adapted(part) for part in parts_of(layer).values()):
            raise EditError(
                f'"{path}" has an adapted vocabulary in a sublayer, which its config does not hold. '
                "Give that sublayer vocabulary=…, or make it a layer of the model."
            )
        if loose := _loose_arrays(layer):
            again = _loose_arrays(build_alone(node, checked.facts[node.identity].first_call)[0])
            for key, array in loose.items():
                if key in again and not np.array_equal(array, again[key]):
                    raise EditError(
                        f'"{path}" holds values in "{key[1]}" that are not a Keras weight, so every edit would lose '
                        "them. Make it with self.add_weight(…), and trainable=False if it should stay fixed."
                    )


def _is_adapted(part: Any) -> bool:
    return getattr(part, "input_vocabulary", ()) is None and bool(part.get_vocabulary(include_special_tokens=False))


def _loose_arrays(layer: Any) -> dict[tuple[str, str], Any]:
    """The arrays and tensors that the user's own classes keep in attributes."""
    arrays = {}
    for path, part in parts_of(layer).items():
        if isinstance(part, keras.Layer) and not is_stock(type(part)):
            for name, value in vars(part).items():
                if isinstance(value, np.ndarray):
                    arrays[path, name] = value
                elif keras.ops.is_tensor(value) and not isinstance(value, keras.Variable):
                    try:
                        arrays[path, name] = keras.ops.convert_to_numpy(value)
                    except Exception:
                        continue  # Left over from a trace, so it has no value to lose.
    return arrays
