"""The one way to copy a layer, loss or metric, and the copy of each live layer that its node keeps.

A copy is made around other variables, with no call of a constructor and no config. Its sublayers, and the lists and
dicts in its attributes, are copied. Anything else is shared, unless it leads to something that the copy has another
of: a closure, a bound method or a helper object must not go on using the original.
"""

import collections
import copy
import dis
import functools
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import keras

from regraft.backend import backend
from regraft.graph.model_config import HEADER_KEYS
from regraft.graph.nests import as_json
from regraft.graph.structure import Json, Original, Reference
from regraft.model.config_names import is_stock, public_name
from regraft.model.constructor_arguments import complete_config, plain_arguments
from regraft.model.cudnn import keep_use_cudnn_in_config
from regraft.model.hub_classes import in_hub
from regraft.model.internals import (
    CALL_RECORDS,
    TRACKED_CONTAINERS,
    Tracker,
    forget_calls,
    forget_parameters,
    forget_training,
    has_value,
    layers_within,
    own_variables,
    register_calls,
    sublayers,
)
from regraft.model.strided_convolutions import separate_strides
from regraft.model.variables import (
    copy_of,
    describe_parts,
    mark_trainable,
    placeholder_for,
    set_variable_settings,
    trainable_flags,
    variable_settings,
    variables_of,
)

Resolve = Callable[[Reference], Any]
_ATOMS = frozenset({str, int, float, bool, bytes, type(None), type(...), slice})
_LIBRARIES = {"keras", "tensorflow", "jax", "jaxlib", "torch", "numpy", "pandas", "regraft", *sys.stdlib_module_names}
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_PARTS = (
    *(keras.KerasTensor, *CALL_RECORDS, keras.random.SeedGenerator),
    *(keras.Regularizer, keras.constraints.Constraint, keras.Operation, keras.Metric),
)
_SPECIAL_TOKENS = ("", "[UNK]", -1, 0)


class Copier:
    """Makes one copy of each object that it is given, and of all that those hold.

    Args:
        layers: The layers to copy. One that is only mentioned, as in a closure, is not.
        variables: What takes the place of each variable, by its id.
        outside: The rest of the model, by id. A copy gets the `Reference` in the place of any such object.
        resolve: What takes the place of a `Reference`.

    Attributes:
        uses: The references that it has come across.
    """

    def __init__(
        self,
        layers: Iterable[Any],
        variables: Mapping[int, Any],
        outside: Mapping[int, Reference] = types.MappingProxyType({}),
        resolve: Callable[[Reference], Any] = lambda reference: reference,
    ) -> None:
        self.uses: set[Reference] = set()
        self._own = {id(part) for layer in layers for part in (layer, *layers_within(layer))}
        self._made, self._outside, self._resolve = dict(variables), outside, resolve
        self._unfinished: list[Any] = []
        # One dict for all containers of a tracker. With one each, they are a fifth of a layer that undo keeps.
        self._container_attributes: dict[int, dict[str, Any]] = {}
        self._seen: list[Any] = []  # The id of a container that was freed could come to mean another.

    def __call__(self, thing: Any) -> Any:
        made = self._copy(thing)
        while self._unfinished:
            _finish(self._unfinished.pop())
        return made

    def _copy(self, part: Any) -> Any:
        kind = type(part)
        if kind in _ATOMS:
            return part
        if (key := id(part)) in self._made:
            return self._made[key]
        if key in self._own:
            return self._object(part)
        if kind is Reference or key in self._outside:
            self.uses.add(reference := part if kind is Reference else self._outside[key])
            return self._resolve(reference)
        if isinstance(part, _CONTAINERS):
            return self._container(part, self._copy)
        if kind in backend.named_references:
            return kind(part.name, self._copy(part.ref))
        if kind is Tracker:
            return self._tracker(part)
        if _is_part(kind):
            return self._object(part)
        return self._shared(part)

    def _shared(self, part: Any) -> Any:
        """The object itself, or else a copy in which only what leads to the original is another."""
        if self._is_replaced(part):
            return self._copy(part)
        if type(part) in _ATOMS or not self._leads_to_original(part):
            return part
        if isinstance(part, _CONTAINERS):
            return self._container(part, self._shared)
        if isinstance(part, types.FunctionType):
            return self._function(part)
        if isinstance(part, types.MethodType):
            return types.MethodType(self._shared(part.__func__), self._shared(part.__self__))
        if isinstance(part, functools.partial):
            return functools.partial(self._shared(part.func), *self._shared(part.args), **self._shared(part.keywords))
        if type(part) is weakref.ref:
            target = self._shared(part())
            return (lambda: target) if type(target) is Reference else weakref.ref(target)  # A tuple can have none.
        if isinstance(part, keras.Operation | keras.Metric):
            return self._object(part)
        if _is_compiled_function(part):
            return self._shared(part.__wrapped__)
        made = self._made[id(part)] = copy.copy(part)
        put_attributes(made, {name: self._shared(value) for name, value in instance_attributes(part).items()})
        return made

    def _is_replaced(self, part: Any) -> bool:
        return id(part) in self._made or id(part) in self._own or id(part) in self._outside or type(part) is Reference

    def _leads_to_original(self, part: Any) -> bool:
        return any(map(self._is_replaced, reached_from(part)))

    def _object(self, part: Any) -> Any:
        """It is made empty and filled later, since what it holds may point back at it."""
        made = self._made[id(part)] = object.__new__(type(part))
        attributes, copied = instance_attributes(part), self._copy
        if isinstance(part, keras.Operation):
            forget_calls(part, attributes)
            forget_parameters(attributes)
            if isinstance(part, keras.Model):  # Its optimizer and its traces are for the original's variables.
                forget_training(attributes)
                backend.untrack_missing(attributes)
        elif isinstance(part, keras.Metric):
            self._made.update({id(each): _own_total(each) for each in part.variables if id(each) not in self._made})
        elif not _is_of_library(type(part)):
            copied = self._shared
        put_attributes(
            made, {name: each if type(each) in _ATOMS else copied(each) for name, each in attributes.items()}
        )
        if isinstance(made, keras.Function):
            self._unfinished.append(made)
        return made

    def _tracker(self, tracker: Any) -> Any:
        made = self._made[id(tracker)] = object.__new__(type(tracker))
        stores = {name: (takes, self._copy(store)) for name, (takes, store) in tracker.config.items()}
        vars(made).update(vars(tracker), config=stores)
        self._unfinished.append(made)
        return made

    def _container(self, part: Any, copied: Callable[[Any], Any]) -> Any:
        kind: Any = type(part)
        if isinstance(part, tuple | frozenset):
            items, plain = [copied(item) for item in part], getattr(part, "__wrapped__", part)
            made = type(plain)(*items) if hasattr(plain, "_fields") else type(plain)(items)
            return made if plain is part else kind(made)
        if kind in backend.container_wrappers:  # They look into what they are given.
            made = self._made[id(part)] = kind(self._container(_plain(part), copied))
            return made
        if kind in TRACKED_CONTAINERS:  # Their constructors would track each item again.
            made = self._made[id(part)] = kind.__new__(kind)
            tracker = self._copy(part.tracker)
            made.__dict__ = self._container_attributes.setdefault(id(tracker), {"tracker": tracker})
        elif kind in (list, dict, set):
            made = self._made[id(part)] = kind()
        else:
            made = self._made[id(part)] = copy.copy(part)
            made.clear()
        self._seen.append(part)
        if not part:
            return made
        base = _base_of(kind)
        if isinstance(part, dict):
            for key, item in part.items():
                base.__setitem__(made, copied(key), copied(item))
        else:
            (set.update if base is set else base.extend)(
                made, [item if type(item) in _ATOMS else copied(item) for item in part]
            )
        return made

    def _function(self, function: types.FunctionType) -> Any:
        cells = {
            at: types.CellType()
            for at, cell in enumerate(function.__closure__ or ())
            if any(map(self._leads_to_original, _contents([cell])))
        }
        closure = tuple(cells.get(at, cell) for at, cell in enumerate(function.__closure__ or ()))
        named = {name: value for name, value in _globals_of(function).items() if self._leads_to_original(value)}
        scope = _Globals(function.__globals__) if named else function.__globals__
        made = self._made[id(function)] = types.FunctionType(function.__code__, scope, function.__name__, None, closure)
        for at, cell in cells.items():
            cell.cell_contents = self._shared((function.__closure__ or ())[at].cell_contents)
        scope.update({name: self._shared(value) for name, value in named.items()})
        for name in ("__defaults__", "__kwdefaults__", "__qualname__", "__module__", "__doc__"):
            setattr(made, name, self._shared(getattr(function, name)))
        vars(made).update({name: self._shared(value) for name, value in vars(function).items()})
        return made


class _Globals(dict[str, Any]):
    """A function's globals, of which a few are its own. In a notebook, `model` is a global."""

    def __init__(self, others: dict[str, Any]) -> None:
        super().__init__({name: others[name] for name in ("__name__", "__builtins__") if name in others})
        self.others: dict[str, Any] = others.others if isinstance(others, _Globals) else others

    def __missing__(self, name: str) -> Any:
        return self.others[name]


def _plain(wrapper: Any) -> Any:
    return dict(wrapper) if isinstance(wrapper, dict) else list(wrapper)


def _own_total(variable: Any) -> Any:
    """Two models must not count into one metric."""
    return copy_of(variable, None if has_value(variable) else variable.value)


def _finish(made: Any) -> None:
    """Keras knows what is tracked, and which calls are a model's, by ids."""
    if isinstance(made, Tracker):
        ids = {name: set(map(id, store)) for name, (_, store) in made.config.items() if store}
        made.stored_ids = collections.defaultdict(set, ids)  # Most are empty, and undo keeps many layers.
    elif isinstance(made, keras.Function):
        register_calls(made)


@functools.lru_cache(maxsize=256)
def _base_of(container: type) -> Any:
    return next(each for each in (collections.OrderedDict, *_CONTAINERS) if issubclass(container, each))


def _is_part(kind: type) -> bool:
    """Whether an object of this class belongs to the layer that holds it."""
    return issubclass(kind, _PARTS) and not issubclass(kind, keras.Layer)


# What an object holds


def instance_attributes(thing: Any) -> dict[str, Any]:
    """Like `vars`, with those in `__slots__` too. It takes any object."""
    kind: type = type(thing)
    slots = {name: getattr(thing, name) for name in _slots_of(kind) if hasattr(thing, name)}
    return {**getattr(thing, "__dict__", {}), **slots}


def put_attributes(thing: Any, attributes: Mapping[str, Any]) -> None:
    """Passes by the class's `__setattr__`, which would track each value again, or refuse it."""
    kind: type = type(thing)
    if not (slots := _slots_of(kind)):
        vars(thing).update(attributes)
        return
    for name, value in attributes.items():
        if name in slots:
            object.__setattr__(thing, name, value)
        else:
            vars(thing)[name] = value


@functools.lru_cache(maxsize=256)
def _slots_of(kind: Any) -> frozenset[str]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).values())
    return frozenset(each.__name__ for each in members if isinstance(each, types.MemberDescriptorType))


def is_users(thing: Any) -> bool:
    """Whether it is a function, or an instance of a class, that comes from none of the libraries that Keras runs on."""
    if isinstance(thing, types.FunctionType):
        return str(thing.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES
    return not _is_of_library(type(thing))


def _is_of_library(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in _LIBRARIES and kind is not types.SimpleNamespace


def _is_compiled_function(part: Any) -> bool:
    """As `tf.function` and `jax.jit` give. The step that calls it is compiled anyway."""
    return callable(part) and _is_of_library(type(part)) and "__wrapped__" in getattr(part, "__dict__", ())


def references_in(thing: Any) -> set[Reference]:
    return {each for each in reached_from(thing) if type(each) is Reference}


def reached_from(thing: Any) -> Iterator[Any]:
    """The thing itself, and all that it holds or closes over."""
    pending, seen = [thing], set()
    while pending:
        if type(each := pending.pop()) not in _ATOMS and id(each) not in seen:
            seen.add(id(each))
            yield each
            pending.extend(_held_by(each))


def _held_by(part: Any) -> Iterable[Any]:
    if isinstance(part, types.FunctionType):
        defaults = part.__defaults__, part.__kwdefaults__
        return *_contents(part.__closure__ or ()), *defaults, *_globals_of(part).values()
    if isinstance(part, _CONTAINERS):
        return part.values() if isinstance(part, dict) else part
    if isinstance(part, types.MethodType):
        return part.__func__, part.__self__
    if isinstance(part, functools.partial):
        return part.func, part.args, part.keywords
    if type(part) is weakref.ref:
        return (part(),)
    if isinstance(part, keras.Layer):
        return *sublayers(part), *own_variables(part)
    if isinstance(part, keras.Loss | keras.Metric) or (is_users(part) and not isinstance(part, type | keras.Optimizer)):
        return instance_attributes(part).values()
    return (part.__wrapped__,) if _is_compiled_function(part) else ()


def _contents(cells: Iterable[types.CellType]) -> Iterator[Any]:
    return (cell.cell_contents for cell in cells if cell != types.CellType())


def _globals_of(function: types.FunctionType) -> dict[str, Any]:
    if not is_users(function):
        return {}
    scope = collections.ChainMap(function.__globals__, getattr(function.__globals__, "others", {}))
    return {name: scope[name] for name in _global_names(function.__code__) if name in scope}


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> frozenset[str]:
    own = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    return frozenset(own).union(*(_global_names(each) for each in code.co_consts if isinstance(each, types.CodeType)))


# A node's original


def original_of(layer: Any, outside: Mapping[int, Reference], calls: tuple[tuple[Any, Any], ...]) -> Original:
    """What a node keeps of a live layer: nothing that takes memory. `outside` is the rest of the model, by id."""
    copy, uses = unallocated_copy(layer, outside)
    entry = entry_of(copy if any("get_config" in vars(part) for part in layers_within(copy)) else layer)
    spec = _with_vocabulary({key: entry[key] for key in (*HEADER_KEYS, "config")}, layer)
    for part in layers_within(copy):
        _note_vocabulary(part)
    flags = {} if isinstance(layer, keras.layers.InputLayer) else trainable_flags(copy)
    flags = flags if any(flag != spec["config"].get("trainable", True) for flag in flags.values()) else {}
    return Original(copy, spec, entry.get("build_config"), flags, calls, uses, parts=describe_parts(copy))


def unallocated_copy(layer: Any, outside: Mapping[int, Reference]) -> tuple[Any, frozenset[Reference]]:
    """A copy whose variables are placeholders, and what it uses of the rest of the model."""
    placeholders = {id(each): (each, placeholder_for(each)) for each in variables_of(layer).values()}
    copier = Copier([layer], {key: new for key, (_, new) in placeholders.items()}, outside)
    copy = copier(layer)
    for old, new in placeholders.values():
        set_variable_settings(new, copier(variable_settings(old)))
    mark_trainable(copy)
    keep_use_cudnn_in_config(copy)
    for part in reversed(layers_within(copy)):  # A config may hold those of its sublayers.
        separate_strides(part)
        complete_config(part)
    return copy, frozenset(copier.uses)


def copier_for(original: Original, variables: Mapping[str, Any], resolve: Resolve) -> Callable[[Any], Any]:
    """Gives the copy of `original.layer` that holds `variables`, or of any part of it. Ask for the layer first."""
    placeholders = variables_of(original.layer)
    copier = Copier([original.layer], {id(each): variables[path] for path, each in placeholders.items()}, {}, resolve)

    def copy(part: Any) -> Any:
        made = copier(part)
        if part is original.layer and placeholders:
            for path in list(placeholders):
                set_variable_settings(variables[path], copier(variable_settings(placeholders.pop(path))))
            for each in layers_within(made):
                if isinstance(each, keras.layers.Normalization):
                    each.finalize_state()  # It computes with a copy of its weights.
        return made

    return copy


def blank_copy(original: Original, resolve: Resolve = lambda reference: reference) -> Any:
    """A copy with placeholders of its own, to change or to call on symbolic tensors."""
    placeholders = {path: placeholder_for(each) for path, each in variables_of(original.layer).items()}
    return copier_for(original, placeholders, resolve)(original.layer)


def serialize(thing: Any) -> Any:
    with warnings.catch_warnings():
        # The lambda itself travels with the node, so its bytecode is never loaded.
        warnings.filterwarnings("ignore", message="The object being serialized includes a `lambda`")
        if isinstance(thing, keras.Model):
            # Leaves out `compile_config`, which fails on a schedule that has no config.
            config = keras.saving.serialize_keras_object(thing.get_config())
            return as_json({**header_of(type(thing)), "config": config})
        return as_json(keras.saving.serialize_keras_object(thing))


def header_of(cls: type) -> Json:
    module, name = public_name(cls)
    is_public = is_stock(cls) and module != cls.__module__
    registered = None if is_public else keras.saving.get_registered_name(cls)
    return {"module": module, "class_name": name, "registered_name": registered}


def entry_of(layer: Any) -> Json:
    with suppress(Exception):  # Whatever a user's get_config raises. Only files need one.
        return dict(serialize(layer))
    config = {"name": layer.name}
    if isinstance(layer, keras.Layer):
        config |= {"trainable": layer.trainable, "dtype": serialize(layer.dtype_policy)}
        config |= serialize(plain_arguments(layer))
    # With no module, no rule takes it for one of Keras' own, whose settings it would look for.
    return {**header_of(type(layer)), "module": None, "config": config}


def _with_vocabulary(spec: Json, layer: Any) -> Json:
    """An adapted vocabulary is neither a weight nor in the config, so it is written there. So is one from a file."""
    settings = spec["config"]
    if "vocabulary" not in settings or not hasattr(layer, "get_vocabulary") or in_hub(layer.get_vocabulary.__module__):
        return spec
    tokens, given = layer.get_vocabulary(), settings["vocabulary"]
    if not layer.get_vocabulary(include_special_tokens=False) or (isinstance(given, list) and _gives(given, tokens)):
        return spec
    learned = {"vocabulary": tokens}
    if settings.get("output_mode") == "tf_idf":
        lookup = next(part for part in layers_within(layer) if hasattr(part, "idf_weights_const"))
        learned["idf_weights"] = lookup.idf_weights_const.numpy()[: len(tokens)]
    return {**spec, "config": settings | as_json(learned)}


def _note_vocabulary(lookup: Any) -> None:
    """Keras would write the vocabulary that the layer was made with into its files, whatever has been set since."""
    given = getattr(lookup, "input_vocabulary", None)
    if (
        given is not None
        and not isinstance(given, str)
        and not _gives(as_json(given), tokens := lookup.get_vocabulary())
    ):
        vars(lookup)["input_vocabulary"] = as_json(tokens)
        if lookup.output_mode == "tf_idf":
            vars(lookup)["input_idf_weights"] = lookup.idf_weights_const.numpy()[: len(tokens)].tolist()


def _gives(listed: list[Any], tokens: list[Any]) -> bool:
    """Whether a vocabulary comes to these tokens, which begin with those for a mask and for what is unknown."""
    return (
        bool(listed)
        and listed == as_json(tokens[-len(listed) :])
        and all(each in _SPECIAL_TOKENS for each in tokens[: -len(listed)])
    )
