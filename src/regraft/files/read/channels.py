"""Whether a model that puts its channels first can train here. TensorFlow cannot on every CPU."""

import functools
from typing import Any

import keras
import numpy as np

from regraft.backend import backend
from regraft.errors import some
from regraft.files.read.parts import everything_in
from regraft.keras_bridge.context import Context
from regraft.keras_bridge.scratch import scratch

_KINDS = ("Conv2D", "Conv2DTranspose", "DepthwiseConv2D", "SeparableConv2D")


def channel_notes(model: Any) -> list[str]:
    if not backend.may_lack_channels_first:
        return []
    first = [part for part in everything_in(model) if getattr(part, "data_format", None) == "channels_first"]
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
    with scratch(Context(None, None, None)):
        layer = getattr(keras.layers, kind)(1, 1, data_format="channels_first")
        probe = keras.Sequential([keras.Input(x.shape[1:]), layer])
        probe.compile("sgd", "mse")
        try:
            probe.train_on_batch(x, x)
        except Exception:
            return False
    return True
