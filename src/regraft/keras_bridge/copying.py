"""Copying a Keras object many times over. It is walked once, to give a flat list of steps that make it again.

Only what is known to be safe is copied or shared. Anything else could go on pointing at the original.
"""

import collections
import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import keras

from regraft.keras_bridge.privates import tracking

Step = tuple[int, Callable[..., Any], tuple[int, ...]]
"""Where a result goes, what makes it, and where its arguments are."""

_ATOMS = frozenset({str, int, float, bool, bytes, type(None), type(...), slice, types.ModuleType, inspect.Signature})
_SETTINGS = (
    keras.Initializer,
    keras.Regularizer,
    keras.constraints.Constraint,
    keras.DTypePolicy,
    keras.InputSpec,
    type,
)
_WRAPPERS = ("build", "quantize")
_new: Any = object.__new__


class Uncopyable(Exception):
    """The object holds something that can be neither copied nor shared."""


class Copier:
    """Makes copies of `original`, each with other objects in the place of those that are `exchanged`."""

    __slots__ = ("_attributes", "_steps", "_values")

    def __init__(self, original: Any, exchanged: Sequence[Any], may_copy: Callable[[Any], bool]) -> None:
        """`may_copy` is asked about each layer or operation, the original included."""
        walk = _Walk(exchanged, may_copy)
        walk.slot(original)
        self._steps, self._values = _compiled(tuple(walk.steps)), tuple(walk.values)
        self._attributes = _interned(walk.attributes)

    def __call__(self, *exchanged: Any) -> Any:
        made = [*exchanged, *self._values[len(exchanged) :]]
        for slot, make, arguments in self._steps:
            made[slot] = make(*arguments(made))
        return made[len(exchanged)]

    def altered(self, change: Callable[[str, Any], Any]) -> "Copier":
        """One whose copies have `change(name, value)` for each attribute that they would share with the original."""
        twin, values = copy.copy(self), list(self._values)
        for name, slot in self._attributes:
            if values[slot] is not None:
                values[slot] = change(name, values[slot])
        twin._values = tuple(values)
        return twin


@functools.lru_cache(maxsize=256)
def _compiled(steps: tuple[Step, ...]) -> tuple[tuple[int, Callable[..., Any], Callable[[list[Any]], Any]], ...]:
    """Layers of one type have the same steps, and so share them."""

    def getter(slots: tuple[int, ...]) -> Callable[[list[Any]], Any]:
        if len(slots) > 1:
            return itemgetter(*slots)
        return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))

    return tuple((slot, make, getter(slots)) for slot, make, slots in steps)


class _Walk:
    """`values` has a slot for each part: the part itself if copies share it, or else None for a step to fill."""

    def __init__(self, exchanged: Sequence[Any], may_copy: Callable[[Any], bool]) -> None:
        self.values: list[Any] = [None] * len(exchanged)
        self.steps: list[Step] = []
        self.attributes: tuple[tuple[str, int], ...] = ()  # The slots of the last object to be filled: the original.
        self._slots = {id(each): slot for slot, each in enumerate(exchanged)}
        self._may_copy = may_copy

    def slot(self, part: Any, attribute: str = "") -> int:
        kind = type(part)
        if kind in _ATOMS:
            return self._shared(part)
        if id(part) in self._slots:
            return self._slots[id(part)]
        if _is_constant(part):
            return self._shared(part)
        if isinstance(part, keras.Operation | keras.random.SeedGenerator | tracking.Tracker):
            return self._object(part)
        make, arguments = self._recipe(part, attribute)
        if id(part) not in self._slots:  # It may have been reached again through what it holds.
            self._slots[id(part)] = self._step(make, arguments)
        return self._slots[id(part)]

    def _shared(self, part: Any) -> int:
        self.values.append(part)
        return len(self.values) - 1

    def _step(self, make: Callable[..., Any], arguments: Sequence[int]) -> int:
        self.steps.append((slot := self._shared(None), make, tuple(arguments)))
        return slot

    def _object(self, part: Any) -> int:
        """It is made empty and filled later, since what it holds may point back at it."""
        if isinstance(part, keras.Operation) and not self._may_copy(part):
            raise Uncopyable(type(part).__name__)
        slot = self._slots[id(part)] = self._shared(None)
        self.steps.append((slot, _new, (self._shared(type(part)),)))
        attributes, held = vars(part), {}
        if isinstance(part, tracking.Tracker):
            if part.stored_ids != _stored_ids(part.config):
                raise Uncopyable("stored_ids")
            held["stored_ids"] = self._step(_stored_ids, [self.slot(part.config)])
            held["exclusions"] = self._shared(part.exclusions)
        slots = [held[name] if name in held else self.slot(value, name) for name, value in attributes.items()]
        self._step(_fill, [slot, self._shared(_interned(tuple(attributes))), *slots])
        self.attributes = tuple(zip(attributes, slots, strict=True))
        return slot

    def _recipe(self, part: Any, attribute: str) -> tuple[Callable[..., Any], list[int]]:
        kind = type(part)
        if kind in (list, set, dict, collections.OrderedDict) and not part:
            return kind, []
        if kind is list or kind is tuple:
            return _list if kind is list else _tuple, self._each(part)
        if kind is dict:
            return _dict, self._items(part)
        if kind is tracking.TrackedList:
            return _tracked_list, self._each((part.tracker, *part))
        if kind is tracking.TrackedDict:
            return _tracked_dict, [self.slot(part.tracker), *self._items(part)]
        if kind in (set, tracking.TrackedSet) and all(type(item) is str for item in part):
            items = self._shared(_interned(tuple(sorted(part))))
            return (set, [items]) if kind is set else (_tracked_set, [self.slot(part.tracker), items])
        if kind is collections.defaultdict and not part:
            return kind, [self.slot(part.default_factory)]
        if kind is types.MethodType and attribute in _WRAPPERS:
            return kind, [self._shared(part.__func__), self.slot(part.__self__)]
        if kind is types.FunctionType and attribute in _WRAPPERS and hasattr(part, "__wrapped__"):
            held = [part.__wrapped__, *(cell.cell_contents for cell in part.__closure__)]
            code = self._shared(part.__code__), self._shared(part.__globals__)
            return _wrapper, [*code, *(self.slot(each, attribute) for each in held)]
        match kind.__name__:  # TensorFlow's own
            case "TrackableReference":
                return kind, self._each((part.name, part.ref))
            case "ListWrapper":
                return kind, [self._step(_list, self._each(part))]
            case "_DictWrapper":
                return kind, [self._step(_dict, self._items(part))]
        raise Uncopyable(kind.__name__)

    def _each(self, parts: Any) -> list[int]:
        return [self.slot(part) for part in parts]

    def _items(self, part: Any) -> list[int]:
        if not _is_constant(keys := tuple(part)):
            raise Uncopyable("keys")
        return [self._shared(keys), *self._each(part[key] for key in keys)]


def _is_constant(part: Any) -> bool:
    """Whether it points at no layer, and nothing changes it."""
    kind = type(part)
    if kind is tuple:
        return all(map(_is_constant, part))
    if kind is types.FunctionType:
        return not part.__closure__
    if kind is functools.partial:
        return _is_constant((part.func, *part.args, *part.keywords.values()))
    if kind.__name__ in ("SerializableDict", "RematMode"):
        return True
    if hasattr(kind, "__dataclass_params__") and kind.__dataclass_params__.frozen:
        return all(_is_constant(getattr(part, field.name)) for field in dataclasses.fields(kind))
    return kind in _ATOMS or issubclass(kind, _SETTINGS)


@functools.lru_cache(maxsize=256)
def _interned(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    return parts


def _fill(empty: Any, names: tuple[str, ...], *values: Any) -> None:
    object.__setattr__(empty, "__dict__", dict(zip(names, values, strict=False)))


def _stored_ids(config: dict[str, tuple[Any, list[Any]]]) -> dict[str, set[int]]:
    return {name: set(map(id, store)) if store else set() for name, (_, store) in config.items()}


def _list(*items: Any) -> list[Any]:
    return [*items]


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _dict(keys: tuple[Any, ...], *values: Any) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=False))


# The constructors of Keras' containers would look at each item again, to see whether it is to be tracked.
def _tracked_list(tracker: Any, *items: Any) -> Any:
    made: Any = list.__new__(tracking.TrackedList)
    made.tracker = tracker
    if items:
        list.extend(made, items)
    return made


def _tracked_dict(tracker: Any, keys: tuple[Any, ...], *values: Any) -> Any:
    made: Any = dict.__new__(tracking.TrackedDict)
    made.tracker = tracker
    if keys:
        dict.update(made, zip(keys, values, strict=False))
    return made


def _tracked_set(tracker: Any, items: tuple[str, ...]) -> Any:
    made: Any = set.__new__(tracking.TrackedSet)
    made.tracker = tracker
    if items:
        set.update(made, items)
    return made


def _wrapper(code: types.CodeType, scope: dict[str, Any], method: Any, *held: Any) -> Any:
    """Keras gives each layer object wrappers of its own methods, which close over it."""
    return functools.update_wrapper(
        types.FunctionType(code, scope, None, None, tuple(map(types.CellType, held))), method
    )
