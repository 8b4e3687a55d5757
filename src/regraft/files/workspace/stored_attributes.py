"""Which attributes of an object a workspace holds, and which it may not set."""

import functools
import inspect
import types
from collections import OrderedDict
from typing import Any

import keras

from regraft.backend import backend
from regraft.model.copying import instance_attributes
from regraft.model.internals import LAYER_STATE, SUBCLASS_PREFIXES, RecordedArguments, Tracker
from regraft.model.layer_attributes import all_attributes, attributes_in, keras_attributes

COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
MAPPINGS: dict[str, Any] = {"ordered": OrderedDict, "dict": dict}
PLAIN_CLASSES: dict[str, Any] = {"namespace": types.SimpleNamespace, "arguments": RecordedArguments}
"""Those that only hold their attributes, and that no config names."""


def stored_attributes(thing: Any) -> dict[str, Any]:
    """All but those that Keras makes for any object of its kind, and those that are worked out on demand."""
    cls: Any = type(thing)
    if isinstance(thing, keras.Layer):
        found = {name: value for name, value in all_attributes(thing).items() if name in keras_attributes()}
        found |= attributes_in(thing)
    else:
        found = instance_attributes(thing)
    return {
        name: value
        for name, value in found.items()
        if not is_kept_by_keras(cls, name) and not isinstance(_in_class(cls, name), functools.cached_property)
    }


def is_kept_by_keras(cls: type, name: str) -> bool:
    if issubclass(cls, keras.Layer):
        names = keras_attributes() if issubclass(cls, keras.Model) else _layer_attributes()
        return (name in names and name not in LAYER_STATE) or name.startswith(backend.own_prefixes)
    return issubclass(cls, keras.Metric) and name in _metric_attributes()


def can_be_set(cls: type, name: str) -> bool:
    """Whether an attribute of that name is only a value: it hides no method, and setting it runs no code."""
    found = _in_class(cls, name)
    is_code = callable(found) or hasattr(found, "__get__")
    return not name.startswith("__") and (not is_code or isinstance(found, types.MemberDescriptorType))


def is_about_methods(name: str) -> bool:
    """Whether Keras notes the signature of a model's own method there."""
    return name.startswith(SUBCLASS_PREFIXES)


def _in_class(cls: type, name: str) -> Any:
    return inspect.getattr_static(cls, name, None) if any(name in vars(base) for base in cls.__mro__) else None


@functools.cache
def _layer_attributes() -> frozenset[str]:
    """A layer of the user's may have a `loss` or a `history`, which only a model has of Keras."""
    plain = keras.layers.Identity(name="plain")
    plain.build(None)
    return keras_attributes() & frozenset(all_attributes(plain))


@functools.cache
def _metric_attributes() -> frozenset[str]:
    """Those in which it tracks its totals."""
    attributes = vars(keras.Metric(name="plain")).items()
    return frozenset(name for name, value in attributes if isinstance(value, list | Tracker))
