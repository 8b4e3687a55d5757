"""One layer of Keras 2 as the stock layers of Keras 3 that compute the same."""

import base64
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import keras

from regraft.errors import FormatError
from regraft.files.read.keras2 import weight_conversion
from regraft.files.read.stored_configs import known_settings, layer_entry, settings_of, stock_class, stock_entry
from regraft.graph.nests import substitute
from regraft.graph.structure import Json
from regraft.model.config_names import is_stock

MODEL_CLASSES = ("Model", "Functional", "Sequential")

_RENAMED = {
    "SyncBatchNormalization": "BatchNormalization",
    "ThresholdedReLU": "ReLU",
    "CuDNNLSTM": "LSTM",
    "CuDNNGRU": "GRU",
    "PolicyV1": "Policy",
}
_GONE = ("LocallyConnected1D", "LocallyConnected2D", "DenseFeatures", "Merge", "RandomHeight", "RandomWidth")
# These chose between ways to compute one thing, or repeat what the input's shape says.
_IGNORED_SETTINGS = (
    *("batch_input_shape", "input_length", "input_shape", "implementation", "fused", "has_input_vocabulary"),
    *("query_shape", "key_shape", "value_shape", "force_generator", "rng_type", "shared_object_id"),
)
_FLOATS = r"(mixed_)?b?float\d+"

ConvertModel = Callable[[Json], Json]


@dataclass(frozen=True)
class ConfigOrigin:
    version: str
    backend: str
    custom_objects: Mapping[str, Any]

    @property
    def is_tfjs(self) -> bool:
        return self.version.startswith("tfjs")

    @property
    def resizes_from_the_corner(self) -> bool:
        """Whether its bilinear resizing was that of TensorFlow 1, which does not centre the pixels."""
        return self.is_tfjs or re.fullmatch(r"2\.[0-3]\.\d+|2\.[01]\.\d+-tf", self.version) is not None

    def is_before(self, minor: int) -> bool:
        """Whether it is known to be from before Keras 2.`minor`."""
        found = re.match(r"2\.(\d{1,9})", self.version)
        return found is not None and int(found[1]) < minor

    def supplies(self, name: str) -> bool:
        """Whether the user has an object of their own by that name. Many wrote an "Attention" before Keras had one."""
        found = keras.saving.get_registered_object(name, dict(self.custom_objects))
        return found is not None and not is_stock(found)


class LayerConverter:
    """`model` converts a model that a wrapper holds."""

    def __init__(self, origin: ConfigOrigin, model: ConvertModel) -> None:
        self._origin = origin
        self._model = model

    def chain(self, entry: Json, name: str) -> list[Json]:
        """The layers that stand for one, in order. The last has the name, and the others have none yet."""
        kind, settings = entry["class_name"], {**settings_of(entry), "name": name}
        if self._origin.supplies(kind):
            return [self._one({**entry, "config": settings})]
        if kind == "TimeDistributed":
            inner = settings.pop("layer")
            *first, last = self.chain(inner, plain_name(settings_of(inner).get("name") or name))
            wrapper = self._one({**entry, "config": settings})
            wrapper["config"]["layer"] = last
            return [*(layer_entry(kind, layer=each) for each in first), wrapper]
        own = self._one({**entry, "config": settings})
        if kind == "Activation" and settings.get("activation") == "hard_sigmoid":
            return (
                [own]
                if self._origin.supplies("hard_sigmoid")
                else [layer_entry("Rescaling", scale=weight_conversion.HARD_SIGMOID_SCALE, offset=0.0), own]
            )
        if kind == "UpSampling2D" and settings.get("interpolation") == "bilinear":
            return _from_the_corner(own["config"]) if self._origin.resizes_from_the_corner else [own]
        if kind == "Resizing" and self._origin.is_tfjs:
            raise FormatError(
                f'"{name}" (Resizing) samples other pixels in TensorFlow.js than in Keras. '
                "Save the model without it, and resize the images beforehand."
            )
        return [own]

    def value(self, nest: Any) -> Any:
        """A setting, with the initializers, cells and so on that it holds."""
        return substitute(nest, lambda part: isinstance(part, dict) and "class_name" in part, self._one)

    def _one(self, entry: Json) -> Any:
        kind, old = entry["class_name"], settings_of(entry)
        if kind == "function" or kind == "__lambda__":
            return entry
        if is_keras_2_model(entry):
            return self._model(entry)
        name = _RENAMED.get(kind) or re.sub(r"V[12]$", "", kind)
        if name == "Policy":
            return old["name"]
        label = f'"{old["name"]}" ({kind})' if "name" in old else f"a {kind}"
        registered = entry.get("registered_name") or kind
        cls = None if self._origin.supplies(registered) or ">" in registered else stock_class(name)
        if kind in _GONE and not self._origin.supplies(kind):
            raise FormatError(
                f"{label} is of a type that Keras 3 no longer has. Write one with the same weights, and give it: "
                f'custom_objects={{"{kind}": …}}.'
            )
        if cls is None:
            settings = self.value({key: each for key, each in old.items() if key != "batch_input_shape"})
            return {"module": None, "class_name": kind, "config": settings, "registered_name": registered}
        settings = {key: each for key, each in old.items() if key not in _IGNORED_SETTINGS}
        if cls is keras.layers.Lambda:  # Its functions are put in Keras 3's form when the config is made safe.
            settings |= {} if self._origin.supplies(str(old.get("name"))) else _preprocessing(settings)
            return stock_entry(cls, settings | {"dtype": self.value(settings.get("dtype"))})
        if self._origin.is_tfjs:  # It writes null for whatever was left at its default.
            settings = {key: each for key, each in settings.items() if each is not None or key == "merge_mode"}
        settings = self.value(settings)
        if issubclass(cls, keras.Layer):
            _mend_layer(kind, name, settings, label)
            for key, value in settings.items():  # Keras 3 looks a plain name up among its own functions only.
                if key.endswith("activation") and isinstance(value, str) and self._origin.supplies(value):
                    settings[key] = {"module": "builtins", "class_name": "function", "config": value}
            _mend_hard_sigmoid(name, settings, label)
        elif not issubclass(cls, keras.Metric):
            settings.pop("dtype", None)
        return stock_entry(cls, known_settings(cls, settings, label))


def is_keras_2_model(entry: Json) -> bool:
    listed = settings_of(entry).get("layers")
    has_input = isinstance(listed, list) and any("batch_input_shape" in settings_of(each) for each in listed[:1])
    return entry["class_name"] in MODEL_CLASSES or "input_layers" in settings_of(entry) or has_input


def plain_name(name: str) -> str:
    """Keras 3 takes no slash in a name, and TensorFlow cannot train one with much else."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", name).lstrip("_.-") or "layer"


def _preprocessing(settings: Json) -> Json:
    """Keras 2 wrote even its own functions as bytecode. An application's `preprocess_input` is known by its module."""
    found = re.fullmatch(
        r"(?:tensorflow\.python\.|tf_)?keras(?:\.src)?[._]applications\.(\w+)", str(settings.get("module"))
    )
    dump = settings.get("function")
    if not (found and isinstance(dump, list) and b"preprocess_input" in base64.b64decode(dump[0])):
        return {}
    function = {"module": f"keras.applications.{found[1]}", "class_name": "function", "config": "preprocess_input"}
    return {"function": function, "function_type": None}


def _mend_layer(kind: str, name: str, settings: Json, label: str) -> None:
    if isinstance(settings.get("name"), str):
        settings["name"] = plain_name(settings["name"])
    # The first layer once gave the input's type here, and an Embedding that of its ids.
    if not re.fullmatch(_FLOATS, str(settings.get("dtype"))):
        settings.pop("dtype", None)
    if name != "Embedding":
        settings.pop("input_dim", None)
    for key, value in settings.items():
        if isinstance(value, dict) and value.get("type") == "ndarray":
            settings[key] = value["value"]
        elif key.endswith("activation") and value == "softmax_v2":
            settings[key] = "softmax"
    if name.startswith(("Separable", "Depthwise")):  # Inherited from Conv, and never used.
        for key in ("kernel_initializer", "kernel_regularizer", "kernel_constraint"):
            settings.pop(key, None)
    match kind:
        case "RNN" if "units" in settings:  # TensorFlow.js repeats the cell's settings.
            for key in set(settings_of(settings["cell"])) - {"name", "trainable", "dtype"} | {"units"}:
                settings.pop(key, None)
        case "CuDNNLSTM" | "CuDNNGRU":
            settings |= {"activation": "tanh", "recurrent_activation": "sigmoid"}
            settings |= {"reset_after": True} if name == "GRU" else {}
        case "GRU" | "GRUCell":
            settings["reset_after"] = bool(settings.get("reset_after"))
        case "LeakyReLU":
            settings["negative_slope"] = settings.pop("alpha", 0.3)
        case "ThresholdedReLU":
            settings["threshold"] = settings.pop("theta", 1.0)
        case "Flatten":
            settings["data_format"] = settings.get("data_format") or "channels_last"
        case "Attention" | "AdditiveAttention":
            settings.pop("causal", None)  # Now an argument of the call.
    if name == "BatchNormalization" and isinstance(axes := settings.get("axis"), list):
        if len(axes) != 1:
            raise FormatError(
                f"{label} normalizes the axes {axes} at once, and Keras 3 takes only one. "
                "Reshape them into one axis around it, and save the model again."
            )
        settings["axis"] = axes[0]


def _mend_hard_sigmoid(name: str, settings: Json, label: str) -> None:
    if settings.get("activation") != "hard_sigmoid":
        return
    if "LSTM" in name:
        raise FormatError(
            f"{label} puts its state through the hard_sigmoid of Keras 2, for which Keras 3 has no equal. "
            f"Give it: {weight_conversion.OLD_HARD_SIGMOID}."
        )
    if settings.get("recurrent_activation", "hard_sigmoid") == "hard_sigmoid":  # Then all its weights are scaled.
        weight_conversion.scale_penalties(name, settings)


def _from_the_corner(settings: Json) -> list[Json]:
    """Doubling from the corner is repeating each pixel, then averaging each with the next."""
    size, shared = list(settings["size"]), {key: settings[key] for key in ("data_format", "dtype") if key in settings}
    if not all(side in (1, 2, 4, 8, 16, 32, 64) for side in size):
        raise FormatError(
            f'"{settings["name"]}" (UpSampling2D) interpolates as TensorFlow 1 did, which Keras 3 can match only for '
            f'powers of two, not {size}. To accept a small shift, set the file\'s "keras_version" to 2.4.0.'
        )
    chain: list[Json] = []
    while max(size) > 1 or not chain:
        step = [min(side, 2) for side in size]
        chain.append(layer_entry("UpSampling2D", size=step, **shared))
        chain.append(layer_entry("AveragePooling2D", pool_size=step, strides=1, padding="same", **shared))
        size = [side // by for side, by in zip(size, step, strict=True)]
    chain[-1]["config"]["name"] = settings["name"]
    return chain
