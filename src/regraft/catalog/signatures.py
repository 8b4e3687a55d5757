"""The arguments that a class takes, those that it hands on to its bases included."""

import ast
import inspect
import textwrap
from contextlib import suppress
from functools import lru_cache
from inspect import Parameter
from typing import Any

import keras

from regraft.keras_bridge.stock import is_stock

_NOT_SETTINGS = {"name", "trainable", "autocast", "weights", "input_tensor", "quantization_config"}
_FIXED_BY_SHAPE = {"batch_size", "batch_shape"}


@lru_cache(maxsize=512)
def parameters_of(cls: type) -> dict[str, Parameter]:
    found: dict[str, Parameter] = {}
    by_position, by_name = 0, set[str | None]()
    for base in _constructors(cls):
        given = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        named = [each for each in given if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        found |= {each.name: each for each in named[by_position:] if each.name not in {*found, *by_name}}
        if not any(each.kind is each.VAR_KEYWORD for each in given):
            break
        if is_stock(base):
            if not named:  # Such as Add, which hands everything on.
                continue
            # The bases of Keras' classes take internals, such as a convolution's rank, beside these.
            if issubclass(cls, keras.Layer) and not issubclass(cls, keras.layers.InputLayer):
                shared = parameters_of(keras.Layer) if base is not keras.Layer else {}
                found |= {name: each for name, each in shared.items() if name not in {*found, *by_name}}
            break
        by_position, keywords = _handed_on(base)
        if None not in keywords:
            break
        by_name |= keywords
    hidden = _NOT_SETTINGS | (_FIXED_BY_SHAPE if issubclass(cls, keras.layers.InputLayer) else set())
    return {name: each for name, each in found.items() if name not in hidden and not name.startswith("_")}


def takes_name(cls: type) -> bool:
    given = inspect.signature(vars(_constructors(cls)[0])["__init__"]).parameters
    return "name" in given or any(each.kind is each.VAR_KEYWORD for each in given.values())


def annotation_of(parameter: Parameter) -> str:
    return getattr(parameter.annotation, "__name__", str(parameter.annotation))


def _constructors(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if inspect.isfunction(vars(base).get("__init__"))]


def _handed_on(cls: Any) -> tuple[int, set[str | None]]:
    """What a user's constructor gives to its base's: how many arguments by position, and which by name or `**`."""
    with suppress(OSError, TypeError, SyntaxError):
        for call in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls.__init__)))):
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.func.attr == "__init__":
                plain = [each for each in call.args if not isinstance(each, ast.Starred)]
                return len([each for each in plain if ast.unparse(each) != "self"]), {k.arg for k in call.keywords}
    return 0, {None}
