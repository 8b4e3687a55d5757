"""What a file is, by its content. For one that is mistaken for a Keras model, what it is and the way forward."""

import enum
import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from regraft.errors import FormatError, refusing_file
from regraft.files.read.hdf5 import SIGNATURE, opened_hdf5
from regraft.files.read.stored_configs import KNOWN_FORMATS, NO_LAYERS, json_in, model_config_in
from regraft.files.zip_archives import opened_zip

_CHECKPOINT = (
    "it is a TensorFlow checkpoint, which holds weights and no architecture. "
    'Build the model with the code that wrote it, restore the checkpoint, and model.save("model.keras").'
)
_SAVED_MODEL = (
    "it is a TensorFlow SavedModel, from which Keras 3 cannot rebuild layers. Open the .keras or .h5 file that it was "
    'exported from. If Keras 2 saved it, tf_keras.models.load_model(folder).save("model.h5") makes one.'
)
_PYTORCH = f"it is a PyTorch file, not a Keras model. Rebuild the model in Keras. {KNOWN_FORMATS}"
LITERT_HEAD = rb"....TFL3"
ONNX_HEAD = rb"\x08[\x03-\x10][\x12\x1a\x22\x28\x3a]"
_TABLE_FOOTER = bytes.fromhex("57fb808b247547db")

_REFUSALS_BY_HEAD = {
    rb"version https://git-lfs": 'it is a Git LFS pointer, not the file itself. Run "git lfs pull".',
    rb"/annex/objects/": 'it is a git-annex pointer, not the file itself. Run "git annex get".',
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head)": (
        "it is an HTML page, not a model. A download probably saved the page about the file: use the raw file's link."
    ),
    rb"model_checkpoint_path:": _CHECKPOINT,
    rb"\x80\x02\x8a\x0al\xfc\x9cF": _PYTORCH,
    rb"\x80[\x02-\x05]": (
        "it is a Python pickle, and opening one runs code. "
        'If you trust it and it holds a Keras model, unpickle it yourself and model.save("model.keras").'
    ),
    LITERT_HEAD: f"it is a TensorFlow Lite model, {NO_LAYERS}",
    rb"\x08\x01\x12|saved_model_schema_version": _SAVED_MODEL,
    ONNX_HEAD: f"it is an ONNX model, {NO_LAYERS}",
    rb"\x0a.{1,2}\x0a.{2,200}\x12(\x0bPlaceholder|\x05Const)": f"it is a frozen TensorFlow graph, {NO_LAYERS}",
    rb'....\0\0\0\0\{"': f"it is a safetensors file, which holds arrays and no architecture. {KNOWN_FORMATS}",
    rb"\x93NUMPY": f"it is a NumPy array, not a model. {KNOWN_FORMATS}",
    rb"\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|Rar!|.{257}ustar": "it is an archive. Unpack it, and open the model inside.",
    rb"\x89PNG|\xff\xd8\xff|GIF8|<svg": f"it is a picture, not a model. {KNOWN_FORMATS}",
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

_HEAD = 1024
_FIRST_MEMBER = 30  # Where a zip's first name begins.
# Quotes and brackets alone do not tell: a CSV or INI file begins with them too.
_JSON = re.compile(r'(?:[\ufeff\s\["]|\\+[nrt"]|\\ufeff)*+(\{|\]|$)')


class FileKind(enum.Enum):
    WORKSPACE = "a regraft workspace"
    KERAS = "a .keras file"
    H5 = "a Keras .h5 model"
    ARCHITECTURE = "architecture JSON"
    TFJS = "a TensorFlow.js layers model"
    WEIGHTS = "a weights-only file"


def kind_of(path: Path) -> FileKind:
    """Raises `FormatError` for whatever holds neither a model that can be read nor its weights."""
    with refusing_file("read", path):
        try:
            return _kind_of_folder(path) if path.is_dir() else _kind_of_file(path)
        except FormatError:
            raise
        except (OSError, ValueError) as error:
            raise FormatError(f"it cannot be opened ({getattr(error, 'strerror', None) or error}).") from error


def is_of_kind(path: Path, kind: FileKind) -> bool:
    try:
        return kind_of(path) is kind
    except FormatError:
        return False


def check_replaceable(path: Path, wanted: str, is_wanted: Callable[[Path], bool]) -> None:
    """Refuses to write over anything but a file of the `wanted` kind, or an empty one such as `tempfile` makes."""
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or is_wanted(path))):
        raise FormatError(
            f"the file that is there is not {wanted}, and would be lost. Move it, or choose another name."
        )


def _kind_of_folder(path: Path) -> FileKind:
    if (path / "config.json").is_file() and (path / "model.weights.h5").exists():
        return FileKind.KERAS
    if (path / "model.json").is_file():
        return _kind_of_json(path)
    raise FormatError(_refusal_of_folder(path))


def _kind_of_file(path: Path) -> FileKind:
    if not path.exists():
        is_prefix = Path(f"{path}.index").exists()
        raise FormatError(_CHECKPOINT if is_prefix else f'there is no such file in "{path.absolute().parent}".')
    if not path.is_file():
        raise FormatError("it is not a regular file. Save its content to one first.")
    with path.open("rb") as file:
        head = file.read(_HEAD)
    if not head:
        raise FormatError("the file is empty. Download or save it again.")
    if head.startswith(b"PK") and head[2:4] in (b"\3\4", b"\5\6"):
        return _kind_of_zip(path, head)
    if head.startswith(SIGNATURE):
        return _kind_of_hdf5(path)
    if SIGNATURE.startswith(head) or b"PK\3\4".startswith(head):
        raise FormatError("the file is truncated: only its first few bytes are there. Download or save it again.")
    if refusal := _refusal_of_file(path, head):
        raise FormatError(refusal)
    if _JSON.match(head.decode(json.detect_encoding(head), "replace")):
        return _kind_of_json(path)
    raise FormatError(f"it is not a model in any format that regraft knows. {KNOWN_FORMATS}")


def _kind_of_zip(path: Path, head: bytes) -> FileKind:
    if not zipfile.is_zipfile(path):
        began = "workspace" if head[_FIRST_MEMBER:].startswith(b"workspace.json") else "zip archive, such as a .keras"
        raise FormatError(f"it is a truncated {began}: its end is missing. Download or save it again.")
    with opened_zip(path) as archive:
        names = archive.namelist()
    if "workspace.json" in names:
        return FileKind.WORKSPACE
    if "config.json" in names or "model.weights.h5" in names:
        return FileKind.KERAS
    raise FormatError(_refusal_of_archive(names))


def _kind_of_hdf5(path: Path) -> FileKind:
    with opened_hdf5(path) as file:
        if "model_config" in file.attrs:
            return FileKind.H5
        if file.has_named_layers or any(re.search(r"(^|[/\\])vars/\d+$", name) for name in file.datasets):
            return FileKind.WEIGHTS
    raise FormatError(f"it is an HDF5 file, but holds no Keras model or weights. {KNOWN_FORMATS}")


def _kind_of_json(path: Path) -> FileKind:
    content = json_in(path)
    model_config_in(content)
    return FileKind.TFJS if isinstance(content, dict) and "weightsManifest" in content else FileKind.ARCHITECTURE


def _refusal_of_file(path: Path, head: bytes) -> str | None:
    for pattern, refusal in _REFUSALS_BY_HEAD.items():
        if re.match(pattern, head, re.DOTALL):
            return refusal
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(_TABLE_FOOTER)))
        if file.read() == _TABLE_FOOTER:
            return _SAVED_MODEL if (path.parent.parent / "saved_model.pb").exists() else _CHECKPOINT
    # These hold bare numbers, so only their names tell.
    if re.search(r"\.data-\d{5}-of-\d{5}$", path.name):
        return _CHECKPOINT
    if re.fullmatch(r"group\d+-shard\d+of\d+(\.bin)?|.*weights\.bin", path.name):
        return 'it is a shard of a TensorFlow.js model\'s weights. Open the "model.json" that lists it.'
    return None


def _refusal_of_folder(path: Path) -> str:
    names = [each.name for each in path.iterdir()]
    if "saved_model.pb" in names or "saved_model.pbtxt" in names:
        return _SAVED_MODEL
    if any(name.endswith(".index") for name in names):
        return _CHECKPOINT
    models = sorted(name for name in names if name.endswith((".keras", ".h5", ".hdf5", ".json", ".regraft")))
    offer = f'Give the path of a file in it, such as "{models[0]}".' if models else KNOWN_FORMATS
    return f'it is a folder with no "model.json", and not an unzipped .keras file. {offer}'


def _refusal_of_archive(names: list[str]) -> str:
    ends = {PurePosixPath(name).name for name in names}
    if "data.pkl" in ends:
        return _PYTORCH
    if "saved_model.pb" in ends:
        return _SAVED_MODEL
    if names and all(name.endswith(".npy") for name in names):
        return f"it is an archive of NumPy arrays, with no architecture. {KNOWN_FORMATS}"
    if inside := [name for name in names if name.endswith(("model.json", "config.json", ".keras", ".h5", ".regraft"))]:
        return f'it is a zip archive that holds "{inside[0]}". Unpack it, and open the model inside.'
    return f"it is a zip archive with no Keras model in it. {KNOWN_FORMATS}"
