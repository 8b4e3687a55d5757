"""A graph in a workspace: its Keras config, with what a config cannot say beside it. Code is stored only by name."""

import json
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras

from regraft.errors import EditError, FormatError, cause_of
from regraft.files.limits import check_length
from regraft.files.workspace.stored_paths import to_stored
from regraft.files.workspace.workspace_members import damaged, json_field, typed
from regraft.graph.model_config import HEADER_KEYS, config_text, read_config
from regraft.graph.nests import leaves, substitute
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph, Json, Node, Ref, new_identity
from regraft.model.compilation import check_comes_back
from regraft.model.config_safety import safe_config
from regraft.model.copying import serialize
from regraft.state.journal import UserObject, recorded_value

_NESTS: dict[str, Any] = {"list": list, "tuple": tuple}


class FileIdentities:
    """Identities of layers and ports are of one process. A file counts its own from 0, the same in all its states."""

    def __init__(self) -> None:
        self._in_file: dict[int, int] = {}
        self._here: dict[int, int] = defaultdict(new_identity)

    def in_file(self, identity: int) -> int:
        return self._in_file.setdefault(identity, len(self._in_file))

    def here(self, number: Any) -> int:
        return self._here[typed(number, int, "id")]


def write_graph(checked: CheckedGraph, identities: FileIdentities) -> Json:
    return {"config": _without_bytecode(json.loads(config_text(checked))), "graph": _model(checked.graph, identities)}


def read_graph(state: Json, identities: FileIdentities, objects: Mapping[str, Any]) -> Graph:
    config, extras = json_field(state, "config", dict), json_field(state, "graph", dict)
    check_length(config)
    graph = _completed(_bare(config) if extras.get("bare") else read_config(config), extras, identities, objects)
    found = [node.identity for _, node in graph.walk()]
    if len(set(found)) != len(found):
        raise damaged('two layers have one "id"')
    return graph


def write_ends(ends: Any) -> Any:
    if isinstance(ends, Ref):
        return [ends.layer, ends.call, ends.output]
    if isinstance(ends, dict):
        return {"dict": {key: write_ends(each) for key, each in ends.items()}}
    return {"tuple" if isinstance(ends, tuple) else "list": list(map(write_ends, ends))}


def read_ends(written: Any) -> Any:
    if isinstance(written, list):
        layer, call, output = written
        return Ref(typed(layer, str, "layer"), typed(call, int, "call"), typed(output, int, "output"))
    ((kind, items),) = written.items()
    if kind == "dict":
        return {key: read_ends(each) for key, each in items.items()}
    return _NESTS[kind](map(read_ends, items))


def _without_bytecode(nest: Any) -> Any:
    """It would never be loaded, and what a lambda closes over may be the data."""

    def is_lambda(part: Any) -> bool:
        return isinstance(part, dict) and part.get("class_name") == "__lambda__"

    return substitute(nest, is_lambda, lambda _: {"class_name": "__lambda__", "config": {}})


def write_objects(nest: Any, what: str) -> Any:
    """Lists and dicts stay as they are. Code that has no config, such as a partial, is asked for by name."""

    def write(thing: Any) -> Any:
        check_comes_back(thing, what)
        if not isinstance(plain := recorded_value(thing, what), UserObject):
            return plain if isinstance(plain, int | float) else _without_bytecode(serialize(thing))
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


def _model(graph: Graph, identities: FileIdentities) -> Json:
    def layer(node: Node) -> Json:
        shared = None if node.shared_as is None else identities.in_file(node.shared_as)
        own = {"id": identities.in_file(node.identity), "object": shared, "trainable": to_stored(node, node.flags)}
        return own | {"ends_branch": node.ends_branch, "model": node.inner and _model(node.inner, identities)}

    return {
        "header": graph.header,
        "settings": graph.settings,
        "own_class": graph.model_class and keras.saving.get_registered_name(graph.model_class),
        "arguments": _without_bytecode(graph.arguments),
        "config_has_graph": graph.config_has_graph,
        "sequential": graph.began_sequential,
        "began_empty": graph.began_empty,
        "bare": graph.is_bare,
        "inputs": write_ends(graph.inputs),
        "outputs": write_ends(graph.outputs),
        "layers": {name: layer(node) for name, node in graph.nodes.items()},
    }


def _bare(config: Json) -> Graph:
    """Inputs alone make no model, so each is read as a Sequential of its own."""
    chains = [
        read_config({"class_name": "Sequential", "config": {"layers": [each]}}) for each in config["config"]["layers"]
    ]
    return Graph({}, {}, {name: node for chain in chains for name, node in chain.nodes.items()}, [], [])


def _completed(graph: Graph, extras: Json, identities: FileIdentities, objects: Mapping[str, Any]) -> Graph:
    def layer(node: Node, own: Json) -> Node:
        return replace(
            node,
            inner=node.inner and _completed(node.inner, json_field(own, "model", dict), identities, objects),
            identity=identities.here(own["id"]),
            shared_as=None if own["object"] is None else identities.here(own["object"]),
            flags={path: typed(flag, bool, "trainable") for path, flag in json_field(own, "trainable", dict).items()},
            ends_branch=json_field(own, "ends_branch", bool),
        )

    layers, settings = json_field(extras, "layers", dict), json_field(extras, "settings", dict)
    inputs, outputs = read_ends(extras["inputs"]), read_ends(extras["outputs"])
    ends = [list(leaves(each, Ref)) for each in (inputs, outputs)]
    agrees = graph.is_bare or ends == [graph.input_refs, graph.output_refs]
    if layers.keys() != graph.nodes.keys() or not agrees:
        raise damaged('"graph" and "config" disagree')
    model_class = _model_class(extras["own_class"], objects, graph) if extras["own_class"] else None
    json_field(settings, "name", str)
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
    )


def _model_class(name: str, objects: Mapping[str, Any], graph: Graph) -> type | None:
    short = name.rpartition(">")[2]
    found = objects.get(name) or objects.get(short) or keras.saving.get_registered_object(name)
    if not (isinstance(found, type) and issubclass(found, keras.Model)):
        raise FormatError(
            f'"{graph.settings["name"]}" is of your own class "{short}". Give it: custom_objects={{"{short}": …}}, '
            "or give keras.Model there to do without its methods."
        )
    return None if found is keras.Model else found
