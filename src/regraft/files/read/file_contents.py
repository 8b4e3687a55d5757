"""What a file of each format holds, as data: its config, its weights and its training settings."""

import math
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from regraft.errors import FormatError
from regraft.files.limits import bytes_in_words, check_fits_in_memory, read_json
from regraft.files.read.hdf5 import Hdf5File, StoredArray, StoredLayer, layers_in, opened_hdf5, optimizer_arrays_in
from regraft.files.read.stored_configs import decoded, file_in_folder, json_in, model_config_in, settings_of
from regraft.files.zip_archives import opened_zip
from regraft.graph.layer_paths import stem_of
from regraft.graph.structure import Json

_TYPES = {"float32": "<f4", "int32": "<i4", "bool": "?"}
_QUANTISED = {"uint8": "u1", "uint16": "<u2", "float16": "<f2"}

CONFIG, METADATA, WEIGHTS, ASSETS = "config.json", "metadata.json", "model.weights.h5", "assets"


@dataclass(frozen=True)
class StoredWeights:
    """Either `layers`, or `arrays` whose names tell the layer.

    Attributes:
        state: The optimizer's arrays.
        version: That of the Keras which saved them, whatever their config is in. It is empty for a `.weights.h5` with
            no names in it, which the last releases of Keras 2 and the first of Keras 3 write alike.
        with_config: Whether they were saved together with the config that they are for.
    """

    layers: list[StoredLayer] = field(default_factory=list)
    arrays: list[StoredArray] = field(default_factory=list)
    state: list[StoredArray] = field(default_factory=list)
    backend: str = ""
    version: str = ""
    with_config: bool = False

    @property
    def from_keras_3(self) -> bool:
        return self.version.startswith("3")

    @property
    def nbytes(self) -> int:
        return sum(each.value.nbytes for each in (*self.arrays, *(one for of in self.layers for one in of.arrays)))


@dataclass(frozen=True)
class FileContents:
    """`training` is JSON, or its text while that may still be damaged."""

    config: Json
    weights: StoredWeights | None = None
    training: Any = None


def from_h5(path: Path) -> FileContents:
    with opened_hdf5(path) as file:
        origin = {key: file.text(key) or file.text(key, "model_weights") for key in ("keras_version", "backend")}
        config = model_config_in({**origin, "model_config": read_json(file.text("model_config") or "")})
        return FileContents(config, replace(_weights_of(file), with_config=True), file.text("training_config"))


def from_tfjs(path: Path, *, with_weights: bool = True) -> FileContents:
    content = json_in(path)
    config, topology = model_config_in(content), content.get("modelTopology")
    # TensorFlow.js keeps its own settings beside the topology, and those from Python within it.
    training = content.get("trainingConfig") or (isinstance(topology, dict) and topology.get("training_config"))
    if not with_weights:
        return FileContents(config, None, training)
    arrays, state = _arrays_in_shards(content["weightsManifest"], path if path.is_dir() else path.parent)
    return FileContents(
        config, StoredWeights(arrays=arrays, state=state, version=config.get("keras_version") or "2"), training
    )


def config_in_keras(path: Path) -> Json:
    config = _json_part(path, CONFIG)
    if not (isinstance(config, dict) and "class_name" in config and "config" in config):
        raise FormatError(f'its "{CONFIG}" describes no Keras model. Save the model again with model.save.')
    return model_config_in({"keras_version": _version_of_keras(path), "model_config": config})


def weights_in_keras(folder: Path) -> StoredWeights:
    """Those of a `.keras` file that is `unpacked`."""
    weights = weights_in_hdf5(folder / WEIGHTS)
    return replace(weights, version=_version_of_keras(folder) or weights.version)


def weights_in_hdf5(path: Path) -> StoredWeights:
    with opened_hdf5(path) as file:
        return _weights_of(file)


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """A folder of our own with the parts that Keras reads, so that it reads only what has been checked."""
    with tempfile.TemporaryDirectory(prefix="regraft-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        if path.is_dir():
            assets = [each.relative_to(path).as_posix() for each in file_in_folder(path, ASSETS).rglob("*")]
            for part in (CONFIG, METADATA, WEIGHTS, *assets):
                if (source := file_in_folder(path, part)).is_file():
                    (folder / part).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source, folder / part)
        else:
            with opened_zip(path) as archive:
                optional = [each for each in archive.namelist() if each == METADATA or each.startswith(f"{ASSETS}/")]
                archive.extractall(folder, [archive.getinfo(part) for part in (CONFIG, WEIGHTS, *optional)])
        yield folder


def add_vocabularies(model: Json, assets: Path) -> None:
    """Writes what the lookup layers had adapted into their configs. Keras numbers the folders of each class."""
    counts: Counter[str] = Counter()
    for entry in settings_of(model).get("layers", ()):
        stem, settings = stem_of(entry["class_name"]), settings_of(entry)
        folder = assets / "layers" / (f"{stem}_{counts[stem]}" if counts[stem] else stem)
        counts[stem] += 1
        add_vocabularies(entry, folder)
        if "vocabulary" not in settings or settings["vocabulary"] is not None:
            continue
        if (file := folder / "vocabulary.txt").is_file():
            words = file.read_bytes().decode().replace("\r\n", "\n").split("\n")
            settings["vocabulary"] = [int(word) for word in words] if stem == "integer_lookup" else words
        elif settings.get("vocabulary_size", 0) > 2:
            raise FormatError(
                f'the vocabulary of "{settings["name"]}" is not in the file. '
                "Give the layer vocabulary=layer.get_vocabulary(), and save the model again."
            )


def _json_part(path: Path, name: str) -> Any:
    """None if there is no such part. Nothing else is unpacked for it."""
    if path.is_dir():
        return json_in(part) if (part := file_in_folder(path, name)).is_file() else None
    with opened_zip(path) as archive:
        return decoded(archive.json(name)) if name == CONFIG or name in archive.namelist() else None


def _arrays_in_shards(manifest: Any, folder: Path) -> tuple[list[StoredArray], list[StoredArray]]:
    """The arrays of a TensorFlow.js model, and its optimizer's. Its shards are cut at any byte."""
    weights: list[StoredArray] = []
    state: list[StoredArray] = []
    seen: set[Path] = set()
    for group in _listed(manifest, dict, "weightsManifest"):
        shards = [_shard(folder, name, seen) for name in _listed(group.get("paths"), str, "paths")]
        specs = [(spec, _stored_type(spec)) for spec in _listed(group.get("weights"), dict, "weights")]
        sizes = [_value_count(spec) * dtype.itemsize for spec, dtype in specs]
        if sum(sizes) != (held := sum(shard.stat().st_size for shard in shards)):
            last = (
                f'"{group["paths"][0]}"' + (f' to "{group["paths"][-1]}"' if len(shards) > 1 else "")
                if shards
                else "it"
            )
            cause = "is truncated, or the manifest is damaged" if held < sum(sizes) else "belongs to another model"
            raise FormatError(
                f"its manifest declares {bytes_in_words(sum(sizes))} of weights in {last}, but there are "
                f"{bytes_in_words(held)} "
                f"({held - sum(sizes):+} bytes). A shard {cause}. Download the whole folder again."
            )
        check_fits_in_memory(2 * held)  # Joining the shards copies them.
        data, offset = b"".join(shard.read_bytes() for shard in shards), 0
        for (spec, dtype), size in zip(specs, sizes, strict=True):
            raw = np.frombuffer(data, dtype, size // dtype.itemsize, offset).reshape(spec["shape"])
            offset += size
            array = StoredArray(spec["name"], _dequantized(raw, spec))
            (state if spec.get("group") == "optimizer" else weights).append(array)
    return weights, state


def _listed(items: Any, kind: type, key: str) -> list[Any]:
    if not (isinstance(items, list) and all(isinstance(each, kind) for each in items)):
        raise _damaged_manifest(f'its "{key}" is not a list of {"names" if kind is str else "objects"}')
    return items


def _damaged_manifest(what: str) -> FormatError:
    return FormatError(f"{what}, so its manifest is damaged. Convert the model again.")


def _shard(folder: Path, name: str, seen: set[Path]) -> Path:
    path = file_in_folder(folder, name)
    if not path.is_file():
        raise FormatError(f'its shard "{name}" is missing. Put all the shards in the same folder as the model\'s JSON.')
    if path in seen:  # By name, since a cache keeps equal shards as links to one file.
        raise _damaged_manifest(f'it lists the shard "{name}" twice')
    seen.add(path)
    return path


def _value_count(spec: Any) -> int:
    shape = spec.get("shape")
    if not isinstance(shape, list) or len(shape) > 32 or not all(type(size) is int and size >= 0 for size in shape):
        raise _damaged_manifest(f'it gives "{spec["name"]}" no true shape')
    return int(math.prod(shape))


def _stored_type(spec: Any) -> Any:
    if not isinstance(spec.get("name"), str) or not isinstance(spec.get("quantization") or {}, dict):
        raise _damaged_manifest('a weight has no "name", or a "quantization" that is not an object')
    table, name = (
        (_QUANTISED, spec["quantization"].get("dtype")) if spec.get("quantization") else (_TYPES, spec.get("dtype"))
    )
    if str(name) not in table:
        raise FormatError(f'its weight "{spec["name"]}" is stored as {name}, which no layer has. Convert it again.')
    return np.dtype(table[name])


def _dequantized(raw: Any, spec: Any) -> Any:
    if not (quantisation := spec.get("quantization")):
        return raw
    if raw.dtype.kind == "u":
        scale, lowest = quantisation.get("scale"), quantisation.get("min")
        if not all(isinstance(each, int | float) and math.isfinite(each) for each in (scale, lowest)):
            raise _damaged_manifest(f'the "scale" and "min" of "{spec["name"]}" are not both numbers')
        raw = raw * float(scale) + float(lowest)
    return np.round(raw).astype("int32") if spec.get("dtype") == "int32" else raw.astype("float32")


def _weights_of(file: Hdf5File) -> StoredWeights:
    backend, version = (file.text(key) or file.text(key, "model_weights") or "" for key in ("backend", "keras_version"))
    check_fits_in_memory(file.stored_bytes)
    layers = layers_in(file)
    if not version and file.has_named_layers:
        version = "2"
    elif not version and any(each.class_hint and each.name for each in layers):
        version = "3"
    return StoredWeights(layers, [], optimizer_arrays_in(file), backend, version)


def _version_of_keras(path: Path) -> str:
    return str((_json_part(path, METADATA) or {}).get("keras_version") or "")
