"""Models of the user's own class that come from a config, and whether a config would bring a model back."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import keras

from regraft.errors import EditError
from regraft.graph.names import within
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import OUTERMOST, Graph, Node, Reference
from regraft.keras_bridge.attributes import cannot_be_made, differences, lacks
from regraft.keras_bridge.build import blank_model
from regraft.keras_bridge.check import blank_parts, check
from regraft.keras_bridge.context import custom_objects
from regraft.keras_bridge.describe import describe_own, nodes_of
from regraft.keras_bridge.hollow import Hollow, make_hollow
from regraft.keras_bridge.internals import sublayers
from regraft.keras_bridge.originals import blank_copy
from regraft.keras_bridge.randomness import own_generators
from regraft.keras_bridge.remaking import lacking_in_config
from regraft.keras_bridge.safety import admit
from regraft.keras_bridge.variables import variables_of


def with_own_attributes(checked: CheckedGraph) -> CheckedGraph:
    """Gives each model that has a class, and has never been an object, what the class's constructor sets."""
    for path, identity, graph in reversed(list(_models(checked.graph))):
        if graph.model_class and not graph.own:
            try:
                own = _constructed(checked, identity)[0]
            except Exception as error:
                raise EditError(f"{_label(graph)} {cannot_be_made(error)}") from error
            checked = check(_with_own(checked.graph, path, own), checked)
    return checked


def draw_own_variables(checked: CheckedGraph, own: Node, paths: Collection[str]) -> dict[str, Any]:
    """New values for weights of a model itself, as its constructor makes them."""
    identity = next(identity for _, identity, graph in _models(checked.graph) if graph.own is own)
    _, holder, made = _constructed(checked, identity)
    variables = {path: each for path, each in variables_of(holder).items() if path in paths}
    for variable in variables.values():
        made.fill(variable)
    return variables


def check_configs(checked: CheckedGraph, *, strict: bool, done: set[int] | None = None) -> None:
    """Refuses a model of which a config would leave something out. Layers whose ids are in `done` have passed.

    With `strict`, it is Keras that is to read the config, and not regraft.
    """
    resolve, done = blank_parts(checked.graph), set() if done is None else done
    for path, node in checked.graph.walk():
        if node.original and id(node.original) not in done:
            done.add(id(node.original))
            if node.original.uses:
                raise EditError(f'"{path}" ({node.class_name}) uses another layer, which its get_config() lacks.')
            if lack := lacking_in_config(node, resolve, strict=strict):
                raise EditError(f'"{path}" ({node.class_name}) {lack}')
    for _, identity, graph in _models(checked.graph):
        if strict and not graph.config_has_graph:
            raise EditError(f"{_label(graph)} {lacks(['layers'])} Let its __init__ take (*args, **kwargs).")
        if graph.own and (lack := _lacking_in_model(checked, identity, graph)):
            raise EditError(f"{_label(graph)} {lack}")


def _lacking_in_model(checked: CheckedGraph, identity: int, graph: Graph) -> str | None:
    def present(reference: Reference) -> Reference:
        node = checked.graph.by_identity.get(reference.identity)
        return reference._replace(identity=node.identity) if node else reference

    assert graph.own is not None and graph.own.original is not None
    try:
        remade = _constructed(checked, identity)[0] if graph.model_class else None
    except Exception as error:
        return cannot_be_made(error)
    live = blank_copy(graph.own.original, present)
    if remade and remade.original:
        lacking = list(map(str, differences(live, remade.original.layer)))
    else:
        lacking = [*live.attributes, *variables_of(live)]
    return lacks(list(dict.fromkeys(lacking))) if lacking else None


def _constructed(checked: CheckedGraph, identity: int) -> tuple[Node | None, Any, Hollow]:
    """The model's `own` as its class makes it, the object that stands for that, and its variables with no values."""
    layers = blank_model(checked)[1]
    graph = next(graph for _, each, graph in _models(checked.graph) if each == identity)
    cls: Any = graph.model_class
    config, objects = admit(graph.arguments, graph.own.objects if graph.own else None)

    def construct() -> Any:
        blank, name = layers[identity], graph.settings["name"]
        with custom_objects(objects):
            if not graph.config_has_graph:
                return cls.from_config(config)
            arguments = {key: keras.saving.deserialize_keras_object(each) for key, each in config.items()}
        if graph.began_sequential:
            return cls(layers=sublayers(blank) if graph.is_sequential else None, name=name, **arguments)
        return cls(inputs=blank.input, outputs=blank.output, name=name, **arguments)

    with own_generators(graph.settings["name"]):
        model, made, _ = make_hollow(construct)
    own, found = describe_own(model, identity, nodes_of(checked.graph, layers))
    return own, own and found[own.identity], made


def _models(graph: Graph) -> Iterator[tuple[str, int, Graph]]:
    """Each model with its path and identity, outer ones first."""
    yield "", OUTERMOST, graph
    yield from ((path, node.identity, node.inner) for path, node in graph.walk() if node.inner)


def _with_own(graph: Graph, path: str, own: Node | None) -> Graph:
    def change(holder: Graph, name: str) -> Graph:
        node = holder.nodes[name]
        assert node.inner is not None
        return holder.with_node(node.with_inner(replace(node.inner, own=own)))

    return within(graph, path, change) if path else replace(graph, own=own)


def _label(graph: Graph) -> str:
    return f'the model "{graph.settings["name"]}" ({graph.header["class_name"]})'
