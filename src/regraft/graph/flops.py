"""Floating-point operations of a forward pass on one row, for each layer and in all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import NamedTuple

from regraft.errors import some
from regraft.graph.flop_rules import flops_by_rule, flops_by_weights
from regraft.graph.nests import leaves
from regraft.graph.shapes import CheckedGraph, InnerCall, Shape, TensorSpec, sized_like, sizes_agree
from regraft.graph.structure import Call, Graph, Node, Ref, is_keras_class, map_refs
from regraft.graph.wiring import CallKey, call_order

_OPEN_LENGTH, _OPEN_SIDE = 128, 224
_LONGEST = ("max_sequence_length", "sequence_length")

DataShapes = Sequence[Shape]
"""That of the data for each of a model's inputs, in the order of `input_refs`. It gives the sizes that are open."""


class _Counted(NamedTuple):
    """One call of a layer, on all of its rows."""

    flops: int | None
    outputs: tuple[Shape, ...]
    is_whole: bool = True


@dataclass
class _FlopCount:
    """What one pass through a graph finds.

    Attributes:
        assumed: The shape of a row that was counted, for each input that has an open size.
        incomplete: The identities of the layers that are counted only in part, or not at all.
    """

    by_layer: dict[int, int | None] = field(default_factory=dict)
    total: int = 0
    assumed: list[Shape] = field(default_factory=list)
    incomplete: dict[int, None] = field(default_factory=dict)


def flops_of(checked: CheckedGraph, data: DataShapes = ()) -> Mapping[int, int | None]:
    """By node identity, summed over a layer's calls. None for a layer of which nothing can be counted."""
    return _count(checked, data).by_layer


def total_flops(checked: CheckedGraph, data: DataShapes = ()) -> int:
    return _count(checked, data).total


def flops_remark(checked: CheckedGraph, data: DataShapes = ()) -> str:
    """Words to follow a total: which sizes it is for, and what it may lack. Mostly there are none."""
    count = _count(checked, data)
    shapes = " and ".join(map(str, dict.fromkeys(count.assumed)))
    paths = [checked.graph.paths[identity] for identity in count.incomplete]
    remarks = [f"for a row of shape {shapes}"] * bool(shapes) + [f"not counting all of {some(paths, 3)}"] * bool(paths)
    return ", ".join(remarks)


def has_open_sizes(checked: CheckedGraph) -> bool:
    return any(None in checked.spec_of(ref).shape[1:] for ref in checked.graph.input_refs)


def input_shapes(checked: CheckedGraph, data: DataShapes = ()) -> list[Shape]:
    """Those that are counted: with one row unless there must be more, and with a size for each that is open."""
    refs = checked.graph.input_refs
    return [
        _closed(checked.spec_of(ref).shape, each, checked.graph) for ref, each in zip_longest(refs, data[: len(refs)])
    ]


def _count(checked: CheckedGraph, data: DataShapes) -> _FlopCount:
    graph = checked.graph
    known = dict(zip((ref.layer for ref in graph.input_refs), data, strict=False))
    declared = {name: checked.spec_of(Ref(name)).shape for name, node in graph.nodes.items() if node.is_input}
    given = {name: _closed(shape, known.get(name), graph) for name, shape in declared.items()}
    count: _FlopCount | None = checked.flop_counts.get(key := tuple(given.values()))
    if count is None:
        count = _FlopCount(assumed=[given[name][1:] for name, shape in declared.items() if None in shape[1:]])
        rows = next((shape[0] for shape in given.values() if shape), None) or 1
        count.total = _visit(checked, graph, given, rows, count)[0]
        checked.flop_counts[key] = count
    return count


def _closed(shape: Shape, data: Shape | None, graph: Graph) -> Shape:
    if None not in shape[1:]:
        return tuple(size or 1 for size in shape)
    data = (*data, 1)[: len(shape)] if data else None  # Keras adds or drops a last axis of 1.
    if data is None or not sizes_agree(shape[1:], data[1:]):
        data = shape
    usual = _OPEN_SIDE
    if shape[1:].count(None) == 1 and None in data[1:]:
        limits = (node.settings.get(key) for _, node in graph.walk() for key in _LONGEST)
        usual = min([_OPEN_LENGTH, *(limit for limit in limits if isinstance(limit, int) and limit > 0)])
    return shape[0] or 1, *(size or other or usual for size, other in zip(shape[1:], data[1:], strict=True))


def _visit(
    checked: CheckedGraph, graph: Graph, given: Mapping[str, Shape], rows: int, count: _FlopCount
) -> tuple[int, dict[CallKey, tuple[Shape, ...]]]:
    """Adds one pass through a model to `count`. Returns its sum, and the outputs of each call."""
    found: dict[CallKey, tuple[Shape, ...]] = {}
    total, by_layer = 0, count.by_layer
    for key in call_order(graph):
        node = graph.nodes[key[0]]
        call = node.calls[key[1]]
        shapes = tuple([found[ref.source][ref.output] for ref in call.refs])
        flops: int | None
        if node.is_input:
            flops, found[key] = 0, (given[node.name],)
        elif inner := node.inner:
            fed = (found[ref.source][ref.output] for ref in leaves(call.args[:1] or call.kwargs.get("inputs"), Ref))
            ranks = (len(checked.spec_of(ref, inner).shape) for ref in inner.input_refs)
            feeds = {
                ref.layer: (*shape, 1)[:rank] for ref, shape, rank in zip(inner.input_refs, fed, ranks, strict=True)
            }
            flops, inside = _visit(checked, inner, feeds, rows, count)
            outputs = tuple(inside[ref.source][ref.output] for ref in inner.output_refs)
            found[key] = inside[inner.outputs.source] if inner.is_sequential else outputs
        else:
            known = checked.facts[node.identity].flop_counts
            case = shapes, len(node.calls) > 1 and repr(call)
            if (counted := known.get(case)) is None:
                counted = known[case] = _of_call(checked, graph, node, key[1], shapes)
            flops, found[key] = counted.flops and counted.flops // rows, counted.outputs
            if not counted.is_whole:
                count.incomplete[node.identity] = None
        earlier = by_layer.get(node.identity)
        by_layer[node.identity] = flops if earlier is None else earlier + (flops or 0)
        total += flops or 0
    return total, found


def _of_call(checked: CheckedGraph, graph: Graph, node: Node, index: int, shapes: tuple[Shape, ...]) -> _Counted:
    call, facts = node.calls[index], checked.facts[node.identity]
    shape_of = dict(zip(call.refs, shapes, strict=True))
    declared = [spec.shape for spec in checked.tensors[node.identity][index]]
    outputs = tuple(sized_like(shape, (*shapes, ())[0]) for shape in declared)
    weights = {path: spec.shape for path, spec in (facts.unquantized or facts.variables).items() if spec.is_weight}
    class_name = node.class_name if is_keras_class(node.spec) else ""
    own = InnerCall(class_name, node.spec["config"], [shape_of[ref] for ref in _operands(call)], outputs[0], weights)
    needs_sizes = node.is_operation or any(None in shape[1:] for shape in declared)
    if not needs_sizes and (flops := flops_by_rule(own)) is not None:
        return _Counted(flops, outputs)

    def spec_of(ref: Ref) -> TensorSpec:
        return replace(checked.spec_of(ref, graph), shape=shape_of[ref])

    trace = checked.trace(checked.graph, node, map_refs([call.args, call.kwargs], spec_of))
    if trace and len(trace.outputs) == len(outputs):
        outputs = tuple(sized_like(shape, guess) for shape, guess in zip(trace.outputs, outputs, strict=True))
    if (flops := flops_by_rule(own._replace(output=outputs[0]))) is not None:
        return _Counted(flops, outputs)
    calls = trace.calls if trace else (own,)
    counts = [flops_by_rule(each) for each in calls]
    total = sum(flops_by_weights(each) if flops is None else flops for each, flops in zip(calls, counts, strict=True))
    is_whole = trace is not None and trace.has_operations and None not in counts
    return _Counted(total if total or is_whole else None, outputs, is_whole)


def _operands(call: Call) -> Sequence[Ref]:
    named = [call.kwargs.get(key) for key in ("query", "value", "key")]
    return list(leaves([call.args, named], Ref)) or call.refs
