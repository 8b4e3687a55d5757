"""What a live object holds that one made from its config does not, and giving that to a layer that is made anew."""

import functools
import inspect
import math
import types
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import keras
import numpy as np

from regraft.backend import backend
from regraft.errors import cause_of, some
from regraft.graph.structure import Reference
from regraft.model.config_names import live_objects
from regraft.model.copying import Copier, instance_attributes, is_users, put_attributes
from regraft.model.cudnn import goes_by_machine
from regraft.model.hub_classes import GENERATE_FUNCTION, LAYER_IDS
from regraft.model.internals import (
    LATER_ATTRIBUTES,
    MASKING_ATTRIBUTE,
    METRIC_BOOKKEEPING,
    POLICY_ATTRIBUTE,
    WRAPPED_FUNCTION_ATTRIBUTES,
    Functional,
    Tracker,
    holds_optimizers,
    is_unseeded,
)
from regraft.model.keras_context import custom_objects, own_generators
from regraft.model.optimizers import optimizer_attributes, without_rate
from regraft.model.strided_convolutions import is_stride_workaround
from regraft.model.variables import is_weight, parts_of, variable_settings

ABSENT = object()
_CHOSEN = {"activity_regularizer", "autocast", "supports_jit", MASKING_ATTRIBUTE, POLICY_ATTRIBUTE}
"""Of the attributes that all layers have, those that a user may set."""
_SET_BY_LOADING = ("is_gptq_calibrated", "is_awq_calibrated")
"""Keras 3.15 sets these on every Dense into which it loads weights, quantized or not."""


class ModelAttributes(keras.Layer):
    """Holds what a model object has besides its graph. As a layer, its weights are treated like any others."""

    attributes: dict[str, Any]


class AttributeDifference(NamedTuple):
    """`path` leads to a sublayer or variable. With no `attribute`, it is that part itself which differs."""

    path: str
    attribute: str = ""

    def __str__(self) -> str:
        return "/".join(filter(None, (self.path, self.attribute)))


@functools.cache
def keras_attributes() -> frozenset[str]:
    """The names that Keras keeps for itself on layers and models."""
    x = keras.Input((1,), name="x")
    chain = keras.Sequential([x, keras.layers.Identity(name="same")], name="chain")
    inner = Functional(x, chain.layers[0].output, name="inner")
    return frozenset({*vars(chain), *vars(inner), *LATER_ATTRIBUTES, GENERATE_FUNCTION, LAYER_IDS} - _CHOSEN)


def all_attributes(thing: Any) -> dict[str, Any]:
    """PyTorch keeps sublayers apart from the others."""
    return {**instance_attributes(thing), **vars(thing).get(backend.sublayers_attribute, {})}


def attributes_in(layer: Any) -> dict[str, Any]:
    """All but those that Keras or regraft keeps for itself."""
    skipped = keras_attributes()
    return {
        name: each
        for name, each in all_attributes(layer).items()
        if name not in skipped and not name.startswith(backend.own_prefixes)
        if not is_stride_workaround(each) and not _is_given_method(each)
        if not (isinstance(layer, keras.Model) and holds_optimizers(each))
        if not (each is False and name in _SET_BY_LOADING) and not goes_by_machine(layer, name, each)
    }


def attributes_of(part: Any) -> dict[str, Any]:
    """Those of a layer, loss, metric or variable that say how it computes."""
    if isinstance(part, ModelAttributes):
        return {name: value for name, value in part.attributes.items() if name not in keras_attributes()}
    if isinstance(part, keras.Variable):
        return {name: value for name, value in variable_settings(part).items() if name != "trainable"}
    found = attributes_in(part)
    if hasattr(part, "get_vocabulary"):  # Adapted or given, it is held in many attributes.
        found = {name: value for name, value in found.items() if is_users(value)}
        return found | {"vocabulary": part.get_vocabulary()}
    if is_users(part):
        return found
    # What Keras' own classes keep privately or as tensors follows from the rest.
    public = {name for name, value in found.items() if name[0] != "_" and not keras.ops.is_tensor(value)}
    return {name: value for name, value in found.items() if name in public or name in _CHOSEN or is_users(value)}


def differences(live: Any, remade: Any) -> list[AttributeDifference]:
    """Where two layers differ, apart from their weights' values and what is frozen."""
    these, those = parts_of(live), parts_of(remade)
    paths = {id(part): path for parts in (these, those) for path, part in parts.items()}
    found = [AttributeDifference(path) for path in those if path not in these and not _is_state(those[path])]
    for path, part in these.items():
        if _is_state(part):
            continue
        if _form_of(part) != _form_of(those.get(path)):
            found.append(AttributeDifference(path))
            continue
        theirs = attributes_of(those[path])
        mine = attributes_of(part).items()
        found += [
            AttributeDifference(path, name) for name, value in mine if not same(value, theirs.get(name, ABSENT), paths)
        ]
    return found


def value_at(parts: Mapping[str, Any], difference: AttributeDifference) -> Any:
    return (
        attributes_of(parts[difference.path]).get(difference.attribute, ABSENT) if difference.path in parts else ABSENT
    )


def carry(live: Any, new: Any, which: Collection[AttributeDifference]) -> None:
    """Gives `new` those attributes of `live`. What they hold of the one's parts, they then hold of the other's."""
    these, those = parts_of(live), parts_of(new)
    copier = Copier([], {id(part): those[path] for path, part in these.items() if path in those})
    for each in which:
        part, value = those[each.path], copier(value_at(these, each))
        if isinstance(part, keras.Variable):
            setattr(part, each.attribute, value)
        else:
            put_attributes(part, {each.attribute: value})


def same(one: Any, other: Any, paths: Mapping[int, str], seen: frozenset[int] = frozenset()) -> bool:
    """`paths` has the parts of the layers that hold the two, by id. Those in the same place are the same."""
    if one is other or id(one) in seen or _is_same_activation(one, other):
        return True
    if id(one) in paths or id(other) in paths:
        return paths.get(id(one)) == paths.get(id(other))
    if isinstance(one, Reference | str | bytes | int | float | np.generic | None):
        return not _is_array(other) and bool(one == other or (_is_nan(one) and _is_nan(other)))
    if _is_array(one) or _is_array(other):
        return _same_values(one, other)
    ours, theirs = _contents(one), _contents(other)
    if isinstance(one, list | tuple) != isinstance(other, list | tuple) or ours.keys() != theirs.keys():
        return False
    if not isinstance(one, list | tuple | dict | set) and type(one).__qualname__ != type(other).__qualname__:
        return False
    return all(same(value, theirs[key], paths, seen | {id(one)}) for key, value in ours.items())


def _contents(thing: Any) -> dict[Any, Any]:
    """What makes it the same as another of its class. Of a library's objects, that is a config or nothing."""
    if isinstance(thing, dict):
        return dict(thing)
    if isinstance(thing, list | tuple):
        return dict(enumerate(thing))
    if isinstance(thing, set | frozenset):
        return dict.fromkeys(thing)
    if isinstance(thing, types.FunctionType):
        return {thing.__code__: (thing.__defaults__, *inspect.getclosurevars(thing)[:2])}
    if isinstance(thing, types.MethodType):
        return {thing.__func__: thing.__self__}
    if isinstance(thing, functools.partial):
        return {"": (thing.func, thing.args, thing.keywords)}
    if isinstance(thing, type | types.ModuleType | types.BuiltinFunctionType):
        return {thing: None}
    if isinstance(thing, keras.Metric | keras.Loss):
        return dict(_settings(thing))
    if isinstance(thing, keras.Layer):
        return attributes_of(thing)
    if isinstance(thing, keras.Optimizer):
        return optimizer_attributes(thing)
    if is_users(thing):
        own = instance_attributes(thing)
        unseeded = isinstance(thing, keras.Initializer) and is_unseeded(thing)
        return {name: value for name, value in own.items() if not (unseeded and name == "seed")}
    if hasattr(type(thing), "get_config") and not isinstance(thing, keras.random.SeedGenerator):
        return {key: value for key, value in thing.get_config().items() if key != "name"}
    return {}


def lacking_in(thing: Any) -> str | None:
    """Why its config would not bring back a loss, metric, schedule or the like, as the end of a sentence about it."""
    if isinstance(thing, type) or not hasattr(thing, "get_config"):
        return None
    objects = live_objects([thing, *instance_attributes(thing).values()])
    try:
        with custom_objects(objects), own_generators():
            config = without_rate(thing).get_config() if isinstance(thing, keras.Optimizer) else thing.get_config()
            remade = type(thing).from_config(config) if hasattr(thing, "from_config") else type(thing)(**config)
    except Exception as error:
        # Keras' own fail on a lambda. That goes by its name, as does an object that holds nothing.
        return cannot_be_made(error) if is_users(thing) and instance_attributes(thing) else None
    theirs = _contents(remade)
    names = [str(key) for key, value in _contents(thing).items() if not same(value, theirs.get(key, ABSENT), {})]
    return lacks(names) if names else None


def lacks(names: list[str]) -> str:
    return f"would not come back as it is: its get_config() lacks {some(names)}."


def cannot_be_made(error: Exception) -> str:
    return (
        f"cannot be made again from its config. {cause_of(error)} Give it a get_config() that has the arguments of its "
        "__init__, and let that take **kwargs."
    )


def _settings(scorer: Any) -> Iterator[tuple[str, Any]]:
    """A metric's totals are none. Keras' own classes have all theirs in public attributes or a config."""
    totals = set(map(id, getattr(scorer, "variables", ())))
    for name, value in instance_attributes(scorer).items():
        is_total = id(value) in totals or isinstance(value, Tracker) or name in METRIC_BOOKKEEPING
        if not is_total and name != "name" and (is_users(scorer) or name in WRAPPED_FUNCTION_ATTRIBUTES):
            yield name, value
    if not is_users(scorer):
        yield from ((key, value) for key, value in scorer.get_config().items() if key != "name")


def _form_of(part: Any) -> object:
    if isinstance(part, keras.Variable):
        return tuple(part.shape), part.dtype
    return type(part).__qualname__


def _is_state(part: Any) -> bool:
    return isinstance(part, keras.Variable) and not is_weight(part)


def _is_same_activation(one: Any, other: Any) -> bool:
    """A config names `keras.ops.silu` as it does `keras.activations.silu`. The two of `gelu` have other defaults."""
    if not isinstance(one, types.FunctionType) or one is not vars(keras.ops).get(one.__name__):
        return False
    return other is vars(keras.activations).get(one.__name__, ABSENT) and one.__defaults__ == other.__defaults__


def _is_given_method(value: Any) -> bool:
    """One that regraft has put on a single object, in the place of its class's."""
    return isinstance(value, functools.partial) and getattr(value.func, "__module__", "").startswith("regraft.")


def _is_nan(value: Any) -> bool:
    return isinstance(value, float | np.floating) and math.isnan(value)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | keras.Variable) or bool(keras.ops.is_tensor(value))


def _same_values(one: Any, other: Any) -> bool:
    with suppress(Exception):  # It is no array, or is left over from a trace.
        np.testing.assert_array_equal(*map(keras.ops.convert_to_numpy, (one, other)))
        return bool(np.shape(one) == np.shape(other))
    return False
