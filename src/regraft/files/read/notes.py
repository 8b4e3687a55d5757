"""Telling the user what was changed or left behind in reading."""

import inspect
import warnings
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import keras

from regraft.errors import EditError, FormatError, cause_of, some

_why_uncompiled: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def tell(note: str) -> None:
    """Warns from the user's own line, so that Python shows the note again for another file."""
    package, frame, level = str(Path(__file__).parents[2]), inspect.currentframe(), 1
    while frame and (frame.f_code.co_filename.startswith(package) or frame.f_globals.get("__name__") == "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(note, stacklevel=level)


def tell_unknown_metrics(label: str, names: list[str]) -> None:
    if names:
        tell(f'In "{label}", the metrics {some(names)} are unknown and left out. Give them in custom_objects.')


def leave_uncompiled(model: Any, label: str, error: Exception) -> None:
    """The cause is kept, so that an editor asks for a loss and does not train it with an inferred one."""
    cause = str(error) if isinstance(error, EditError | FormatError) else cause_of(error)
    _why_uncompiled[model] = note = (
        f'"{label}" is opened without its training settings, so compile it again. They cannot be used: {cause}'
    )
    tell(note)


def why_uncompiled(model: Any) -> str:
    return _why_uncompiled.get(model, "") if isinstance(model, keras.Model) else ""
