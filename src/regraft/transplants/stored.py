"""A file as a source of weights."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from regraft.errors import FormatError, refusing_file
from regraft.files.kinds import Kind, kind_of
from regraft.files.read.weightfiles import StoredArray, StoredLayer
from regraft.files.reading import model_from, weights_at
from regraft.graph.names import free_name
from regraft.transplants.anatomy import MODEL, STOCK_CLASSES, Held, Part, is_numbered, part_of_model

_MODELS = ("sequential", "functional", "model")


def part_of_file(given: str | os.PathLike[str]) -> Part:
    path = Path(given).expanduser()
    kind = kind_of(path)
    if kind is Kind.WEIGHTS:
        stored = weights_at(path)
        return replace(_model(path.name, "", stored.layers, stored.backend), file=stored)
    if kind is Kind.ARCHITECTURE:
        with refusing_file("transfer from", path):
            raise FormatError("it holds an architecture and no weights. Give the weights file that goes with it.")
    return part_of_model(model_from(path, None, None), "source")


def _model(name: str, path: str, layers: Sequence[StoredLayer], backend: str) -> Part:
    prefix, own = f"{path}/" if path else "", {}
    if any(layer.class_hint is None and is_numbered(layer.arrays[0].name) for layer in layers):
        # A subclassed model's layers are stored by the alphabet. Their numbers say in which order they were made.
        layers = sorted(layers, key=lambda layer: _split(layer.name or "")[1])
    parts: dict[str, Part] = {}
    for layer in layers:
        if layer.name == "top_level_model_weights":
            own = _weights(layer, prefix, backend)
        else:
            key = free_name(layer.name or layer.class_hint or "layer", parts)
            parts[key] = _part(layer, key, prefix + key, backend)
    return Part(name, path, MODEL, own, tuple(parts.values()))


def _part(layer: StoredLayer, name: str, path: str, backend: str) -> Part:
    stem = layer.class_hint or _split(name)[0]
    kind = STOCK_CLASSES.get(stem, layer.class_hint or "")
    if inside := _inside(layer, stem):
        model = replace(_model(name, path, inside, backend), nameless=layer.name is None)
        return model if is_numbered(layer.arrays[0].name) else replace(model, kind=kind or MODEL, in_any_order=True)
    return Part(name, path, kind, _weights(layer, f"{path}/", backend), nameless=layer.name is None)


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


def _weights(layer: StoredLayer, prefix: str, backend: str) -> dict[str, Held]:
    weights: dict[str, Held] = {}
    for array in layer.arrays:
        name = array.name
        if not is_numbered(array.name):  # Keras 2's begin with the layer's scope.
            name = re.sub(r"(_\d+)?:\d+$", "", name.partition("/")[2] or name)
        name = free_name(name, weights)
        stored_as = "" if is_numbered(array.name) else array.name
        weights[name] = Held(prefix + name, array.value.shape, array.value.dtype.name, array.value, stored_as, backend)
    return weights


def _split(name: str) -> tuple[str, int]:
    stem, _, number = name.rpartition("_")
    return (stem, int(number)) if stem and number.isdecimal() and len(number) < 10 else (name, 0)
