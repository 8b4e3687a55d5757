"""One edit for each of a list of names, and a layer of its own for each place that one is inserted at."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from regraft.errors import EditError
from regraft.graph.structure import Node
from regraft.model.describe import LiveVariables
from regraft.model.remaking import lacking_in_config
from regraft.model.variables import copy_of, is_weight

Place = tuple[Any, Any]
"""`after` and `before`."""


def is_list(given: object) -> bool:
    return isinstance(given, Collection) and not isinstance(given, str | bytes | Mapping)


def names_in(given: Any) -> list[Any]:
    """Those of a list, or else the one that is given. The edit refuses whatever is not a name."""
    names = list(given) if is_list(given) else [given]
    if not names:
        raise EditError("the list of layers is empty. If it is from editor.find, nothing has matched.")
    return [str(name) if isinstance(name, str) else name for name in names]


def without_repeats(items: list[Any]) -> list[Any]:
    return [item for at, item in enumerate(items) if item not in items[:at]]


def places_in(after: Any, before: Any) -> list[Place]:
    """Two lists are paired, and a single name goes with each of the other's."""
    afters, befores = names_in(after), names_in(before)
    if is_list(after) and is_list(before) and len(afters) != len(befores):
        raise EditError(f"after= has {len(afters)} layers and before= has {len(befores)}. Give one pair for each edge.")
    count = max(len(afters), len(befores))
    return without_repeats(list(zip(afters * count, befores * count, strict=False))[:count])


def own_copies(variables: LiveVariables) -> LiveVariables:
    """Of the weights among them. One that is in two places within the layer still is."""
    distinct = {id(each): each for each in variables.values() if is_weight(each)}
    copies = {key: copy_of(each) for key, each in distinct.items()}
    return {key: copies[id(each)] for key, each in variables.items() if id(each) in copies}


def with_other_seeds(node: Node, offset: int) -> Node:
    """A seed that is given, to the layer or to an initializer, would make all copies draw the same."""

    def moved(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(moved, part))
        if not isinstance(part, dict):
            return part
        return {
            key: each + offset if key == "seed" and type(each) is int else moved(each) for key, each in part.items()
        }

    if inner := node.inner:
        return node.with_inner(inner.with_nodes(with_other_seeds(each, offset) for each in inner.nodes.values()))
    if (spec := moved(node.spec)) == node.spec:
        return node
    if node.original and not lacking_in_config(node, strict=True):  # So that a script can still write it out.
        node = replace(node, original=replace(node.original, is_its_config=True))
    return replace(node, spec=spec)
