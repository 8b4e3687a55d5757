"""From a graph to the config that Keras would write for its model."""

import json
from typing import Any

from regraft.graph.read import port_offset
from regraft.graph.shapes import CheckedGraph, Dialect
from regraft.graph.structure import Graph, Json, Node, Ref, map_refs


def config_text(checked: CheckedGraph) -> str:
    return json.dumps(_Writer(checked.config_format, checked).model(checked.graph))


def unchecked_config_text(graph: Graph, config_format: Dialect) -> str:
    """For a graph that does not work yet, and so has no shapes."""
    return json.dumps(_Writer(config_format, None).model(graph))


class _Writer:
    def __init__(self, config_format: Dialect, checked: CheckedGraph | None) -> None:
        self._config_format = config_format
        self._checked = checked

    def model(self, graph: Graph) -> Json:
        return self._sequential(graph) if graph.is_sequential else self._functional(graph)

    def _sequential(self, graph: Graph) -> Json:
        chain = [graph.nodes[graph.outputs.layer]]
        while not chain[-1].is_input:
            chain.append(graph.nodes[chain[-1].calls[0].refs[0].layer])
        shape = chain[-1].settings.get("batch_shape")
        config = {**graph.settings, "layers": [self._chained(node) for node in reversed(chain)]}
        if self._config_format.writes_build_input_shape:
            config["build_input_shape"] = shape
        return {**graph.header, "config": config | graph.arguments, "build_config": {"input_shape": shape}}

    def _chained(self, node: Node) -> Json:
        """Keras would lose the name of a layer that leaves it out of its config, and layers match by name."""
        return self._node(node) if "name" in node.settings else {**self._node(node), "name": node.name}

    def _functional(self, graph: Graph) -> Json:
        def tensor(ref: Ref) -> Json:
            spec = self._checked.spec_of(ref, graph) if self._checked else None
            known = {"shape": spec.shape, "dtype": spec.dtype} if spec else {}
            history = [ref.layer, ref.call, ref.output]
            return {"class_name": "__keras_tensor__", "config": {**known, "keras_history": history}}

        def ports(refs: Any) -> Any:
            return map_refs(refs, lambda ref: [ref.layer, ref.call + port_offset(graph.nodes[ref.layer]), ref.output])

        def entry(node: Node) -> Json:
            calls = [{"args": call.args, "kwargs": call.kwargs} for call in node.calls if call.refs]
            return {**self._node(node), "name": node.name, "inbound_nodes": map_refs(calls, tensor)}

        return {
            **(self._config_format.functional_header if graph.began_sequential else graph.header),
            "config": {
                "name": graph.settings["name"],
                "trainable": graph.settings["trainable"],
                "layers": [entry(node) for node in graph.nodes.values()],
                "input_layers": ports(graph.inputs),
                "output_layers": ports(graph.outputs),
                **({} if graph.began_sequential else graph.arguments),
            },
            "build_config": {"input_shape": None},
        }

    def _node(self, node: Node) -> Json:
        if node.inner:
            return {**self.model(node.inner), "compile_config": {}}
        build_config = self._checked.facts[node.identity].build_config if self._checked else None
        return node.spec if build_config is None else {**node.spec, "build_config": build_config}
