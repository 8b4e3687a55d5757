"""Noticing what has been done to a built model's objects, other than to the values of its weights."""

import operator
from collections.abc import Iterator
from typing import Any

import keras

from regraft.graph.structure import Graph, Node
from regraft.model.check import blank_parts
from regraft.model.copying import instance_attributes, is_users
from regraft.model.describe import LiveLayers
from regraft.model.internals import holds_optimizers, layers_within, own_variables, sublayers
from regraft.model.layer_attributes import ABSENT, AttributeDifference, ModelAttributes, attributes_in
from regraft.model.remaking import written_by_call
from regraft.model.variables import parts_of, variable_settings

_PLAIN = frozenset({str, int, float, bool, type(None)})
_DEEPEST = 3
_WATCHED_APART = (keras.Layer, keras.Metric, keras.Optimizer, keras.callbacks.Callback)


class ModelWatcher:
    """Holds what each attribute was when the model was built. A layer's own notes of its calls are no change."""

    def __init__(self, graph: Graph, layers: LiveLayers) -> None:
        self._graph = graph
        self._parts = [(identity, layer, _parts(identity, layer, graph)) for identity, layer in layers.items()]
        self._then = {id(part): _attributes(part) for _, _, parts in self._parts for part in parts}
        self._results: dict[int, set[AttributeDifference]] = {}

    def changed(self) -> set[int]:
        """The ids of the layers and models that are not as they were."""
        found = set()
        for identity, layer, parts in self._parts:
            for part in parts:
                names = _differing(self._then[id(part)], _attributes(part))
                if names and not self._are_results(self._graph.by_identity.get(identity), layer, part, names):
                    found.add(id(layer))
        return found

    def accept(self, model: Any) -> None:
        """What the model object itself holds now is no change."""
        self._then[id(model)] = _attributes(model)

    def _are_results(self, node: Node | None, layer: Any, part: Any, names: list[str]) -> bool:
        if node is None or node.original is None:
            return False
        if node.identity not in self._results:
            self._results[node.identity] = written_by_call(node.original, blank_parts(self._graph))
        path = next((path for path, each in parts_of(layer).items() if each is part), "")
        return self._results[node.identity].issuperset(AttributeDifference(path, name) for name in names)


def _parts(identity: int, layer: Any, graph: Graph) -> list[Any]:
    """The layers of a model's graph are watched by themselves, and so is what it holds besides."""
    node = graph.by_identity.get(identity)
    if node is None or node.inner or not isinstance(layer, keras.Layer):
        return [layer]
    within = layers_within(layer)
    variables = [each for part in within for each in own_variables(part)]
    return [*within[isinstance(layer, ModelAttributes) :], *variables]


def _attributes(part: Any) -> dict[str, Any]:
    """Each is a plain value, or a list of the objects that make it up."""
    if isinstance(part, keras.Variable):
        found = variable_settings(part)
    elif isinstance(part, keras.Layer):
        held = [*own_variables(part), *sublayers(part)]
        found = {name: each for name, each in attributes_in(part).items() if not holds_optimizers(each)}
        found |= {"name": part.name, "trainable": part.trainable, "parts": held}
    else:
        found = attributes_in(part)
    return {name: each if type(each) in _PLAIN else list(_inside(each, 0)) for name, each in found.items()}


def _inside(value: Any, depth: int) -> Iterator[Any]:
    """The value, and what is in it if that can be changed in place."""
    if isinstance(value, list | tuple | set | dict):
        items: Any = [*value, *value.values()] if isinstance(value, dict) else value
    else:
        yield value
        is_open = isinstance(value, keras.Regularizer | keras.constraints.Constraint) or is_users(value)
        items = instance_attributes(value).values() if is_open and not isinstance(value, _WATCHED_APART) else ()
    for item in items if depth < _DEEPEST else ():
        yield from (item,) if type(item) in _PLAIN else _inside(item, depth + 1)


def _differing(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changed = (
        name for name, each in now.items() if (was := then.get(name, ABSENT)) is not each and not _stays(was, each)
    )
    return [*changed, *then.keys() - now.keys()]


def _stays(then: Any, now: Any) -> bool:
    if type(then) is list and type(now) is list:
        return len(then) == len(now) and (all(map(operator.is_, then, now)) or all(map(_stays, then, now)))
    return then is now or (type(then) in _PLAIN and type(then) is type(now) and then == now)
