"""Building a model around variables that exist, and making the variables that do not."""

from collections.abc import Collection, Mapping
from typing import Any

import keras

from regraft.errors import EditError, cause_of
from regraft.graph.order import call_order
from regraft.graph.shapes import CheckedGraph, LayerFacts
from regraft.graph.structure import Graph, Node, Ref, map_refs
from regraft.keras_bridge.check import build_alone
from regraft.keras_bridge.describe import LiveLayers, LiveVariables
from regraft.keras_bridge.hollow import hollow
from regraft.keras_bridge.instantiate import arguments, instantiate, settle
from regraft.keras_bridge.stamps import stamp
from regraft.keras_bridge.variables import adopt, variables_of


def draw_variables(node: Node, facts: LayerFacts, paths: Collection[str]) -> dict[str, Any]:
    """New variables for some of a layer's paths, from the layer's own initializers."""
    layer, _, made, _ = build_alone(node, facts.first_call)
    variables = {path: variable for path, variable in variables_of(layer).items() if path in paths}
    for path, variable in variables.items():
        try:
            made.fill(variable)
        except Exception as error:
            shape = tuple(variable.shape)
            raise EditError(f'{node.label} cannot make its "{path}" of shape {shape}. {cause_of(error)}') from error
    return variables


def build_layer(checked: CheckedGraph, node: Node, variables: Mapping[str, Any], path: str) -> Any:
    """One layer, in no model, that holds the given variables."""
    facts = checked.facts[node.identity]
    if facts.template is not None:
        return stamp(facts.template, variables, path)
    if node.is_operation:
        return instantiate(node)
    layer, _, made, _ = build_alone(node, facts.first_call)
    adopt(layer, variables, path)
    made.fill_rest()
    return layer


def build_model(checked: CheckedGraph, variables: LiveVariables) -> tuple[Any, LiveLayers]:
    """A model of new layer objects that hold the given variables, and those layers.

    Layer objects are never reused: one that is in two models keeps the older one alive, and breaks feature extractors.
    """
    layers, adopting, early = {}, [], []
    for path, node in checked.graph.walk():
        if node.inner:
            continue
        facts = checked.facts[node.identity]
        own = {name: variables[node.identity, name] for name in facts.variables}
        if facts.template is not None:
            layers[node.identity] = stamp(facts.template, own, path)
            continue
        adopting.append((node, own, path))
        if facts.builds_alone:
            layer, _, its_own, _ = build_alone(node, facts.first_call)
            layers[node.identity] = layer
            early.append(its_own)
            layer._inbound_nodes.clear()
    with hollow() as made:
        layers |= {node.identity: instantiate(node) for node, _, _ in adopting if node.identity not in layers}
        model = _assemble(checked.graph, layers)
    for node, own, path in adopting:
        settle(layers[node.identity], node)
        adopt(layers[node.identity], own, path)
    for each in (*early, made):
        each.fill_rest()  # Such as a metric that a layer keeps.
    return model, layers


def _assemble(graph: Graph, layers: dict[int, Any]) -> Any:
    order = call_order(graph)
    named = {
        name: _assemble(node.inner, layers) if node.inner else layers[node.identity]
        for name, node in graph.nodes.items()
    }
    if graph.is_sequential:
        model = (graph.model_class or keras.Sequential)([named[name] for name, _ in order], name=graph.settings["name"])
    else:
        outputs: dict[tuple[str, int], list[Any]] = {}

        def tensor(ref: Ref) -> Any:
            return outputs[ref.source][ref.output]

        for source in order:
            call, layer = graph.call_at(source), named[source[0]]
            args, kwargs = arguments(call.args, call.kwargs, Ref, tensor)
            outputs[source] = keras.tree.flatten(layer(*args, **kwargs) if call.refs else layer.output)
        model_class = keras.Model if graph.began_sequential or graph.model_class is None else graph.model_class
        model = model_class(
            map_refs(graph.inputs, tensor), map_refs(graph.outputs, tensor), name=graph.settings["name"]
        )
    model._trainable = graph.settings["trainable"]  # The setter would overwrite each layer's own flag.
    return model
