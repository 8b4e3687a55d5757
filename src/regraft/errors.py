"""The errors that regraft raises, and their wording."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class EditError(ValueError):
    """An edit, a model or data that cannot work. Nothing has changed when it is raised.

    The message names the layer in double quotes, the cause, and what to do.
    """

    __module__ = "regraft"

    def __init__(self, *args: object, layer: str = "", cause: str = "") -> None:
        super().__init__(*args)
        self.layer = layer  # The path of the layer to blame, if there is one.
        self.cause = cause or str(self)  # The message without its "Cannot …:".
        self.input_width: int | None = None  # Of the input that the layer was to take.


class FormatError(ValueError):
    """A file that cannot be read, or a model that cannot be written in the form that was asked for.

    The message names the file in double quotes, the cause, and what to do.
    """

    __module__ = "regraft"

    _names_file = False  # Whether `refusing_file` has put the file before the cause.


def quoted(names: Iterable[object]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def some(names: Sequence[str], limit: int = 8) -> str:
    shown = names[:limit]
    return quoted(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")


def some_layers(paths: Sequence[str]) -> str:
    """Many are counted, and only the first named."""
    return quoted(paths) if len(paths) <= 6 else f"{counted(len(paths), 'layer')} ({some(paths, 3)})"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to `name`."""
    names = list(known)
    if close := difflib.get_close_matches(str(name), names, n=3, cutoff=0.5):
        return f"Did you mean {quoted(close)}?"
    return f"There are {quoted(names[:8])}{', …' if len(names) > 8 else '.'}"


def cause_of(error: BaseException) -> str:
    """What went wrong, without the config dumps, stack frames and terminal colours that Keras wraps around it."""
    if isinstance(error, OSError) and str(error) in ("could not get source code", "source code not available"):
        return "Keras cannot write a lambda that has no source, as at a Python prompt. Define the function with def."
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    text = re.split(r"(?:Exception|Error) encountered:\s|Exception encountered when calling \S+|Stack trace:", text)[-1]
    if "Graph execution error" in text:
        text = re.split(r'File "[^\n]*", line \d+, in [^\n]*\n', text)[-1].partition("[[{{node")[0]
    text = re.split(r"Arguments received by|Inputs received|Full object config", text)[0]
    text = " ".join(text.split())
    if len(text) > 600:
        text = f"{text[:200]} … {text[-400:]}"
    if isinstance(error, KeyError) or not text:
        text = f"{type(error).__name__} {text}".strip()
    return text if text.endswith((".", "?")) else f"{text}."


@contextmanager
def refusing(action: str) -> Iterator[None]:
    """Opens the message of any `EditError` raised inside with "Cannot <action>"."""
    try:
        yield
    except EditError as error:
        raise EditError(f"Cannot {action}: {error}", layer=error.layer, cause=error.cause) from error.__cause__


@contextmanager
def refusing_file(verb: str, path: object) -> Iterator[None]:
    """Makes what is refused inside a `FormatError` that opens with 'Cannot <verb> "<path>"'. It may be nested."""
    try:
        yield
    except (EditError, FormatError) as error:
        if isinstance(error, FormatError) and error._names_file:
            raise
        refusal = FormatError(f'Cannot {verb} "{path}": {error}')
        refusal._names_file = True
        raise refusal from error.__cause__
