"""A `.keras` file, or the folder that it unzips to."""

import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras

from regraft.errors import EditError, FormatError
from regraft.files.archives import opened_zip
from regraft.files.limits import check_cost
from regraft.files.read.building import vetted
from regraft.files.read.hdf5 import opened_hdf5
from regraft.files.read.notes import leave_uncompiled, tell_unknown_metrics
from regraft.files.read.topology import beside, decoded, dicts_in, json_in, settings_of
from regraft.graph.names import stem_of
from regraft.graph.structure import Json
from regraft.keras_bridge.context import custom_objects
from regraft.keras_bridge.safety import admit

CONFIG, METADATA, WEIGHTS, ASSETS = "config.json", "metadata.json", "model.weights.h5", "assets"


def json_part(path: Path, name: str) -> Any:
    """None if there is no such part. Nothing else is unpacked for it."""
    if path.is_dir():
        return json_in(part) if (part := beside(path, name)).is_file() else None
    with opened_zip(path) as archive:
        return decoded(archive.json(name)) if name == CONFIG or name in archive.namelist() else None


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """A folder of our own with the parts that Keras reads, so that it reads only what has been checked."""
    with tempfile.TemporaryDirectory(prefix="regraft-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        if path.is_dir():
            assets = [each.relative_to(path).as_posix() for each in beside(path, ASSETS).rglob("*")]
            for part in (CONFIG, METADATA, WEIGHTS, *assets):
                if (source := beside(path, part)).is_file():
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


def load_keras_3(folder: Path, config: Json, given: Mapping[str, Any], label: str) -> Any:
    """Keras' own loader knows its layers' state best. It gets the vetted config in the place of the file's."""
    with opened_hdf5(folder / WEIGHTS) as file:
        stored_bytes = file.stored_bytes
    compile_config = config.get("compile_config")
    for entry in list(dicts_in(config)):
        entry.pop("compile_config", None)
    config, objects = admit(config, given)
    with custom_objects(objects):
        vetted(config, stored_bytes)
    (folder / ASSETS).mkdir(exist_ok=True)

    def load(config: Json, objects: Mapping[str, Any]) -> Any:
        (folder / CONFIG).write_text(json.dumps(config), encoding="utf-8")
        with custom_objects(objects):
            return keras.saving.load_model(folder, safe_mode=True)

    if not compile_config:
        return load(config, objects)
    try:
        check_cost(compile_config)
        try:
            whole, unknown = admit({**config, "compile_config": compile_config}, {**given, **objects}), list[str]()
        except EditError:
            compile_config, unknown = _with_known_metrics(compile_config, {**given, **objects})
            whole = admit({**config, "compile_config": compile_config}, {**given, **objects})
        model = load(*whole)
    except Exception as error:
        leave_uncompiled(model := load(config, objects), label, error)
    else:
        tell_unknown_metrics(label, unknown)
    return model


def _with_known_metrics(compile_config: Json, given: Mapping[str, Any]) -> tuple[Json, list[str]]:
    """And the names of those that are left out."""
    unknown = []

    def is_unknown(key: str, part: Any) -> bool:
        if not (isinstance(part, dict) and "class_name" in part) or part["class_name"] == "__tuple__":
            return False
        try:
            admit({"compile_config": {key: part}}, given)
        except EditError:
            name = part.get("config") if part["class_name"] == "function" else settings_of(part).get("name")
            unknown.append(str(name or part.get("registered_name") or key))
            return True
        return False

    def known(key: str, nest: Any) -> Any:
        if isinstance(nest, list):
            return [known(key, each) for each in nest if not is_unknown(key, each)]
        if isinstance(nest, dict) and "class_name" not in nest:
            return {name: known(key, each) for name, each in nest.items() if not is_unknown(key, each)}
        return nest

    metrics = {key: known(key, compile_config.get(key)) or None for key in ("metrics", "weighted_metrics")}
    return compile_config | metrics, unknown
