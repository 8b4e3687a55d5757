"""Copying a built layer object, which is much quicker than making and building it from its config.

Only for Keras' own simple layers, whose state is all in plain attributes. The template is the layer that checking
built: it has no values and is in no model.
"""

import types
from collections.abc import Mapping
from typing import Any

import keras
from keras.src.utils import tracking

from regraft.keras_bridge.variables import take_settings, variables_of

_STORES = ("trainable_variables", "non_trainable_variables")
_WRAPPERS = ("build", "quantize")
_MADE_ANEW = {*_WRAPPERS, "_tracker", "_layers", "_metrics", "_seed_generators", *(f"_{name}" for name in _STORES)}
_TRACKED = (tracking.TrackedList, tracking.TrackedDict, tracking.TrackedSet)


def can_stamp(layer: Any) -> bool:
    module = type(layer).__module__
    if not module.startswith("keras.src.layers.") or "preprocessing" in module or keras.backend.backend() == "torch":
        return False
    if isinstance(layer, keras.layers.InputLayer) or layer._layers or layer._seed_generators or layer._metrics:
        return False
    # Such an attribute would go on pointing at the template. Keras' own wrappers are made anew for each object.
    own = {name: value for name, value in vars(layer).items() if name not in _WRAPPERS}
    return not any(isinstance(value, types.MethodType) or getattr(value, "__closure__", None) for value in own.values())


def stamp(template: Any, variables: Mapping[str, Any], path: str) -> Any:
    """A layer like `template` that has never been called, and holds `variables`."""
    swaps = {}
    for name, placeholder in variables_of(template).items():
        swaps[id(placeholder)] = take_settings(variables[name], placeholder, f"{path}/{name}")
    layer = template.__new__(type(template))
    attributes, tracker = vars(layer), layer._tracker

    def copy(value: Any) -> Any:
        kind = type(value)
        if isinstance(value, dict):
            copied = kind({key: copy(item) for key, item in value.items()})
        elif kind in (list, tuple, set, *_TRACKED):
            copied = kind([copy(item) for item in value])
        elif kind.__name__ == "TrackableReference":
            return kind(value.name, copy(value.ref))
        else:
            return swaps.get(id(value), value)
        if kind in _TRACKED:
            copied.tracker = tracker
        return copied

    for name, value in vars(template).items():
        if name not in _MADE_ANEW:
            attributes[name] = copy(type(value)() if name in ("_inbound_nodes", "_outbound_nodes") else value)
    for store in _STORES:
        for placeholder in getattr(template, f"_{store}"):
            tracker.add_to_store(store, swaps[id(placeholder)])
    layer._lock_state()
    return layer
