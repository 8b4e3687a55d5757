"""How a workspace names classes and functions, and makes objects from their configs."""

import types
import warnings
from collections.abc import Mapping
from typing import Any

import keras

from regraft.graph.nests import as_json, substitute
from regraft.graph.shapes import is_shape
from regraft.graph.structure import Json, Node
from regraft.model.config_names import is_stock
from regraft.model.config_safety import safe_config
from regraft.model.copying import is_users
from regraft.model.hub_classes import in_hub
from regraft.model.hub_names import only_computes
from regraft.model.keras_context import custom_objects
from regraft.model.remaking import instantiate
from regraft.model.variables import make_unallocated


def with_code_by_name(nest: Any, objects: Mapping[str, Any]) -> Any:
    """A config for a file, whose functions are among `objects`.

    Bytecode would never be loaded, and what a lambda closes over may be the data. A function of KerasHub's gets the
    module that Keras leaves out.
    """

    def is_code(part: Any) -> bool:
        return isinstance(part, dict) and part.get("class_name") in ("__lambda__", "function")

    def named(entry: Json) -> Json:
        if entry["class_name"] == "__lambda__":
            return {"class_name": "__lambda__", "config": {}}
        function = objects.get(str(entry.get("config")))
        return {**entry, "module": function.__module__} if function and only_computes(function) else entry

    return substitute(nest, is_code, named)


def made_from(entry: Json, objects: Mapping[str, Any]) -> Any:
    """The object of a config, which is vetted first. A layer is unbuilt, and its variables have no values."""
    entry = as_json(entry)
    if "name" in entry:  # Only that of a layer has one, as in a model's config.
        node = Node(entry.pop("name"), entry, objects=objects)
        return make_unallocated(lambda: instantiate(node))[0]
    safe, found = safe_config(entry, objects)
    with custom_objects(found):
        return keras.saving.deserialize_keras_object(safe)


def build_unallocated(layer: Any, build_config: Json | None) -> None:
    """As Keras does when it loads a layer."""
    if build_config and not layer.built:
        shapes = substitute(build_config, is_shape, tuple)
        with warnings.catch_warnings(action="ignore"):
            make_unallocated(lambda: layer.build_from_config(shapes))


def has_assets(thing: Any) -> bool:
    """Whether it saves files beside its config, as a tokenizer does. Keras' own vocabularies go into the config."""
    return isinstance(thing, keras.Layer) and hasattr(thing, "save_assets") and not is_stock(thing.save_assets)


def is_own_method(function: Any) -> bool:
    """Whether the user wrote it. Those that a class has from Keras or KerasHub include loaders."""
    return isinstance(function, types.FunctionType) and is_users(function) and not in_hub(function.__module__)
