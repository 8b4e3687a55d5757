"""The names by which a config refers to classes and functions: Keras' own, and the user's."""

import json
import sys
import types
from contextlib import suppress
from typing import Any

import keras

from regraft.graph.structure import Json
from regraft.model.internals import (
    FUNCTIONAL_MODULE,
    LEGACY_LAYERS_MODULE,
    LEGACY_LOSSES_MODULE,
    TORCH_OPTIMIZERS_PACKAGE,
    exported_as,
)


def home_of(thing: Any) -> str:
    """The private package in which something public is defined, as the start of a module's name."""
    package = str(thing.__module__).rpartition(".")[0]
    return f"{package if package.count('.') > 1 else thing.__module__}."


# By where they are defined, since any module also holds what it imports. The layers that load files or wrap foreign
# code (TFSMLayer, TorchModuleWrapper, JaxLayer) are defined elsewhere.
_APPLICATIONS = (home_of(keras.applications.VGG16),)
_BOTH = (keras.activations.relu, keras.Operation, keras.Loss, keras.Metric, keras.random.SeedGenerator)
_SETTINGS = (keras.Initializer, keras.Regularizer, keras.constraints.Constraint, keras.DTypePolicy, keras.Quantizer)
_CLASSES = (
    *map(home_of, (*_BOTH, *_SETTINGS, keras.Layer, keras.Model, keras.Optimizer)),
    *(*_APPLICATIONS, f"{LEGACY_LAYERS_MODULE}.", f"{LEGACY_LOSSES_MODULE}."),
)
_FUNCTIONS = tuple(map(home_of, (*_BOTH, keras.layers.Add)))
_LOADERS = ("get", "serialize", "deserialize")

NO_MODULE = ""
"""The module of an entry that gives none. Keras then looks in these places."""

_CLASS_HOMES = (
    *("keras.layers", "keras.initializers", "keras.regularizers", "keras.constraints", "keras.dtype_policies"),
    *("keras.optimizers", "keras.optimizers.schedules", "keras.losses", "keras.metrics", "keras.models"),
    *(FUNCTIONAL_MODULE, LEGACY_LAYERS_MODULE, "keras.quantizers"),
)
_FUNCTION_HOMES = ("keras.activations", "keras.losses", "keras.metrics")


def is_stock(thing: Any) -> bool:
    return in_keras(thing.__module__)


def in_keras(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "keras"


def is_model_part(thing: Any) -> bool:
    """Whether it is a class or function of Keras' that only computes."""
    if isinstance(thing, type):
        return defined_in(thing, _CLASSES) and hasattr(thing, "from_config")
    if not isinstance(thing, types.FunctionType) or thing.__name__ in _LOADERS or not exported_as(thing):
        return False
    prepares_images = thing.__name__ == "preprocess_input" and defined_in(thing, _APPLICATIONS)
    return prepares_images or defined_in(thing, _FUNCTIONS)


def find_stock(module: object, name: str, *, function: bool) -> Any | None:
    """Whatever Keras has under that name, allowed or not. A module of None is the user's notebook."""
    if module == NO_MODULE or (function and module == "builtins"):
        homes: tuple[str, ...] = _FUNCTION_HOMES if function else _CLASS_HOMES
    elif str(module).startswith(TORCH_OPTIMIZERS_PACKAGE):
        homes = ("keras.optimizers",)  # On PyTorch an optimizer is written as a subclass that other backends lack.
    else:
        homes = (str(module),) if in_keras(module) else ()
    found = (vars(home).get(name) for home in map(sys.modules.get, homes) if home)
    return next((each for each in found if each is not None), None)


def public_name(thing: Any) -> tuple[str, str]:
    """The module and the name under which Keras' deserializer finds exactly this."""
    module, _, name = (exported_as(thing) or f"{thing.__module__}.{thing.__name__}").rpartition(".")
    return module, name


def defined_in(thing: Any, homes: tuple[str, ...]) -> bool:
    return f"{thing.__module__}.".startswith(homes)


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
