"""Opening an HDF5 file that anyone may have made, and listing the arrays of a Keras weights file layer by layer."""

import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from regraft.errors import FormatError, cause_of
from regraft.files.limits import MAX_PARTS, check_expansion

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HEAP, _HEAP_HEADER = b"GCOL\x01", 16
_BUILT_IN_FILTERS = {1, 2, 3, 4, 5, 6, 32000}  # For any other, the library looks for a plugin to load.

_LAYER_LISTS = ("layers", "_layer_checkpoint_dependencies")
_NOT_WEIGHTS = {"optimizer", "metrics", "_metrics", "compiled_metrics", "_compile_metrics", "_loss_tracker"}
# A weights file lists these by the alphabet. This is the order in which their layers make them.
_PARTS = ("forward_layer", "backward_layer", "query_dense", "key_dense", "value_dense", "output_dense")


class Hdf5File:
    """A file that is known to be whole in itself. The format can point at other files and declare any size.

    Attributes:
        datasets: Every array, by its path.
        stored_bytes: The size of them all.
    """

    def __init__(self, file: Any, size: int) -> None:
        self._file = file
        self.attrs = file.attrs
        self.datasets: dict[str, Any] = {}
        links: list[tuple[bytes, int]] = []

        def note(name: bytes, link: Any) -> bool | None:
            links.append((name, link.type))
            return len(links) > MAX_PARTS or None

        file.id.links.visit(note, info=True)
        if len(links) > MAX_PARTS:
            raise FormatError(f"it has more than the limit of {MAX_PARTS} groups and arrays.")
        for name, kind in links:
            if kind != h5py.h5l.TYPE_HARD:
                raise _leads_out(name.decode(errors="replace"))
            if isinstance(part := file[name], h5py.Dataset):
                self.datasets[name.decode()] = _checked_dataset(name.decode(), part)
        self.stored_bytes = sum(each.nbytes for each in self.datasets.values())
        check_expansion(self.stored_bytes, size)

    @property
    def has_named_layers(self) -> bool:
        """Whether it is laid out as Keras 2 did, with a group for each layer under its name."""
        attrs = self._file[self.weights_group or "/"].attrs
        return "layer_names" in attrs or "layer_names0" in attrs

    @property
    def weights_group(self) -> str:
        return "model_weights/" if "model_weights" in self._file and "layer_names" not in self.attrs else ""

    def text(self, key: str, group: str = "/") -> str | None:
        value = self._file[group].attrs.get(key) if group in self._file else None
        return None if value is None else _as_text(value)

    def names(self, key: str, group: str) -> list[str]:
        """A list of names. One that is too long for an attribute is stored in numbered parts."""
        attrs = self._file[group].attrs if group in self._file else {}
        parts = [key] if key in attrs else [f"{key}{n}" for n in range(len(attrs)) if f"{key}{n}" in attrs]
        return [_as_text(name) for part in parts for name in attrs[part]]

    def array(self, name: str) -> Any:
        if name not in self.datasets:
            raise FormatError(f'it lists an array "{name}" that it does not hold. Download or save it again.')
        dataset = self.datasets[name]
        value = np.asarray(dataset[()])
        return value.view("bfloat16") if dataset.attrs.get("dtype") == "bfloat16" else value


@contextmanager
def opened_hdf5(path: Path) -> Iterator[Hdf5File]:
    """For reading only: whatever goes wrong inside the block is taken as damage to the file."""
    try:
        # Through a Python file, the library takes no lock, and another reader or writer is no obstacle.
        with path.open("rb") as raw, h5py.File(raw, "r") as file:
            with mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as data:
                _check_heaps(data, file.id.get_create_plist().get_sizes()[1])
            yield Hdf5File(file, path.stat().st_size)
    except FormatError:
        raise
    except Exception as error:
        if isinstance(error.__cause__, KeyboardInterrupt):  # h5py wraps one that falls within a callback.
            raise error.__cause__ from None
        cause = cause_of(error).rstrip(".")
        raise FormatError(f"its HDF5 data is truncated or damaged ({cause}). Download or save it again.") from error


def _check_heaps(data: mmap.mmap, length_bytes: int) -> None:
    """Text is kept in heaps. The library never returns from one that has an entry of no size, as zeros make."""

    def size_at(header: int) -> int:
        return int.from_bytes(data[header + 8 : header + 8 + length_bytes], "little")

    start, steps = -1, len(data) // _HEAP_HEADER
    while (start := data.find(_HEAP, start + 1)) >= 0:
        at, end = start + _HEAP_HEADER, start + size_at(start)
        while at + _HEAP_HEADER <= end <= len(data):
            is_free_space = data[at : at + 2] == b"\0\0"
            size = size_at(at) if is_free_space else _HEAP_HEADER + -(-size_at(at) // 8) * 8
            at, steps = at + size, steps - 1
            if size < _HEAP_HEADER or at > end or steps < 0:
                raise ValueError("a heap of text is broken")


def _checked_dataset(name: str, dataset: Any) -> Any:
    layout = dataset.id.get_create_plist()
    if layout.get_external_count() or layout.get_layout() == h5py.h5d.VIRTUAL:
        raise _leads_out(name)
    if any(layout.get_filter(index)[0] not in _BUILT_IN_FILTERS for index in range(layout.get_nfilters())):
        raise FormatError(f'its array "{name}" needs a plugin to unpack. Save it again without compression.')
    return dataset


def _leads_out(name: str) -> FormatError:
    return FormatError(
        f'its entry "{name}" is a link to data elsewhere, and a model may not point outside its file. '
        "Keras writes no such link: save the model again."
    )


def _as_text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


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


def layers_in(file: Hdf5File) -> list[StoredLayer]:
    if file.has_named_layers:
        return _layers_by_name(file)
    paths = {tuple(re.split(r"[/\\]", name)): name for name in file.datasets}
    return _layers_by_class(file, {path: name for path, name in paths.items() if _NOT_WEIGHTS.isdisjoint(path)})


def optimizer_arrays_in(file: Hdf5File) -> list[StoredArray]:
    names = [f"optimizer_weights/{name}" for name in file.names("weight_names", "optimizer_weights")]
    names += sorted((name for name in file.datasets if name.startswith("optimizer/vars/")), key=_natural)
    return [StoredArray(name, file.array(name)) for name in names]


def _layers_by_name(file: Hdf5File) -> list[StoredLayer]:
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


def _layers_by_class(file: Hdf5File, names: dict[tuple[str, ...], str]) -> list[StoredLayer]:
    """`names` has the datasets of one model, by their paths from it."""
    groups: dict[tuple[str, ...], dict[tuple[str, ...], str]] = {}
    for path in sorted(names, key=lambda path: [_rank(part) for part in path]):
        cut = 2 if path[0] in _LAYER_LISTS else 0 if path[0] == "vars" else 1
        groups.setdefault(path[:cut], {})[path[cut:]] = names[path]
    layers = []
    for key, inside in groups.items():
        if all(path[0] in _LAYER_LISTS for path in inside):
            nested = _layers_by_class(file, inside)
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
