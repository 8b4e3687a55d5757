"""The palette's entries in their groups and order, and which of them make sense on given inputs."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, TypedDict

import keras

from regraft.catalog.constructors import (
    arguments_without_value,
    constructor_parameters,
    keras_folder_of,
    stock_classes,
    summary_of,
)
from regraft.graph.shapes import Shape, TensorSpec
from regraft.graph.structure import Node, Ref, map_refs
from regraft.graph.wiring import call_on
from regraft.model.config_names import is_stock
from regraft.model.remaking import symbolic
from regraft.model.variables import unallocated

_TITLES = {"rnn": "Recurrent", "utils": "Other frameworks", "export": "Other frameworks"}
_FIRST_GROUPS = (
    *("Core", "Convolutional", "Pooling", "Activations", "Normalization", "Regularization", "Reshaping", "Merging"),
    *("Recurrent", "Attention", "Preprocessing", "Image preprocessing"),
)
# Within its group, each of these comes before the rest, with its 1D and 3D forms after it.
_MOST_USED = (
    *("Dense", "Lambda", "Masking", "Identity", "Conv2D", "SeparableConv2D", "DepthwiseConv2D"),
    *("GlobalAveragePooling2D", "MaxPooling2D", "AveragePooling2D", "Activation", "ReLU"),
    *("BatchNormalization", "LayerNormalization", "ZeroPadding2D", "Flatten", "Reshape", "Cropping2D"),
    *("Concatenate", "Add", "Multiply", "LSTM", "Rescaling", "Normalization"),
    *("RandomZoom", "AutoContrast", "RandomRotation"),
)

_TAKE_INDICES = {"embeddings_initializer", "num_tokens", "vocabulary_dtype"}
_WIDEST_ADAPTED = 2**20
_COLOUR = re.compile(r"\b(RGB|hue|saturation|colou?r|grayscale)\b", re.IGNORECASE)


class PaletteEntry(TypedDict):
    name: str
    group: str
    summary: str
    merges: bool


def palette_entry(name: str, cls: type) -> PaletteEntry:
    module = keras_folder_of(cls)
    group = _TITLES.get(module, module.replace("_", " ").capitalize()) if is_stock(cls) else "Yours"
    return PaletteEntry(name=name, group=group, summary=summary_of(cls), merges=_takes_several_inputs(cls))


@cache
def stock_entries() -> tuple[PaletteEntry, ...]:
    def place(entry: PaletteEntry) -> tuple[Any, ...]:
        name, group = entry["name"], entry["group"]
        kind = re.sub(r"\dD", "2D", name)
        by_use = "Cell" in name, _rank(kind, _MOST_USED), len(kind), kind
        return _rank(group, _FIRST_GROUPS), group, by_use, name != kind, name

    return tuple(sorted((palette_entry(name, cls) for name, cls in stock_classes("layers").items()), key=place))


@lru_cache(maxsize=512)
def _takes_several_inputs(cls: Any) -> bool:
    """A user's `call` shows that it does by taking its first argument apart."""
    if keras_folder_of(cls) in ("merging", "attention"):
        return True
    if is_stock(cls):
        return "crossing" in cls.__module__
    with suppress(OSError, TypeError, IndexError):
        first = list(inspect.signature(cls.call).parameters)[1]
        return bool(re.search(rf"\w, \w+[)\]]? = {first}\s|\b{first}\[1\]", inspect.getsource(cls.call)))
    return False


def trial_output_shape(name: str, cls: type, specs: tuple[TensorSpec, ...], make: Callable[[], Any]) -> Shape | None:
    """The first output's shape, or None if the layer does not fit. Call it within `throwaway_objects`.

    Keras works out shapes for much that it cannot run, or that nobody means. That is ruled out first, from the layer's
    module, name and arguments, which also saves making most layers.
    """
    if issubclass(cls, keras.layers.InputLayer):
        return None if specs else tuple(make().output.shape)
    if _takes_several_inputs(cls):
        specs = specs * 2 if len(specs) == 1 else specs
    if not specs or _takes_several_inputs(cls) != (len(specs) > 1) or arguments_without_value(cls):
        return None
    if is_stock(cls) and not all(_suits_values(cls, spec) and _suits_shape(cls, spec) for spec in specs):
        return None
    call = call_on(Node("", {"class_name": name}), [Ref("", output=at) for at in range(len(specs))])
    try:
        with unallocated():
            outputs = keras.tree.flatten(make()(*map_refs(call.args, lambda ref: symbolic(specs[ref.output]))))
        shape = tuple(None if size is None else int(size) for size in outputs[0].shape)
    except Exception:
        return None
    return None if any(size is not None and size < 1 for size in shape) else shape


def _suits_values(cls: type, spec: TensorSpec) -> bool:
    arguments, module = constructor_parameters(cls).keys(), keras_folder_of(cls)
    hashes = "hash" in cls.__module__
    takes_text = "encoding" in arguments
    if spec.dtype == "string":
        return takes_text or hashes
    if takes_text:
        return False
    if hashes or arguments & _TAKE_INDICES:
        return "int" in spec.dtype and len(spec.shape) <= (3 if module == "core" else 2)
    if "float" in spec.dtype:
        return True
    if module == "image_preprocessing":  # Those that compute with the pixels' values may need floats.
        return spec.dtype == "uint8" and "value_range" not in arguments
    return module in ("reshaping", "merging", "preprocessing")


def _suits_shape(cls: Any, spec: TensorSpec) -> bool:
    arguments, module, rank = constructor_parameters(cls), keras_folder_of(cls), len(spec.shape)
    if axes := re.search(r"(\d)D", cls.__name__):
        return rank == int(axes[1]) + (3 if module == "rnn" else 2)
    # Normalization, for one, computes with its statistics while it is built, which allocates them.
    if hasattr(cls, "adapt") and any(size and size > _WIDEST_ADAPTED for size in spec.shape[-1:]):
        return False
    if "bounding_box" in cls.__module__:
        return False
    if module == "image_preprocessing":
        channels = spec.shape[-1 if keras.config.image_data_format() == "channels_last" else 1] if rank == 4 else 0
        return channels == 3 or (channels == 1 and not _COLOUR.search(inspect.getdoc(cls) or ""))
    if module == "rnn":
        # A cell takes its states too, and works only within an RNN.
        is_cell = "states" in inspect.signature(cls.call).parameters
        return not is_cell and (rank == 3 or (rank > 3 and "layer" in arguments))
    if module == "attention":
        return rank == 3 or (rank == 4 and "attention_axes" in arguments)
    if "equation" in arguments:  # Keras gives the axes that "..." stands for in reverse.
        return rank in (2, 3)
    if module == "preprocessing" and _takes_several_inputs(cls):
        return spec.shape[1:] in ((), (1,))
    if "fft_length" in arguments:
        window = arguments.get("frame_length", arguments["fft_length"]).default
        return rank == (3 if "frame_length" in arguments else 2) and (spec.shape[1] or window) >= window
    return rank >= 2 or module in ("preprocessing", "reshaping") or bool(arguments.keys() & _TAKE_INDICES)


def _rank(name: str, first: tuple[str, ...]) -> int:
    return first.index(name) if name in first else len(first)
