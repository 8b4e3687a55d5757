"""What new arguments for the constructor of a nested subclassed model come to, in the graph of its `call`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import keras

from regraft.errors import EditError, cause_of, suggest
from regraft.graph.shapes import TensorSpec
from regraft.graph.structure import Call, Graph, Node, Ref, map_refs, with_updates
from regraft.graph.wiring import call_order
from regraft.model.config_safety import safe_config
from regraft.model.constructor_arguments import own_parameters
from regraft.model.describe import describe_layer
from regraft.model.internals import own_name_counts
from regraft.model.keras_context import own_generators
from regraft.model.traced_models import users_class


def with_arguments(model: Node, settings: Mapping[str, Any]) -> Graph:
    """The class makes a model with the old arguments and one with the new, and each layer changes as theirs differ."""
    graph = model.inner
    assert graph is not None and graph.model_class is not None
    parameters = own_parameters(users_class(graph.model_class))
    if unknown := next((key for key in settings if key not in parameters), None):
        raise EditError(f'{model.label} has no setting "{unknown}". {suggest(unknown, parameters)}')
    arguments = {key: value for key, value in graph.arguments.items() if key in parameters}
    then, now = _traced(model, graph, arguments), _traced(model, graph, {**arguments, **settings})
    if not list(_wiring(graph)) == list(_wiring(then)) == list(_wiring(now)):
        raise EditError(
            f"the constructor of {model.label} would make other layers than its graph has. "
            f'Edit the layers inside it, as "{model.name}/<layer>".'
        )
    return replace(_changed(graph, then, now), arguments={**graph.arguments, **settings})


def _traced(model: Node, graph: Graph, arguments: Mapping[str, Any]) -> Graph:
    def spec(ref: Ref) -> TensorSpec:
        settings = graph.nodes[ref.layer].settings
        return TensorSpec(tuple(settings["batch_shape"]), settings["dtype"])

    config, objects = safe_config(dict(arguments), graph.own.objects if graph.own else None)
    assert graph.model_class is not None
    with own_generators(), own_name_counts():
        try:
            given = {key: keras.saving.deserialize_keras_object(each, objects) for key, each in config.items()}
            made = users_class(graph.model_class)(**given)
        except Exception as error:
            raise EditError(f"{model.label} cannot be made with these settings. {cause_of(error)}") from error
        node = describe_layer(made, Call([map_refs(graph.inputs, spec)]))[0]
    if node.inner is None:
        raise EditError(f"with these settings, {model.label} has no graph. {node.unfollowed}")
    return node.inner


def _in_order(graph: Graph) -> list[Node]:
    return [graph.nodes[name] for name, index in call_order(graph) if not index]


def _wiring(graph: Graph) -> Iterator[object]:
    """Whatever the names are."""
    places = {node.name: at for at, node in enumerate(_in_order(graph))}
    for node in _in_order(graph):
        feeds = [[(places[ref.layer], ref.call, ref.output) for ref in call.refs] for call in node.calls]
        yield node.class_name, feeds, node.inner and list(_wiring(node.inner))


def _changed(graph: Graph, then: Graph, now: Graph) -> Graph:
    names = {new.name: node.name for new, node in zip(_in_order(now), _in_order(graph), strict=True)}
    for node, old, new in zip(*map(_in_order, (graph, then, now)), strict=True):
        if old.rewired(lambda _: Ref("")).calls != new.rewired(lambda _: Ref("")).calls:  # A constant differs.
            node = replace(node, calls=new.rewired(lambda ref: replace(ref, layer=names[ref.layer])).calls)
        if node.inner and old.inner and new.inner:
            node = node.with_inner(replace(_changed(node.inner, old.inner, new.inner), arguments=new.inner.arguments))
        elif not node.is_input:
            before = old.settings | {"name": new.settings.get("name")}
            settings = {key: each for key, each in new.settings.items() if each != before.get(key)}
            if settings:
                assigned = {**node.assigned, **dict.fromkeys(settings)}
                node = replace(with_updates(node, settings), assigned=assigned, objects={**node.objects, **new.objects})
        graph = graph.with_node(node)
    return graph
