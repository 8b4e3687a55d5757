"""Keeping an LSTM or GRU from cuDNN, which Keras gives it wherever the machine has a GPU.

A file with cuDNN's operations runs on no CPU, and cuDNN takes a mask only if all the padding is on the right.
"""

from functools import partial
from typing import Any

from keras import layers

from regraft.model.internals import layers_within

_STOCK = (layers.LSTM, layers.GRU)


def switch_off_cudnn(layer: Any) -> None:
    """In this layer or model, at any depth, as if each had been made with `use_cudnn=False`."""
    for part in layers_within(layer):
        if isinstance(part, _STOCK):
            part.use_cudnn, part.supports_jit = False, True
    keep_use_cudnn_in_config(layer)


def keep_use_cudnn_in_config(layer: Any) -> None:
    """At any depth. Keras' own config leaves it out, though the constructor takes it."""
    for part in layers_within(layer):
        if type(part) in _STOCK and part.use_cudnn is False:
            vars(part).setdefault("get_config", partial(_config_of, part))


def _config_of(layer: Any) -> dict[str, Any]:
    return {**type(layer).get_config(layer), **({"use_cudnn": False} if layer.use_cudnn is False else {})}


def goes_by_machine(layer: Any, name: str, value: Any) -> bool:
    """Whether this attribute tells only that cuDNN was at hand, so that no file should hold it."""
    return (name == "supports_jit" or (name == "use_cudnn" and value is True)) and isinstance(layer, _STOCK)
