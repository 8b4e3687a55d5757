"""Fitting the settings in a config to the installed Keras, which refuses any that it does not know."""

import functools
import inspect
from typing import Any

import keras

from regraft.errors import FormatError
from regraft.files.read.topology import dicts_in, settings_of
from regraft.graph.names import free_name
from regraft.graph.read import is_model
from regraft.graph.structure import Json
from regraft.keras_bridge.internals import OPS_PACKAGE
from regraft.keras_bridge.stock import UNSAID, find_stock, is_model_part, public_name

_TAKEN_FROM_KWARGS = {"vocabulary_size"}
_NEUTRAL = {"groups": 1, "num_constants": 0, "decay": 0, "axis": -1, "label_smoothing": 0, "oov_method": "floormod"}
"""Values with which a class does the same as in a release that lacks the setting."""
_PACKAGES = ("layers", "src.ops.", "initializers", "regularizers", "constraints", "optimizers", "losses", "metrics")
_FITTED = tuple(f"keras.{package}" for package in _PACKAGES)
_OPERATIONS = ("numpy", "nn", "core", "math", "linalg", "image")


def stock_class(name: str) -> Any | None:
    found = find_stock(UNSAID, name, function=False)
    return found if isinstance(found, type) and is_model_part(found) else None


def stock_entry(cls: Any, settings: Json) -> Json:
    module, name = public_name(cls)
    return {"module": module, "class_name": name, "config": settings, "registered_name": None}


def layer_entry(class_name: str, **settings: Any) -> Json:
    return stock_entry(getattr(keras.layers, class_name), settings)


def operation_entry(class_name: str, **settings: Any) -> Json | None:
    modules = (OPS_PACKAGE + module for module in _OPERATIONS)
    module = next((each for each in modules if isinstance(find_stock(each, class_name, function=False), type)), None)
    entry = {"module": module, "class_name": class_name, "config": settings, "registered_name": class_name}
    return entry if module else None


@functools.cache
def parameters_of(cls: type) -> dict[str, Any]:
    """What the class takes, with the defaults."""
    found: dict[str, Any] = {}
    for init in (vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base)):
        own = inspect.signature(init).parameters
        found = {name: each.default for name, each in own.items()} | found
        if not any(each.kind is each.VAR_KEYWORD for each in own.values()):
            break
    return found


def known_to(cls: Any, settings: Json, label: str) -> Json:
    """Without the settings that the class lacks, each of which must be switched off."""
    if unknown := _drop_switched_off(cls, settings):
        key = unknown[0]
        raise FormatError(
            f"{label} has {key}={settings[key]!r}, which Keras {keras.__version__} has no setting for. Save the model "
            f'without it or, if the class is your own, give it: custom_objects={{"{cls.__name__}": …}}.'
        )
    return settings


def fit_keras_3(config: Json, supplied: Any) -> None:
    """Mends a config from another release of Keras 3, or from its `.h5` files, which name no modules."""
    for entry in list(dicts_in(config)):
        name, settings = entry.get("class_name"), entry.get("config")
        if not isinstance(name, str) or not isinstance(settings, dict) or name.startswith("__"):
            continue
        if "module" not in entry and not supplied(name):
            is_operation = entry.get("inbound_nodes") and "trainable" not in settings
            cls = stock_class(name)
            entry |= (is_operation and operation_entry(name, **settings)) or (stock_entry(cls, settings) if cls else {})
    drop_unknown_settings(config)


def drop_unknown_settings(nest: Any) -> None:
    """A later Keras writes settings that this one lacks. Those that are switched off go."""
    for entry in list(dicts_in(nest)):
        name, module, settings = entry.get("class_name"), entry.get("module"), settings_of(entry)
        if not (settings and isinstance(name, str) and isinstance(module, str) and module.startswith(_FITTED)):
            continue
        cls = find_stock(module, name, function=False)
        if isinstance(cls, type) and is_model_part(cls):
            _drop_switched_off(cls, settings)


def with_inputs(entry: Json, *, nested: bool = False) -> Json | None:
    """A Sequential may lack an input. That of a nested one follows whatever feeds it, so any will do."""
    if not is_model(entry):
        return entry if nested else None
    layers = [with_inputs(each, nested=True) for each in entry["config"]["layers"]]
    if "input_layers" not in entry["config"] and not (layers and (layers[0] or {}).get("class_name") == "InputLayer"):
        shape = entry["config"].get("build_input_shape") or (entry.get("build_config") or {}).get("input_shape")
        if not nested and not shape:
            return None
        name = free_name("input_layer", [str(settings_of(each).get("name")) for each in layers])
        layers.insert(0, layer_entry("InputLayer", batch_shape=shape or [], name=name))
    return {**entry, "config": {**entry["config"], "layers": layers}}


def _drop_switched_off(cls: type, settings: Json) -> list[str]:
    """Takes out the settings that the class lacks and that are off. Returns those that it lacks and that are on."""
    known = parameters_of(cls)
    if "renorm" not in known and not settings.get("renorm"):
        settings.pop("renorm_momentum", None)
    unknown = [key for key in settings if key not in known and key not in _TAKEN_FROM_KWARGS]
    for key in unknown:
        if _is_off(key, settings[key]):
            del settings[key]
    return [key for key in unknown if key in settings]


def _is_off(key: str, value: Any) -> bool:
    if key == "trainable":  # A layer that does not take it has no weights.
        return True
    return value is None or value is False or value == {} or (key in _NEUTRAL and value == _NEUTRAL[key])
