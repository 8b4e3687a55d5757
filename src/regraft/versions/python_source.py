"""Literals, calls and Keras' objects as Python source. Whatever is text stays text."""

import ast
import builtins
import inspect
import itertools
import json
import keyword
import math
import re
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import keras
import numpy as np

from regraft.graph.layer_paths import looks_automatic
from regraft.graph.structure import Json
from regraft.model.config_names import lambda_key
from regraft.model.copying import serialize
from regraft.model.cudnn import keep_use_cudnn_in_config
from regraft.model.internals import TORCH_OPTIMIZERS_PACKAGE
from regraft.model.keras_context import KerasContext
from regraft.state.journal import SerializedObject, ThisEditor, UserObject

_WIDTH = 100


def text_literal(value: str) -> str:
    """On one line, so that it can stand in a comment too."""
    return json.dumps(value, ensure_ascii=False) if value.isprintable() else repr(str(value))


def literal(value: Any, special: Callable[[Any], str | None] = lambda _: None) -> str:
    """`special` writes the parts that are not plain."""
    if (written := special(value)) is not None:
        return written
    if isinstance(value, str):
        return text_literal(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(k, special)}: {literal(v, special)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(literal(item, special) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f'float("{value}")'
    if value is None or isinstance(value, int):
        return repr(value if value is None or isinstance(value, bool) else int(value))
    raise TypeError(f"a {type(value).__name__} is no literal")


def is_name(name: object) -> bool:
    return isinstance(name, str) and name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def keywords(written: Mapping[str, str]) -> list[str]:
    if all(is_name(key) and key != "__debug__" for key in written):
        return [f"{key}={value}" for key, value in written.items()]
    return ["**{" + ", ".join(f"{text_literal(key)}: {value}" for key, value in written.items()) + "}"]


def call(function: str, arguments: Iterable[str]) -> str:
    return f"{function}({', '.join(arguments)})"


def statement(function: str, arguments: Sequence[str]) -> list[str]:
    """A call, with a line for each argument if it is long."""
    line = call(function, arguments)
    return [line] if len(line) <= _WIDTH else [f"{function}(", *indented(f"{each}," for each in arguments), ")"]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


def comment(words: str) -> str:
    return f"# {words if words.isprintable() else ascii(words)}"


_IMPORTS = {"contextlib": "import contextlib", "keras": "import keras", "np": "import numpy as np"}
_TAKEN = {
    "editor",
    "layer",
    "config",
    "place",
    "name",
    "self",
    "epoch",
    "batch",
    "logs",
    "MidRun",
    *_IMPORTS,
    *vars(builtins),
}


class SourceNames:
    """`live` has what is at hand of each name, so that code can be tried out."""

    def __init__(self, imports: Mapping[str, str] | None = None, wanted: Mapping[str, str] | None = None) -> None:
        self.live: dict[str, Any] = {"keras": keras, "np": np}
        self._by_identity: dict[Hashable, str] = {}
        self._imports = {**_IMPORTS, **(imports or {})}
        self._wanted = dict(wanted or {})

    def of_given(self, given: UserObject) -> str:
        key = (given.name, given.identity)
        if key not in self._by_identity:
            stem = re.sub(r"\W", "_", given.name, flags=re.ASCII)
            self._by_identity[key] = name = self._free(f"given_{stem}")
            self._wanted[name] = given.meaning
        return self._by_identity[key]

    def of_object(self, thing: Any, owner: str) -> str:
        """A class or function of the user's."""
        if id(thing) in self._by_identity:
            return self._by_identity[id(thing)]
        own, module = thing.__name__, str(thing.__module__)
        if not is_name(own):
            name = self.of_given(UserObject("lambda", f"the lambda in {owner}", id(thing)))
        elif "<locals>" in thing.__qualname__:  # At the top of the notebook, its name may mean something else.
            name = self.of_given(UserObject(own, f"your {thing.__qualname__}, as it was for {owner}", id(thing)))
        else:
            name = self._free(own)
            importable = module != "__main__" and getattr(sys.modules.get(module), own, None) is thing
            if importable and all(map(is_name, module.split("."))):
                self._imports[name] = f"from {module} import {own}" + f" as {name}" * (name != own)
            else:
                kind = "class" if isinstance(thing, type) else "function"
                self._wanted[name] = f"your {kind}" if name == own else f"your {kind} {own}, as it was for {owner}"
        self._by_identity[id(thing)], self.live[name] = name, thing
        return name

    def preamble(self, body: str) -> list[str]:
        imports, wanted = self.used_in(body)
        asked = [comment(f"  {name}: {meaning}") for name, meaning in wanted.items()]
        return ["# Define these first:"] * bool(asked) + asked + list(imports.values())

    def used_in(self, body: str) -> tuple[dict[str, str], dict[str, str]]:
        """The imports and the wanted names that `body` has. Others come from code that was tried and dropped."""
        used = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
        imports = {name: line for name, line in self._imports.items() if name in used}
        return imports, {name: meaning for name, meaning in self._wanted.items() if name in used}

    def _free(self, stem: str) -> str:
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        return next(name for name in names if name not in {*_TAKEN, *self._wanted, *self._imports})


# Keras' serialized objects as constructor calls, with only the settings that are needed.
#
# Each call is tried out, and is written only if it gives the very config that it stands for.


_NOT_SETTINGS = ("build_config", "compile_config", "shared_object_id")
_IMPLIED = ("dtype", "name")


class Unwritable(Exception):
    pass


class SourceWriter:
    def __init__(self, context: KerasContext, names: SourceNames) -> None:
        self.names = names
        self._context = context
        self._float32 = context.is_float32
        self._written: dict[Any, str] = {}

    def is_default_dtype(self, written: Any) -> bool:
        """Whether a layer gets this policy, or None, from a constructor that is given none."""
        return written is None or (self._float32 and keras.dtype_policies.get(written).name == "float32")

    def of_recorded(self, recorded: Any) -> str:
        def special(part: Any) -> str | None:
            if isinstance(part, ThisEditor):
                return "editor"
            if isinstance(part, SerializedObject):
                with suppress(Unwritable):
                    return self.of_entry(part.entry, part.objects, part.otherwise.name)
                part = part.otherwise
            return self.names.of_given(part) if isinstance(part, UserObject) else None

        return literal(recorded, special)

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
        own = [
            f"{text_literal(k)}: {self.names.of_object(v, owner)}"
            for k, v in objects.items()
            if json.dumps(k) in written
        ]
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
            keep_use_cudnn_in_config(thing := self._evaluate(code))
            made = _settings_only(serialize(thing))["config"]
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
