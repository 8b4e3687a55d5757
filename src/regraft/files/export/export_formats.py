"""What `export` writes, whether this installation can, and which existing file each format may replace."""

import hashlib
import importlib.util
import re
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import keras

from regraft.backend import backend
from regraft.errors import FormatError, quoted, suggest
from regraft.files.file_kinds import LITERT_HEAD, ONNX_HEAD, FileKind, is_of_kind
from regraft.files.read.file_contents import CONFIG, METADATA, WEIGHTS
from regraft.files.read.stored_configs import json_in

_TF = ("tensorflow",)

_CHECKSUM_LINE = "# The next export replaces this file only while it matches this checksum: "
_PICTURE_HEAD = rb'<svg xmlns="[^"]+" width="[^"]+" height="[^"]+" role="img" viewBox="[^"]+" font-family="Helvetica, '


@dataclass(frozen=True)
class ExportFormat:
    """`suffix` is None for a folder. `needs` is for Keras' own formats: the backends that work, and their packages."""

    name: str
    label: str
    suffix: str | None
    needs: Mapping[str, tuple[str, ...]] | None = None

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be written here and what to do about it, or None if it can. Imports nothing."""
        if self.needs is None:
            return None
        # Keras lists its formats nowhere but in this docstring, and inside the method.
        if f'"{self.name}"' not in (keras.Model.export.__doc__ or f'"{self.name}"'):
            return f'Keras {keras.__version__} has no format "{self.name}". Run `pip install --upgrade keras`.'
        if (packages := self.needs.get(backend.name)) is None:
            return (
                f'Keras writes "{self.name}" only with the backend {" or ".join(self.needs)}. '
                "Export a .keras file, and convert that with KERAS_BACKEND set."
            )
        if missing := [name for name in packages if importlib.util.find_spec(name.replace("-", "_")) is None]:
            return f'The format "{self.name}" needs {quoted(missing)}. Run `pip install {" ".join(missing)}`.'
        return None


FORMATS = (
    ExportFormat("keras", "Keras model", ".keras"),
    ExportFormat("weights", "Weights", ".weights.h5"),
    ExportFormat("json", "Architecture", ".json"),
    ExportFormat("py", "Python code", ".py"),
    ExportFormat("svg", "Picture of the graph", ".svg"),
    ExportFormat("tfjs", "TensorFlow.js", None),
    ExportFormat("tf_saved_model", "SavedModel", None, {"tensorflow": (), "jax": _TF, "torch": (*_TF, "torch-xla")}),
    ExportFormat("onnx", "ONNX", ".onnx", {"tensorflow": ("tf2onnx",), "jax": (*_TF, "tf2onnx"), "torch": ("onnx",)}),
    ExportFormat(
        "openvino", "OpenVINO", ".xml", {"tensorflow": ("openvino",), "jax": (*_TF, "openvino"), "torch": ("openvino",)}
    ),
    ExportFormat("litert", "LiteRT", ".tflite", {"tensorflow": (), "torch": ("litert-torch",)}),
    ExportFormat("torch", "PyTorch program", ".pt2", {"torch": ()}),
    ExportFormat("xla_saved_model", "XLA SavedModel", None, {"jax": _TF}),
)


def format_for(filename: str, name: str | None) -> ExportFormat:
    """The format of that name, or else the one that the file's suffix stands for."""
    implied = next((each for each in FORMATS if each.suffix and filename.lower().endswith(each.suffix)), None)
    if name == "regraft" or filename.lower().endswith(".regraft"):
        raise FormatError("that is a workspace, which `editor.save(path)` writes.")
    if name is None:
        if implied is None:
            suffixes = ", ".join(each.suffix for each in FORMATS if each.suffix)
            folders = quoted(each.name for each in FORMATS if not each.suffix)
            raise FormatError(
                f"its name gives no format. End it in one of {suffixes}, or for a folder give a format: {folders}."
            )
        return implied
    chosen = next((each for each in FORMATS if name == each.name), None)
    if chosen is None:
        names = [each.name for each in FORMATS]
        guess = suggest(name, names)
        raise FormatError(
            f'there is no format "{name}". {guess + " " if guess.endswith("?") else ""}The formats are {quoted(names)}.'
        )
    if implied not in (None, chosen) and not (chosen.name == "tfjs" and filename == "model.json"):
        wanted = f"a file that ends in {chosen.suffix}" if chosen.suffix else "a folder"
        raise FormatError(f'its suffix stands for another format than "{name}". Name {wanted}.')
    return chosen


def with_checksum(code: str) -> str:
    """With a last line by which it is told from code that someone has written or changed."""
    return f"{code}{_CHECKSUM_LINE}{hashlib.sha256(code.encode()).hexdigest()[:12]}\n"


def _is_exported_code(path: Path) -> bool:
    text = path.read_text(encoding="utf-8", errors="replace")
    return with_checksum(text.rpartition(_CHECKSUM_LINE)[0]) == text


def _stands_alone(path: Path) -> bool:
    """The parts of an unzipped `.keras` file only go together."""
    parts = (CONFIG, METADATA, WEIGHTS)
    return path.name not in parts or not all(path.with_name(name).exists() for name in parts)


def _is_architecture(path: Path) -> bool:
    """A TensorFlow.js model that has no weights reads as one too."""
    if not (is_of_kind(path, FileKind.ARCHITECTURE) and _stands_alone(path)):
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
    "keras": (FileKind.KERAS.value, lambda path: is_of_kind(path, FileKind.KERAS)),
    "weights": ("a weights file on its own", lambda path: is_of_kind(path, FileKind.WEIGHTS) and _stands_alone(path)),
    "json": ("an architecture on its own", _is_architecture),
    "py": ("the unchanged code of an earlier export", _is_exported_code),
    "svg": ("the picture of an earlier export", _begins(_PICTURE_HEAD)),
    "onnx": ("an ONNX model", _begins(ONNX_HEAD)),
    "openvino": ("an OpenVINO model", _begins(rb"(<\?xml[^>]*>)?\s*<net ")),
    "litert": ("a LiteRT model", _begins(LITERT_HEAD)),
    "torch": ("a PyTorch program", _is_torch_program),
}
"""For each format that is one file: what it may replace, in words and as a test."""
