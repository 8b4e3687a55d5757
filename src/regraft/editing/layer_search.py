"""Finding layers by a pattern of their names, by their class, or by their activation."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import keras

from regraft.editing.activations import activation_of
from regraft.errors import EditError
from regraft.graph.structure import Graph, Node
from regraft.model.config_names import find_stock
from regraft.model.internals import Functional
from regraft.model.variables import parts_of


def find_layers(graph: Graph, pattern: object, kind: object) -> list[str]:
    if not isinstance(pattern, str):
        raise EditError(f'a pattern is text, such as "conv*", but this is {pattern!r}. A class goes in type=.')
    kinds = list(kind) if isinstance(kind, list | tuple) else [kind]
    for each in kinds if kind is not None else ():
        if not isinstance(each, str | type):
            raise EditError(f"a type is a class, or the name of a class or an activation, but this is {each!r}.")
    return [
        path
        for path, cls, activation in _layers(graph)
        if _matches(path, pattern) and (kind is None or any(_is_of(each, cls, activation) for each in kinds))
    ]


def _layers(graph: Graph) -> Iterator[tuple[str, type, str | None]]:
    """As `editor.layers` lists them. A sublayer's activation is left out, since only its block's can be set."""
    for path, node in graph.walk():
        yield path, _class_of(node), activation_of(node)
        if node.original and node.parts.are_listed:
            parts = parts_of(node.original.layer)
            yield from ((f"{path}/{each}", type(parts[each]), None) for each in node.parts.sublayers)


def _matches(path: str, pattern: str) -> bool:
    """The pattern may leave out the models and blocks that the layer is in."""
    return fnmatchcase(path, pattern) or fnmatchcase(path, f"*/{pattern}")


def _is_of(kind: Any, cls: type, activation: str | None) -> bool:
    if isinstance(kind, type):
        return issubclass(cls, kind)
    return kind == activation or any(fnmatchcase(base.__name__, kind) for base in cls.__mro__)


def _class_of(node: Node) -> type:
    """In a batch, the layers of an assigned config are not made yet."""
    if node.inner:
        return node.inner.model_class or (keras.Sequential if node.inner.is_sequential else Functional)
    if node.original:
        return type(node.original.layer)
    return find_stock(node.spec.get("module"), node.class_name, function=False) or type(node.class_name, (), {})
