"""From live Keras objects to graph nodes."""

import types
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import keras
from keras.src.saving.serialization_lib import serialize_with_public_class
from keras.src.utils.python_utils import func_dump

from regraft.errors import EditError, cause_of
from regraft.graph.nests import as_json, substitute
from regraft.graph.read import HEADER_KEYS, is_model, read_config
from regraft.graph.shapes import TensorSpec
from regraft.graph.structure import Graph, Json, Node
from regraft.keras_bridge.variables import variables_of

LiveVariables = dict[tuple[int, str], Any]
"""Variables by node identity and path within the layer."""


@dataclass(frozen=True)
class Described:
    node: Node
    variables: LiveVariables = field(default_factory=dict)


def serialize(thing: Any) -> Any:
    with warnings.catch_warnings():
        # The lambda itself travels with the node, so its bytecode is never loaded.
        warnings.filterwarnings("ignore", message="The object being serialized includes a `lambda`")
        if isinstance(thing, keras.Model):
            # Leaves out `compile_config`, which fails on a schedule that has no config.
            config = keras.saving.serialize_keras_object(thing.get_config())
            return as_json(serialize_with_public_class(type(thing), config))
        return as_json(keras.saving.serialize_keras_object(thing))


def spec_from(entry: Json) -> Json:
    return {key: entry[key] for key in (*HEADER_KEYS, "config")}


def describe_model(model: Any, sample: TensorSpec | None) -> tuple[Graph, LiveVariables]:
    """The model's graph and variables. A Sequential with no input yet gets one like `sample`."""
    if not isinstance(model, keras.Sequential | keras.Function) or not is_model(entry := _entry_of(model)):
        raise EditError(
            f'"{model.name}" is a subclassed model ({type(model).__name__}), so it has no graph of layers. '
            "Trace one, with the same weights: x = keras.Input(shape); Editor(keras.Model(x, model.call(x)))."
        )
    layers = entry["config"]["layers"]
    if sample and layers and layers[0]["class_name"] != "InputLayer":
        layers.insert(0, _input_entry(sample.shape, sample.dtype, model))
    variables: LiveVariables = {}
    return _attach(read_config(entry), model, variables), variables


def describe_layer(layer: Any) -> Described:
    if isinstance(layer, keras.KerasTensor) and isinstance(layer._keras_history[0], keras.layers.InputLayer):
        layer = layer._keras_history[0]
    if not isinstance(layer, keras.Layer):
        given = f"the class {layer.__name__}" if isinstance(layer, type) else f"a {type(layer).__name__}"
        raise EditError(f"a layer is needed, such as keras.layers.Dense(32), but this is {given}.")
    entry = _entry_of(layer)
    if isinstance(layer, keras.Sequential) and layer.layers and not layer.built:
        # A stand-in: a nested model's input follows whatever feeds it.
        layers = entry["config"]["layers"]
        if layers[0]["class_name"] != "InputLayer":
            layers.insert(0, _input_entry((), layer.layers[0].compute_dtype, layer))
    node = Node(layer.name, {}, inner=read_config(entry)) if is_model(entry) else Node(layer.name, spec_from(entry))
    variables: LiveVariables = {}
    return Described(_attach_node(node, layer, variables), variables)


def describe_settings(settings: Mapping[str, Any]) -> tuple[Json, dict[str, Any]]:
    """Settings as JSON, and the live objects that they name."""
    try:
        plain = substitute(serialize(dict(settings)), _is_tuple, lambda part: part["config"]["value"])
    except Exception as error:
        raise EditError(f"a setting cannot be written into a config. {cause_of(error)}") from error
    return plain, _live_objects(settings.values())


def lambda_key(entry: Json) -> str:
    """The name under which a node keeps the live lambda that `entry` was written from."""
    config = entry["config"]
    value = config.get("value", [config.get("code")])
    return f"<lambda {value['config']['value'][0] if _is_tuple(value) else value[0]}>"


def _is_tuple(part: Any) -> bool:
    return isinstance(part, dict) and part.get("class_name") == "__tuple__"


def _entry_of(layer: Any) -> Json:
    try:
        return dict(serialize(layer))
    except Exception as error:
        raise EditError(
            f'"{layer.name}" cannot be written as a config. Give each custom layer a get_config(). {cause_of(error)}'
        ) from error


def _input_entry(shape: Any, dtype: str, model: Any) -> Json:
    dtype = model.layers[0].compute_dtype if dtype != "string" else dtype
    return {"class_name": "InputLayer", "config": {"batch_shape": list(shape), "dtype": dtype, "name": "input"}}


def _attach(graph: Graph, model: Any, variables: LiveVariables) -> Graph:
    """Adds what JSON cannot hold."""
    sequential = isinstance(model, keras.Sequential)
    live = {layer.name: layer for layer in (model.layers if sequential else model.operations)}
    nodes = {
        name: _attach_node(node, live[name], variables) if name in live else node for name, node in graph.nodes.items()
    }
    graph = replace(graph, nodes=nodes, model_class=None if _is_stock(type(model)) else type(model))
    if sequential:
        return graph
    # Configs do not tell a tuple from a list nor, in older Keras, one tensor from a list of one.
    inputs = keras.tree.pack_sequence_as(model.input, graph.input_refs)
    return replace(graph, inputs=inputs, outputs=keras.tree.pack_sequence_as(model.output, graph.output_refs))


def _attach_node(node: Node, layer: Any, variables: LiveVariables) -> Node:
    if node.inner:
        return replace(node, inner=_attach(node.inner, layer, variables))
    variables.update({(node.identity, path): variable for path, variable in variables_of(layer).items()})
    parts = layer._flatten_layers() if isinstance(layer, keras.Layer) else [layer]
    objects = _live_objects([*parts, *(value for part in parts for value in vars(part).values())])
    return replace(_with_vocabulary(node, layer), objects=objects)


def _with_vocabulary(node: Node, layer: Any) -> Node:
    """An adapted vocabulary is neither a weight nor in the config, so it is written into the config."""
    if not hasattr(layer, "get_vocabulary") or node.settings.get("vocabulary", ()) is not None:
        return node
    lookup = getattr(layer, "_lookup_layer", layer)
    if not layer.get_vocabulary(include_special_tokens=False):
        return node
    learned = {"vocabulary": layer.get_vocabulary()}
    if node.settings.get("output_mode") == "tf_idf":
        learned["idf_weights"] = lookup.idf_weights_const.numpy()[: len(learned["vocabulary"])]
    return node.with_settings(as_json(learned))


def _live_objects(values: Any) -> dict[str, Any]:
    """The user's own functions and classes among `values`, under the names that configs give them."""
    objects: dict[str, Any] = {}
    for value in values:
        if isinstance(value, types.FunctionType):
            if value.__name__ == "<lambda>":
                objects[f"<lambda {func_dump(value)[0]}>"] = value
            elif not _is_stock(value):
                objects[keras.saving.get_registered_name(value)] = value
        elif not isinstance(value, type) and hasattr(type(value), "get_config") and not _is_stock(type(value)):
            objects[keras.saving.get_registered_name(type(value))] = type(value)
    return objects


def _is_stock(thing: Any) -> bool:
    return str(thing.__module__).startswith("keras.src.")
