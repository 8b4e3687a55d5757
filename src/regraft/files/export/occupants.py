"""Whether the file that stands where an export is to go is of the export's own kind, and so may be replaced."""

import hashlib
import re
import zipfile
from collections.abc import Callable
from pathlib import Path

from regraft.files.kinds import Kind, is_of_kind
from regraft.files.read.foreign import LITERT_HEAD, ONNX_HEAD
from regraft.files.read.topology import json_in
from regraft.files.read.zipped import CONFIG, METADATA, WEIGHTS

_SEAL = "# The next export replaces this file only while it matches this checksum: "
_PICTURE_HEAD = rb'<svg xmlns="[^"]+" width="[^"]+" height="[^"]+" role="img" viewBox="[^"]+" font-family="Helvetica, '


def sealed(code: str) -> str:
    """With a last line by which it is told from code that someone has written or changed."""
    return f"{code}{_SEAL}{hashlib.sha256(code.encode()).hexdigest()[:12]}\n"


def _is_exported_code(path: Path) -> bool:
    text = path.read_text(encoding="utf-8", errors="replace")
    return sealed(text.rpartition(_SEAL)[0]) == text


def _stands_alone(path: Path) -> bool:
    """The parts of an unzipped `.keras` file only go together."""
    parts = (CONFIG, METADATA, WEIGHTS)
    return path.name not in parts or not all(path.with_name(name).exists() for name in parts)


def _is_architecture(path: Path) -> bool:
    """A TensorFlow.js model that has no weights reads as one too."""
    if not (is_of_kind(path, Kind.ARCHITECTURE) and _stands_alone(path)):
        return False
    content = json_in(path)
    return not (isinstance(content, dict) and content.keys() & {"modelTopology", "model_config"})


def _is_torch_program(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(("archive_format", "serialized_exported_program.json")) for name in archive.namelist())


def _begins(pattern: bytes) -> Callable[[Path], bool]:
    def matches(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern, file.read(1024), re.DOTALL) is not None

    return matches


REPLACEABLE: dict[str, tuple[str, Callable[[Path], bool]]] = {
    "keras": (Kind.KERAS.value, lambda path: is_of_kind(path, Kind.KERAS)),
    "weights": ("a weights file on its own", lambda path: is_of_kind(path, Kind.WEIGHTS) and _stands_alone(path)),
    "json": ("an architecture on its own", _is_architecture),
    "py": ("the unchanged code of an earlier export", _is_exported_code),
    "svg": ("the picture of an earlier export", _begins(_PICTURE_HEAD)),
    "onnx": ("an ONNX model", _begins(ONNX_HEAD)),
    "openvino": ("an OpenVINO model", _begins(rb"(<\?xml[^>]*>)?\s*<net ")),
    "litert": ("a LiteRT model", _begins(LITERT_HEAD)),
    "torch": ("a PyTorch program", _is_torch_program),
}
"""For each format that is one file: what it may replace, in words and as a test."""
