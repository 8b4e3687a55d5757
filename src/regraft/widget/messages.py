"""What the page can ask for. `js/src/protocol.ts` has the same list.

Each request is `{"id": text, "type": one of these, ...its fields}`, and is answered with
`{"request": that id, "error": text or null}`.
"""

from types import NoneType
from typing import Any

from regraft.errors import EditError

REQUESTS: dict[str, dict[str, tuple[type, ...]]] = {
    "sync": {},
    "select": {"names": (list,)},
    "insert": {"class_name": (str,), "settings": (dict,), "after": (str,), "before": (str, NoneType)},
    "remove": {"names": (list,)},
    "update": {"name": (str,), "settings": (dict,)},
    "undo": {},
    "redo": {},
    "train": {"epochs": (int,)},
    "pause": {},
    "resume": {},
    "stop": {},
}


def parse(message: Any) -> tuple[str, dict[str, Any]]:
    """A request's type and fields. Refuses anything that is not exactly one of `REQUESTS`."""
    kind = message.get("type") if isinstance(message, dict) else None
    if not isinstance(kind, str) or kind not in REQUESTS:
        raise EditError("The page sent a message of no known type. Nothing has changed.")
    fields = {key: value for key, value in message.items() if key not in ("id", "type")}
    wanted = REQUESTS[kind]
    if fields.keys() != wanted.keys() or any(type(fields[key]) not in wanted[key] for key in wanted):
        raise EditError(f'The page sent a malformed "{kind}" message. Nothing has changed.')
    return kind, fields
