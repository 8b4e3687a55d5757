"""How Keras 2 wrote which tensors a layer is called on."""

from dataclasses import dataclass
from typing import Any

from regraft.errors import FormatError
from regraft.graph.nests import leaves, substitute
from regraft.graph.structure import Call, Json, Ref, map_refs

_CONSTANT = "_CONSTANT_VALUE"


@dataclass
class Wiring:
    """The calls that lead to the outputs, by layer, and the layers that have none."""

    calls: dict[str, list[Call]]
    inputs: Any
    outputs: Any
    unused: list[str]


def wiring_of(config: Json, entries: dict[str, Json]) -> Wiring:
    calls = {name: [_call(node) for node in entry.get("inbound_nodes") or ()] for name, entry in entries.items()}
    inputs, outputs = _alone(_refs(config["input_layers"])), _alone(_refs(config["output_layers"]))
    # A nested model may count its own graph as call 0. Which do so has changed between releases, but only calls that
    # are used were written, so the lowest number in use tells.
    first: dict[str, int] = {}
    for ref in leaves([outputs, [list(call.refs) for each in calls.values() for call in each]], Ref):
        first[ref.layer] = min(ref.call, first.get(ref.layer, 1))
    used: dict[str, set[int]] = {}
    waiting = list(leaves(outputs, Ref))
    while waiting:
        ref = waiting.pop()
        if ref.layer not in entries:
            raise FormatError(f'its config uses a layer "{ref.layer}" that it does not have, so it is damaged.')
        if calls[ref.layer] and ref.call - first[ref.layer] >= len(calls[ref.layer]):
            raise FormatError(f'its config uses call {ref.call} of "{ref.layer}", which is not called that often.')
        if ref.call not in used.setdefault(ref.layer, set()):
            used[ref.layer].add(ref.call)
            waiting += calls[ref.layer][ref.call - first[ref.layer]].refs if calls[ref.layer] else ()
    numbers = {name: {old: new for new, old in enumerate(sorted(each))} for name, each in used.items()}

    def renumbered(ref: Ref) -> Ref:
        return Ref(ref.layer, numbers[ref.layer][ref.call], ref.output)

    if not all(ref.layer in used for ref in leaves(inputs, Ref)):
        inputs = _alone([ref for ref in leaves(inputs, Ref) if ref.layer in used])
    if not inputs:
        raise FormatError("no path leads from its inputs to its outputs, so its config is damaged.")
    kept = {
        name: [calls[name][old - first[name]].rewired(renumbered) for old in numbers[name] if calls[name]]
        for name in entries
        if name in used
    }
    return Wiring(kept, inputs, map_refs(outputs, renumbered), [name for name in entries if name not in used])


def _call(node: Any) -> Call:
    """Each tensor of the first argument repeats the other arguments."""
    kwargs: Json = {}

    def operand(part: list[Any]) -> Any:
        kwargs.update(_refs(part[3]) if len(part) > 3 and part[3] else {})
        return part[2] if part[0] == _CONSTANT else Ref(*part[:3])

    first = substitute(node, _is_operand, operand)
    return Call([_alone(first)], kwargs)


def _refs(nest: Any) -> Any:
    return substitute(nest, _is_operand, lambda part: Ref(*part[:3]))


def _alone(nest: Any) -> Any:
    return nest[0] if isinstance(nest, list) and len(nest) == 1 else nest


def _is_operand(part: Any) -> bool:
    if not (isinstance(part, list) and len(part) in (3, 4) and isinstance(part[0], str)):
        return False
    return part[0] == _CONSTANT or all(isinstance(number, int) and number >= 0 for number in part[1:3])
