"""A layer's variables: finding them by path, placeholders for them, and their values on the device."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import keras
import numpy as np

from regraft.backend import backend
from regraft.graph.layer_paths import free_name, looks_automatic, stem_of
from regraft.graph.shapes import VariableSpec
from regraft.graph.structure import Parts
from regraft.model.internals import (
    PART_LISTS,
    allocate,
    autocasts,
    collecting_variables,
    drop_value,
    has_value,
    held_value,
    initializer_of,
    layers_within,
    own_variables,
    random_states,
    saved_children,
    set_path,
    shape_and_dtype,
    store_value,
    sublayers,
    trainable_when_unfrozen,
)

T = TypeVar("T")
Slices = tuple[slice, ...]

_SETTINGS = ("trainable", "regularizer", "constraint", "overwrite_with_gradient")
_ZEROS = keras.initializers.Zeros()
_SAMPLED_VALUES = 4096
_MOST_PIECES = 8
_DEEPEST_CONTAINER = 4
# Up to this many values, moving them all is quicker than one operation that picks some.
SMALL = 2**14


# Finding and describing


def parts_of(layer: Any, *, by_class: bool = False) -> dict[str, Any]:
    """A layer (as ""), its sublayers and their variables, by paths that are the same for every layer of its config.

    A sublayer that Keras has named goes by the attribute that holds it, as `ffn` or `blocks_0`. In Keras' own layers,
    in a model with a graph, and with `by_class`, it goes by its class, as `dense` or `dense_1`. The halves of a
    Bidirectional lose Keras' number, except with `by_class`, since workspaces hold it.
    """
    found: dict[str, Any] = {"": layer}
    seen = {id(layer)}

    def visit(layer: Any, prefix: str) -> None:
        names: set[str] = set()
        held = {} if by_class else holding_attributes(layer)
        for part in (*own_variables(layer), *random_states(layer), *_running_states(layer), *sublayers(layer)):
            if id(part) in seen:
                continue
            seen.add(id(part))
            kind = type(part).__name__
            stem = held.get(id(part), stem_of(kind)) if looks_automatic(part.name, kind) else part.name
            if isinstance(layer, keras.layers.Bidirectional) and not by_class:
                direction, _, wrapped = part.name.partition("_")
                stem = f"{direction}_{stem_of(kind)}" if looks_automatic(wrapped, kind) else stem
            names.add(name := free_name(stem, names))
            found[prefix + name] = part
            if isinstance(part, keras.Layer):
                visit(part, f"{prefix}{name}/")

    if isinstance(layer, keras.Layer):
        visit(layer, "")
    return found


def holding_attributes(layer: Any) -> dict[int, str]:
    """By the id of each sublayer, the first attribute that holds it, with its place if that is a list or dict."""
    if not sublayers(layer) or is_of_keras(layer) or isinstance(layer, keras.Function | keras.Sequential):
        return {}
    found: dict[int, str] = {}
    attributes = {**vars(layer), **vars(layer).get(backend.sublayers_attribute, {})}
    skipped = (*PART_LISTS, backend.sublayers_attribute)
    level = [
        (name.lstrip("_") or name, each)
        for name, each in attributes.items()
        if name not in skipped and not name.startswith(backend.own_prefixes)
    ]
    for _ in range(_DEEPEST_CONTAINER):
        for name, each in level:
            if isinstance(each, keras.Layer):
                found.setdefault(id(each), name.replace("/", "_"))
        level = [
            (f"{name}_{key}", item)
            for name, each in level
            if isinstance(each, list | tuple | dict)
            for key, item in (each.items() if isinstance(each, dict) else enumerate(each))
            if isinstance(item, keras.Layer | list | tuple | dict)
        ]
    return found


def is_of_keras(layer: Any) -> bool:
    """Whether its class is one of Keras itself, or one that stands in for such."""
    return type(layer).__module__.startswith(("keras.", "regraft."))


def paths_by_class(layer: Any) -> dict[str, str]:
    """For each path within a layer, the one that does not depend on the names of attributes."""
    return dict(zip(parts_of(layer), parts_of(layer, by_class=True), strict=True))


def describe_parts(layer: Any) -> Parts:
    parts = parts_of(layer).items()
    held = {
        path: part
        for path, part in parts
        if path and isinstance(part, keras.Layer) and not isinstance(part, keras.layers.InputLayer)
    }
    if not held:
        return Parts()
    return Parts(tuple(held), tuple(trainable_flags(layer)), not all(map(is_of_keras, (layer, *held.values()))))


def variables_of(layer: Any) -> dict[str, Any]:
    """A layer's weights and state."""
    return {path: part for path, part in parts_of(layer).items() if isinstance(part, keras.Variable)}


def running_states(model: Any) -> list[Any]:
    """Those of all the stateful RNNs in it."""
    return [each for layer in layers_within(model) for each in _running_states(layer)]


def _running_states(layer: Any) -> list[Any]:
    """The states of a stateful RNN, which Keras does not list among its variables."""
    states = keras.tree.flatten(vars(layer).get("states")) if isinstance(layer, keras.layers.RNN) else ()
    return [each for each in states if isinstance(each, keras.Variable)]


def stored_paths(layer: Any) -> dict[str, str]:
    """For each weight's path within the layer, its path in a file, such as `"cell/vars/0"`."""
    seen: set[int] = set()

    def visit(thing: Any, prefix: str) -> Iterator[tuple[int, str]]:
        if isinstance(thing, keras.Layer) and id(thing) not in seen:
            seen.add(id(thing))
            yield from ((id(each), f"{prefix}vars/{at}") for at, each in enumerate(own_variables(thing)))
            for name, child in saved_children(thing):
                yield from visit(child, f"{prefix}{name}/")
        elif isinstance(thing, list | tuple | dict):
            names: set[str] = set()
            for child in thing.values() if isinstance(thing, dict) else thing:
                if isinstance(child, keras.Layer | list | tuple | dict):
                    stem = stem_of(type(child).__name__) if isinstance(child, keras.Layer) else "container"
                    names.add(name := free_name(stem, names))
                    yield from visit(child, f"{prefix}{name}/")

    found = dict(visit(layer, ""))
    return {path: found[id(variable)] for path, variable in variables_of(layer).items() if id(variable) in found}


def describe_variables(layer: Any) -> dict[str, VariableSpec]:
    return {
        path: VariableSpec(tuple(each.shape), each.dtype, nbytes(each), each.trainable, is_weight(each))
        for path, each in variables_of(layer).items()
    }


def is_random_state(variable: Any) -> bool:
    return bool(variable.name == "seed_generator_state")


def is_weight(variable: Any) -> bool:
    """Random state, and that of a stateful RNN, are carried like weights and are none."""
    return not is_random_state(variable) and variable.name != "rnn_state"


def nbytes(variable: Any) -> int:
    is_variable = isinstance(variable, keras.Variable)
    shape, dtype = shape_and_dtype(variable) if is_variable else (variable.shape, variable.dtype)
    return math.prod(shape) * _itemsize(dtype)


@functools.cache
def _itemsize(dtype: str) -> int:
    return int(np.dtype("uint64" if dtype == "string" else dtype).itemsize)


# Settings, and what is frozen


def trainable_flags(layer: Any) -> dict[str, bool]:
    """The flag of each part that can be frozen."""
    trainable = set(map(id, trainable_when_unfrozen(layer)))
    parts = parts_of(layer).items()
    return {path: part.trainable for path, part in parts if isinstance(part, keras.Layer) or id(part) in trainable}


def mark_trainable(layer: Any) -> None:
    """Notes which variables train when the layer is not frozen. A frozen variable cannot tell by itself."""
    for variable in trainable_when_unfrozen(layer):
        variable._regraft_can_train = True


def _can_train(variable: Any) -> bool:
    """Whether it trains when nothing is frozen. TensorFlow cannot later watch a variable that was created frozen."""
    was_made_so = getattr(held_value(variable), "trainable", False)
    return bool(variable.trainable or getattr(variable, "_regraft_can_train", False) or was_made_so)


def variable_settings(variable: Any) -> dict[str, Any]:
    """What Keras keeps on the variable and not on its layer, and any attribute that the user has set there."""
    own = {name: value for name, value in vars(variable).items() if name[0] != "_"}
    return {name: getattr(variable, name) for name in _SETTINGS} | own


def set_variable_settings(variable: Any, settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if getattr(variable, name, None) is not value:
            setattr(variable, name, value)


def settings_restorer(variables: Iterable[Any]) -> Callable[[], None]:
    """A function that gives the variables back the settings that they have now."""
    saved = [(each, variable_settings(each)) for each in variables]

    def restore() -> None:
        for variable, settings in saved:
            set_variable_settings(variable, settings)

    return restore


@contextmanager
def settings_kept(variables: Iterable[Any]) -> Iterator[None]:
    """For building a layer that is not going to be used around variables that are."""
    restore = settings_restorer(variables)
    try:
        yield
    finally:
        restore()


# Variables with no value of their own


def alias(placeholder: Any, variable: Any) -> None:
    """Makes `placeholder` a second name for `variable`: one state, whichever of them is read or written."""
    if "_regraft_aliased" not in vars(variable):
        # Python 3.13.0 keeps attributes inside the object, and collects them with it even if another shares its dict.
        variable.__dict__ = {**vars(variable), "_regraft_aliased": True}
    placeholder.__dict__ = variable.__dict__


def placeholder_for(variable: Any) -> Any:
    """A variable with the same shape and settings, which has no value and cannot be drawn."""
    placeholder = object.__new__(type(variable))
    own = {name: value for name, value in vars(variable).items() if not name.startswith(backend.own_prefixes)}
    vars(placeholder).update(own, _regraft_can_train=_can_train(variable))
    drop_value(placeholder, _ZEROS)
    return placeholder


def holding(variable: Any, value: Any) -> Any:
    """Another variable like it, with settings of its own, that has this very object of the backend's for its value."""
    other = placeholder_for(variable)
    store_value(other, value)
    return other


def can_be_drawn(variable: Any) -> bool:
    return initializer_of(variable) is not _ZEROS


class UnallocatedVariables:
    """The variables made inside `unallocated()`. They have shapes and initializers, and no values."""

    def __init__(self) -> None:
        self.variables: list[Any] = []
        self.assigned: dict[int, Any] = {}

    def fill(self, variable: Any) -> None:
        """Gives a variable its first value, unless it has one."""
        if has_value(variable):
            return
        # TensorFlow fixes at creation whether a tape watches a variable, so a frozen one could never be unfrozen.
        trainable = variable.trainable
        variable.trainable = _can_train(variable)
        allocate(variable)
        variable.trainable = trainable
        if id(variable) in self.assigned:
            variable.assign(self.assigned[id(variable)])

    def fill_rest(self) -> None:
        for variable in self.variables:
            self.fill(variable)


@contextmanager
def unallocated() -> Iterator[UnallocatedVariables]:
    made = UnallocatedVariables()
    with collecting_variables(made.variables), keras.StatelessScope(initialize_variables=False) as scope:
        made.assigned = scope.state_mapping
        yield made


def make_unallocated(make: Callable[[], T]) -> tuple[T, UnallocatedVariables]:
    """Runs `make` within `unallocated()` or, if it creates variables from values, outside."""
    try:
        with unallocated() as made:
            return make(), made
    except Exception as error:
        if "stateless scope" not in str(error):
            raise
    return make(), UnallocatedVariables()


# Values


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
    copy = _variable_of(value, variable.dtype, arguments_of(variable))
    copy.trainable = variable.trainable
    return copy


def arguments_of(variable: Any) -> Mapping[str, Any]:
    """Its path, and the arguments of `keras.Variable` that make one like it. It may have no value yet."""
    return _shared_dict(
        name=variable.name,
        path=variable.path,
        trainable=_can_train(variable),
        autocast=autocasts(variable),
        aggregation=variable.aggregation,
        synchronization=variable.synchronization,
    )


@functools.lru_cache(maxsize=256)
def _shared_dict(**items: Hashable) -> Mapping[str, Any]:
    """Undo keeps many versions of one weight."""
    return items


def _variable_of(value: Any, dtype: str, arguments: Mapping[str, Any]) -> Any:
    keywords = {key: each for key, each in arguments.items() if key != "path"}
    variable = keras.Variable(lambda shape, dtype: value, shape=tuple(value.shape), dtype=dtype, **keywords)
    set_path(variable, arguments.get("path", variable.path))
    return variable


def all_within_range(variables: Sequence[Any]) -> bool:
    """False if one holds NaN, or values so large that two layers of them overflow."""
    if not variables:
        return True
    with backend.beside(variables[0]):
        sums = keras.ops.stack(list(map(backend.absolute_sum, variables)))
        return bool((keras.ops.convert_to_numpy(sums) < 1e19).all())


def checksums(variables: Sequence[Any]) -> bytes:
    """Eight bytes for each variable that holds numbers. They are worked out on the device, and fetched together."""
    if not (variables := [each for each in variables if has_value(each) and each.dtype != "string"]):
        return b""
    sums = [each for variable in variables for each in _two_sums(variable)]
    with backend.beside(variables[0]):
        return bytes(backend.to_numpy(keras.ops.stack(sums)).tobytes())


def _two_sums(variable: Any) -> tuple[Any, Any]:
    """That of all values shows a change, and a weighted one a new order.

    A narrow dtype would round a change away, so they are in float32, which takes a piece of the variable at a time.
    """
    ops, size = keras.ops, math.prod(variable.shape)
    with backend.beside(variable):
        values = ops.reshape(backend.tensor_of(variable), (-1,))
        if variable.dtype == "float32":
            total = ops.sum(values)
        else:
            step = max(_SAMPLED_VALUES, math.ceil(size / _MOST_PIECES))
            total = sum(ops.sum(ops.cast(values[at : at + step], "float32")) for at in range(0, size or 1, step))
        sample = ops.cast(values[:: 1 + size // _SAMPLED_VALUES], "float32")
        return total, ops.sum(sample * ops.arange(sample.shape[0], dtype="float32"))


def is_small(tensor: Any) -> bool:
    return math.prod(tensor.shape) <= SMALL


def fetch(tensor: Any) -> Any:
    """A whole tensor as float64. Whatever inspects a model reaches the host through here."""
    return np.array(backend.to_numpy(tensor), np.float64)


def fetch_part(tensor: Any, slices: Slices) -> Any:
    return fetch(tensor)[slices] if is_small(tensor) else fetch(tensor[slices])


@dataclass(eq=False, slots=True, weakref_slot=True)
class SnapshotValue:
    """A variable's value at one moment, which nothing can write into.

    `value` is a tensor on the device or an array on the host. `arguments` are as `arguments_of` gives them.
    """

    value: Any
    dtype: str
    arguments: Mapping[str, Any]

    @staticmethod
    def of(variable: Any, earlier: "SnapshotValue | None" = None) -> "SnapshotValue":
        """`earlier` itself, if the variable still holds its very bits."""
        if earlier is not None and earlier.equals(variable):
            return earlier
        return SnapshotValue(backend.read(variable), variable.dtype, arguments_of(variable))

    @staticmethod
    def copied_to_host(variable: Any) -> "SnapshotValue":
        """With no copy on the device, where there may be no room for one."""
        with backend.beside(variable):
            array = np.array(keras.ops.convert_to_numpy(variable.value))
        return SnapshotValue(array, variable.dtype, arguments_of(variable))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    @property
    def on_host(self) -> bool:
        return isinstance(self.value, np.ndarray)

    @property
    def device_bytes(self) -> int:
        return 0 if self.on_host else nbytes(self)

    def array(self) -> Any:
        value = self.value
        return value if isinstance(value, np.ndarray) else np.asarray(keras.ops.convert_to_numpy(value))

    def tensor(self) -> Any:
        value = self.value
        return keras.ops.convert_to_tensor(value, self.dtype) if isinstance(value, np.ndarray) else value

    def move_to_host(self) -> None:
        self.value = self.array()

    def to_variable(self) -> Any:
        """A new variable with this value."""
        return _variable_of(backend.copy(self.tensor()), self.dtype, self.arguments)

    def equals(self, variable: Any) -> bool:
        if (tuple(variable.shape), variable.dtype) != (self.shape, self.dtype):
            return False
        with backend.beside(variable):
            return backend.have_same_bits(self.tensor(), backend.tensor_of(variable))


def distance(pairs: list[tuple[SnapshotValue, SnapshotValue]]) -> float:
    """How far the second of each pair is from the first, all together, as a share of the length of the first."""
    gap = length = 0.0
    for one, other in pairs:
        if one.on_host and other.on_host:
            first, second = (each.value.astype(np.float32) for each in (one, other))
            gap, length = gap + float(np.square(second - first).sum()), length + float(np.square(first).sum())
            continue
        with backend.beside((other if one.on_host else one).value):
            first, second = (
                keras.ops.cast(backend.to_default_device(each.tensor()), "float32") for each in (one, other)
            )
            gap += float(keras.ops.sum(keras.ops.square(second - first)))
            length += float(keras.ops.sum(keras.ops.square(first)))
    return math.sqrt(gap / length) if length else math.inf if gap else 0.0
