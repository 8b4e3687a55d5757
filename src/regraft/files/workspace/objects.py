"""Losses, metrics, schedules and the like in a workspace. Code is never stored, only its name."""

import warnings
from typing import Any

import keras

from regraft.errors import EditError, cause_of
from regraft.graph.nests import substitute
from regraft.keras_bridge.compilation import check_comes_back
from regraft.keras_bridge.originals import serialize
from regraft.keras_bridge.safety import admit
from regraft.training.portraits import Given, portrait


def without_bytecode(nest: Any) -> Any:
    """It would never be loaded, and what a lambda closes over may be the data."""

    def is_lambda(part: Any) -> bool:
        return isinstance(part, dict) and part.get("class_name") == "__lambda__"

    return substitute(nest, is_lambda, lambda _: {"class_name": "__lambda__", "config": {}})


def write_objects(nest: Any, what: str) -> Any:
    """Lists and dicts stay as they are. Code that has no config, such as a partial, is asked for by name."""

    def write(thing: Any) -> Any:
        check_comes_back(thing, what)
        if not isinstance(plain := portrait(thing, what), Given):
            return plain if isinstance(plain, int | float) else without_bytecode(serialize(thing))
        name = getattr(thing, "__name__", type(thing).__name__)
        warnings.warn(
            f'The {what} "{name}" is code with no config, so the workspace holds only its name. '
            f'Load it with custom_objects={{"{name}": the object itself}}.',
            stacklevel=2,
        )
        return {"class_name": "__given__", "name": name}

    return substitute(nest, lambda part: not isinstance(part, list | tuple | dict), write)


def read_objects(nest: Any, what: str) -> Any:
    """The user's custom objects are in scope."""

    def is_object(part: Any) -> bool:
        return isinstance(part, dict) and isinstance(part.get("class_name"), str)

    def read(entry: Any, key: str) -> Any:
        if entry["class_name"] == "__given__":
            thing = keras.saving.get_registered_object(entry["name"])
            if thing is None or isinstance(thing, type):
                raise EditError(
                    f'the {what} had no config. Give the object itself: custom_objects={{"{entry["name"]}": …}}.'
                )
            return thing
        safe, objects = admit({key: entry}, None)
        try:
            return keras.saving.deserialize_keras_object(safe[key], custom_objects=objects)
        except Exception as error:
            raise EditError(f"the {what} cannot be made from its config. {cause_of(error)}") from error

    def walk(part: Any, key: str) -> Any:
        if is_object(part):
            return read(part, key)
        if isinstance(part, dict):
            return {name: walk(each, f"{key}.{name}") for name, each in part.items()}
        if isinstance(part, list):
            return [walk(each, f"{key}.{index}" if len(part) > 1 else key) for index, each in enumerate(part)]
        return part

    return walk(nest, what)
