"""Which device holds a value, and running beside it."""

import sys
from contextlib import nullcontext
from typing import Any

import keras
import numpy as np


def device_of(variable: Any) -> str:
    """A name that `keras.device` takes, such as `"gpu:0"`."""
    return _device_name(variable.value)


def default_device() -> str:
    """Where a variable would land now, found without taking memory there."""
    match keras.backend.backend():
        case "tensorflow":
            tf = sys.modules["tensorflow"]
            with tf.init_scope():
                return _device_name(tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=()))
        case "torch":
            return _device_name(keras.ops.zeros((0,)))
        case _:
            return f"{_jax_device().platform}:{_jax_device().id}"


def brought_here(value: Any) -> Any:
    """JAX leaves an array where it is when it becomes a variable. The others move it to the device in scope."""
    if keras.backend.backend() != "jax" or isinstance(value, np.ndarray):
        return value
    stays = len(value.devices()) > 1 or _jax_device() in value.devices()
    return value if stays else sys.modules["jax"].device_put(value, _jax_device())


def _jax_device() -> Any:
    jax = sys.modules["jax"]
    chosen = jax.config.jax_default_device
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def _device_name(value: Any) -> str:
    match keras.backend.backend():
        case "tensorflow":
            return str(value.device).rpartition("device:")[2].lower()
        case "torch":
            return f"{value.device.type.replace('cuda', 'gpu')}:{value.device.index or 0}"
        case _:
            device = min(value.devices(), key=lambda device: device.id)
            return f"{device.platform}:{device.id}"


def on_device(name: str) -> Any:
    """A scope in which new variables land on the device that `device_of` named."""
    # To PyTorch "cpu:0" is not where "cpu" is, and it would move each new parameter.
    return keras.device("cpu" if name == "cpu:0" and keras.backend.backend() == "torch" else name)


def beside(held: Any) -> Any:
    """A scope in which operations run where a variable or tensor is, so it is not copied to the default device."""
    value = held.value if isinstance(held, keras.Variable) else held
    return nullcontext() if isinstance(value, np.ndarray) else on_device(_device_name(value))
