"""The names in a workspace, and taking values from its JSON, which anyone may have written."""

import math
from typing import Any, TypeVar

from regraft.errors import FormatError

T = TypeVar("T")

VERSION = 1
INDEX = "workspace.json"


def state_member(number: int) -> str:
    """State 0 is the editor's own, and the others are its checkpoints."""
    return f"states/{number}.json"


def damaged(what: str) -> FormatError:
    return FormatError(f"the workspace is damaged: {what}. Save it again, or go back to an earlier copy.")


def typed(value: Any, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        raise damaged(f'"{what}" is missing, or is not of type {kind.__name__}')
    return value


def field(holder: Any, key: str, kind: type[T]) -> T:
    return typed(holder.get(key), kind, key)


def count(holder: Any, key: str, least: int = 0) -> int:
    value = field(holder, key, int)
    if not least <= value < 2**128:
        raise damaged(f'"{key}" is out of range')
    return value


def optional_count(holder: Any, key: str) -> int | None:
    return None if holder.get(key) is None else count(holder, key)


def number_for_json(value: float) -> float | str:
    """JSON has no NaN or infinity, and `float` reads them back from text."""
    return value if math.isfinite(value) else str(value)


def finite(value: Any) -> float:
    if not math.isfinite(value):
        raise damaged(f"{value} is out of range")
    return float(value)
