"""Wiring layer objects into the model that a graph describes."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import keras

from regraft.graph.order import Source, call_order
from regraft.graph.shapes import CheckedGraph, TensorSpec
from regraft.graph.structure import Call, Graph, Node, Ref, map_refs
from regraft.keras_bridge import shells
from regraft.keras_bridge.instantiate import arguments, spec_of
from regraft.keras_bridge.parts import set_own_flag
from regraft.keras_bridge.replays import Replay
from regraft.keras_bridge.symbols import mask_of

Replays = Mapping[int, Replay | None]
"""By node identity."""


def assemble(checked: CheckedGraph, graph: Graph, layers: Mapping[int, Any], replays: Replays | None) -> Any:
    """With `replays`, calls are replayed and models filled in wherever that comes to the same."""
    quick = replays is not None
    named = {
        name: assemble(checked, node.inner, layers, replays) if node.inner else layers[node.identity]
        for name, node in graph.nodes.items()
    }
    name = graph.settings["name"]
    if graph.is_sequential:
        chain = [named[layer] for layer, _ in call_order(graph)]
        if quick and graph.model_class is None and all(isinstance(layer, keras.Layer) for layer in chain):
            model = shells.sequential(chain, _Calls(checked, graph, named, replays).last, name)
        else:
            model = (graph.model_class or keras.Sequential)(chain, name=name)
    else:
        tensor = _Calls(checked, graph, named, replays).tensor
        stock = graph.began_sequential or graph.model_class is None
        make: Any = graph.model_class if not stock else shells.functional if quick else keras.Model
        model = make(map_refs(graph.inputs, tensor), map_refs(graph.outputs, tensor), name=name)
    set_own_flag(model, graph.settings["trainable"])
    return model


class _Calls:
    """Makes each call of a graph. `last` is what the last one gave, in its own structure."""

    def __init__(self, checked: CheckedGraph, graph: Graph, named: Mapping[str, Any], replays: Replays | None) -> None:
        self._facts, self._graph, self._may_replay = checked.facts, graph, replays is not None
        self._tensors: dict[Source, list[Any]] = {}
        self._specs: dict[Source, tuple[TensorSpec | None, ...]] = {}  # None for a tensor with a mask.
        self.last: Any = None
        for source in call_order(graph):
            node, layer = graph.nodes[source[0]], named[source[0]]
            replay = replays.get(node.identity) if replays else None
            if replay is None or not self._replay(replay, source, node, layer):
                self._call(source, node.calls[source[1]], layer)

    def tensor(self, ref: Ref) -> Any:
        return self._tensors[ref.source][ref.output]

    def _spec(self, ref: Ref) -> TensorSpec | None:
        return self._specs[ref.source][ref.output]

    def _replay(self, replay: Replay, source: Source, node: Node, layer: Any) -> bool:
        facts, call = self._facts[node.identity], node.calls[source[1]]
        if tuple(map(self._spec, call.refs)) != facts.first_inputs:
            return False
        if source[1] and map_refs([call.args, call.kwargs], self._spec) != facts.first_call:
            return False
        if len(facts.first_outputs) > 1 and self._graph.is_sequential:
            return False
        if tensors := list(map(self.tensor, call.refs)):
            args = tensors if call.is_plain else map_refs(call.args, self.tensor)
            outputs = replay.call(layer, tuple(args), tensors)
        else:
            outputs = [layer._input_tensor]
        self._tensors[source], self._specs[source], self.last = outputs, facts.first_outputs, outputs[0]
        return True

    def _call(self, source: Source, call: Call, layer: Any) -> None:
        args, kwargs = arguments(call.args, call.kwargs, Ref, self.tensor)
        graph = self._graph
        with keras.name_scope(graph.settings["name"]) if graph.is_sequential else nullcontext():
            self.last = layer(*args, **kwargs) if call.refs else layer.output
        outputs = self._tensors[source] = keras.tree.flatten(self.last)
        if self._may_replay:
            self._specs[source] = tuple(
                spec_of(each) if isinstance(each, keras.KerasTensor) and mask_of(each) is None else None
                for each in outputs
            )
