"""Telling the user what was changed or left behind in reading a file, and what will not train here."""

import functools
import inspect
import warnings
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np

from regraft.backend import backend
from regraft.errors import EditError, FormatError, cause_of, some
from regraft.files.read.weight_pairing import layers_within
from regraft.model.keras_context import KerasContext, throwaway_objects

_why_uncompiled: WeakKeyDictionary[Any, str] = WeakKeyDictionary()

_KINDS = ("Conv2D", "Conv2DTranspose", "DepthwiseConv2D", "SeparableConv2D")


def tell(note: str) -> None:
    """Warns from the user's own line, so that Python shows the note again for another file."""
    package, frame, level = str(Path(__file__).parents[2]), inspect.currentframe(), 1
    while frame and (frame.f_code.co_filename.startswith(package) or frame.f_globals.get("__name__") == "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(note, stacklevel=level)


def tell_unknown_metrics(label: str, names: list[str]) -> None:
    if names:
        tell(f'In "{label}", the metrics {some(names)} are unknown and left out. Give them in custom_objects.')


def leave_uncompiled(model: Any, label: str, error: Exception) -> None:
    """The cause is kept, so that an editor asks for a loss and does not train it with an inferred one."""
    cause = str(error) if isinstance(error, EditError | FormatError) else cause_of(error)
    _why_uncompiled[model] = note = (
        f'"{label}" is opened without its training settings, so compile it again. They cannot be used: {cause}'
    )
    tell(note)


def why_uncompiled(model: Any) -> str:
    return _why_uncompiled.get(model, "") if isinstance(model, keras.Model) else ""


def channel_notes(model: Any) -> list[str]:
    if not backend.may_lack_channels_first:
        return []
    first = [part for part in layers_within(model) if getattr(part, "data_format", None) == "channels_first"]
    stuck = [part.name for part in first if (kind := type(part).__name__) in _KINDS and not _trains(kind)]
    note = (
        f"{some(stuck, 3)} have channels first, which this TensorFlow cannot train on this CPU. "
        "Start Python with TF_ENABLE_ONEDNN_OPTS=1, or use a GPU, a newer Keras or another backend."
    )
    return [note] if stuck else []


@functools.cache
def _trains(kind: str) -> bool:
    """That depends on the releases, the processor and the environment, so it is tried."""
    x = np.zeros((1, 1, 2, 2), "float32")
    with throwaway_objects(KerasContext(None, None, None)):
        layer = getattr(keras.layers, kind)(1, 1, data_format="channels_first")
        probe = keras.Sequential([keras.Input(x.shape[1:]), layer])
        probe.compile("sgd", "mse")
        try:
            probe.train_on_batch(x, x)
        except Exception:
            return False
    return True
