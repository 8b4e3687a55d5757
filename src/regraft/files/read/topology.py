"""Finding a model's config in JSON, however it was wrapped, and telling which Keras wrote it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regraft.errors import FormatError
from regraft.files.archives import stays_inside
from regraft.files.limits import check_json_size, check_length, read_json
from regraft.graph.structure import Json

KNOWN = "regraft reads .keras, Keras .h5, architecture JSON, TensorFlow.js layers models and .regraft workspaces."
NO_LAYERS = "which holds operations and no Keras layers. Open the .keras or .h5 file that it was made from."
_WRAPPERS = ("modelTopology", "model_config")


def beside(folder: Path, name: str) -> Path:
    """The file that a model names, which must be in the model's own folder, also once links are followed."""
    path = folder / name.replace("\\", "/")
    if not stays_inside(name) or not any(map(path.resolve().is_relative_to, _homes(folder.resolve()))):
        raise FormatError(
            f'"{name}" leads outside the model\'s folder, which is not allowed. '
            "Copy the file into the folder, and list it by its name."
        )
    return path


def _homes(folder: Path) -> Iterator[Path]:
    """In Hugging Face's cache, a snapshot's files are links to the blobs of its repository, or of the whole cache."""
    yield folder
    for above in folder.parents:
        if above.name == "snapshots":
            yield above.parent / "blobs"
            if "--" in above.parent.name:
                yield above.parent.parent / "blobs"


def json_in(path: Path) -> Any:
    """The content of a file, or of a folder's `model.json`."""
    path = beside(path, "model.json") if path.is_dir() else path
    check_json_size(path.stat().st_size)
    return decoded(read_json(path.read_bytes()))


def decoded(content: Any) -> Any:
    """People pass the text of `to_json()` to `json.dump`, which encodes it again."""
    while isinstance(content, str) and content.lstrip().startswith(("{", "[", '"')):
        content = read_json(content)
    return content


def model_config_in(content: Any) -> Json:
    """`unwrapped`, unless it has more layers than the limit."""
    check_length(config := unwrapped(content))
    return config


def unwrapped(content: Any) -> Json:
    """The model as `{"class_name", "config"}`, with the `keras_version` and `backend` if the content has them."""
    origin: Json = {}
    while isinstance(content := decoded(content), dict):
        if content.get("format") == "graph-model" or isinstance(content.get("node"), list):
            raise FormatError(
                f"it is a TensorFlow.js graph model, {NO_LAYERS} "
                "Or convert that again with --output_format=tfjs_layers_model."
            )
        origin |= {key: content[key] for key in ("keras_version", "backend") if isinstance(content.get(key), str)}
        if isinstance(content.get("class_name"), str) and isinstance(content.get("config"), dict | list):
            return content | origin
        if isinstance(content.get("layers"), list) and all(map(_is_entry, content["layers"])):
            return {
                "class_name": "Functional" if "input_layers" in content else "Sequential",
                "config": content,
                **origin,
            }
        if not (inner := [content[key] for key in _WRAPPERS if content.get(key)]):
            break
        content = inner[0]
    if isinstance(content, list) and content and all(map(_is_entry, content)):
        return {"class_name": "Sequential", "config": content, **origin}
    raise FormatError(_what_else(content))


def is_legacy(config: Any) -> bool:
    """Whether a config is in the terms of Keras 2, as those of TensorFlow.js are too."""
    parts = list(dicts_in(config))
    if any(part.get("class_name") == "InputLayer" and "batch_shape" in settings_of(part) for part in parts):
        return False
    if str(config.get("keras_version", "")).startswith(("0.", "1.", "2.", "tfjs")):
        return True
    return isinstance(config.get("config"), list) or any("batch_input_shape" in part for part in parts)


def settings_of(entry: Any) -> Json:
    settings = entry.get("config") if isinstance(entry, dict) else None
    return settings if isinstance(settings, dict) else {}


def dicts_in(nest: Any) -> Iterator[Json]:
    """Every dict in the nest, each before those that it holds."""
    if isinstance(nest, dict):
        yield nest
    for part in nest.values() if isinstance(nest, dict) else nest if isinstance(nest, list) else ():
        if isinstance(part, dict | list):
            yield from dicts_in(part)


def _is_entry(part: Any) -> bool:
    return isinstance(part, dict) and "class_name" in part and "config" in part


def _what_else(content: Any) -> str:
    first = content[0] if isinstance(content, list) and content else content
    keys = set(first) if isinstance(first, dict) else set()
    if "nbformat" in keys:
        return "it is a Jupyter notebook, not a model. Open it in Jupyter."
    if "weightsManifest" in keys or {"paths", "weights"} <= keys:
        return 'it lists TensorFlow.js weights, but has no architecture. Open a "model.json" with a "modelTopology".'
    if "weight_map" in keys:
        return (
            "it is the index of sharded weights, and has no architecture. Build the model, call "
            'model.load_weights on this file, and model.save("model.keras").'
        )
    return f'it is JSON, but not a Keras architecture, which has a "class_name" and a "config". {KNOWN}'
