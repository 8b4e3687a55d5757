"""Masks that go as far as they went in Keras 2.

Some releases of Keras 3 drop a mask at a recurrent layer or a TimeDistributed, and its merges keep a step that any
input keeps, where those of Keras 2 wanted all. So past those, a layer is handed its mask as an argument.
"""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import keras

from regraft.errors import some
from regraft.files.read.settings import operation_entry
from regraft.graph.names import free_name
from regraft.graph.nests import leaves
from regraft.graph.order import call_order
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Call, Graph, Node, Ref
from regraft.keras_bridge.hollow import make_hollow
from regraft.keras_bridge.instantiate import instantiate
from regraft.keras_bridge.masks import makes_mask

_USERS = (keras.layers.RNN, keras.layers.Bidirectional, keras.layers.GlobalAveragePooling1D, keras.layers.Attention)


@dataclass(frozen=True)
class _Mask:
    """`sources` are the calls that made it, and `carried` says whether Keras 3 brings it along by itself."""

    sources: frozenset[tuple[str, int]]
    carried: bool


def with_old_masks(checked: CheckedGraph, notes: list[str]) -> Graph:
    """The same graph if nothing needs a mask handed to it."""
    if not any(makes_mask(node) for _, node in checked.graph.walk()):
        return checked.graph
    return _Masking(checked.graph, notes).rewired()


class _Masking:
    def __init__(self, graph: Graph, notes: list[str]) -> None:
        self._graph = graph
        self._notes = notes
        self._nodes = dict(graph.nodes)
        self._masks: dict[Ref, _Mask] = {}
        self._tensors: dict[frozenset[tuple[str, int]], Ref] = {}

    def rewired(self) -> Graph:
        unsure: list[str] = []
        for name, index in call_order(self._graph):
            node = self._nodes[name]
            given = [self._masks[ref] for ref in node.calls[index].refs if ref in self._masks]
            if node.inner or (node.class_name == "TimeDistributed" and makes_mask(node)):
                inside = [each for _, each in node.inner.walk()] if node.inner else [node]
                unsure += [name] if given or any(map(makes_mask, inside)) else []
                if node.inner and not index and (inner := _Masking(node.inner, []).rewired()) is not node.inner:
                    self._nodes[name] = replace(node, inner=inner)
            elif makes_mask(node):
                self._masks[Ref(name, index)] = _Mask(frozenset({(name, index)}), True)
            elif given:
                self._pass(node, index)
        if unsure:
            self._notes.append(
                f"a mask goes into or out of {some(unsure)}, and Keras 3 may not carry it as far as Keras 2 did. "
                "Check predictions on padded input."
            )
        if ends := [
            ref.layer for ref in self._graph.output_refs if ref in self._masks and not self._masks[ref].carried
        ]:
            self._notes.append(
                f"this Keras does not bring the mask to {some(ends)}, so padding counts in the loss. "
                "Train with a sample_weight of 0 for it."
            )
        same = all(node is self._graph.nodes.get(name) for name, node in self._nodes.items())
        return self._graph if same else replace(self._graph, nodes=self._nodes)

    def _pass(self, node: Node, index: int) -> None:
        layer, call = make_hollow(lambda: instantiate(node))[0], node.calls[index]
        if not isinstance(layer, keras.Layer):
            return
        first = list(leaves(call.args[0], Ref))
        if handed := self._arguments(layer, first, call):
            calls = [*node.calls[:index], Call(call.args, {**call.kwargs, **handed}), *node.calls[index + 1 :]]
            self._nodes[node.name] = replace(node, calls=tuple(calls))
        operands = first[:1] if isinstance(layer, keras.layers.Attention) else first
        masks = [self._masks[ref] for ref in operands if ref in self._masks]
        recurrent = isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional)
        if recurrent:
            passes = layer.return_sequences
        else:
            passes = isinstance(layer, keras.layers.TimeDistributed) or layer.supports_masking
        if masks and passes and not isinstance(layer, keras.layers.GlobalAveragePooling1D | keras.layers.Dot):
            carried = layer.supports_masking and masks[0].carried and masks == [masks[0]] * len(operands)
            mask = _Mask(frozenset().union(*(each.sources for each in masks)), carried)
            for output in range(2 if recurrent and getattr(layer, "merge_mode", "") is None else 1):
                self._masks[Ref(node.name, index, output)] = mask

    def _arguments(self, layer: Any, first: list[Ref], call: Call) -> dict[str, Any]:
        def is_lost(ref: Any) -> bool:
            return isinstance(ref, Ref) and ref in self._masks and not self._masks[ref].carried

        def tensor(ref: Ref) -> Ref | None:
            return self._tensor(self._masks[ref].sources) if ref in self._masks else None

        if isinstance(layer, keras.layers.MultiHeadAttention):
            operands = {"query": first[0], "value": call.kwargs.get("value"), "key": call.kwargs.get("key")}
            return {f"{key}_mask": tensor(ref) for key, ref in operands.items() if ref and is_lost(ref)}
        is_own = not type(layer).__module__.startswith("keras.") and "mask" in inspect.signature(layer.call).parameters
        if (isinstance(layer, _USERS) or is_own) and call.kwargs.get("mask") is None and any(map(is_lost, first)):
            return {"mask": [tensor(ref) for ref in first] if isinstance(call.args[0], list) else tensor(first[0])}
        return {}

    def _tensor(self, sources: frozenset[tuple[str, int]]) -> Ref:
        if sources not in self._tensors:
            source, *rest = sorted(sources)
            node = self._nodes[source[0]]
            if rest:
                parts = [self._tensor(frozenset([source])), self._tensor(frozenset(rest))]
                mask = self._operation("masks", "LogicalAnd", parts)
            else:
                operands = [node.calls[source[1]].refs[0], node.settings.get("mask_value", 0)]
                mask = self._operation(f"{node.name}_mask", "NotEqual", operands)
                if node.class_name == "Masking":
                    mask = self._operation(f"{node.name}_steps", "Any", [mask], axis=-1)
            self._tensors[sources] = mask
        return self._tensors[sources]

    def _operation(self, stem: str, kind: str, operands: list[Any], **settings: Any) -> Ref:
        name = free_name(stem, self._nodes)
        self._nodes[name] = Node(name, operation_entry(kind, **settings) or {}, (Call(operands),))
        return Ref(name)
