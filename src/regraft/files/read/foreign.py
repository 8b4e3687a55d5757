"""Files that people mistake for a Keras model: what each is, and the way forward."""

import re
from pathlib import Path, PurePosixPath

from regraft.files.read.topology import KNOWN, NO_LAYERS

CHECKPOINT = (
    "it is a TensorFlow checkpoint, which holds weights and no architecture. "
    'Build the model with the code that wrote it, restore the checkpoint, and model.save("model.keras").'
)
_SAVED_MODEL = (
    "it is a TensorFlow SavedModel, from which Keras 3 cannot rebuild layers. Open the .keras or .h5 file that it was "
    'exported from. If Keras 2 saved it, tf_keras.models.load_model(folder).save("model.h5") makes one.'
)
_PYTORCH = f"it is a PyTorch file, not a Keras model. Rebuild the model in Keras. {KNOWN}"
LITERT_HEAD = rb"....TFL3"
ONNX_HEAD = rb"\x08[\x03-\x10][\x12\x1a\x22\x28\x3a]"
_TABLE_FOOTER = bytes.fromhex("57fb808b247547db")

_BEGINNINGS = {
    rb"version https://git-lfs": 'it is a Git LFS pointer, not the file itself. Run "git lfs pull".',
    rb"/annex/objects/": 'it is a git-annex pointer, not the file itself. Run "git annex get".',
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head)": (
        "it is an HTML page, not a model. A download probably saved the page about the file: use the raw file's link."
    ),
    rb"model_checkpoint_path:": CHECKPOINT,
    rb"\x80\x02\x8a\x0al\xfc\x9cF": _PYTORCH,
    rb"\x80[\x02-\x05]": (
        "it is a Python pickle, and opening one runs code. "
        'If you trust it and it holds a Keras model, unpickle it yourself and model.save("model.keras").'
    ),
    LITERT_HEAD: f"it is a TensorFlow Lite model, {NO_LAYERS}",
    rb"\x08\x01\x12|saved_model_schema_version": _SAVED_MODEL,
    ONNX_HEAD: f"it is an ONNX model, {NO_LAYERS}",
    rb"\x0a.{1,2}\x0a.{2,200}\x12(\x0bPlaceholder|\x05Const)": f"it is a frozen TensorFlow graph, {NO_LAYERS}",
    rb'....\0\0\0\0\{"': f"it is a safetensors file, which holds arrays and no architecture. {KNOWN}",
    rb"\x93NUMPY": f"it is a NumPy array, not a model. {KNOWN}",
    rb"\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|Rar!|.{257}ustar": "it is an archive. Unpack it, and open the model inside.",
    rb"\x89PNG|\xff\xd8\xff|GIF8|<svg": f"it is a picture, not a model. {KNOWN}",
    rb"\x89HDF": "it is an HDF5 file that was damaged by being copied as text. Download it again, as binary.",
    rb'(\xef\xbb\xbf)?\s*("""|import \w|from [\w.]+ import )': (
        "it is Python code, which regraft never runs. Build the model with it, and give that to regraft.Editor."
    ),
    rb"(\xef\xbb\xbf)?\s*(```|//|/\*).*[{\[]": (
        "it begins with a comment or a code fence, which JSON does not allow. Remove all but the JSON itself."
    ),
    rb"backend: \w+\r?\nclass_name:": (
        "it is an architecture in YAML, which Keras no longer reads. "
        "Turn it into JSON: json.dump(yaml.safe_load(text), file)."
    ),
}


def refusal_of_file(path: Path, head: bytes) -> str | None:
    for pattern, refusal in _BEGINNINGS.items():
        if re.match(pattern, head, re.DOTALL):
            return refusal
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(_TABLE_FOOTER)))
        if file.read() == _TABLE_FOOTER:
            return _SAVED_MODEL if (path.parent.parent / "saved_model.pb").exists() else CHECKPOINT
    # These hold bare numbers, so only their names tell.
    if re.search(r"\.data-\d{5}-of-\d{5}$", path.name):
        return CHECKPOINT
    if re.fullmatch(r"group\d+-shard\d+of\d+(\.bin)?|.*weights\.bin", path.name):
        return 'it is a shard of a TensorFlow.js model\'s weights. Open the "model.json" that lists it.'
    return None


def refusal_of_folder(path: Path) -> str:
    names = [each.name for each in path.iterdir()]
    if "saved_model.pb" in names or "saved_model.pbtxt" in names:
        return _SAVED_MODEL
    if any(name.endswith(".index") for name in names):
        return CHECKPOINT
    models = sorted(name for name in names if name.endswith((".keras", ".h5", ".hdf5", ".json", ".regraft")))
    offer = f'Give the path of a file in it, such as "{models[0]}".' if models else KNOWN
    return f'it is a folder with no "model.json", and not an unzipped .keras file. {offer}'


def refusal_of_archive(names: list[str]) -> str:
    ends = {PurePosixPath(name).name for name in names}
    if "data.pkl" in ends:
        return _PYTORCH
    if "saved_model.pb" in ends:
        return _SAVED_MODEL
    if names and all(name.endswith(".npy") for name in names):
        return f"it is an archive of NumPy arrays, with no architecture. {KNOWN}"
    if inside := [name for name in names if name.endswith(("model.json", "config.json", ".keras", ".h5", ".regraft"))]:
        return f'it is a zip archive that holds "{inside[0]}". Unpack it, and open the model inside.'
    return f"it is a zip archive with no Keras model in it. {KNOWN}"
