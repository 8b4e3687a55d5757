"""A model, an editor or a file as one kind of tree: layers that hold weights, and models that hold layers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import keras

from regraft.backend import backend
from regraft.errors import EditError
from regraft.files.read.contents import Weights
from regraft.graph.names import free_name, looks_automatic, stem_of
from regraft.graph.structure import Graph, Json, Node
from regraft.keras_bridge.variables import is_weight, variables_of
from regraft.weights.revision import Revision

MODEL = "Model"
"""The kind of every model, since a Sequential and a Functional one can hold the same weights."""
STOCK_CLASSES = {stem_of(each): each for each in dir(keras.layers) if each[0].isupper()}
"""By the start of the names that Keras gives their layers."""


class Held(NamedTuple):
    """A weight at one path. `value` is a variable, a tensor or an array, and the same object wherever it is shared.

    One from a weights file of Keras 2 has the name that it is `stored_as`, and the `backend` that wrote it.
    """

    path: str
    shape: tuple[int, ...]
    dtype: str
    value: Any
    stored_as: str = ""
    backend: str = ""


@dataclass(frozen=True, eq=False)
class Part:
    """A layer or a model. The outermost has the path "".

    Attributes:
        kind: The name of the layer's class, or "" where a file does not say.
        weights: By their paths within it. A layer's include those of its sublayers, and a model's are only its own.
        parts: A model's layers in Keras' order, without inputs and operations.
        origin: The live layer or the node. None in a weights file.
        nameless: Whether the file has no name for it, so that only its place can match.
        in_any_order: Whether it is a nested model in a weights file of Keras 2, which lists what was frozen last.
        file: What the weights file holds, for the whole of one.
    """

    name: str
    path: str
    kind: str
    weights: Mapping[str, Held] = field(default_factory=dict)
    parts: tuple[Part, ...] = ()
    origin: Any = None
    nameless: bool = False
    in_any_order: bool = False
    file: Weights | None = None

    @cached_property
    def all_weights(self) -> dict[str, Held]:
        below = {f"{part.name}/{name}": weight for part in self.parts for name, weight in part.all_weights.items()}
        return {**self.weights, **below}

    @cached_property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(weight.shape for weight in self.all_weights.values())

    @cached_property
    def automatic(self) -> bool:
        """Whether Keras or TensorFlow.js made the name up, so that it says only when the layer was made."""
        if self.nameless or (self.kind == MODEL and re.fullmatch(r"(sequential|functional|model)(_\d+)?", self.name)):
            return True
        kind = type(self.origin).__name__ if isinstance(self.origin, keras.Layer) else self.kind
        return looks_automatic(re.sub(rf"_{re.escape(kind)}\d+$", "", self.name), kind)

    @property
    def label(self) -> str:
        return f'"{self.path or self.name}"' + (f" ({self.kind})" if self.kind else "")

    @property
    def settings(self) -> Json:
        if isinstance(self.origin, keras.Layer):
            return dict(self.origin.get_config())
        return dict(self.origin.settings) if self.origin else {}

    def layer(self) -> Any:
        """The live layer or, for a node, one like it that has no values."""
        return self.origin.original.layer if isinstance(self.origin, Node) and self.origin.original else self.origin

    def walk(self) -> Iterator[Part]:
        """The layers and models in it, at any depth."""
        for part in self.parts:
            yield part
            yield from part.walk()


def without_number(name: str) -> str:
    """`dense` for `dense_2`."""
    return re.sub(r"_\d+$", "", name)


def is_numbered(name: str) -> bool:
    """Whether it is the name of an array in a weights file of Keras 3, which numbers a layer's arrays."""
    return re.search(r"(^|/)vars/\d+$", name) is not None


def part_of_model(model: Any, role: str) -> Part:
    check_is_model(model, role)
    backend.refill_variables(model)
    root = _live(model, "")
    if not model.built and not any(part.all_weights for part in root.parts or [root]):
        raise EditError(
            f'the {role} "{model.name}" is not built, so it has no weights yet. Call it once on a batch of inputs.'
        )
    return root


def check_is_model(model: Any, role: str) -> None:
    if not isinstance(model, keras.Model):
        raise EditError(f"the {role} must be a Keras 3 model or an editor, but it is a {type(model).__name__}.")


def part_of_revision(revision: Revision, values: Mapping[Any, Any] | None = None) -> Part:
    """`values` stand in for the variables, by `Weight`."""

    def parts(graph: Graph, prefix: str) -> Iterator[Part]:
        for name, node in graph.nodes.items():
            path = prefix + name
            if node.inner:
                yield Part(name, path, MODEL, parts=tuple(parts(node.inner, f"{path}/")))
            elif not (node.is_input or node.is_operation):
                weights = {}
                for key, spec in revision.checked.variables_of(node).items():
                    if spec.is_weight:
                        weight = revision.weights[node.identity, key]
                        value = weight.variable if values is None else values[weight]
                        weights[key] = Held(f"{path}/{key}", spec.shape, spec.dtype, value)
                yield Part(name, path, node.class_name, weights, origin=node)

    graph = revision.checked.graph
    return Part(graph.settings["name"], "", MODEL, parts=tuple(parts(graph, "")))


def _live(layer: Any, path: str) -> Part:
    """As in an editor, a subclassed model inside another is one layer."""
    prefix = f"{path}/" if path else ""
    has_graph = isinstance(layer, keras.Sequential | keras.Function)
    weights = {
        name: Held(prefix + name, tuple(each.shape), each.dtype, each)
        for name, each in variables_of(layer).items()
        if is_weight(each)
    }
    if path and not has_graph:
        return Part(layer.name, path, type(layer).__name__, weights, origin=layer)
    parts: dict[str, Part] = {}
    for each in layer.layers:
        if not isinstance(each, keras.layers.InputLayer):
            name = free_name(each.name, parts)  # Only a subclassed model can have two of one name.
            parts[name] = replace(_live(each, prefix + name), name=name)
    own = {name: weight for name, weight in weights.items() if "/" not in name}
    return Part(layer.name, path, MODEL, own, tuple(parts.values()), layer)
