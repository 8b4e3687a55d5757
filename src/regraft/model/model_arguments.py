"""What a subclassed model was made with. Keras records its constructor's defaults, whatever that was given."""

import ast
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import keras

from regraft.model.class_source import methods_of, syntax_of
from regraft.model.constructor_arguments import is_plain, own_parameters
from regraft.model.internals import record_arguments
from regraft.model.layer_attributes import attributes_in


def correct_arguments(model: Any, given: Mapping[str, Any] | None = None) -> None:
    """To those `given`, or else to what its attributes and layers tell. A config is compared before it is relied on."""
    if given is None:
        given = {**dict(_told_by_layers(model)), **attributes_in(model)}
    parameters = {name: each for name, each in own_parameters(type(model)).items() if name != "name"}
    found = {name: given.get(name, each.default) for name, each in parameters.items()}
    plain = {name: value if is_plain(value) else parameters[name].default for name, value in found.items()}
    if parameters and is_plain(plain):
        record_arguments(model, plain)


def _told_by_layers(model: Any) -> Iterator[tuple[str, Any]]:
    """From lines of its constructor such as `self.blocks = [Dense(width) for _ in range(depth)]`."""
    attributes = attributes_in(model)
    for function in methods_of(type(model)).get("__init__", ()):
        for line in syntax_of(function):
            if isinstance(line, ast.Assign):
                yield from _matched(line.value, line.targets[0], attributes)


def _matched(value: ast.expr, target: ast.expr, attributes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, ast.Tuple) and isinstance(target, ast.Tuple):
        for pair in zip(value.elts, target.elts, strict=False):
            yield from _matched(*pair, attributes)
    elif isinstance(target, ast.Attribute) and target.attr in attributes:
        yield from _told_by(value, attributes[target.attr])


def _told_by(made: ast.expr, live: Any) -> Iterator[tuple[str, Any]]:
    """The variables in an expression, with the values that its result shows."""
    match made:
        case ast.Name(name):
            yield name, live
        case ast.List(items) if isinstance(live, list):
            for pair in zip(items, live, strict=False):
                yield from _told_by(*pair)
        case ast.ListComp(item, [ast.comprehension(iter=over)]) if isinstance(live, list) and live:
            yield from _told_by(item, live[0])
            if isinstance(over, ast.Call) and ast.unparse(over.func) == "range" and len(over.args) == 1:
                yield from _told_by(over.args[0], len(live))
        case ast.Call(args=[items, *_]) if isinstance(live, keras.Sequential):
            yield from _told_by(items, live.layers)
        case ast.Call(args=args, keywords=keywords) if isinstance(live, keras.Layer):
            with suppress(Exception):  # Whatever a user's get_config raises.
                config, names = live.get_config(), list(inspect.signature(type(live).__init__).parameters)[1:]
                for key, value in (*zip(names, args, strict=False), *((each.arg, each.value) for each in keywords)):
                    yield from _told_by(value, config[key]) if key in config else ()
