"""A model, an editor or a file as one kind of tree: layers that hold weights, and models that hold layers."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import keras

from regraft.backend import backend
from regraft.errors import EditError, FormatError, refusing_file
from regraft.files.file_kinds import FileKind, kind_of
from regraft.files.loading import model_from, weights_at
from regraft.files.read.file_contents import StoredWeights
from regraft.files.read.hdf5 import StoredArray, StoredLayer
from regraft.graph.layer_paths import free_name, looks_automatic, stem_of
from regraft.graph.structure import Graph, Json, Node
from regraft.model.build import build_model
from regraft.model.internals import sublayers
from regraft.model.traced_models import TracedModel
from regraft.model.variables import is_weight, settings_kept, variables_of
from regraft.weights.revision import Revision

MODEL = "Model"
"""The kind of every model, since a Sequential and a Functional one can hold the same weights."""
STOCK_CLASSES = {stem_of(each): each for each in dir(keras.layers) if each[0].isupper()}
"""By the start of the names that Keras gives their layers."""
_LOOKUPS = ("StringLookup", "IntegerLookup", "TextVectorization")
_MODELS = ("sequential", "functional", "model")


class TreeWeight(NamedTuple):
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
class LayerTree:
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
    weights: Mapping[str, TreeWeight] = field(default_factory=dict)
    parts: tuple[LayerTree, ...] = ()
    origin: Any = None
    nameless: bool = False
    in_any_order: bool = False
    file: StoredWeights | None = None

    @cached_property
    def all_weights(self) -> dict[str, TreeWeight]:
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

    def vocabulary(self) -> list[Any]:
        """Empty unless it is a lookup layer that has been given one."""
        if self.kind not in _LOOKUPS or self.origin is None:
            return []
        layer = self.layer()
        return list(layer.get_vocabulary()) if layer.get_vocabulary(include_special_tokens=False) else []

    def walk(self) -> Iterator[LayerTree]:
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


def tree_of_model(model: Any, role: str) -> LayerTree:
    check_is_model(model, role)
    backend.refill_variables(model)
    root = _live(model, "", {})
    if not model.built and not any(part.all_weights for part in root.parts or [root]):
        raise EditError(
            f'the {role} "{model.name}" is not built, so it has no weights yet. Call it once on a batch of inputs.'
        )
    return root


def check_is_model(model: Any, role: str) -> None:
    if not isinstance(model, keras.Model):
        raise EditError(f"the {role} must be a Keras 3 model or an editor, but it is a {type(model).__name__}.")


def tree_of_revision(revision: Revision, values: Mapping[Any, Any] | None = None) -> LayerTree:
    """`values` stand in for the variables, by `Weight`."""

    def parts(graph: Graph, prefix: str) -> Iterator[LayerTree]:
        for name, node in graph.nodes.items():
            path = prefix + name
            if node.inner:
                yield LayerTree(name, path, MODEL, parts=tuple(parts(node.inner, f"{path}/")))
            elif not (node.is_input or node.is_operation):
                weights = {}
                for key, spec in revision.checked.variables_of(node).items():
                    if spec.is_weight:
                        weight = revision.weights[node.identity, key]
                        value = weight.variable if values is None else values[weight]
                        weights[key] = TreeWeight(f"{path}/{key}", spec.shape, spec.dtype, value)
                yield LayerTree(name, path, node.class_name, weights, origin=node)

    graph = revision.checked.graph
    if any(each.subclassed for *_, each in graph.models()):
        # Its graph has other parts than the user's object, which is what it is to match.
        with settings_kept((variables := revision.variables()).values()):
            model = build_model(revision.checked, variables)[0]
        return _live(model, "", {id(weight.variable): value for weight, value in (values or {}).items()})
    return LayerTree(graph.settings["name"], "", MODEL, parts=tuple(parts(graph, "")))


def tree_of_file(given: str | os.PathLike[str]) -> LayerTree:
    path = Path(given).expanduser()
    kind = kind_of(path)
    if kind is FileKind.WEIGHTS:
        stored = weights_at(path)
        return replace(_stored_model(path.name, "", stored.layers, stored.backend), file=stored)
    if kind is FileKind.ARCHITECTURE:
        with refusing_file("transfer from", path):
            raise FormatError("it holds an architecture and no weights. Give the weights file that goes with it.")
    return tree_of_model(model_from(path, None, None), "source")


def _live(layer: Any, path: str, values: Mapping[int, Any]) -> LayerTree:
    """As in a weights file, a subclassed model inside another is one layer. `values` stand in for variables, by id."""
    prefix = f"{path}/" if path else ""
    has_graph = isinstance(layer, keras.Sequential | keras.Function) and not isinstance(layer, TracedModel)
    weights = {
        name: TreeWeight(prefix + name, tuple(each.shape), each.dtype, values.get(id(each), each))
        for name, each in variables_of(layer).items()
        if is_weight(each)
    }
    if path and not has_graph:
        return LayerTree(layer.name, path, type(layer).__name__, weights, origin=layer)
    parts: dict[str, LayerTree] = {}
    for each in layer.layers if has_graph else sublayers(layer):
        if not isinstance(each, keras.layers.InputLayer):
            name = free_name(each.name, parts)  # Only a subclassed model can have two of one name.
            parts[name] = replace(_live(each, prefix + name, values), name=name)
    own = {name: weight for name, weight in weights.items() if "/" not in name}
    return LayerTree(layer.name, path, MODEL, own, tuple(parts.values()), layer)


def _stored_model(name: str, path: str, layers: Sequence[StoredLayer], backend: str) -> LayerTree:
    prefix, own = f"{path}/" if path else "", {}
    if any(layer.class_hint is None and is_numbered(layer.arrays[0].name) for layer in layers):
        # A subclassed model's layers are stored by the alphabet. Their numbers say in which order they were made.
        layers = sorted(layers, key=lambda layer: _split(layer.name or "")[1])
    parts: dict[str, LayerTree] = {}
    for layer in layers:
        if layer.name == "top_level_model_weights":
            own = _stored_weights(layer, prefix, backend)
        else:
            key = free_name(layer.name or layer.class_hint or "layer", parts)
            parts[key] = _stored_layer(layer, key, prefix + key, backend)
    return LayerTree(name, path, MODEL, own, tuple(parts.values()))


def _stored_layer(layer: StoredLayer, name: str, path: str, backend: str) -> LayerTree:
    stem = layer.class_hint or _split(name)[0]
    kind = STOCK_CLASSES.get(stem, layer.class_hint or "")
    if inside := _inside(layer, stem):
        model = replace(_stored_model(name, path, inside, backend), nameless=layer.name is None)
        return model if is_numbered(layer.arrays[0].name) else replace(model, kind=kind or MODEL, in_any_order=True)
    return LayerTree(name, path, kind, _stored_weights(layer, f"{path}/", backend), nameless=layer.name is None)


def _inside(layer: StoredLayer, stem: str) -> Sequence[StoredLayer]:
    """The layers of a nested model. Keras 2 tells them only by the names of their weights."""
    if is_numbered(layer.arrays[0].name):
        return layer.layers if stem in _MODELS or layer.class_hint is None else ()
    groups: dict[str, list[StoredArray]] = {}
    for array in layer.arrays:
        name = array.name.removeprefix(f"{layer.name}/") if stem in _MODELS else array.name
        groups.setdefault(name.rpartition("/")[0].partition("/")[0], []).append(StoredArray(name, array.value))
    if "" in groups or (len(groups) == 1 and stem not in _MODELS):
        return ()
    return [StoredLayer(name, None, tuple(arrays)) for name, arrays in groups.items()]


def _stored_weights(layer: StoredLayer, prefix: str, backend: str) -> dict[str, TreeWeight]:
    weights: dict[str, TreeWeight] = {}
    for array in layer.arrays:
        name = array.name
        if not is_numbered(array.name):  # Keras 2's begin with the layer's scope.
            name = re.sub(r"(_\d+)?:\d+$", "", name.partition("/")[2] or name)
        name = free_name(name, weights)
        stored_as = "" if is_numbered(array.name) else array.name
        weights[name] = TreeWeight(
            prefix + name, array.value.shape, array.value.dtype.name, array.value, stored_as, backend
        )
    return weights


def _split(name: str) -> tuple[str, int]:
    stem, _, number = name.rpartition("_")
    return (stem, int(number)) if stem and number.isdecimal() and len(number) < 10 else (name, 0)
