"""Finding, copying and swapping `keras.Variable`s, all on the device."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import keras
import numpy as np

from regraft.graph.names import free_name, looks_automatic, stem_of
from regraft.graph.shapes import VariableSpec
from regraft.keras_bridge.parts import layers_within, own_variables, random_states, sublayers, trainable_kind
from regraft.keras_bridge.verdict import shares

SETTINGS = ("trainable", "regularizer", "constraint", "overwrite_with_gradient")


def parts_of(layer: Any) -> dict[str, Any]:
    """A layer (as ""), its sublayers and their variables, by paths that are the same for every layer of its config."""
    found: dict[str, Any] = {"": layer}
    seen = {id(layer)}

    def visit(layer: Any, prefix: str) -> None:
        names: set[str] = set()
        for part in (*own_variables(layer), *random_states(layer), *sublayers(layer)):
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
    """A layer's weights and random state."""
    return {path: part for path, part in parts_of(layer).items() if isinstance(part, keras.Variable)}


def is_random_state(variable: Any) -> bool:
    return bool(variable.name == "seed_generator_state")


def trainable_flags(layer: Any) -> dict[str, bool]:
    """The flag of each part that can be frozen."""
    can_train = set(map(id, trainable_kind(layer)))
    parts = parts_of(layer).items()
    return {path: part.trainable for path, part in parts if isinstance(part, keras.Layer) or id(part) in can_train}


def mark_trainable_kind(layer: Any) -> None:
    """Notes which variables train when the layer is not frozen. A frozen variable cannot tell by itself."""
    for variable in trainable_kind(layer):
        variable._regraft_can_train = True


def describe_variables(layer: Any) -> dict[str, VariableSpec]:
    return {
        path: VariableSpec(tuple(each.shape), each.dtype, nbytes(each), each.trainable, not is_random_state(each))
        for path, each in variables_of(layer).items()
    }


def nbytes(variable: Any) -> int:
    # Its properties make a TensorShape and look for an autocast scope.
    if isinstance(variable, keras.Variable) and shares():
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
    if shares():
        variable._value = value
    else:
        variable.assign(value)


def has_value(variable: Any) -> bool:
    return not shares() or variable._value is not None


def autocasts(variable: Any) -> bool:
    """It matters only for a variable that a layer is given."""
    return not shares() or bool(variable._autocast)


def copy_of(variable: Any, value: Any | None = None) -> Any:
    """A variable like this one, with its value or with another, which may have another shape."""
    value = brought_here(read(variable) if value is None else value)
    # Made trainable first, because TensorFlow cannot later watch a variable that was created frozen.
    can_train = variable.trainable or getattr(variable.value, "trainable", False)
    copy = keras.Variable(
        lambda shape, dtype: value,
        shape=tuple(value.shape),
        dtype=variable.dtype,
        trainable=can_train,
        autocast=autocasts(variable),
        aggregation=variable.aggregation,
        name=variable.name,
    )
    copy.trainable = variable.trainable
    return copy


def all_sound(variables: Sequence[Any]) -> bool:
    """False if one holds NaN, or values so large that two layers of them overflow."""
    if not variables:
        return True
    with beside(variables[0]):
        return bool((keras.ops.convert_to_numpy(keras.ops.stack(list(map(_magnitude, variables)))) < 1e19).all())


def _magnitude(variable: Any) -> Any:
    if keras.backend.backend() == "tensorflow" and variable.dtype == "float32":
        raw = sys.modules["tensorflow"].raw_ops  # Keras' operations spend several times as long on their arguments.
        return raw.Sum(input=raw.Abs(x=read(variable)), axis=np.arange(variable.ndim, dtype=np.int32))
    return keras.ops.sum(keras.ops.abs(keras.ops.cast(variable, "float32")))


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


def alias(placeholder: Any, variable: Any) -> None:
    """Makes `placeholder` a second name for `variable`: one state, whichever of them is read or written."""
    if "_regraft_aliased" not in vars(variable):
        # Python 3.13.0 keeps attributes inside the object, and collects them with it even if another shares its dict.
        variable.__dict__ = {**vars(variable), "_regraft_aliased": True}
    placeholder.__dict__ = variable.__dict__


def take_settings(variable: Any, placeholder: Any, path: str) -> Any:
    """Gives `variable` what a layer's config put on the one that it replaces."""
    for setting in SETTINGS:
        setattr(variable, setting, getattr(placeholder, setting))
    variable._path = path  # PyTorch keys its parameters by path, so paths must not collide.
    return variable


def bookmark_settings(variables: Iterable[Any]) -> Callable[[], None]:
    """A function that gives the variables back the settings and paths that they have now."""
    names = (*SETTINGS, "_path") if shares() else SETTINGS
    saved = [(each, [getattr(each, name) for name in names]) for each in variables]

    def restore() -> None:
        for variable, values in saved:
            for name, value in zip(names, values, strict=True):
                setattr(variable, name, value)

    return restore


@contextmanager
def settings_kept(variables: Iterable[Any]) -> Iterator[None]:
    """For building a layer that is not going to be used around variables that are."""
    restore = bookmark_settings(variables)
    try:
        yield
    finally:
        restore()


def adopt(layer: Any, variables: Mapping[str, Any], path: str) -> None:
    """Puts `variables` in the place of those that the layer was built with."""
    swaps = {}
    for name, placeholder in variables_of(layer).items():
        variable = swaps[id(placeholder)] = take_settings(variables[name], placeholder, f"{path}/{name}")
        alias(placeholder, variable)  # For references that cannot be reached below, as in a closure.
    if not swaps:
        return
    for part in layers_within(layer):
        for store in ("trainable_variables", "non_trainable_variables"):
            part._tracker.stored_ids[store] = {id(variable) for variable in _swapped(getattr(part, f"_{store}"), swaps)}
        for holder in (part, *part._seed_generators):
            _swap_attributes(holder, swaps)
        if keras.backend.backend() == "torch":
            part._track_variables()
        if isinstance(part, keras.layers.Normalization):
            part.finalize_state()  # It computes with a copy of its weights.


def copy_into(layer: Any, variables: Mapping[str, Any]) -> None:
    """Gives the variables that the layer was built with the values of `variables`."""
    for name, own in variables_of(layer).items():
        own.assign(brought_here(read(variables[name])))
    for part in layers_within(layer):
        if isinstance(part, keras.layers.Normalization):
            part.finalize_state()


def _swap_attributes(holder: Any, swaps: Mapping[int, Any]) -> None:
    attributes = vars(holder)
    for name, value in list(attributes.items()):
        if id(value) in swaps and hasattr(holder, "_track_trackable"):
            holder._track_trackable(swaps[id(value)], name, overwrite=True)
        attributes[name] = _swapped(value, swaps)


def _swapped(value: Any, swaps: Mapping[int, Any]) -> Any:
    kind = type(value)
    if kind is tuple:
        return tuple(_swapped(item, swaps) for item in value)
    # TensorFlow's own containers refuse to be saved once changed. The alias serves there.
    if kind in (list, dict) or kind.__name__ in ("TrackedList", "TrackedDict", "TrackedOrderedDict"):
        base: Any = list if isinstance(value, list) else dict
        for key, item in list(enumerate(value) if base is list else value.items()):
            base.__setitem__(value, key, _swapped(item, swaps))
    return swaps.get(id(value), value)
