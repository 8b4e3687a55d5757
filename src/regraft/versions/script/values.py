"""Keras' serialized objects as constructor calls, with only the settings that are needed.

Each call is tried out, and is written only if it gives the very config that it stands for.
"""

import inspect
import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import keras
import numpy as np

from regraft.graph.names import looks_automatic
from regraft.graph.structure import Json
from regraft.keras_bridge.context import Context
from regraft.keras_bridge.internals import TORCH_OPTIMIZERS_PACKAGE
from regraft.keras_bridge.live_objects import lambda_key
from regraft.keras_bridge.originals import serialize
from regraft.training.portraits import Given, Serialized
from regraft.versions.script.names import Names
from regraft.versions.script.syntax import call, is_name, keywords, literal, text

_NOT_SETTINGS = ("build_config", "compile_config", "shared_object_id")
_IMPLIED = ("dtype", "name")


class Unwritable(Exception):
    pass


class Values:
    def __init__(self, context: Context, names: Names) -> None:
        self.names = names
        self._context = context
        self._float32 = context.is_float32
        self._written: dict[Any, str] = {}

    def of_portrait(self, portrait: Any) -> str:
        def special(part: Any) -> str | None:
            if isinstance(part, Serialized):
                with suppress(Unwritable):
                    return self.of_entry(part.entry, part.objects, part.otherwise.name)
                part = part.otherwise
            return self.names.of_given(part) if isinstance(part, Given) else None

        return literal(portrait, special)

    def of_entry(self, entry: Any, objects: Mapping[str, Any], owner: str) -> str:
        """Raises `Unwritable` if no code gives it."""
        with self._context.without_side_effects(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return self._value(_settings_only(entry), objects, owner)

    def _value(self, value: Any, objects: Mapping[str, Any], owner: str, tuples: bool = False) -> str:
        def special(part: Any) -> str | None:
            if tuples and isinstance(part, list) and part and all(isinstance(each, int | None) for each in part):
                return literal(tuple(part))
            if not (isinstance(part, dict) and isinstance(part.get("class_name"), str) and "config" in part):
                return None
            key = json.dumps(part), *map(id, objects.values())
            if key not in self._written:
                self._written[key] = self._object(part, objects, owner)
            return self._written[key]

        return literal(value, special)

    def _object(self, entry: Json, objects: Mapping[str, Any], owner: str) -> str:
        config = entry["config"]
        with suppress(Exception):  # The user's constructors run here, with whatever settings are tried.
            match entry["class_name"]:
                case "__tuple__":
                    return self._value(tuple(config["value"]), objects, owner)
                case "__numpy__" | "__tensor__" as kind:
                    function = "np.array" if kind == "__numpy__" else "keras.ops.convert_to_tensor"
                    return call(function, [literal(config["value"]), f"dtype={literal(config['dtype'])}"])
                case "__lambda__":
                    return self.names.of_object(objects[lambda_key(entry)], owner)
                case "function":
                    return self._path(config, entry, objects, owner)
            path = self._path(entry.get("registered_name") or entry["class_name"], entry, objects, owner)
            for tuples in (True, False):
                with suppress(Exception):
                    return self._constructor(path, config, partial(self._setting, objects, owner, tuples))
        if '"__lambda__"' in (written := json.dumps(entry)):
            raise Unwritable
        own = [f"{text(k)}: {self.names.of_object(v, owner)}" for k, v in objects.items() if json.dumps(k) in written]
        custom = [f"custom_objects={{{', '.join(own)}}}"] * bool(own)
        code = call("keras.saving.deserialize_keras_object", [literal(entry), *custom])
        try:
            self._evaluate(code)
        except Exception as error:
            raise Unwritable from error
        return code

    def _path(self, name: str, entry: Json, objects: Mapping[str, Any], owner: str) -> str:
        """How code names a class or function."""
        module = str(entry.get("module"))
        if module.startswith(TORCH_OPTIMIZERS_PACKAGE):  # Keras swaps these in for its public classes.
            module = "keras.optimizers"
        elif (own := objects.get(name) or keras.saving.get_registered_object(name)) is not None:
            return self.names.of_object(own, owner)
        first, *rest = parts = [*module.split("."), name]
        if first != "keras" or not all(is_name(part) and part[0] != "_" for part in rest):
            raise Unwritable
        reduce(getattr, rest, keras)
        return ".".join(parts)

    def _setting(self, objects: Mapping[str, Any], owner: str, tuples: bool, key: str, value: Any) -> str:
        if key == "dtype" and isinstance(value, dict) and value.get("class_name") == "DTypePolicy":
            return literal(value["config"]["name"])
        if key.endswith("activation") and isinstance(value, str) and value in objects:
            return self.names.of_object(objects[value], owner)
        if key == "learning_rate" and isinstance(value, float) and float(np.float32(value)) == value:
            return literal(float(str(np.float32(value))))  # It was read back from a float32 variable.
        return self._value(value, objects, owner, tuples)

    def _constructor(self, path: str, config: Json, write: Any) -> str:
        """Starts from the required arguments, and adds those that come out wrong."""
        kind = self._evaluate(path)
        parameters = inspect.signature(kind).parameters
        required = [key for key, each in parameters.items() if each.default is each.empty and key in config]
        first = required[:1] if required[:1] == list(parameters)[:1] else []
        first = [key for key in first if parameters[key].kind is not inspect.Parameter.KEYWORD_ONLY]
        chosen = {*required, *(["batch_shape"] if kind is keras.layers.InputLayer else [])}
        if issubclass(kind, keras.Layer):
            chosen |= {"name"} if self._float32 else {"name", "dtype"}
        elif issubclass(kind, keras.Optimizer) and looks_automatic(config["name"], kind.__name__):
            config = {key: value for key, value in config.items() if key != "name"}
        while True:
            named = sorted((key for key in config if key in chosen and key not in first), key=_IMPLIED.__contains__)
            arguments = [write(key, config[key]) for key in first]
            code = call(path, arguments + keywords({key: write(key, config[key]) for key in named}))
            made = _settings_only(serialize(self._evaluate(code)))["config"]
            wrong = {key for key in config if json.dumps(made.get(key)) != json.dumps(config[key])}
            if not wrong:
                return code
            if wrong <= chosen:
                raise Unwritable
            chosen |= wrong

    def _evaluate(self, code: str) -> Any:
        """Only for code that was written here, in which all text is in literals."""
        return eval(code, dict(self.names.live))


def _settings_only(entry: Any) -> Any:
    """With its `build_config`, a layer would be built, and bring weights of its own."""
    if isinstance(entry, dict):
        is_object = "class_name" in entry
        return {key: _settings_only(item) for key, item in entry.items() if not (is_object and key in _NOT_SETTINGS)}
    return [_settings_only(item) for item in entry] if isinstance(entry, list) else entry
