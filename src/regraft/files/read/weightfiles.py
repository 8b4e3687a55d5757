"""The arrays in a Keras weights file, layer by layer, with no model to put them in."""

import re
from dataclasses import dataclass
from typing import Any

from regraft.errors import FormatError
from regraft.files.read.hdf5 import Hdf5

_LAYER_LISTS = ("layers", "_layer_checkpoint_dependencies")
_NOT_WEIGHTS = {"optimizer", "metrics", "_metrics", "compiled_metrics", "_compile_metrics", "_loss_tracker"}
# A weights file lists these by the alphabet. This is the order in which their layers make them.
_PARTS = ("forward_layer", "backward_layer", "query_dense", "key_dense", "value_dense", "output_dense")


@dataclass(frozen=True)
class StoredArray:
    """`name` is Keras 2's, such as `"dense/kernel:0"`, or Keras 3's path within the layer: `"cell/vars/0"`."""

    name: str
    value: Any


@dataclass(frozen=True)
class StoredLayer:
    """A layer that has weights. A nested model is one layer, which has the arrays of all that are in it.

    Attributes:
        name: None in files of early Keras 3 releases.
        class_hint: The class in snake case, such as `"conv2d"`. Only the layout of Keras 3 has it, and there the layers
            of one class are in the model's order, but the classes are not.
        arrays: In the order of the layer's weights.
        layers: For a nested model in the layout of Keras 3, the same arrays layer by layer.
    """

    name: str | None
    class_hint: str | None
    arrays: tuple[StoredArray, ...]
    layers: tuple["StoredLayer", ...] = ()


def layers_in(file: Hdf5) -> list[StoredLayer]:
    if file.has_named_layers:
        return _by_name(file)
    paths = {tuple(re.split(r"[/\\]", name)): name for name in file.datasets}
    return _by_class(file, {path: name for path, name in paths.items() if _NOT_WEIGHTS.isdisjoint(path)})


def optimizer_arrays_in(file: Hdf5) -> list[StoredArray]:
    names = [f"optimizer_weights/{name}" for name in file.names("weight_names", "optimizer_weights")]
    names += sorted((name for name in file.datasets if name.startswith("optimizer/vars/")), key=_natural)
    return [StoredArray(name, file.array(name)) for name in names]


def _by_name(file: Hdf5) -> list[StoredLayer]:
    root, layers, seen = file.weights_group, [], set()
    for layer in dict.fromkeys([*file.names("layer_names", root or "/"), "top_level_model_weights"]):
        arrays = []
        for name in file.names("weight_names", root + layer):
            if (path := f"{root}{layer}/{name}") in seen:
                raise FormatError(f'it lists the array "{path}" twice, so it is damaged. Save it again.')
            seen.add(path)
            arrays.append(StoredArray(name, file.array(path)))
        if arrays:
            layers.append(StoredLayer(layer, None, tuple(arrays)))
    return layers


def _by_class(file: Hdf5, names: dict[tuple[str, ...], str]) -> list[StoredLayer]:
    """`names` has the datasets of one model, by their paths from it."""
    groups: dict[tuple[str, ...], dict[tuple[str, ...], str]] = {}
    for path in sorted(names, key=lambda path: [_rank(part) for part in path]):
        cut = 2 if path[0] in _LAYER_LISTS else 0 if path[0] == "vars" else 1
        groups.setdefault(path[:cut], {})[path[cut:]] = names[path]
    layers = []
    for key, inside in groups.items():
        if all(path[0] in _LAYER_LISTS for path in inside):
            nested = _by_class(file, inside)
            values = [array.value for layer in nested for array in layer.arrays]
        else:
            nested, values = [], [file.array(name) for name in inside.values()]
        path, name = next(iter(inside.items()))
        stored_name = file.text("name", name[: -len("/".join(path))] + "vars")
        arrays = tuple(StoredArray("/".join(path), value) for path, value in zip(inside, values, strict=True))
        hint = re.sub(r"_\d+$", "", key[1]) if len(key) == 2 else None
        layers.append(StoredLayer(stored_name or (key[0] if len(key) == 1 else None), hint, arrays, tuple(nested)))
    return layers


def _rank(part: str) -> tuple[int, tuple[str, int]]:
    bare = part.lstrip("_")
    return -1 if part == "vars" else _PARTS.index(bare) if bare in _PARTS else len(_PARTS), _natural(part)


def _natural(name: str) -> tuple[str, int]:
    found = re.fullmatch(r"(.*?)_?(\d{1,9})", name)
    return (found[1], int(found[2])) if found else (name, -1)
