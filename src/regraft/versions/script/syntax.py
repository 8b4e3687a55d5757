"""Literals and calls as Python source. Whatever is text stays text."""

import json
import keyword
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

_WIDTH = 100


def text(value: str) -> str:
    """On one line, so that it can stand in a comment too."""
    return json.dumps(value, ensure_ascii=False) if value.isprintable() else repr(str(value))


def literal(value: Any, special: Callable[[Any], str | None] = lambda _: None) -> str:
    """`special` writes the parts that are not plain."""
    if (written := special(value)) is not None:
        return written
    if isinstance(value, str):
        return text(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(k, special)}: {literal(v, special)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(literal(item, special) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f'float("{value}")'
    if value is None or isinstance(value, int):
        return repr(value if value is None or isinstance(value, bool) else int(value))
    raise TypeError(f"a {type(value).__name__} is no literal")


def is_name(name: object) -> bool:
    return isinstance(name, str) and name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def keywords(written: Mapping[str, str]) -> list[str]:
    if all(is_name(key) and key != "__debug__" for key in written):
        return [f"{key}={value}" for key, value in written.items()]
    return ["**{" + ", ".join(f"{text(key)}: {value}" for key, value in written.items()) + "}"]


def call(function: str, arguments: Iterable[str]) -> str:
    return f"{function}({', '.join(arguments)})"


def statement(function: str, arguments: Sequence[str]) -> list[str]:
    """A call, with a line for each argument if it is long."""
    line = call(function, arguments)
    return [line] if len(line) <= _WIDTH else [f"{function}(", *indented(f"{each}," for each in arguments), ")"]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


def comment(words: str) -> str:
    return f"# {words if words.isprintable() else ascii(words)}"
