"""Writes `src/kernel/messages.ts` from `regraft/widget/messages.py`: `.venv/bin/python js/generate_types.py`."""

import inspect
import json
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from regraft.widget import messages

TARGET = Path(__file__).parent / "src" / "kernel" / "messages.ts"

_HEAD = """// Generated from regraft/widget/messages.py by js/generate_types.py. Do not edit.

export type Json = null | boolean | number | string | Json[] | { [key: string]: Json };

/** JSON text that holds a `Value`. */
export type JsonText<Value> = string & { readonly holds: Value };"""
_PLAIN = {Any: "Json", NoneType: "null", bool: "boolean", int: "number", float: "number", str: "string"}
_PLAIN[bytes] = "BufferSource"
_ALIASES = {name: value for name, value in vars(messages).items() if get_args(value) and name[0].isupper()}


def typescript() -> str:
    """Each alias and TypedDict of the messages, and the TypedDicts from elsewhere that they use."""
    classes = [each for each in vars(messages).values() if is_typeddict(each) and each.__module__ == messages.__name__]
    aliases = [f"export type {name} = {_spelled_out(hint, classes)};" for name, hint in _ALIASES.items()]
    # The list grows while it is read, by the classes that are met.
    return "\n\n".join([_HEAD, *aliases, *(_declaration(each, classes) for each in classes)]) + "\n"


def _declaration(cls: Any, classes: list[Any]) -> str:
    """A type and not an interface, since only a type counts as `Json`."""
    doc = inspect.cleandoc(cls.__doc__ or "").splitlines()
    comment = (
        ["/**", *(f" * {line}".rstrip() for line in doc), " */"] if doc[1:] else [f"/** {line} */" for line in doc]
    )
    fields = [
        f"  {name}{'?' * (name in cls.__optional_keys__)}: {_type(hint, classes)};"
        for name, hint in get_type_hints(cls).items()
    ]
    return "\n".join([*comment, f"export type {cls.__name__} = {{", *fields, "};"])


def _type(hint: Any, classes: list[Any]) -> str:
    return next((name for name, alias in _ALIASES.items() if alias == hint), None) or _spelled_out(hint, classes)


def _spelled_out(hint: Any, classes: list[Any]) -> str:
    origin = get_origin(hint)
    if is_typeddict(hint):
        if hint not in classes:
            classes.append(hint)
        return str(hint.__name__)
    if origin is None:
        return _PLAIN[hint]
    if origin is Literal:
        return " | ".join(map(json.dumps, get_args(hint)))
    if origin is tuple and get_args(hint)[-1] is ...:
        return f"Array<{_type(get_args(hint)[0], classes)}>"
    parts = [_type(part, classes) for part in get_args(hint)]
    if origin in (Union, UnionType):
        return " | ".join(dict.fromkeys(parts))
    form = {list: "Array<{}>", dict: "Record<{}>", tuple: "[{}]", messages.JsonText: "JsonText<{}>"}[origin]
    return form.format(", ".join(parts))


if __name__ == "__main__":
    TARGET.write_text(typescript(), encoding="utf-8", newline="\n")
