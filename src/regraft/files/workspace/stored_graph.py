"""A graph in a workspace: its Keras config, with what a config cannot say beside it. Code is stored only by name."""

import json
import warnings
from dataclasses import replace
from typing import Any

import keras

from regraft.errors import EditError, FormatError, cause_of
from regraft.files.limits import check_length
from regraft.files.workspace.stored_code import with_code_by_name
from regraft.files.workspace.stored_layers import LayerReader, LayerWriter
from regraft.files.workspace.stored_paths import to_stored
from regraft.files.workspace.workspace_members import damaged, json_field, typed
from regraft.graph.model_config import HEADER_KEYS, config_text, read_config
from regraft.graph.nests import leaves, substitute
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph, Json, Node, Ref
from regraft.model.compilation import check_comes_back
from regraft.model.config_safety import find_class, safe_config
from regraft.model.copying import serialize
from regraft.model.internals import make_functional
from regraft.state.journal import UserObject, recorded_value

_NESTS: dict[str, Any] = {"list": list, "tuple": tuple}
_SUBCLASSED = ("", "traced", "block", "parts")


def write_graph(checked: CheckedGraph, layers: LayerWriter) -> Json:
    objects = {key: each for _, node in checked.graph.walk() for key, each in node.objects.items()}
    config = with_code_by_name(json.loads(config_text(checked)), objects)
    return {"config": config, "graph": _model(checked.graph, checked.graph, layers)}


def read_graph(state: Json, layers: LayerReader) -> Graph:
    """The user's custom objects are in scope."""
    config, extras = json_field(state, "config", dict), json_field(state, "graph", dict)
    check_length(config)
    graph = _completed(_bare(config) if extras.get("bare") else read_config(config), extras, layers)
    found = [node.identity for _, node in graph.walk()]
    if len(set(found)) != len(found):
        raise damaged('two layers have one "id"')
    return graph


def write_ends(ends: Any) -> Any:
    """None stands for those of a model with parts, which takes its data as it comes."""
    if ends is None:
        return None
    if isinstance(ends, Ref):
        return [ends.layer, ends.call, ends.output]
    if isinstance(ends, dict):
        return {"dict": {key: write_ends(each) for key, each in ends.items()}}
    return {"tuple" if isinstance(ends, tuple) else "list": list(map(write_ends, ends))}


def read_ends(written: Any) -> Any:
    if written is None:
        return None
    if isinstance(written, list):
        layer, call, output = written
        return Ref(typed(layer, str, "layer"), typed(call, int, "call"), typed(output, int, "output"))
    ((kind, items),) = written.items()
    if kind == "dict":
        return {key: read_ends(each) for key, each in items.items()}
    return _NESTS[kind](map(read_ends, items))


def write_objects(nest: Any, what: str) -> Any:
    """Lists and dicts stay as they are. Code that has no config, such as a partial, is asked for by name."""

    def write(thing: Any) -> Any:
        check_comes_back(thing, what)
        if not isinstance(plain := recorded_value(thing, what), UserObject):
            return plain if isinstance(plain, int | float) else with_code_by_name(serialize(thing), {})
        name = getattr(thing, "__name__", type(thing).__name__)
        warnings.warn(
            f'The {what} "{name}" is code with no config, so the workspace holds only its name. '
            f'Load it with custom_objects={{"{name}": the object itself}}.',
            stacklevel=2,
        )
        return {"class_name": "__given__", "name": name}

    return substitute(nest, lambda part: not isinstance(part, list | tuple | dict), write)


def read_objects(nest: Any, what: str) -> Any:
    """The user's custom objects are in scope."""

    def is_object(part: Any) -> bool:
        return isinstance(part, dict) and isinstance(part.get("class_name"), str)

    def read(entry: Any, key: str) -> Any:
        if entry["class_name"] == "__given__":
            thing = keras.saving.get_registered_object(entry["name"])
            if thing is None or isinstance(thing, type):
                raise EditError(
                    f'the {what} had no config. Give the object itself: custom_objects={{"{entry["name"]}": …}}.'
                )
            return thing
        safe, objects = safe_config({key: entry}, None)
        try:
            return keras.saving.deserialize_keras_object(safe[key], custom_objects=objects)
        except Exception as error:
            raise EditError(f"the {what} cannot be made from its config. {cause_of(error)}") from error

    def walk(part: Any, key: str) -> Any:
        if is_object(part):
            return read(part, key)
        if isinstance(part, dict):
            return {name: walk(each, f"{key}.{name}") for name, each in part.items()}
        if isinstance(part, list):
            return [walk(each, f"{key}.{index}" if len(part) > 1 else key) for index, each in enumerate(part)]
        return part

    return walk(nest, what)


def _model(graph: Graph, whole: Graph, layers: LayerWriter) -> Json:
    def layer(node: Node) -> Json:
        identities = layers.identities
        shared = None if node.shared_as is None else identities.in_file(node.shared_as)
        return {
            "id": identities.in_file(node.identity),
            "object": shared,
            "trainable": to_stored(node, node.flags),
            "ends_branch": node.ends_branch,
            "unfollowed": node.unfollowed,
            "layer": layers.layer(node, whole),
            "model": node.inner and _model(node.inner, whole, layers),
        }

    return {
        "header": graph.header,
        "settings": graph.settings,
        "own_class": graph.model_class and keras.saving.get_registered_name(graph.model_class),
        "arguments": with_code_by_name(graph.arguments, {}),
        "subclassed": graph.subclassed,
        "takes_training": graph.takes_training,
        "config_has_graph": graph.config_has_graph,
        "sequential": graph.began_sequential,
        "began_empty": graph.began_empty,
        "bare": graph.is_bare,
        "inputs": write_ends(graph.inputs),
        "outputs": write_ends(graph.outputs),
        "layers": {name: layer(node) for name, node in graph.nodes.items()},
        "own": layers.own(graph, whole),
    }


def _bare(config: Json) -> Graph:
    """Inputs alone make no model, so each is read as a Sequential of its own."""
    chains = [
        read_config({"class_name": "Sequential", "config": {"layers": [each]}}) for each in config["config"]["layers"]
    ]
    return Graph({}, {}, {name: node for chain in chains for name, node in chain.nodes.items()}, [], [])


def _completed(graph: Graph, extras: Json, reader: LayerReader) -> Graph:
    def layer(node: Node, own: Json) -> Node:
        identities = reader.identities
        node = replace(
            node,
            inner=node.inner and _completed(node.inner, json_field(own, "model", dict), reader),
            identity=identities.here(own["id"]),
            shared_as=None if own["object"] is None else identities.here(own["object"]),
            flags={path: typed(flag, bool, "trainable") for path, flag in json_field(own, "trainable", dict).items()},
            ends_branch=json_field(own, "ends_branch", bool),
            unfollowed=typed(own.get("unfollowed", ""), str, "unfollowed"),
        )
        return reader.layer(node, own["layer"]) if own.get("layer") else node

    layers, settings = json_field(extras, "layers", dict), json_field(extras, "settings", dict)
    inputs, outputs = read_ends(extras["inputs"]), read_ends(extras["outputs"])
    ends = [list(leaves(each, Ref)) for each in (inputs, outputs)]
    agrees = graph.is_bare or ends == [graph.input_refs, graph.output_refs]
    if layers.keys() != graph.nodes.keys() or not agrees:
        raise damaged('"graph" and "config" disagree')
    if (subclassed := extras.get("subclassed", "")) not in _SUBCLASSED:
        raise damaged('"subclassed" is unknown')
    name = json_field(settings, "name", str)
    model_class = _model_class(extras, name) if extras["own_class"] else None
    json_field(settings, "trainable", bool)
    return Graph(
        header={key: extras["header"][key] for key in HEADER_KEYS},
        settings=settings,
        nodes={name: layer(graph.nodes[name], own) for name, own in layers.items()},
        inputs=inputs,
        outputs=outputs,
        began_sequential=json_field(extras, "sequential", bool),
        model_class=model_class,
        arguments=typed(extras.get("arguments", {}), dict, "arguments") if model_class else {},
        config_has_graph=typed(extras.get("config_has_graph", True), bool, "config_has_graph") or not model_class,
        began_empty=json_field(extras, "began_empty", bool),
        subclassed=subclassed if model_class or subclassed == "block" else "",
        takes_training=typed(extras.get("takes_training", True), bool, "takes_training"),
    )


def _model_class(extras: Json, name: str) -> type | None:
    """None if the user does without it."""
    registered = json_field(extras, "own_class", str)
    short, has_parts = registered.rpartition(">")[2], extras.get("subclassed") == "parts"
    found = find_class({"module": extras["header"]["module"], "class_name": short, "registered_name": registered})
    if not (isinstance(found, type) and issubclass(found, keras.Model)) or (has_parts and found is keras.Model):
        instead = "." if has_parts else ", or give keras.Model there to do without its methods."
        raise FormatError(f'"{name}" is of your own class "{short}". Give it: custom_objects={{"{short}": …}}{instead}')
    if found is not keras.Model and not extras.get("subclassed"):
        make_functional(found)
    return None if found is keras.Model else found
