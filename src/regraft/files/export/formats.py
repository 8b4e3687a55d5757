"""What `export` writes, and whether this installation can."""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass

import keras

from regraft.backend import backend
from regraft.errors import FormatError, quoted, suggest


@dataclass(frozen=True)
class Format:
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


_TF = ("tensorflow",)
FORMATS = (
    Format("keras", "Keras model", ".keras"),
    Format("weights", "Weights", ".weights.h5"),
    Format("json", "Architecture", ".json"),
    Format("py", "Python code", ".py"),
    Format("svg", "Picture of the graph", ".svg"),
    Format("tfjs", "TensorFlow.js", None),
    Format("tf_saved_model", "SavedModel", None, {"tensorflow": (), "jax": _TF, "torch": (*_TF, "torch-xla")}),
    Format("onnx", "ONNX", ".onnx", {"tensorflow": ("tf2onnx",), "jax": (*_TF, "tf2onnx"), "torch": ("onnx",)}),
    Format(
        "openvino", "OpenVINO", ".xml", {"tensorflow": ("openvino",), "jax": (*_TF, "openvino"), "torch": ("openvino",)}
    ),
    Format("litert", "LiteRT", ".tflite", {"tensorflow": (), "torch": ("litert-torch",)}),
    Format("torch", "PyTorch program", ".pt2", {"torch": ()}),
    Format("xla_saved_model", "XLA SavedModel", None, {"jax": _TF}),
)


def format_for(filename: str, name: str | None) -> Format:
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
