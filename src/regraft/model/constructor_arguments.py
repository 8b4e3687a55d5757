"""A config that a layer's constructor takes, where its own `get_config` fails, or lacks or adds arguments.

The values come from Keras' record of how the layer was made, or else from its attributes of the same names. Like any
config, the result is compared with the live layer before regraft relies on it.
"""

import functools
import inspect
from collections.abc import Container, Mapping
from contextlib import suppress
from inspect import Parameter
from typing import Any

import keras

from regraft.model.config_names import in_keras
from regraft.model.internals import Functional, recorded_arguments

_OF_ANY_LAYER = ("name", "trainable", "dtype")
_UNKNOWN = object()


def complete_config(layer: Any) -> None:
    """Gives this one object a `get_config` of its own, if that of its class will not do and a better one is known."""
    cls: Any = type(layer)
    if in_keras(cls.__module__) or isinstance(layer, Functional | keras.Sequential) or "get_config" in vars(layer):
        return
    written = _written(layer)
    if (completed := _completed(layer, written)) is not None and completed.keys() != (written or {}).keys():
        vars(layer)["get_config"] = functools.partial(_config_of, layer)


def own_parameters(cls: Any) -> Mapping[str, Parameter]:
    """Those of a class that is not Keras' own, if its config is handed to its constructor as it is."""
    is_own = isinstance(cls, type) and not in_keras(cls.__module__) and in_keras(cls.from_config.__module__)  # type: ignore[attr-defined]
    return _arguments_of(cls)[0] if is_own and not issubclass(cls, Functional | keras.Sequential) else {}


def takes_keyword(cls: Any, name: str) -> bool:
    return name in _arguments_of(cls)[1]


def plain_arguments(layer: Any) -> dict[str, Any]:
    """What the layer was made with, as far as that is known and a config can hold it."""
    parameters = own_parameters(type(layer))
    found = {name: _as_setting(_argument(layer, name), each.default) for name, each in parameters.items()}
    return {name: value for name, value in found.items() if value is not _UNKNOWN and name not in _OF_ANY_LAYER}


def held_arguments(layer: Any, config: Container[str]) -> dict[str, Any]:
    """The objects, such as functions or arrays, without which its constructor cannot be called on `config`."""
    required = (name for name, each in own_parameters(type(layer)).items() if each.default is Parameter.empty)
    found = {name: _argument(layer, name) for name in required if name not in config}
    return {name: value for name, value in found.items() if value is not _UNKNOWN}


def is_plain(value: Any) -> bool:
    """Whether it is nothing but numbers, text and None, at any depth."""
    return all(isinstance(each, str | int | float | None) for each in keras.tree.flatten(value))


def _argument(layer: Any, name: str) -> Any:
    return recorded_arguments(layer).get(name, getattr(layer, name, getattr(layer, f"_{name}", _UNKNOWN)))


def _config_of(layer: Any) -> dict[str, Any]:
    return _completed(layer, _written(layer)) or type(layer).get_config(layer)


def _written(layer: Any) -> Mapping[str, Any] | None:
    with suppress(Exception):  # Whatever the class's get_config raises.
        return dict(type(layer).get_config(layer))
    return None


def _completed(layer: Any, written: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """None if too little is known. With no `written` config to go by, every argument must be."""
    cls: Any = type(layer)
    parameters, taken = _arguments_of(cls)
    recorded = recorded_arguments(layer)
    if written is None:
        config = {"name": layer.name, "trainable": getattr(layer, "trainable", True)}
        config["dtype"] = keras.dtype_policies.serialize(getattr(layer, "dtype_policy", keras.config.dtype_policy()))
        config |= {key: value for key, value in recorded.items() if key not in (*config, *parameters)}
    elif not in_keras(cls.from_config.__module__):  # It may give the keys any meaning.
        return None
    else:
        config = {key: value for key, value in written.items() if key in taken or key in recorded}
    for name in (name for name in parameters if name not in config and name not in _OF_ANY_LAYER):
        default = parameters[name].default
        value = _as_setting(_argument(layer, name), default)
        if value is _UNKNOWN and (written is None or default is Parameter.empty):
            return None
        if value is not _UNKNOWN and (written is None or value != default):
            config[name] = value
    return config


def _as_setting(value: Any, default: Any) -> Any:
    """A constructor whose default is the name of an activation or initializer takes its config too."""
    if is_plain(value):
        return value
    if isinstance(default, str) and isinstance(value, keras.Initializer):
        return keras.initializers.serialize(value)
    if isinstance(default, str) and inspect.isfunction(value) and in_keras(value.__module__):
        return keras.activations.serialize(value)
    return _UNKNOWN


@functools.lru_cache(maxsize=256)
def _arguments_of(cls: Any) -> tuple[dict[str, Parameter], frozenset[object]]:
    """Those that its own constructor names, and every keyword that this or one to which it hands on may take."""
    named, taken = [], set[object](_OF_ANY_LAYER)
    for init in (vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base)):
        given = list(inspect.signature(init).parameters.values())[1:]
        named.append(
            {each.name: each for each in given if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
        )
        taken |= named[-1].keys()
        if not any(each.kind is each.VAR_KEYWORD for each in given):
            break
        code = getattr(inspect.unwrap(init), "__code__", None)
        taken |= {each for each in getattr(code, "co_consts", ()) if isinstance(each, str)}  # As in kwargs.pop("size").
    return named[0], frozenset(taken)
