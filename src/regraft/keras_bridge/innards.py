"""All that a model holds, as plain data, to tell whether two that were made in different ways are the same."""

import functools
import re
import types
from typing import Any

import keras

from regraft.keras_bridge.privates import KerasNode, SymbolicArguments, tracking

_PUBLIC = (keras.Operation, keras.KerasTensor, keras.random.SeedGenerator)
_AUTOMATIC = re.compile(r"_\d+$")
_ADDRESS = re.compile(r"\d{9,}")


def innards(model: Any) -> list[Any]:
    """The class and attributes of each object that the model holds. Objects go by their place in this list."""
    objects, places = [model], {id(model): 0}
    opened = (*_PUBLIC, KerasNode, SymbolicArguments, tracking.Tracker)

    def plain(part: Any) -> Any:
        if isinstance(part, opened):
            if places.setdefault(id(part), len(objects)) == len(objects):
                objects.append(part)
            return "object", places[id(part)]
        kind = type(part).__name__
        if isinstance(part, keras.Variable):
            return kind, part.path, id(part._value)  # An alias counts as the variable itself.
        if isinstance(part, dict):
            return kind, plain(getattr(part, "tracker", None)), [(key, plain(part[key])) for key in sorted(part)]
        if isinstance(part, set):  # What it holds may be addresses, of objects that have no place yet.
            return kind, functools.partial(by_places, part)
        if kind == "ListWrapper":
            return kind, plain(list(part)), plain(part._trackable_children())
        if isinstance(part, list | tuple):
            return kind, plain(getattr(part, "tracker", None)), [plain(item) for item in part]
        if isinstance(part, types.MethodType):
            return part.__func__, plain(part.__self__)
        if isinstance(part, types.FunctionType):
            held = [cell.cell_contents for cell in part.__closure__ or ()]
            return part.__code__, part.__qualname__, plain(vars(part)), plain(held)
        if kind == "TrackableReference":
            return kind, part.name, plain(part.ref)
        if isinstance(part, str):
            return _AUTOMATIC.sub("", part)
        return part if isinstance(part, int | float | None) else kind

    def by_places(items: set[Any]) -> list[str]:
        return sorted(_ADDRESS.sub(lambda at: str(places.get(int(at[0]), at[0])), str(item)) for item in items)

    def finished(part: Any) -> Any:
        if isinstance(part, list | tuple):
            return [finished(item) for item in part]
        return part() if isinstance(part, functools.partial) else part

    found = []
    for each in objects:
        attributes = dict(vars(each))
        if each is not model:  # A layer's path is where it was built, which for a copy is outside the model.
            attributes.update(_path=None, _parent_path=None)
        if "_tracked" in attributes:  # A name is in it as often as that attribute was assigned.
            attributes["_tracked"] = set(attributes["_tracked"])
        found.append((type(each), [(key, plain(value)) for key, value in sorted(attributes.items())]))
    return list(finished(found))
