"""How much a file may ask for, worked out before building. A small file can declare more than any machine holds."""

import json
import math
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

from regraft.errors import FormatError
from regraft.graph.nests import MAX_DEPTH, flaw_in, leaves
from regraft.graph.shapes import CheckedGraph, LayerFacts, TensorSpec
from regraft.graph.structure import Graph, Node
from regraft.host_memory import host_memory
from regraft.model.check import GraphChecker
from regraft.model.hub_classes import in_hub
from regraft.model.keras_context import Placement

_PYTHON_OBJECT = 2**14
"""The cost of an object in numbers, set so that about 8,000 are within the limit."""

MAX_JSON_BYTES = 64 * 2**20
MAX_CALLS = 10_000
MAX_PARTS = 100_000
"""Members of a zip, or groups and arrays of an HDF5 file."""
MAX_UNSTORED_BYTES = 4 * 2**30
"""The weights of an architecture that comes with none."""
MAX_EXPANSION = 100
"""Of compressed data."""
MAX_WIDENING = 8
"""Of stored weights: a quantised byte may become a float64."""
MAX_SCRATCH_BYTES = 512 * 2**20
"""What one layer or metric makes beside its weights, such as a recurrent state."""
ALLOWANCE = 64 * 2**20
"""Bytes that are granted beyond either ratio."""


def bytes_in_words(count: int) -> str:
    if count >= 2**70:
        return "more than 1024 EiB"
    power = max(0, count.bit_length() - 1) // 10
    return f"{count / 1024**power:.1f} {'KMGTPE'[power - 1]}iB" if power else f"{count} bytes"


def read_json(data: bytes | str) -> Any:
    """JSON in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    check_json_size(len(data))
    try:
        value = json.loads(data.lstrip("\ufeff") if isinstance(data, str) else data)
    except RecursionError:
        raise FormatError(f"its JSON is nested deeper than the limit of {MAX_DEPTH} levels.") from None
    except ValueError as error:
        raise FormatError(
            f"its JSON is truncated or damaged ({error}). Mend that place, or get the file again."
        ) from None
    check_values(value)
    return value


def check_json_size(size: int) -> None:
    if size > MAX_JSON_BYTES:
        raise FormatError(f"it has {bytes_in_words(size)} of JSON, and the limit is {bytes_in_words(MAX_JSON_BYTES)}.")


def check_values(nest: Any) -> None:
    if flaw := flaw_in(nest):
        raise FormatError(f"its JSON {flaw}.")


def check_expansion(declared: int, stored: int) -> None:
    if declared > ALLOWANCE + MAX_EXPANSION * stored:
        raise FormatError(
            f"its {bytes_in_words(stored)} would unpack to {bytes_in_words(declared)}, and the limit is "
            f"{MAX_EXPANSION} times a file's size. If you trust it, save it again without compression."
        )


def check_length(config: Any) -> None:
    """Comes before all other work on a config, and stops counting at the limit."""
    for count in accumulate(_calls_listed(config)):
        _check_calls(count)


def check_fits_in_memory(needed: int) -> None:
    if needed > (free := host_memory().free):
        raise FormatError(
            f"its weights need {bytes_in_words(needed)} of memory, and {bytes_in_words(free)} is free for this "
            "process. Close other models, or give it more."
        )


def check_within_limits(graph: Graph, stored_bytes: int | None) -> CheckedGraph:
    """`check` for a graph from a file. It refuses what would make the check itself costly.

    It also refuses weights that are far more than the `stored_bytes` that hold them or, with None, that are enormous.
    """
    _check_calls(_calls_in(graph))
    checked = _LimitedChecker(graph, stored_bytes).checked()
    sizes = {
        path: sum(variable.nbytes for variable in checked.variables_of(node).values())
        for path, node in checked.graph.walk()
    }
    if sizes:
        check_declared(sum(sizes.values()), stored_bytes, max(sizes, key=sizes.__getitem__))
    return checked


def check_reopens(checked: CheckedGraph) -> None:
    """Refuses a live graph that `check_within_limits` would refuse once it is in a file."""
    _check_calls(_calls_in(checked.graph))
    for _, node in checked.graph.walk():
        if not node.inner:
            _check_building(node, checked.facts[node.identity].first_call)


def check_declared(declared: int, stored_bytes: int | None, largest: str) -> None:
    _check_against_stored(declared, stored_bytes, largest)
    if Placement.of(None).device.startswith("cpu"):  # Any other device raises when it is full.
        check_fits_in_memory(declared)


def _check_against_stored(declared: int, stored_bytes: int | None, largest: str) -> None:
    if declared <= (MAX_UNSTORED_BYTES if stored_bytes is None else ALLOWANCE + MAX_WIDENING * stored_bytes):
        return
    claim = f'it declares {bytes_in_words(declared)} of weights, with the most in "{largest}"'
    if stored_bytes is None:
        raise FormatError(
            f"{claim}, and the limit for an architecture alone is {bytes_in_words(MAX_UNSTORED_BYTES)}. "
            "If it is really that large, give its weights file too."
        )
    raise FormatError(
        f"{claim}, but only {bytes_in_words(stored_bytes)} are stored. That is past the limit of {MAX_WIDENING} "
        "times as much: the file is damaged, or the weights belong to another model."
    )


def check_cost(config: Any, shape: Iterable[int] = ()) -> None:
    """For what has no graph to check: compile settings, a model without inputs, or a layer to be built for `shape`."""
    _check_calls(_calls_within(config))
    _check_allocation("its config", config, list(shape))


def _check_calls(count: int) -> None:
    if count > MAX_CALLS:
        raise FormatError(f"with nested ones counted at each use, it calls more layers than the limit of {MAX_CALLS}.")


def _check_building(node: Node, call: Any) -> None:
    shapes = [[size or 1 for size in spec.shape] for spec in leaves(call, TensorSpec)]
    _check_allocation(node.label, node.spec, shapes[0] if shapes else [])


def _check_allocation(label: str, config: Any, shape: list[int]) -> None:
    if 4 * _allocated_by(config, shape) > MAX_SCRATCH_BYTES:
        raise FormatError(
            f"{label} would fill more than the limit of {bytes_in_words(MAX_SCRATCH_BYTES)} on being built."
        )


class _LimitedChecker(GraphChecker):
    """Stops at the first layer that passes a limit."""

    def __init__(self, graph: Graph, stored_bytes: int | None) -> None:
        super().__init__(graph, None)
        self._paths, self._stored_bytes = graph.paths, stored_bytes
        self._declared, self._largest = 0, (0, "")

    def _examine(self, node: Node, call: Any) -> tuple[Node, LayerFacts]:
        _check_building(node, call)
        node, facts = super()._examine(node, call)
        size = sum(variable.nbytes for variable in facts.variables.values())
        self._declared, self._largest = self._declared + size, max(self._largest, (size, self._paths[node.identity]))
        _check_against_stored(self._declared, self._stored_bytes, self._largest[1])
        return node, facts


def _calls_in(graph: Graph) -> int:
    return sum(
        len(node.calls) * (1 + _calls_in(node.inner) if node.inner else max(1, _calls_within(node.spec)))
        for node in graph.nodes.values()
    )


def _calls_listed(config: Any) -> Iterator[int]:
    """The calls of each layer in a config that nothing has checked yet, with a nested model counted once."""
    waiting = [config]
    while waiting:
        settings = waiting.pop().get("config")
        if isinstance(settings, dict):
            settings = settings.get("layers") or ([settings["layer"]] if "layer" in settings else None)
        for entry in settings if isinstance(settings, list) else ():
            calls = entry.get("inbound_nodes") if isinstance(entry, dict) else None
            yield len(calls) if isinstance(calls, list) and calls else 1
            waiting += [entry] if isinstance(entry, dict) else []


def _calls_within(part: Any) -> int:
    """Wrappers hold layers and models too, and a Bidirectional makes its layer three times."""
    if not isinstance(part, dict):
        return sum(map(_calls_within, part)) if isinstance(part, list) else 0
    calls, settings = part.get("inbound_nodes"), part.get("config")
    inside = _calls_within(list(part.values())) * (3 if part.get("class_name") == "Bidirectional" else 1)
    is_layer = bool(calls) or (isinstance(settings, dict) and "name" in settings and "trainable" in settings)
    is_layer = is_layer or part.get("class_name") == "Bidirectional"
    return (len(calls) if isinstance(calls, list) and calls else 1) * (is_layer + inside)


def _allocated_by(part: Any, shape: list[int]) -> int:
    """How many numbers a layer, or one that it wraps, makes while it is built, outside its variables."""
    if isinstance(part, list):
        return sum(_allocated_by(each, shape) for each in part)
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
        if in_hub(part.get("module")):  # Its constructors make as many layers as these say.
            depths = [each for key, each in settings.items() if key.endswith(("layers", "blocks", "depth", "depths"))]
            own = _PYTHON_OBJECT * sum(map(abs, leaves(depths, int)))
        if "num_thresholds" in settings:
            own = 16 * count("num_thresholds") * count("num_labels")
        if settings.get("stateful"):
            widths = [each for key in ("units", "filters") for each in _values_of(settings, key)]
            own = along(0) * sum(widths) * (math.prod(shape[2:]) if "filters" in settings else 1)
    return own + sum(_allocated_by(each, shape) for each in part.values())


def _values_of(part: Any, key: str) -> list[int]:
    if isinstance(part, dict):
        return [part[key]] if isinstance(part.get(key), int) else _values_of(list(part.values()), key)
    return [value for each in part for value in _values_of(each, key)] if isinstance(part, list) else []
