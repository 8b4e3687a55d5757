"""What the code of a model's class says: which attributes its methods read, and where its arguments go."""

import ast
import dis
import functools
import inspect
import linecache
import textwrap
import types
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from regraft.model.config_names import in_keras

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class SourceLine(NamedTuple):
    code: types.CodeType
    number: int

    @property
    def text(self) -> str:
        return linecache.getline(self.code.co_filename, self.number).strip()

    def __str__(self) -> str:
        """A notebook's cell has text, and no file."""
        path = Path(self.code.co_filename)
        place = f"line {self.number} of {'its cell' if self.text and not path.is_file() else path.name}"
        return f"{self.code.co_qualname}, {place}{f': `{self.text}`' if self.text else ''}"


class AttributeRead(NamedTuple):
    """`is_own` says that it is read from `self`. `then` is the attribute of it that is read or set next, if any."""

    name: str
    is_own: bool
    line: SourceLine
    then: str

    def __str__(self) -> str:
        return str(self.line)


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


def methods_from(cls: type, names: Iterable[str], skipping: Container[str] = ()) -> Iterator[types.FunctionType]:
    """These methods, and the class's others that they use."""
    methods, pending = methods_of(cls), list(names)
    while pending:
        for function in methods.pop(pending.pop(0), ()):
            yield function
            pending += [read.name for read in reads_in(function) if read.is_own and read.name not in skipping]


def reads_from(cls: type, names: Iterable[str], skipping: Container[str] = ()) -> Iterator[AttributeRead]:
    """In these methods, and in the class's others that they use."""
    return (read for function in methods_from(cls, names, skipping) for read in reads_in(function))


def reads_in(function: types.FunctionType) -> tuple[AttributeRead, ...]:
    return _attributes_in(function.__code__, _LOADS)


def writes_in(function: types.FunctionType) -> Iterator[tuple[str, SourceLine]]:
    """The attributes of `self` that a method sets."""
    return ((each.name, each.line) for each in _attributes_in(function.__code__, ("STORE_ATTR",)) if each.is_own)


def code_within(code: types.CodeType) -> Iterator[types.CodeType]:
    """A function's, and that of the lambdas, comprehensions and functions in it."""
    yield code
    for each in code.co_consts:
        yield from code_within(each) if isinstance(each, types.CodeType) else ()


@functools.lru_cache(maxsize=1024)
def _attributes_in(outer: types.CodeType, instructions: tuple[str, ...]) -> tuple[AttributeRead, ...]:
    this = next(iter(outer.co_varnames), "")
    found = []
    for code in code_within(outer):
        steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname in instructions and step.positions:
                line = SourceLine(code, step.positions.lineno or code.co_firstlineno)
                then = after.argval if after.opname in (*_LOADS, "STORE_ATTR") else ""
                is_own = _loads(before, this) or before.opname == "SWAP"  # As in `self.count += 1`.
                found.append(AttributeRead(step.argval, is_own, line, then))
    return tuple(found)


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
        for part in syntax_of(function):
            _note(part, uses)
    return uses


def syntax_of(function: types.FunctionType) -> Iterable[ast.AST]:
    with suppress(OSError, SyntaxError):  # One that was typed at a prompt has no source.
        return ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
    return ()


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
