"""What a config would cost to build, worked out without building it."""

import math
from collections.abc import Iterator
from typing import Any

from regraft.graph.nests import leaves
from regraft.graph.structure import Graph


def calls_in(graph: Graph) -> int:
    return sum(
        len(node.calls) * (1 + calls_in(node.inner) if node.inner else max(1, calls_within(node.spec)))
        for node in graph.nodes.values()
    )


def calls_listed(config: Any) -> Iterator[int]:
    """The calls of each layer in a config that nothing has vetted yet, with a nested model counted once."""
    waiting = [config]
    while waiting:
        settings = waiting.pop().get("config")
        if isinstance(settings, dict):
            settings = settings.get("layers") or ([settings["layer"]] if "layer" in settings else None)
        for entry in settings if isinstance(settings, list) else ():
            calls = entry.get("inbound_nodes") if isinstance(entry, dict) else None
            yield len(calls) if isinstance(calls, list) and calls else 1
            waiting += [entry] if isinstance(entry, dict) else []


def calls_within(part: Any) -> int:
    """Wrappers hold layers and models too, and a Bidirectional makes its layer three times."""
    if not isinstance(part, dict):
        return sum(map(calls_within, part)) if isinstance(part, list) else 0
    calls, settings = part.get("inbound_nodes"), part.get("config")
    inside = calls_within(list(part.values())) * (3 if part.get("class_name") == "Bidirectional" else 1)
    is_layer = bool(calls) or (isinstance(settings, dict) and "name" in settings and "trainable" in settings)
    is_layer = is_layer or part.get("class_name") == "Bidirectional"
    return (len(calls) if isinstance(calls, list) and calls else 1) * (is_layer + inside)


_PYTHON_OBJECT = 2**14
"""The cost of an object in numbers, set so that about 8,000 are within the limit."""


def allocated_by(part: Any, shape: list[int]) -> int:
    """How many numbers a layer, or one that it wraps, makes while it is built, outside its variables."""
    if isinstance(part, list):
        return sum(allocated_by(each, shape) for each in part)
    if not isinstance(part, dict):
        return 0
    own, settings = 0, part.get("config")
    if isinstance(settings, dict):

        def count(*keys: str) -> int:
            return max((abs(settings[key]) for key in keys if isinstance(settings.get(key), int)), default=1)

        def along(axes: Any) -> int:
            return math.prod(shape[axis] for axis in leaves(axes, int) if -len(shape) <= axis < len(shape))

        match part.get("class_name"):
            case "Normalization":
                own = along(settings.get("axis", -1))
            case "Split" | "ArraySplit" | "Hsplit" | "Vsplit" | "Dsplit":
                own = _PYTHON_OBJECT * count("indices_or_sections")
            case "Unstack":
                own = _PYTHON_OBJECT * max(count("num"), along(settings.get("axis", 0)))
            case "StringLookup" | "IntegerLookup" | "TextVectorization":
                padded = count("max_tokens") if settings.get("pad_to_max_tokens") else 1
                own = max(padded, 16 * count("num_oov_indices"))
            case str(kind) if kind.endswith("IoU"):
                own = count("num_classes") ** 2
        if "num_thresholds" in settings:
            own = 16 * count("num_thresholds") * count("num_labels")
        if settings.get("stateful"):
            widths = [each for key in ("units", "filters") for each in _values_of(settings, key)]
            own = along(0) * sum(widths) * (math.prod(shape[2:]) if "filters" in settings else 1)
    return own + sum(allocated_by(each, shape) for each in part.values())


def _values_of(part: Any, key: str) -> list[int]:
    if isinstance(part, dict):
        return [part[key]] if isinstance(part.get(key), int) else _values_of(list(part.values()), key)
    return [value for each in part for value in _values_of(each, key)] if isinstance(part, list) else []
