"""The folder: `model.json`, and the weights in shards."""

import json
from importlib.metadata import version
from pathlib import Path

import keras

from regraft.errors import FormatError
from regraft.files.atomic import replacing_in
from regraft.files.export.copies import private_copy
from regraft.files.export.tfjs.translating import translate
from regraft.files.read.topology import json_in, unwrapped
from regraft.training.editor_state import EditorState

_INDEX = "model.json"
_SHARD_BYTES = 4 * 2**20  # Small enough for a browser to cache.
_DIALECT = "2.15.0"  # Other readers go by this to tell what the settings mean.


def write_tfjs(state: EditorState, folder: Path) -> None:
    context = state.context
    with context.local():
        config, weights = translate(private_copy(state))
    data = memoryview(b"".join(value.astype("<f4").tobytes() for value in weights.values()))
    starts = range(0, len(data), _SHARD_BYTES)
    shards = {
        f"group1-shard{at + 1}of{len(starts)}.bin": data[start : start + _SHARD_BYTES]
        for at, start in enumerate(starts)
    }
    specs = [{"name": name, "shape": value.shape, "dtype": "float32"} for name, value in weights.items()]
    model = {
        "format": "layers-model",
        "generatedBy": f"keras v{keras.__version__}",
        "convertedBy": f"regraft v{version('regraft')}",
        "modelTopology": {"keras_version": _DIALECT, "backend": "tensorflow", "model_config": config},
        **({"weightsManifest": [{"paths": list(shards), "weights": specs}]} if weights else {}),
    }
    try:
        text = json.dumps(model, allow_nan=False)
    except ValueError:
        raise FormatError("a setting is NaN or infinite, which JSON cannot hold. Use a finite number.") from None
    with replacing_in(folder, _INDEX, _files_in) as draft:
        (draft / _INDEX).write_text(text, encoding="utf-8")
        for name, shard in shards.items():
            (draft / name).write_bytes(shard)


def _files_in(folder: Path) -> list[Path]:
    """Those of the layers model that is there. None, if its `model.json` is something else, such as a graph model."""
    try:
        model = json_in(folder / _INDEX)
        unwrapped(model["modelTopology"])
        named = {name for group in model.get("weightsManifest", ()) for name in group["paths"]}
    except (ValueError, TypeError, KeyError):
        return []
    return [each for each in folder.iterdir() if each.name in {_INDEX, *named} and each.is_file()]
