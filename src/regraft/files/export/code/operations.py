"""Operations as the operators and `keras.ops` functions that make them.

A function is tried out, and is written only if it gives the very operation that it stands for.
"""

import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import keras

from regraft.graph.structure import Json
from regraft.keras_bridge.internals import operation_of
from regraft.keras_bridge.originals import serialize
from regraft.versions.script.syntax import call, keywords

Write = Callable[[Any], str]

_OPERATORS = {"Add": "+", "Subtract": "-", "Multiply": "*", "Divide": "/", "TrueDivide": "/", "Matmul": "@"}
_LEFT_OPERANDS = (keras.KerasTensor, int, float)  # An array there would try to take the tensor in.
_HOMES = ("keras.ops", "keras.ops.image", "keras.ops.linalg", "keras.activations")


def expression(operation: Any, args: list[Any], kwargs: Json, write: Write) -> str | None:
    """The arguments are live, with symbolic tensors. None if nothing public makes the operation."""
    kind = type(operation).__name__
    if kind in _OPERATORS and len(args) == 2 and not kwargs and isinstance(args[0], _LEFT_OPERANDS):
        return f"{write(args[0])} {_OPERATORS[kind]} {write(args[1])}"
    if kind == "GetItem" and not kwargs:
        keys = args[1] if isinstance(args[1], list | tuple) else [args[1]]
        return f"{write(args[0])}[{', '.join(_index(key, write) for key in keys)}]"
    settings = _settings(operation)
    for path, function in _functions_for(type(operation)):
        positional, named = _arguments(function, args, {**settings, **kwargs})
        with suppress(Exception):
            made = operation_of(keras.tree.flatten(function(*positional, **named))[0])
            if type(made) is type(operation) and serialize(_settings(made)) == serialize(settings):
                return call(path, [*map(write, positional), *keywords({k: write(v) for k, v in named.items()})])
    return None


def _index(key: Any, write: Write) -> str:
    if isinstance(key, slice):
        parts = [key.start, key.stop] + [key.step] * (key.step is not None)
        return ":".join("" if part is None else write(part) for part in parts)
    return "..." if key is Ellipsis else write(key)


def _settings(operation: Any) -> Json:
    config = operation.get_config().items()
    return {key: tuple(value) if isinstance(value, list) else value for key, value in config if key != "name"}


def _functions_for(kind: type) -> Iterator[tuple[str, Any]]:
    for home in _HOMES:
        for name, function in vars(importlib.import_module(home)).items():
            is_beside = inspect.isfunction(function) and function.__module__ == kind.__module__
            if is_beside and kind.__name__ in inspect.unwrap(function).__code__.co_names:
                yield f"{home}.{name}", function


def _arguments(function: Any, args: list[Any], settings: Json) -> tuple[list[Any], Json]:
    parameters = inspect.signature(function).parameters
    named = {
        key: value for key, value in settings.items() if key in parameters and not _is(value, parameters[key].default)
    }
    if (first := next(iter(parameters))) in named:  # As in einsum.
        args = [named.pop(first), *args]
    return args, named


def _is(value: Any, default: Any) -> bool:
    return type(value) is type(default) and bool(value == default)
