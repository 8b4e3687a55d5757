"""Finding, reading, writing and copying `keras.Variable`s, all on the device."""

import functools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from regraft.graph.names import free_name, looks_automatic, stem_of
from regraft.graph.shapes import VariableSpec
from regraft.keras_bridge.devices import beside, brought_here
from regraft.keras_bridge.parts import own_variables, random_states, running_states, sublayers, trainable_kind

_SAMPLED_VALUES = 4096


def parts_of(layer: Any) -> dict[str, Any]:
    """A layer (as ""), its sublayers and their variables, by paths that are the same for every layer of its config."""
    found: dict[str, Any] = {"": layer}
    seen = {id(layer)}

    def visit(layer: Any, prefix: str) -> None:
        names: set[str] = set()
        for part in (*own_variables(layer), *random_states(layer), *running_states(layer), *sublayers(layer)):
            if id(part) in seen:
                continue
            seen.add(id(part))
            kind = type(part).__name__
            names.add(name := free_name(stem_of(kind) if looks_automatic(part.name, kind) else part.name, names))
            found[prefix + name] = part
            if isinstance(part, keras.Layer):
                visit(part, f"{prefix}{name}/")

    if isinstance(layer, keras.Layer):
        visit(layer, "")
    return found


def variables_of(layer: Any) -> dict[str, Any]:
    """A layer's weights and state."""
    return {path: part for path, part in parts_of(layer).items() if isinstance(part, keras.Variable)}


def is_random_state(variable: Any) -> bool:
    return bool(variable.name == "seed_generator_state")


def is_weight(variable: Any) -> bool:
    """Random state, and that of a stateful RNN, are carried like weights and are none."""
    return not is_random_state(variable) and variable.name != "rnn_state"


def trainable_flags(layer: Any) -> dict[str, bool]:
    """The flag of each part that can be frozen."""
    can_train = set(map(id, trainable_kind(layer)))
    parts = parts_of(layer).items()
    return {path: part.trainable for path, part in parts if isinstance(part, keras.Layer) or id(part) in can_train}


def mark_trainable_kind(layer: Any) -> None:
    """Notes which variables train when the layer is not frozen. A frozen variable cannot tell by itself."""
    for variable in trainable_kind(layer):
        variable._regraft_can_train = True


def can_train(variable: Any) -> bool:
    """Whether it trains when nothing is frozen. TensorFlow cannot later watch a variable that was created frozen."""
    flags = variable.trainable, getattr(variable, "_regraft_can_train", False), getattr(variable._value, "trainable", 0)
    return any(flags)


def set_path(variable: Any, path: str) -> None:
    variable._path = path


def describe_variables(layer: Any) -> dict[str, VariableSpec]:
    return {
        path: VariableSpec(tuple(each.shape), each.dtype, nbytes(each), each.trainable, is_weight(each))
        for path, each in variables_of(layer).items()
    }


def nbytes(variable: Any) -> int:
    # Its properties make a TensorShape and look for an autocast scope.
    if isinstance(variable, keras.Variable):
        return math.prod(variable._shape) * _itemsize(variable._dtype)
    return math.prod(variable.shape) * _itemsize(variable.dtype)


@functools.cache
def _itemsize(dtype: str) -> int:
    return int(np.dtype("uint64" if dtype == "string" else dtype).itemsize)


def read(variable: Any) -> Any:
    """The present value, on the device, safe from later training."""
    value = variable.value
    match keras.backend.backend():
        case "tensorflow":
            # Shares the buffer until the variable is next written. `read_value` would copy it to the default device.
            return value.value()
        case "torch":
            return value.detach().clone()
        case _:
            with beside(variable):
                return value.copy()  # JAX donates the variable's own buffer to the next step.


def gather(value: Any, index: Any, axis: int) -> Any:
    """`keras.ops.take`, which on TensorFlow spends five times as long on its arguments as on a small weight."""
    if keras.backend.backend() == "tensorflow":
        return sys.modules["tensorflow"].raw_ops.GatherV2(params=value, indices=index, axis=axis)
    return keras.ops.take(value, index.astype("int32"), axis=axis)


def write(variables: Sequence[Any], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        with beside(variable):
            variable.assign(value)


def put(variable: Any, value: Any) -> None:
    """For JAX: an array of the right shape, dtype and device, which nothing else holds."""
    variable._value = value


def has_value(variable: Any) -> bool:
    return variable._value is not None


def copy_of(variable: Any, value: Any | None = None) -> Any:
    """A variable like this one, with its value or with another, which may have another shape."""
    value = brought_here(read(variable) if value is None else value)
    copy = variable_of(value, variable.dtype, traits_of(variable))
    copy.trainable = variable.trainable
    return copy


def traits_of(variable: Any) -> dict[str, Any]:
    """Its path, and the arguments of `keras.Variable` that make one like it. It may have no value yet."""
    traits = {"name": variable.name, "path": variable.path, "trainable": can_train(variable)}
    traits |= {"autocast": variable._autocast, "aggregation": variable.aggregation}
    return traits | {"synchronization": variable.synchronization}


def variable_of(value: Any, dtype: str, traits: Mapping[str, Any]) -> Any:
    arguments = {key: each for key, each in traits.items() if key != "path"}
    variable = keras.Variable(lambda shape, dtype: value, shape=tuple(value.shape), dtype=dtype, **arguments)
    set_path(variable, traits.get("path", variable.path))
    return variable


def all_sound(variables: Sequence[Any]) -> bool:
    """False if one holds NaN, or values so large that two layers of them overflow."""
    if not variables:
        return True
    with beside(variables[0]):
        return bool((keras.ops.convert_to_numpy(keras.ops.stack(list(map(_magnitude, variables)))) < 1e19).all())


def checksums(variables: Sequence[Any]) -> bytes:
    """Worked out on the device. The sum of all values shows a change, and a weighted sample shows another order."""
    ops, sums = keras.ops, []
    for variable in (each for each in variables if has_value(each) and each.dtype != "string"):
        with beside(variable):
            values = ops.cast(ops.reshape(variable.value, (-1,)), "float32")
            sample = values[:: 1 + values.shape[0] // _SAMPLED_VALUES]
            weighted = sample * ops.arange(sample.shape[0], dtype="float32")
            sums.append(ops.convert_to_numpy(ops.stack([ops.sum(values), ops.sum(weighted)])))
    return np.array(sums).tobytes()


def _magnitude(variable: Any) -> Any:
    if keras.backend.backend() == "tensorflow" and variable.dtype == "float32":
        raw = sys.modules["tensorflow"].raw_ops  # Keras' operations spend several times as long on their arguments.
        return raw.Sum(input=raw.Abs(x=read(variable)), axis=np.arange(variable.ndim, dtype=np.int32))
    return keras.ops.sum(keras.ops.abs(keras.ops.cast(variable, "float32")))
