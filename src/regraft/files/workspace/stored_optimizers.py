"""The optimizers in a workspace. Their slots are stored with the weights."""

import re
from typing import Any

import keras
import numpy as np

from regraft.errors import FormatError
from regraft.files.read.stored_configs import constructor_defaults
from regraft.files.workspace.stored_graph import read_objects, write_objects
from regraft.files.workspace.workspace_members import (
    TensorReader,
    TensorWriter,
    damaged,
    finite,
    json_count,
    json_field,
    typed,
)
from regraft.graph.structure import Json
from regraft.model.config_names import is_stock
from regraft.model.optimizer_attributes import MAIN
from regraft.model.optimizer_routes import Routes
from regraft.model.optimizers import is_multi, optimizer_settings, step_count, with_optimizer_settings
from regraft.model.variables import SnapshotValue
from regraft.state.learning_rate import Restarted, current_rate
from regraft.weights.optimizer_set import OptimizerSet
from regraft.weights.optimizer_slots import OptimizerState, slot_kind

_OPTIONAL_NUMBERS = ("clipnorm", "clipvalue", "global_clipnorm", "loss_scale_factor", "ema_overwrite_frequency")
_LARGEST = float(np.finfo("float32").max)


def write_optimizers(optimizers: OptimizerSet, tensors: TensorWriter) -> Json:
    """The members of a state that are about them."""
    written = {each.name: _write_optimizer(each, tensors) for each in optimizers}
    main = written.pop(MAIN, None)
    others = {
        "each": written,
        "attributes": dict(optimizers.attributes),
        "main_is_idle": optimizers.is_main_idle,
        "ratios": dict(optimizers.ratios),
    }
    return {"optimizer": main} | ({} if optimizers.is_plain else {"other_optimizers": others})


def read_optimizers(state: Json, tensors: TensorReader) -> OptimizerSet:
    states = {} if state["optimizer"] is None else {MAIN: _read_optimizer(state["optimizer"], MAIN, tensors)}
    if "other_optimizers" not in state:
        optimizers = OptimizerSet(states, {name: name for name in states})
    else:
        others = json_field(state, "other_optimizers", dict)
        states |= {
            name: _read_optimizer(each, name, tensors) for name, each in json_field(others, "each", dict).items()
        }
        ratios = {name: finite(each) for name, each in json_field(others, "ratios", dict).items()}
        attributes, is_idle = json_field(others, "attributes", dict), json_field(others, "main_is_idle", bool)
        optimizers = OptimizerSet(states, attributes, is_idle, ratios)
    routed = {name for each in optimizers if each.routes for name in each.routes.all_names()}
    plain = {each.name for each in optimizers if not each.routes}
    if not (states.keys() >= set(keras.tree.flatten(optimizers.attributes)) and plain >= routed):
        raise damaged("it names an optimizer that it does not have")
    return optimizers


def read_slot(reference: Any, key: str, tensors: TensorReader) -> SnapshotValue:
    arguments = {"name": slot_kind(key).strip("_"), "trainable": False, "aggregation": "none"}
    counts = (dtype := json_field(reference, "dtype", str)).startswith("int")
    if not counts and "float" not in dtype and "complex" not in dtype:
        raise damaged(f'the optimizer\'s "{arguments["name"]}" is of type {dtype[:40]}')
    return tensors.value_of(reference, arguments, keras.backend.standardize_dtype("int") if counts else None)


def read_skips_decay(entry: Json) -> frozenset[str]:
    """Format 1 has a flag, since it has one optimizer."""
    if isinstance(entry["skips_decay"], bool):
        return frozenset([MAIN] * entry["skips_decay"])
    return frozenset(typed(name, str, "skips_decay") for name in json_field(entry, "skips_decay", list))


def _write_optimizer(state: OptimizerState, tensors: TensorWriter) -> Json:
    settings, rate = optimizer_settings(state.optimizer)
    rate, start = (rate.schedule, rate.start) if isinstance(rate, Restarted) else (rate, 0)
    return {
        **settings,
        "step": step_count(state.optimizer),
        "learning_rate": write_objects(rate, "learning_rate"),
        "schedule_start": start,
        "counters": {key: tensors.refer_to(SnapshotValue.of(each)) for key, each in state.counters.items()},
        "typical": {key: float(keras.ops.convert_to_numpy(each)) for key, each in state.typical.items()},
        **({"trained": state.trained} if state.trained else {}),
        **({"routes": _write_routes(state.routes)} if state.routes else {}),
    }


def _read_optimizer(written: Json, name: str, tensors: TensorReader) -> OptimizerState:
    if "routes" in written and not hasattr(keras.optimizers, "MultiOptimizer"):
        raise FormatError(f"it has a MultiOptimizer, which Keras {keras.__version__} lacks. Upgrade Keras.")
    bare = read_objects(written["optimizer"], "optimizer")
    rate = read_objects(written["learning_rate"], "learning_rate")
    if not isinstance(bare, keras.Optimizer) or is_multi(bare) != ("routes" in written):
        raise damaged('"optimizer" is not one')
    if is_stock(type(bare)):
        _check_numbers(bare)
    if start := json_count(written, "schedule_start"):
        rate = Restarted(rate, start)
    rate, step = rate if callable(rate) else finite(rate), json_count(written, "step")
    state = OptimizerState(with_optimizer_settings(bare, written, rate, step), name)
    if is_multi(bare):
        state.routes = _read_routes(json_field(written, "routes", dict))
    else:
        current_rate(state.optimizer)  # Refused now, if at all, and not in a later rewind.
    counters = {key: read_slot(each, key, tensors) for key, each in json_field(written, "counters", dict).items()}
    if any(each.shape for each in counters.values()):
        raise damaged("a counter is not one number")
    state.counters = {key: each.to_variable() for key, each in counters.items()}
    typical = json_field(written, "typical", dict).items()
    state.typical = {key: keras.ops.convert_to_tensor(np.float32(float(each))) for key, each in typical}
    state.trained = tuple(typed(path, str, "trained") for path in written.get("trained", ()))
    return state


def _write_routes(routes: Routes) -> Json:
    function = routes.function and write_objects(routes.function, "MultiOptimizer's function")
    return {"names": routes.names, "patterns": routes.patterns, "function": function, "by_path": routes.by_path}


def _read_routes(written: Json) -> Routes:
    function = written["function"] and read_objects(written["function"], "MultiOptimizer's function")
    names, patterns = json_field(written, "names", list), json_field(written, "patterns", dict)
    if not names:
        raise damaged("its MultiOptimizer has no optimizers")
    try:
        list(map(re.compile, patterns))
    except re.error as error:
        raise damaged("a pattern of its MultiOptimizer is no regular expression") from error
    return Routes(names, patterns, function, json_field(written, "by_path", dict))


def _check_numbers(optimizer: Any) -> None:
    """Keras' optimizers take anything for a number, and fail at their first step."""
    kind: type = type(optimizer)
    for key, default in constructor_defaults(kind).items():
        is_optional = key in _OPTIONAL_NUMBERS or key.endswith("weight_decay")
        if key != "learning_rate" and (is_optional or isinstance(default, float)):
            value = getattr(optimizer, key, 0.0)
            if not (is_optional if value is None else isinstance(value, int | float) and abs(value) <= _LARGEST):
                raise damaged(f'the optimizer\'s "{key}" is {value!r:.40}, and must be a number that float32 holds')
