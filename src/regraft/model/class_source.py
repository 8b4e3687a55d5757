"""What the code of a model's class says: which attributes its methods read, and where its arguments go."""

import ast
import dis
import functools
import inspect
import linecache
import textwrap
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from regraft.model.config_names import in_keras

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class AttributeRead(NamedTuple):
    """`is_own` says that it is read from `self`, and not from something that this holds."""

    name: str
    is_own: bool
    code: types.CodeType
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.code.co_filename, self.line).strip()
        place = f"line {self.line} of {Path(self.code.co_filename).name}"
        return f"{self.code.co_qualname}, {place}{f': `{text}`' if text else ''}"


def methods_of(cls: type) -> dict[str, list[types.FunctionType]]:
    """The functions and properties that are not Keras', each with those that it overrides."""
    found: dict[str, list[types.FunctionType]] = {}
    for base in (each for each in cls.__mro__ if not in_keras(each.__module__)):
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            function = inspect.unwrap(function) if callable(function) else function
            if isinstance(function, types.FunctionType):
                found.setdefault(name, []).append(function)
    return found


def reads_from(cls: type, names: Iterable[str]) -> Iterator[AttributeRead]:
    """In these methods, and in the class's others that they use."""
    methods, pending = methods_of(cls), list(names)
    while pending:
        for function in methods.pop(pending.pop(0), ()):
            for read in _reads_in(function.__code__, next(iter(function.__code__.co_varnames), "")):
                pending += [read.name] * read.is_own
                yield read


@functools.lru_cache(maxsize=1024)
def _reads_in(code: types.CodeType, this: str) -> tuple[AttributeRead, ...]:
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    reads = [
        AttributeRead(step.argval, _loads(before, this), code, step.positions.lineno or code.co_firstlineno)
        for before, step in pairwise(steps)
        if step.opname in _LOADS and step.positions
    ]
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return *reads, *(read for each in inner for read in _reads_in(each, this))


def _loads(step: dis.Instruction, variable: str) -> bool:
    """From Python 3.13, one instruction may name two variables."""
    last = step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
    return step.opname not in _LOADS and isinstance(last, str) and last == variable


class ArgumentUses(NamedTuple):
    """Where a class's constructor hands on a variable or attribute as it is, by the name of that.

    Attributes:
        settings: The name of what is called, and the keyword or position.
        counts: The attributes that are mentioned in a statement that goes over `range` of it.
    """

    settings: dict[str, set[tuple[str, str | int]]]
    counts: dict[str, set[str]]


@functools.lru_cache(maxsize=64)
def argument_uses(cls: type) -> ArgumentUses:
    uses, methods = ArgumentUses({}, {}), methods_of(cls)
    for function in (*methods.get("__init__", ()), *methods.get("build", ())):
        with suppress(OSError, SyntaxError):  # One that was typed at a prompt has no source.
            for part in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
                _note(part, uses)
    return uses


def _note(part: ast.AST, uses: ArgumentUses) -> None:
    if isinstance(part, ast.Call):
        given: dict[Any, ast.expr] = {**dict(enumerate(part.args)), **{each.arg: each.value for each in part.keywords}}
        for place, value in given.items():
            uses.settings.setdefault(_name_in(value), set()).add((_name_in(part.func), place))
    elif isinstance(part, ast.For | ast.Assign):
        for call in ast.walk(part.iter if isinstance(part, ast.For) else part):
            if isinstance(call, ast.Call) and _name_in(call.func) == "range" and len(call.args) == 1:
                mentioned = (each.attr for each in ast.walk(part) if isinstance(each, ast.Attribute))
                uses.counts.setdefault(_name_in(call.args[0]), set()).update(mentioned)


def _name_in(expression: Any) -> str:
    return str(getattr(expression, "attr", None) or getattr(expression, "id", ""))
