"""How much a file may ask for. A small file can declare far more than any machine holds."""

import json
from itertools import accumulate
from typing import Any

from regraft.errors import FormatError
from regraft.files.costs import allocated_by, calls_in, calls_listed, calls_within
from regraft.graph.nests import MAX_DEPTH, flaw_in, leaves
from regraft.graph.shapes import CheckedGraph, LayerFacts, TensorSpec
from regraft.graph.structure import Graph, Node
from regraft.keras_bridge.check import Checker
from regraft.keras_bridge.placement import Placement
from regraft.memory import host_memory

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


def in_words(count: int) -> str:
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
        raise FormatError(f"it has {in_words(size)} of JSON, and the limit is {in_words(MAX_JSON_BYTES)}.")


def check_values(nest: Any) -> None:
    if flaw := flaw_in(nest):
        raise FormatError(f"its JSON {flaw}.")


def check_expansion(declared: int, stored: int) -> None:
    if declared > ALLOWANCE + MAX_EXPANSION * stored:
        raise FormatError(
            f"its {in_words(stored)} would unpack to {in_words(declared)}, and the limit is {MAX_EXPANSION} times "
            "a file's size. If you trust it, save it again without compression."
        )


def check_length(config: Any) -> None:
    """Comes before all other work on a config, and stops counting at the limit."""
    for count in accumulate(calls_listed(config)):
        _check_calls(count)


def check_fits_in_memory(needed: int) -> None:
    if needed > (free := host_memory().free):
        raise FormatError(
            f"its weights need {in_words(needed)} of memory, and {in_words(free)} is free for this process. "
            "Close other models, or give it more."
        )


def check_within_limits(graph: Graph, stored_bytes: int | None) -> CheckedGraph:
    """`check` and `check_sizes`, for a graph from a file. It also refuses what would make the check itself costly."""
    _check_calls(calls_in(graph))
    checked = _WaryChecker(graph, stored_bytes).checked()
    check_sizes(checked, stored_bytes)
    return checked


def check_reopens(checked: CheckedGraph) -> None:
    """Refuses a live graph that `check_within_limits` would refuse once it is in a file."""
    _check_calls(calls_in(checked.graph))
    for _, node in checked.graph.walk():
        if not node.inner:
            _check_building(node, checked.facts[node.identity].first_call)


def check_sizes(checked: CheckedGraph, stored_bytes: int | None) -> None:
    """Refuses weights that are far more than the `stored_bytes` that hold them or, with None, that are enormous."""
    sizes = {
        path: sum(variable.nbytes for variable in checked.variables_of(node).values())
        for path, node in checked.graph.walk()
    }
    if sizes:
        check_declared(sum(sizes.values()), stored_bytes, max(sizes, key=sizes.__getitem__))


def check_declared(declared: int, stored_bytes: int | None, largest: str) -> None:
    _check_against_stored(declared, stored_bytes, largest)
    if Placement.of(None).device.startswith("cpu"):  # Any other device raises when it is full.
        check_fits_in_memory(declared)


def _check_against_stored(declared: int, stored_bytes: int | None, largest: str) -> None:
    if declared <= (MAX_UNSTORED_BYTES if stored_bytes is None else ALLOWANCE + MAX_WIDENING * stored_bytes):
        return
    claim = f'it declares {in_words(declared)} of weights, with the most in "{largest}"'
    if stored_bytes is None:
        raise FormatError(
            f"{claim}, and the limit for an architecture alone is {in_words(MAX_UNSTORED_BYTES)}. "
            "If it is really that large, give its weights file too."
        )
    raise FormatError(
        f"{claim}, but only {in_words(stored_bytes)} are stored. That is past the limit of {MAX_WIDENING} times as "
        "much: the file is damaged, or the weights belong to another model."
    )


def check_cost(config: Any) -> None:
    """For what has no graph to check: compile settings, or a model without inputs."""
    _check_calls(calls_within(config))
    _check_filling("its config", config, [])


def _check_calls(count: int) -> None:
    if count > MAX_CALLS:
        raise FormatError(f"with nested ones counted at each use, it calls more layers than the limit of {MAX_CALLS}.")


def _check_building(node: Node, call: Any) -> None:
    shapes = [[size or 1 for size in spec.shape] for spec in leaves(call, TensorSpec)]
    _check_filling(node.label, node.spec, shapes[0] if shapes else [])


def _check_filling(label: str, config: Any, shape: list[int]) -> None:
    if 4 * allocated_by(config, shape) > MAX_SCRATCH_BYTES:
        raise FormatError(f"{label} would fill more than the limit of {in_words(MAX_SCRATCH_BYTES)} on being built.")


class _WaryChecker(Checker):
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
