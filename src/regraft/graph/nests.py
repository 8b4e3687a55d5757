"""Lists, tuples and dicts within each other, walked in the order that Keras walks them."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

MAX_DEPTH = 100
_MOST_BITS = 128  # Of an editor's seed.
_SURROGATE = re.compile("[\ud800-\udfff]")


def leaves(nest: Any, kind: type[T]) -> Iterator[T]:
    """Every `kind` in the nest. Dicts go by sorted key."""
    if isinstance(nest, kind):
        yield nest
    elif isinstance(nest, dict):
        for key in sorted(nest):
            yield from leaves(nest[key], kind)
    elif isinstance(nest, (list, tuple)):
        for item in nest:
            yield from leaves(item, kind)


def substitute(nest: Any, matches: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """A copy of the nest in which each outermost part that `matches` has been put through `change`."""
    if matches(nest):
        return change(nest)
    if isinstance(nest, dict):
        return {key: substitute(value, matches, change) for key, value in nest.items()}
    if isinstance(nest, (list, tuple)):
        items = [substitute(item, matches, change) for item in nest]
        return items if isinstance(nest, list) else tuple(items)
    return nest


def sharing(new: Any, old: Any) -> Any:
    """JSON like `new`, made of the parts of `old` wherever they are the same, so that it takes little memory."""
    if type(new) is not type(old):
        return new
    if not isinstance(new, dict):
        return old if new == old and repr(new) == repr(old) else new  # To Python, [1] and [1.0] are equal.
    shared = {sys.intern(key): sharing(value, old.get(key)) for key, value in new.items()}
    return old if list(shared) == list(old) and all(shared[key] is old[key] for key in old) else shared


def as_json(nest: Any) -> Any:
    """A copy as JSON would return it. NumPy's numbers and arrays become plain ones."""
    return json.loads(json.dumps(nest, default=_plain))


def flaw_in(nest: Any) -> str | None:
    """What JSON allows but no config can hold, as the end of a sentence about it."""
    level = [nest]
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for part in level:
            if isinstance(part, str):
                if not part.isascii() and _SURROGATE.search(part):
                    return f"has the text {part[:40]!a}, which is not valid Unicode"
            elif isinstance(part, dict):
                below += part.values()
            elif isinstance(part, list):
                below += part
            elif isinstance(part, int) and part.bit_length() > _MOST_BITS:
                return f"has a whole number of {part.bit_length()} bits, which is too large for any setting"
        if not (level := below):
            return None
    return f"is nested deeper than the limit of {MAX_DEPTH} levels, which no real model needs"


def _plain(value: Any) -> Any:
    for method in ("tolist", "as_list"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
