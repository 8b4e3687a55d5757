"""What a layer itself holds: its attributes, sublayers and variables, and which of those are frozen."""

import functools
import types
from collections.abc import Mapping
from typing import Any

import keras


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


def running_states(layer: Any) -> list[Any]:
    """Those of a stateful RNN, which Keras does not list among its variables."""
    states = keras.tree.flatten(vars(layer).get("states")) if isinstance(layer, keras.layers.RNN) else ()
    return [each for each in states if isinstance(each, keras.Variable)]
