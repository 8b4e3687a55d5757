"""Finding a model's config in JSON, however it was wrapped, and fitting its settings to the installed Keras."""

import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from regraft.errors import FormatError
from regraft.files.limits import check_json_size, check_length, read_json
from regraft.files.zip_archives import stays_inside
from regraft.graph.layer_paths import free_name
from regraft.graph.model_config import is_model
from regraft.graph.structure import Json
from regraft.model.config_names import NO_MODULE, find_stock, is_model_part, public_name
from regraft.model.internals import OPS_PACKAGE

KNOWN_FORMATS = (
    "regraft reads .keras, Keras .h5, architecture JSON, TensorFlow.js layers models and .regraft workspaces."
)
NO_LAYERS = "which holds operations and no Keras layers. Open the .keras or .h5 file that it was made from."
_WRAPPERS = ("modelTopology", "model_config")

_TAKEN_FROM_KWARGS = {"vocabulary_size"}
_NEUTRAL = {"groups": 1, "num_constants": 0, "decay": 0, "axis": -1, "label_smoothing": 0, "oov_method": "floormod"}
"""Values with which a class does the same as in a release that lacks the setting."""
_PACKAGES = ("layers", "src.ops.", "initializers", "regularizers", "constraints", "optimizers", "losses", "metrics")
_FITTED = tuple(f"keras.{package}" for package in _PACKAGES)
_OPERATIONS = ("numpy", "nn", "core", "math", "linalg", "image")


def file_in_folder(folder: Path, name: str) -> Path:
    """The file that a model names, which must be in the model's own folder, also once links are followed."""
    path = folder / name.replace("\\", "/")
    if not stays_inside(name) or not any(map(path.resolve().is_relative_to, _allowed_folders(folder.resolve()))):
        raise FormatError(
            f'"{name}" leads outside the model\'s folder, which is not allowed. '
            "Copy the file into the folder, and list it by its name."
        )
    return path


def _allowed_folders(folder: Path) -> Iterator[Path]:
    """In Hugging Face's cache, a snapshot's files are links to the blobs of its repository, or of the whole cache."""
    yield folder
    for above in folder.parents:
        if above.name == "snapshots":
            yield above.parent / "blobs"
            if "--" in above.parent.name:
                yield above.parent.parent / "blobs"


def json_in(path: Path) -> Any:
    """The content of a file, or of a folder's `model.json`."""
    path = file_in_folder(path, "model.json") if path.is_dir() else path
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
    raise FormatError(_refusal_of_json(content))


def is_keras_2(config: Any) -> bool:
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


def _refusal_of_json(content: Any) -> str:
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
    return f'it is JSON, but not a Keras architecture, which has a "class_name" and a "config". {KNOWN_FORMATS}'


def stock_class(name: str) -> Any | None:
    found = find_stock(NO_MODULE, name, function=False)
    return found if isinstance(found, type) and is_model_part(found) else None


def stock_entry(cls: Any, settings: Json) -> Json:
    module, name = public_name(cls)
    return {"module": module, "class_name": name, "config": settings, "registered_name": None}


def layer_entry(class_name: str, **settings: Any) -> Json:
    return stock_entry(getattr(keras.layers, class_name), settings)


def operation_entry(class_name: str, **settings: Any) -> Json | None:
    modules = (OPS_PACKAGE + module for module in _OPERATIONS)
    module = next((each for each in modules if isinstance(find_stock(each, class_name, function=False), type)), None)
    entry = {"module": module, "class_name": class_name, "config": settings, "registered_name": class_name}
    return entry if module else None


@functools.cache
def constructor_defaults(cls: type) -> dict[str, Any]:
    """What the class takes, with the defaults."""
    found: dict[str, Any] = {}
    for init in (vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base)):
        own = inspect.signature(init).parameters
        found = {name: each.default for name, each in own.items()} | found
        if not any(each.kind is each.VAR_KEYWORD for each in own.values()):
            break
    return found


def known_settings(cls: Any, settings: Json, label: str) -> Json:
    """Without the settings that the class lacks, each of which must be switched off."""
    if unknown := _drop_switched_off(cls, settings):
        key = unknown[0]
        raise FormatError(
            f"{label} has {key}={settings[key]!r}, which Keras {keras.__version__} has no setting for. Save the model "
            f'without it or, if the class is your own, give it: custom_objects={{"{cls.__name__}": …}}.'
        )
    return settings


def fit_keras_3(config: Json, supplied: Any) -> None:
    """Mends a config from another release of Keras 3, or from its `.h5` files, which name no modules."""
    for entry in list(dicts_in(config)):
        name, settings = entry.get("class_name"), entry.get("config")
        if not isinstance(name, str) or not isinstance(settings, dict) or name.startswith("__"):
            continue
        if "module" not in entry and not supplied(name):
            is_operation = entry.get("inbound_nodes") and "trainable" not in settings
            cls = stock_class(name)
            entry |= (is_operation and operation_entry(name, **settings)) or (stock_entry(cls, settings) if cls else {})
    drop_unknown_settings(config)


def drop_unknown_settings(nest: Any) -> None:
    """A later Keras writes settings that this one lacks. Those that are switched off go."""
    for entry in list(dicts_in(nest)):
        name, module, settings = entry.get("class_name"), entry.get("module"), settings_of(entry)
        if not (settings and isinstance(name, str) and isinstance(module, str) and module.startswith(_FITTED)):
            continue
        cls = find_stock(module, name, function=False)
        if isinstance(cls, type) and is_model_part(cls):
            _drop_switched_off(cls, settings)


def with_inputs(entry: Json, *, nested: bool = False) -> Json | None:
    """A Sequential may lack an input. That of a nested one follows whatever feeds it, so any will do."""
    if not is_model(entry):
        return entry if nested else None
    layers = [with_inputs(each, nested=True) for each in entry["config"]["layers"]]
    if "input_layers" not in entry["config"] and not (layers and (layers[0] or {}).get("class_name") == "InputLayer"):
        shape = entry["config"].get("build_input_shape") or (entry.get("build_config") or {}).get("input_shape")
        if not nested and not shape:
            return None
        name = free_name("input_layer", [str(settings_of(each).get("name")) for each in layers])
        layers.insert(0, layer_entry("InputLayer", batch_shape=shape or [], name=name))
    return {**entry, "config": {**entry["config"], "layers": layers}}


def _drop_switched_off(cls: type, settings: Json) -> list[str]:
    """Takes out the settings that the class lacks and that are off. Returns those that it lacks and that are on."""
    known = constructor_defaults(cls)
    if "renorm" not in known and not settings.get("renorm"):
        settings.pop("renorm_momentum", None)
    unknown = [key for key in settings if key not in known and key not in _TAKEN_FROM_KWARGS]
    for key in unknown:
        if _is_off(key, settings[key]):
            del settings[key]
    return [key for key in unknown if key in settings]


def _is_off(key: str, value: Any) -> bool:
    if key == "trainable":  # A layer that does not take it has no weights.
        return True
    return value is None or value is False or value == {} or (key in _NEUTRAL and value == _NEUTRAL[key])
