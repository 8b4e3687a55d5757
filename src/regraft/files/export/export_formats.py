"""What `export` writes, whether this installation can, and which existing file each format may replace."""

import hashlib
import importlib.util
import re
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import keras

from regraft.backend import backend
from regraft.errors import FormatError, quoted, suggest
from regraft.files.file_kinds import LITERT_HEAD, ONNX_HEAD, FileKind, is_of_kind
from regraft.files.read.file_contents import CONFIG, METADATA, WEIGHTS
from regraft.files.read.stored_configs import json_in

_KERAS = tuple(int(part) for part in keras.__version__.split(".")[:2])

_CHECKSUM_LINE = "# The next export replaces this file only while it matches this checksum: "
PAGE_HEAD = '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="generator" content="regraft">'
_PICTURE_HEAD = rb'<svg xmlns="[^"]+" width="[^"]+" height="[^"]+" role="img" viewBox="[^"]+" font-family="Helvetica, '


def is_installed(package: str) -> bool:
    """Imports nothing."""
    return importlib.util.find_spec(package.replace("-", "_")) is not None


class Needs(NamedTuple):
    """What Keras needs to write a format on one backend. `converter` is named where regraft has to prepare for it."""

    packages: tuple[str, ...] = ()
    since: tuple[int, int] = (3, 13)
    converter: str = ""


@dataclass(frozen=True)
class ExportFormat:
    """What `export` can write.

    Attributes:
        suffix: None for a folder.
        needs: For the formats of `keras.Model.export`, by the backends that work.
        options: The names of those that it takes. None if Keras refuses the unknown ones, as it does for only some.
    """

    name: str
    label: str
    suffix: str | None
    needs: Mapping[str, Needs] | None = None
    options: tuple[str, ...] | None = ()

    @property
    def converter(self) -> str:
        return (self.needs or {}).get(backend.name, Needs()).converter

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be written here and what to do about it, or None if it can. Imports nothing."""
        if self.needs is None:
            return None
        if (needs := self.needs.get(backend.name)) is None:
            return (
                f'Keras writes "{self.name}" only with the backend {" or ".join(self.needs)}. '
                "Export a .keras file, and convert that with KERAS_BACKEND set."
            )
        if needs.since > _KERAS:
            release = ".".join(map(str, needs.since))
            return f'The format "{self.name}" needs Keras {release} on this backend. Run `pip install --upgrade keras`.'
        if missing := [name for name in needs.packages if not is_installed(name)]:
            return f'The format "{self.name}" needs {quoted(missing)}. Run `pip install {" ".join(missing)}`.'
        return None

    def check_options(self, options: Mapping[str, Any]) -> None:
        if (quantize := options.get("quantize")) is not None:
            if not (isinstance(quantize, str) and quantize == "int8"):
                raise FormatError(f'quantize is "int8" or None, but it is {quantize!r}.')
            if self.name != "litert":
                raise FormatError('quantize="int8" is for LiteRT. Name a file that ends in .tflite.')
            if self.converter != "tf.lite":
                raise FormatError(
                    'quantize="int8" needs the backend tensorflow. '
                    "Export a .keras file, and open that with KERAS_BACKEND set."
                )
        if self.options is not None and (unknown := sorted(options.keys() - {"quantize", *self.options})):
            known = f"It takes {quoted(self.options)}." if self.options else "It takes none."
            raise FormatError(f'the format "{self.name}" has no option {quoted(unknown)}. {known}')


_OF_KERAS = ("input_signature", "verbose")
_OF_JAX2TF = ("is_static", "jax2tf_kwargs")

FORMATS = (
    ExportFormat("keras", "Keras model", ".keras"),
    ExportFormat("weights", "Weights", ".weights.h5"),
    ExportFormat("json", "Architecture", ".json"),
    ExportFormat("py", "Python code", ".py"),
    ExportFormat("svg", "Picture of the graph", ".svg"),
    ExportFormat("html", "Page with graph, curves and reports", ".html"),
    ExportFormat("tfjs", "TensorFlow.js", None),
    ExportFormat(
        "tf_saved_model",
        "SavedModel",
        None,
        {"tensorflow": Needs(), "jax": Needs(("tensorflow",)), "torch": Needs(("tensorflow", "torch-xla"))},
        (*_OF_KERAS, *_OF_JAX2TF),
    ),
    ExportFormat(
        "onnx",
        "ONNX",
        ".onnx",
        {
            "tensorflow": Needs(("tf2onnx",), converter="tf2onnx"),
            "jax": Needs(("jax2onnx",) if _KERAS >= (3, 14) else ("tensorflow", "tf2onnx")),
            "torch": Needs(("onnx",), converter="torch.onnx"),
        },
        (*_OF_KERAS, "opset_version"),
    ),
    ExportFormat(
        "openvino",
        "OpenVINO",
        ".xml",
        {"tensorflow": Needs(("openvino",)), "jax": Needs(("tensorflow", "openvino")), "torch": Needs(("openvino",))},
        (*_OF_KERAS, *_OF_JAX2TF),
    ),
    ExportFormat(
        "litert",
        "LiteRT",
        ".tflite",
        {"tensorflow": Needs(converter="tf.lite"), "torch": Needs(("litert-torch",), (3, 15), "litert-torch")},
        None,
    ),
    ExportFormat("torch", "PyTorch program", ".pt2", {"torch": Needs((), (3, 15), "torch.export")}, None),
    ExportFormat("xla_saved_model", "XLA SavedModel", None, {"jax": Needs(("xla-saved-model",), (3, 16))}, None),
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
    "html": ("the page of an earlier export", _begins(re.escape(PAGE_HEAD).replace("\\\n", r"\s+").encode())),
    "onnx": ("an ONNX model", _begins(ONNX_HEAD)),
    "openvino": ("an OpenVINO model", _begins(rb"(<\?xml[^>]*>)?\s*<net ")),
    "litert": ("a LiteRT model", _begins(LITERT_HEAD)),
    "torch": ("a PyTorch program", _is_torch_program),
}
"""For each format that is one file: what it may replace, in words and as a test."""
