"""What a file is, by its content."""

import enum
import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path

from regraft.errors import FormatError, refusing_file
from regraft.files.archives import opened_zip
from regraft.files.read.foreign import CHECKPOINT, refusal_of_archive, refusal_of_file, refusal_of_folder
from regraft.files.read.hdf5 import SIGNATURE, opened_hdf5
from regraft.files.read.topology import KNOWN, json_in, model_config_in

_HEAD = 1024
_FIRST_MEMBER = 30  # Where a zip's first name begins.
# Quotes and brackets alone do not tell: a CSV or INI file begins with them too.
_JSON = re.compile(r'(?:[\ufeff\s\["]|\\+[nrt"]|\\ufeff)*+(\{|\]|$)')


class Kind(enum.Enum):
    WORKSPACE = "a regraft workspace"
    KERAS = "a .keras file"
    H5 = "a Keras .h5 model"
    ARCHITECTURE = "architecture JSON"
    TFJS = "a TensorFlow.js layers model"
    WEIGHTS = "a weights-only file"


def kind_of(path: Path) -> Kind:
    """Raises `FormatError` for whatever holds neither a model that can be read nor its weights."""
    with refusing_file("read", path):
        try:
            return _kind_of_folder(path) if path.is_dir() else _kind_of_file(path)
        except FormatError:
            raise
        except (OSError, ValueError) as error:
            raise FormatError(f"it cannot be opened ({getattr(error, 'strerror', None) or error}).") from error


def is_of_kind(path: Path, kind: Kind) -> bool:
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


def _kind_of_folder(path: Path) -> Kind:
    if (path / "config.json").is_file() and (path / "model.weights.h5").exists():
        return Kind.KERAS
    if (path / "model.json").is_file():
        return _kind_of_json(path)
    raise FormatError(refusal_of_folder(path))


def _kind_of_file(path: Path) -> Kind:
    if not path.exists():
        is_prefix = Path(f"{path}.index").exists()
        raise FormatError(CHECKPOINT if is_prefix else f'there is no such file in "{path.absolute().parent}".')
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
    if refusal := refusal_of_file(path, head):
        raise FormatError(refusal)
    if _JSON.match(head.decode(json.detect_encoding(head), "replace")):
        return _kind_of_json(path)
    raise FormatError(f"it is not a model in any format that regraft knows. {KNOWN}")


def _kind_of_zip(path: Path, head: bytes) -> Kind:
    if not zipfile.is_zipfile(path):
        began = "workspace" if head[_FIRST_MEMBER:].startswith(b"workspace.json") else "zip archive, such as a .keras"
        raise FormatError(f"it is a truncated {began}: its end is missing. Download or save it again.")
    with opened_zip(path) as archive:
        names = archive.namelist()
    if "workspace.json" in names:
        return Kind.WORKSPACE
    if "config.json" in names or "model.weights.h5" in names:
        return Kind.KERAS
    raise FormatError(refusal_of_archive(names))


def _kind_of_hdf5(path: Path) -> Kind:
    with opened_hdf5(path) as file:
        if "model_config" in file.attrs:
            return Kind.H5
        if file.has_named_layers or any(re.search(r"(^|[/\\])vars/\d+$", name) for name in file.datasets):
            return Kind.WEIGHTS
    raise FormatError(f"it is an HDF5 file, but holds no Keras model or weights. {KNOWN}")


def _kind_of_json(path: Path) -> Kind:
    content = json_in(path)
    model_config_in(content)
    return Kind.TFJS if isinstance(content, dict) and "weightsManifest" in content else Kind.ARCHITECTURE
