"""From a graph to the config that Keras would write for its model."""

from regraft.graph.read import port_offset
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph, Json, Node, Ref, map_refs

_FUNCTIONAL = {"module": "keras.src.models.functional", "class_name": "Functional", "registered_name": "Functional"}


def write_config(graph: Graph, checked: CheckedGraph | None) -> Json:
    """The config, which shares parts with the graph. With nothing `checked`, shapes are left out."""
    if graph.is_sequential:
        chain = [graph.nodes[graph.outputs.layer]]
        while not chain[-1].is_input:
            chain.append(graph.nodes[chain[-1].calls[0].refs[0].layer])
        return {
            **graph.header,
            "config": {**graph.settings, "layers": [_write_node(node, checked) for node in reversed(chain)]},
            "build_config": {"input_shape": chain[-1].settings.get("batch_shape")},
        }

    def tensor(ref: Ref) -> Json:
        spec = checked.spec_of(ref, graph) if checked else None
        known = {"shape": spec.shape, "dtype": spec.dtype} if spec else {}
        return {
            "class_name": "__keras_tensor__",
            "config": {**known, "keras_history": [ref.layer, ref.call, ref.output]},
        }

    def port(ref: Ref) -> list[object]:
        return [ref.layer, ref.call + port_offset(graph.nodes[ref.layer]), ref.output]

    def entry(node: Node) -> Json:
        calls = [{"args": call.args, "kwargs": call.kwargs} for call in node.calls if call.refs]
        return {**_write_node(node, checked), "name": node.name, "inbound_nodes": map_refs(calls, tensor)}

    return {
        **(_FUNCTIONAL if graph.began_sequential else graph.header),
        "config": {
            "name": graph.settings["name"],
            "trainable": graph.settings["trainable"],
            "layers": [entry(node) for node in graph.nodes.values()],
            "input_layers": map_refs(graph.inputs, port),
            "output_layers": map_refs(graph.outputs, port),
        },
        "build_config": {"input_shape": None},
    }


def _write_node(node: Node, checked: CheckedGraph | None) -> Json:
    if node.inner:
        return {**write_config(node.inner, checked), "compile_config": {}}
    build_config = checked.facts[node.identity].build_config if checked else None
    return node.spec if build_config is None else {**node.spec, "build_config": build_config}
