"""What the journal keeps of a user's object in place of the object: its config, or only which one it was."""

import itertools
import weakref
from collections.abc import Hashable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, NamedTuple

import keras

from regraft.keras_bridge.attributes import lacking_in
from regraft.keras_bridge.describe import describe_settings
from regraft.keras_bridge.internals import core, no_decay_keys, no_decay_pattern

_serials = itertools.count()
_seen: dict[int, tuple[weakref.ref[Any], int]] = {}


class Given(NamedTuple):
    """Something that code cannot make. The same object has the same `identity`."""

    name: str
    meaning: str
    identity: Hashable


class Serialized(NamedTuple):
    """Keras' serialized form, the live classes and functions that it names, and what to ask for if it makes no code."""

    entry: Any
    objects: Mapping[str, Any]
    otherwise: Given


def given(thing: Any, name: str, meaning: str) -> Given:
    return Given(name, meaning, _identity(thing))


def portrait(thing: Any, name: str) -> Any:
    """Plain values and their lists and dicts stay as they are."""
    if thing is None or isinstance(thing, str | bool):
        return thing
    if isinstance(thing, Real):
        return int(thing) if isinstance(thing, Integral) else float(thing)
    if isinstance(thing, Mapping):
        return {portrait(key, name): portrait(item, name) for key, item in thing.items()}
    if isinstance(thing, list | tuple):
        items = [portrait(item, name) for item in thing]
        return items if isinstance(thing, list) else tuple(items)
    unknown = given(thing, name, f"the {type(thing).__name__} that was given as {name}, as it was then")
    with suppress(Exception):  # Whatever a user's get_config raises.
        if not isinstance(thing, keras.Variable) and not _has_more_than_its_config(thing):
            plain, objects = describe_settings({name: thing})
            for part in getattr(thing, "__dict__", {}).values():
                if isinstance(part, keras.optimizers.schedules.LearningRateSchedule | keras.Optimizer):
                    objects |= describe_settings({name: part})[1]
            return Serialized(plain[name], objects, unknown)
    return unknown


def _has_more_than_its_config(thing: Any) -> bool:
    is_optimizer = isinstance(thing, keras.Optimizer)
    if is_optimizer and (no_decay_keys(thing) or no_decay_pattern(thing)):
        return True
    return bool(lacking_in(core(thing) if is_optimizer else thing))


def _identity(thing: Any) -> Hashable:
    if thing is None:
        return None
    if isinstance(thing, Mapping):
        return tuple((key, _identity(item)) for key, item in thing.items())
    if isinstance(thing, list | tuple) and len(thing) <= 32:
        return tuple(map(_identity, thing))
    key = id(thing)
    if key not in _seen:
        try:
            _seen[key] = weakref.ref(thing, lambda _: _seen.pop(key, None)), next(_serials)
        except TypeError:
            return next(_serials)
    return _seen[key][1]
