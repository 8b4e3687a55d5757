"""Finding, reading, writing and copying `keras.Variable`s, all on the device."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from regraft.backend import backend
from regraft.graph.names import free_name, looks_automatic, stem_of
from regraft.graph.shapes import VariableSpec
from regraft.keras_bridge.internals import (
    autocasts,
    has_value,
    held_value,
    own_variables,
    random_states,
    set_path,
    shape_and_dtype,
    sublayers,
    trainable_when_unfrozen,
)
from regraft.keras_bridge.parts import running_states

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
    can_train = set(map(id, trainable_when_unfrozen(layer)))
    parts = parts_of(layer).items()
    return {path: part.trainable for path, part in parts if isinstance(part, keras.Layer) or id(part) in can_train}


def mark_trainable_kind(layer: Any) -> None:
    """Notes which variables train when the layer is not frozen. A frozen variable cannot tell by itself."""
    for variable in trainable_when_unfrozen(layer):
        variable._regraft_can_train = True


def can_train(variable: Any) -> bool:
    """Whether it trains when nothing is frozen. TensorFlow cannot later watch a variable that was created frozen."""
    was_made_so = getattr(held_value(variable), "trainable", False)
    return bool(variable.trainable or getattr(variable, "_regraft_can_train", False) or was_made_so)


def describe_variables(layer: Any) -> dict[str, VariableSpec]:
    return {
        path: VariableSpec(tuple(each.shape), each.dtype, nbytes(each), each.trainable, is_weight(each))
        for path, each in variables_of(layer).items()
    }


def nbytes(variable: Any) -> int:
    is_variable = isinstance(variable, keras.Variable)
    shape, dtype = shape_and_dtype(variable) if is_variable else (variable.shape, variable.dtype)
    return math.prod(shape) * _itemsize(dtype)


@functools.cache
def _itemsize(dtype: str) -> int:
    return int(np.dtype("uint64" if dtype == "string" else dtype).itemsize)


def write(variables: Sequence[Any], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        with backend.beside(variable):
            variable.assign(value)


def value_for(target: Any, source: Any) -> Any:
    """A variable's value, a tensor or an array, in the target's dtype. No later write reaches it, or the source."""
    with backend.beside(target):
        return backend.value_for(target, source.value if isinstance(source, keras.Variable) else source)


def copy_of(variable: Any, value: Any | None = None) -> Any:
    """A variable like this one, with its value or with another, which may have another shape."""
    value = backend.to_default_device(backend.read(variable) if value is None else value)
    copy = variable_of(value, variable.dtype, traits_of(variable))
    copy.trainable = variable.trainable
    return copy


def traits_of(variable: Any) -> dict[str, Any]:
    """Its path, and the arguments of `keras.Variable` that make one like it. It may have no value yet."""
    traits = {"name": variable.name, "path": variable.path, "trainable": can_train(variable)}
    traits |= {"autocast": autocasts(variable), "aggregation": variable.aggregation}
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
    with backend.beside(variables[0]):
        sums = keras.ops.stack(list(map(backend.absolute_sum, variables)))
        return bool((keras.ops.convert_to_numpy(sums) < 1e19).all())


def checksums(variables: Sequence[Any]) -> bytes:
    """Worked out on the device. The sum of all values shows a change, and a weighted sample shows another order."""
    ops, sums = keras.ops, []
    for variable in (each for each in variables if has_value(each) and each.dtype != "string"):
        with backend.beside(variable):
            values = ops.cast(ops.reshape(variable.value, (-1,)), "float32")
            sample = values[:: 1 + values.shape[0] // _SAMPLED_VALUES]
            weighted = sample * ops.arange(sample.shape[0], dtype="float32")
            sums.append(ops.convert_to_numpy(ops.stack([ops.sum(values), ops.sum(weighted)])))
    return np.array(sums).tobytes()
