"""What the page can ask for. `js/src/kernel/protocol.ts` has the same list.

Each request is `{"id": text, "type": one of these, ...its fields}`, and is answered with
`{"request": that id, "error": text or null, "result": any}`. What is seen of the user's rows goes to the page unasked,
as `{"sights": {topic: sight}}`.
"""

from types import NoneType
from typing import Any

from regraft.errors import EditError

Fields = dict[str, tuple[type, ...]]
_NAME, _NAMES, _NAME_OR_NONE = (str,), (list,), (str, NoneType)
_NEW_LAYER: Fields = {"class_name": (str,), "settings": (dict,)}

GESTURES: dict[str, Fields] = {
    "insert": {**_NEW_LAYER, "after": _NAME, "before": _NAME_OR_NONE},
    "place": {**_NEW_LAYER, "source": _NAME_OR_NONE},
    "replace": {**_NEW_LAYER, "name": _NAME},
    "update": {"name": _NAME, "settings": (dict,)},
    "rename": {"name": _NAME, "to": (str,)},
    "remove": {"names": _NAMES},
    "duplicate": {"names": _NAMES},
    "freeze": {"names": _NAMES},
    "unfreeze": {"names": _NAMES},
    "reset": {"names": _NAMES},
    "wire": {"source": _NAME, "target": _NAME, "how": (str,)},
    "unwire": {"source": _NAME, "target": _NAME_OR_NONE},
    "output": {"name": _NAME, "instead": _NAME_OR_NONE},
}

REQUESTS: dict[str, Fields] = {
    **GESTURES,
    "preview": {"gesture": (dict,)},
    "apply": {},
    "discard": {},
    "undo": {},
    "redo": {},
    "travel": {"to": (int,)},
    "select": {"names": _NAMES},
    "train": {"epochs": (int,)},
    "step": {"epochs": (int,)},
    "pause": {},
    "resume": {},
    "stop": {},
    "set": {"name": (str,), "value": (bool, int, float, str)},
    "loss": {"class_name": (str,), "output": (int,)},
    "sync": {"awaited": (list,)},
    "watch": {"view": (str,), "watch": (dict, NoneType)},
    "fields": {"family": (str,), "class_name": (str,)},
    "inherited": {"class_name": (str,), "name": _NAME},
    "fitting": {"sources": _NAMES},
    "script": {},
    "checkpoint": {"name": _NAME_OR_NONE},
    "rewind": {"name": _NAME},
    "forget": {"name": _NAME},
    "overlay": {"name": _NAME, "shown": (bool,)},
    "compare": {"name": _NAME_OR_NONE},
    "control": {"epochs": (int,)},
    "stop_control": {},
    "remove_control": {},
    "formats": {},
    "export": {"format": (str,), "name": _NAME, "replace": (bool,)},
}

WATCH: Fields = {"mode": (str,), "paths": _NAMES, "inside": _NAME_OR_NONE, "row": (int,), "outcome": (int, NoneType)}


def parse(message: Any, known: dict[str, Fields] = REQUESTS) -> tuple[str, dict[str, Any]]:
    """A request's type and fields. Refuses anything that is not exactly one of those known."""
    kind = message.get("type") if isinstance(message, dict) else None
    if not isinstance(kind, str) or kind not in known:
        raise EditError("The page sent a message of no known type. Nothing has changed.")
    return kind, exactly(known[kind], {key: value for key, value in message.items() if key not in ("id", "type")}, kind)


def exactly(wanted: Fields, fields: dict[str, Any], kind: str) -> dict[str, Any]:
    """Lists hold text."""
    if (
        fields.keys() != wanted.keys()
        or any(type(fields[key]) not in wanted[key] for key in wanted)
        or any(type(item) is not str for value in fields.values() if isinstance(value, list) for item in value)
    ):
        raise EditError(f'The page sent a malformed "{kind}" message. Nothing has changed.')
    return fields
