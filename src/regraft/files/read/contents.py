"""What a file of any format holds, as data."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from regraft.errors import FormatError
from regraft.files.limits import check_fits_in_memory, read_json
from regraft.files.read.hdf5 import Hdf5, opened_hdf5
from regraft.files.read.tfjs import arrays_in
from regraft.files.read.topology import json_in, model_config_in
from regraft.files.read.weightfiles import StoredArray, StoredLayer, layers_in, optimizer_arrays_in
from regraft.files.read.zipped import CONFIG, METADATA, WEIGHTS, json_part
from regraft.graph.structure import Json


@dataclass(frozen=True)
class Weights:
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
class Contents:
    """`training` is JSON, or its text while that may still be damaged."""

    config: Json
    weights: Weights | None = None
    training: Any = None


def from_h5(path: Path) -> Contents:
    with opened_hdf5(path) as file:
        origin = {key: file.text(key) or file.text(key, "model_weights") for key in ("keras_version", "backend")}
        config = model_config_in({**origin, "model_config": read_json(file.text("model_config") or "")})
        return Contents(config, replace(_weights_of(file), with_config=True), file.text("training_config"))


def from_tfjs(path: Path, *, with_weights: bool = True) -> Contents:
    content = json_in(path)
    config, topology = model_config_in(content), content.get("modelTopology")
    # TensorFlow.js keeps its own settings beside the topology, and those from Python within it.
    training = content.get("trainingConfig") or (isinstance(topology, dict) and topology.get("training_config"))
    if not with_weights:
        return Contents(config, None, training)
    arrays, state = arrays_in(content["weightsManifest"], path if path.is_dir() else path.parent)
    return Contents(config, Weights(arrays=arrays, state=state, version=config.get("keras_version") or "2"), training)


def config_in_keras(path: Path) -> Json:
    config = json_part(path, CONFIG)
    if not (isinstance(config, dict) and "class_name" in config and "config" in config):
        raise FormatError(f'its "{CONFIG}" describes no Keras model. Save the model again with model.save.')
    return model_config_in({"keras_version": _version_of_keras(path), "model_config": config})


def weights_in_keras(folder: Path) -> Weights:
    """Those of a `.keras` file that is `unpacked`."""
    weights = weights_in_hdf5(folder / WEIGHTS)
    return replace(weights, version=_version_of_keras(folder) or weights.version)


def weights_in_hdf5(path: Path) -> Weights:
    with opened_hdf5(path) as file:
        return _weights_of(file)


def _weights_of(file: Hdf5) -> Weights:
    backend, version = (file.text(key) or file.text(key, "model_weights") or "" for key in ("backend", "keras_version"))
    check_fits_in_memory(file.stored_bytes)
    layers = layers_in(file)
    if not version and file.has_named_layers:
        version = "2"
    elif not version and any(each.class_hint and each.name for each in layers):
        version = "3"
    return Weights(layers, [], optimizer_arrays_in(file), backend, version)


def _version_of_keras(path: Path) -> str:
    return str((json_part(path, METADATA) or {}).get("keras_version") or "")
