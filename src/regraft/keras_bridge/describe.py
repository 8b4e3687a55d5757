"""From live Keras objects to graph nodes."""

import inspect
import json
import types
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import keras

from regraft.errors import EditError, cause_of
from regraft.graph.nests import as_json, substitute
from regraft.graph.read import HEADER_KEYS, is_model, read_config
from regraft.graph.shapes import TensorSpec
from regraft.graph.structure import Call, Graph, Json, Node
from regraft.keras_bridge.parts import layers_within
from regraft.keras_bridge.privates import make_node_key
from regraft.keras_bridge.stock import find_stock, is_model_part, is_stock, public_name
from regraft.keras_bridge.symbols import mask_of, operation_of
from regraft.keras_bridge.variables import trainable_flags, variables_of

LiveVariables = dict[tuple[int, str], Any]
"""Variables by node identity and path within the layer."""


LiveLayers = dict[int, Any]
"""The user's layer objects, by node identity."""


def variables_in(layers: LiveLayers) -> LiveVariables:
    return {(identity, path): each for identity, layer in layers.items() for path, each in variables_of(layer).items()}


def serialize(thing: Any) -> Any:
    with warnings.catch_warnings():
        # The lambda itself travels with the node, so its bytecode is never loaded.
        warnings.filterwarnings("ignore", message="The object being serialized includes a `lambda`")
        if isinstance(thing, keras.Model):
            # Leaves out `compile_config`, which fails on a schedule that has no config.
            config = keras.saving.serialize_keras_object(thing.get_config())
            return as_json(_entry_around(type(thing), config))
        return as_json(keras.saving.serialize_keras_object(thing))


def _entry_around(cls: type, config: Json) -> Json:
    module, name = public_name(cls)
    is_public = is_stock(cls) and module != cls.__module__
    registered = None if is_public else keras.saving.get_registered_name(cls)
    return {"module": module, "class_name": name, "config": config, "registered_name": registered}


def spec_from(entry: Json) -> Json:
    return {key: entry[key] for key in (*HEADER_KEYS, "config")}


def describe_model(model: Any, sample: TensorSpec | None) -> tuple[Graph, LiveLayers]:
    """The model's graph and layers. A Sequential with no input yet gets one like `sample`."""
    if not isinstance(model, keras.Sequential | keras.Function) or not is_model(entry := _entry_of(model)):
        raise EditError(
            f'"{model.name}" is a subclassed model ({type(model).__name__}), so it has no graph of layers. '
            "Trace one, with the same weights: x = keras.Input(shape); Editor(keras.Model(x, model.call(x)))."
        )
    layers = entry["config"]["layers"]
    if sample and layers and layers[0]["class_name"] != "InputLayer":
        layers.insert(0, _input_entry(sample.shape, sample.dtype, model))
    live: LiveLayers = {}
    return _attach(read_config(entry), model, live), live


def describe_layer(layer: Any) -> tuple[Node, LiveVariables]:
    if isinstance(layer, keras.KerasTensor) and isinstance(operation_of(layer), keras.layers.InputLayer):
        layer = operation_of(layer)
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
    live: LiveLayers = {}
    return _attach_node(node, layer, live), variables_in(live)


def describe_settings(settings: Mapping[str, Any]) -> tuple[Json, dict[str, Any]]:
    """Settings as JSON, and the live objects that they name."""
    try:
        plain = _without_tuples(serialize(dict(settings)))
    except Exception as error:
        raise EditError(f"a setting cannot be written into a config. {cause_of(error)}") from error
    return plain, live_objects(settings.values())


def lambda_key(entry: Json) -> str:
    """The name under which a node keeps the live lambda that `entry` was written from."""
    config = entry["config"]
    return _key_of_dump(config.get("value") or [config.get(key) for key in ("code", "defaults", "closure")])


def _key_of_dump(dump: Any) -> str:
    return f"<lambda {json.dumps(_without_tuples(dump))}>"


def _without_tuples(nest: Any) -> Any:
    """Older Keras writes a tuple as an object."""
    return substitute(nest, _is_tuple, lambda part: _without_tuples(part["config"]["value"]))


def _is_tuple(part: Any) -> bool:
    return isinstance(part, dict) and part.get("class_name") == "__tuple__"


def _entry_of(layer: Any) -> Json:
    try:
        return _with_names(dict(serialize(layer)), layer)
    except Exception as error:
        raise EditError(
            f'"{layer.name}" cannot be written as a config. Give each custom layer a get_config(). {cause_of(error)}'
        ) from error


def _with_names(entry: Json, layer: Any) -> Json:
    """A custom `get_config` may leave out the name, and a Sequential's config then has it nowhere."""
    if isinstance(layer, keras.Model) and is_model(entry):
        entries = [each for each in entry["config"]["layers"] if each["class_name"] != "InputLayer"]
        parts = layer.layers if isinstance(layer, keras.Sequential) else layer.operations
        parts = [part for part in parts if not isinstance(part, keras.layers.InputLayer)]
        for each, part in zip(entries, parts, strict=True):
            _with_names(each, part)["name"] = part.name
    return entry


def _input_entry(shape: Any, dtype: str, model: Any) -> Json:
    dtype = model.layers[0].compute_dtype if dtype != "string" else dtype
    return {"class_name": "InputLayer", "config": {"batch_shape": list(shape), "dtype": dtype, "name": "input"}}


def _attach(graph: Graph, model: Any, layers: LiveLayers) -> Graph:
    """Adds what JSON cannot hold."""
    sequential = isinstance(model, keras.Sequential)
    live = {layer.name: layer for layer in (model.layers if sequential else model.operations)}
    nodes = {
        name: _attach_node(node, live[name], layers) if name in live else node for name, node in graph.nodes.items()
    }
    graph = replace(graph, nodes=nodes, model_class=None if is_stock(type(model)) else type(model))
    if sequential:
        return graph
    graph = replace(graph, nodes={name: _with_given_masks(node, live[name], model) for name, node in nodes.items()})
    # Configs do not tell a tuple from a list nor, in older Keras, one tensor from a list of one.
    inputs = keras.tree.pack_sequence_as(model.input, graph.input_refs)
    return replace(graph, inputs=inputs, outputs=keras.tree.pack_sequence_as(model.output, graph.output_refs))


def _with_given_masks(node: Node, layer: Any, model: Any) -> Node:
    """Older Keras writes the mask that a tensor carries into the call, where it would not follow an edit."""
    if not any(key.endswith("mask") for call in node.calls for key in call.kwargs):
        return node
    made = [each for at, each in enumerate(layer._inbound_nodes) if make_node_key(layer, at) in model._nodes]
    calls = []
    for call, live in zip(node.calls, made, strict=True):
        carried = {id(mask_of(tensor)) for tensor in live.arguments.keras_tensors} | {id(None)}
        masks = {key: keras.tree.flatten(value) for key, value in live.arguments.kwargs.items() if key.endswith("mask")}
        automatic = {key for key, tensors in masks.items() if carried.issuperset(map(id, tensors))}
        kwargs = {key: value for key, value in call.kwargs.items() if key not in automatic or not Call([value]).refs}
        calls.append(Call(call.args, kwargs))
    return replace(node, calls=tuple(calls))


def _attach_node(node: Node, layer: Any, layers: LiveLayers) -> Node:
    if node.inner:
        return replace(node, inner=_attach(node.inner, layer, layers))
    first = next((identity for identity, seen in layers.items() if seen is layer), node.identity)
    layers[node.identity] = layer
    parts = layers_within(layer) or [layer]
    attributes = (value for part in parts for value in vars(part).values())
    # Keras puts a wrapper of `build` on each layer, which would keep that layer and its weights alive.
    objects = live_objects([*parts, *(each for each in attributes if not _wraps_a_method(each))])
    written = node.settings.get("trainable", True)
    flags = {} if node.is_input else trainable_flags(layer)
    flags = flags if any(flag != written for flag in flags.values()) else {}
    return replace(_with_vocabulary(node, layer), objects=objects, flags=flags, shared_as=first)


def _wraps_a_method(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and isinstance(inspect.unwrap(value), types.MethodType)


def _with_vocabulary(node: Node, layer: Any) -> Node:
    """An adapted vocabulary is neither a weight nor in the config, so it is written there. So is one from a file."""
    if not hasattr(layer, "get_vocabulary") or not isinstance(node.settings.get("vocabulary", ()), str | None):
        return node
    if not layer.get_vocabulary(include_special_tokens=False):
        return node
    learned = {"vocabulary": layer.get_vocabulary()}
    if node.settings.get("output_mode") == "tf_idf":
        lookup = next(part for part in layers_within(layer) if hasattr(part, "idf_weights_const"))
        learned["idf_weights"] = lookup.idf_weights_const.numpy()[: len(learned["vocabulary"])]
    return node.with_settings(as_json(learned))


def live_objects(values: Any) -> dict[str, Any]:
    """The functions and classes among `values` that a config alone cannot name, by the names that it gives them."""
    objects: dict[str, Any] = {}
    for value in values:
        if isinstance(value, types.FunctionType):
            if value.__name__ == "<lambda>":
                with suppress(TypeError, ValueError):  # Then no config holds it either.
                    # Unlike `serialize`, a Lambda does not ask for the function's source, which there may not be.
                    objects[lambda_key(keras.layers.Lambda(value, name="key").get_config()["function"])] = value
            elif not _is_found_by_name(value):
                objects[keras.saving.get_registered_name(value)] = value
        elif not isinstance(value, type) and hasattr(type(value), "get_config") and not is_model_part(type(value)):
            objects[keras.saving.get_registered_name(type(value))] = type(value)
    return objects


def _is_found_by_name(function: Any) -> bool:
    """Older Keras writes no module for a function, so one from `keras.ops` would be lost."""
    if not is_model_part(function):
        return False
    entry = keras.saving.serialize_keras_object(function)
    return find_stock(entry["module"], entry["config"], function=True) is function
