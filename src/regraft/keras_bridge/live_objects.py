"""The user's classes and functions, by the names under which a config has them."""

import json
import types
from contextlib import suppress
from typing import Any

import keras

from regraft.graph.structure import Json
from regraft.keras_bridge.stock import find_stock, is_model_part


def lambda_key(entry: Json) -> str:
    """The name under which a node keeps the live lambda that `entry` was written from."""
    config = entry["config"]
    dump = config.get("value") or [config.get(key) for key in ("code", "defaults", "closure")]
    return f"<lambda {json.dumps(dump)}>"


def live_objects(values: Any) -> dict[str, Any]:
    """The functions and classes among `values` that a config alone cannot name, by the names that it gives them."""
    objects: dict[str, Any] = {}
    for value in values:
        if isinstance(value, types.FunctionType):
            if value.__name__ == "<lambda>":
                with suppress(TypeError, ValueError):  # Then no config holds it either.
                    # Unlike `serialize`, a Lambda does not ask for the function's source, which there may not be.
                    objects[lambda_key(keras.layers.Lambda(value, name="key").get_config()["function"])] = value
            elif not _is_found_by_name(value):
                objects[keras.saving.get_registered_name(value)] = value
        elif not isinstance(value, type) and hasattr(type(value), "get_config") and not is_model_part(type(value)):
            objects[keras.saving.get_registered_name(type(value))] = type(value)
    return objects


def _is_found_by_name(function: Any) -> bool:
    """Keras 3.13 writes no module for a function, so one from `keras.ops` would be lost."""
    if not is_model_part(function):
        return False
    entry = keras.saving.serialize_keras_object(function)
    return find_stock(entry["module"], entry["config"], function=True) is function
