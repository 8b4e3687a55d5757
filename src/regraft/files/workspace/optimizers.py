"""An optimizer in a workspace: all but its slots, which go with the weights."""

from typing import Any

import keras
import numpy as np

from regraft.files.read.settings import parameters_of
from regraft.files.workspace.fields import count, damaged, field, finite
from regraft.files.workspace.objects import read_objects, write_objects
from regraft.files.workspace.tensors import TensorReader, TensorWriter
from regraft.graph.structure import Json
from regraft.keras_bridge.frozen import Frozen
from regraft.keras_bridge.optimizer_parts import step_count
from regraft.keras_bridge.optimizer_settings import settings_of, with_settings
from regraft.keras_bridge.stock import is_stock
from regraft.training.rates import Restarted, current_rate
from regraft.weights.slots import OptimizerState

_OPTIONAL_NUMBERS = ("clipnorm", "clipvalue", "global_clipnorm", "loss_scale_factor", "ema_overwrite_frequency")
_LARGEST = float(np.finfo("float32").max)


def write_optimizer(state: OptimizerState, tensors: TensorWriter) -> Json:
    settings, rate = settings_of(state.optimizer)
    rate, start = (rate.schedule, rate.start) if isinstance(rate, Restarted) else (rate, 0)
    return {
        **settings,
        "step": step_count(state.optimizer),
        "learning_rate": write_objects(rate, "learning_rate"),
        "schedule_start": start,
        "counters": {key: tensors.refer_to(Frozen.of(each)) for key, each in state.counters.items()},
        "typical": {key: float(keras.ops.convert_to_numpy(each)) for key, each in state.typical.items()},
    }


def read_optimizer(written: Json, tensors: TensorReader) -> OptimizerState:
    bare, rate = (
        read_objects(written["optimizer"], "optimizer"),
        read_objects(written["learning_rate"], "learning_rate"),
    )
    if not isinstance(bare, keras.Optimizer):
        raise damaged('"optimizer" is not one')
    if is_stock(type(bare)):
        _check_numbers(bare)
    if start := count(written, "schedule_start"):
        rate = Restarted(rate, start)
    state = OptimizerState(
        with_settings(bare, written, rate if callable(rate) else finite(rate), count(written, "step"))
    )
    current_rate(state.optimizer)  # Refused now, if at all, and not in a later rewind.
    counters = {key: read_slot(each, key, tensors) for key, each in field(written, "counters", dict).items()}
    if any(each.shape for each in counters.values()):
        raise damaged("a counter is not one number")
    state.counters = {key: each.to_variable() for key, each in counters.items()}
    typical = field(written, "typical", dict).items()
    state.typical = {key: keras.ops.convert_to_tensor(np.float32(float(each))) for key, each in typical}
    return state


def _check_numbers(optimizer: Any) -> None:
    """Keras' optimizers take anything for a number, and fail at their first step."""
    kind: type = type(optimizer)
    for key, default in parameters_of(kind).items():
        is_optional = key in _OPTIONAL_NUMBERS or key.endswith("weight_decay")
        if key != "learning_rate" and (is_optional or isinstance(default, float)):
            value = getattr(optimizer, key, 0.0)
            if not (is_optional if value is None else isinstance(value, int | float) and abs(value) <= _LARGEST):
                raise damaged(f'the optimizer\'s "{key}" is {value!r:.40}, and must be a number that float32 holds')


def read_slot(reference: Any, key: str, tensors: TensorReader) -> Frozen:
    traits = {"name": key.strip("_"), "trainable": False, "aggregation": "none"}
    counts = (dtype := field(reference, "dtype", str)).startswith("int")
    if not counts and "float" not in dtype and "complex" not in dtype:
        raise damaged(f'the optimizer\'s "{traits["name"]}" is of type {dtype[:40]}')
    return tensors.frozen(reference, traits, keras.backend.standardize_dtype("int") if counts else None)
