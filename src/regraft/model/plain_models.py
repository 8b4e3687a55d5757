"""The form in which stock Keras loads a model from a `.keras` file.

A model whose class cannot make it again becomes a plain Functional one, and a layer that is in two models one node.
"""

import functools
import warnings
from collections.abc import Container, Hashable, Mapping
from dataclasses import replace
from typing import Any

import keras

from regraft.errors import EditError, FormatError, refusing_file, some
from regraft.graph.flat_graph import Wire, flatten
from regraft.graph.layer_paths import free_name
from regraft.graph.nests import substitute
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import OUTERMOST, Call, Graph, Node, Ref, map_refs
from regraft.graph.wiring import pruned
from regraft.model.build import build_model, check_configs, check_layer_configs
from regraft.model.check import check
from regraft.model.class_configs import NoClassConfig
from regraft.model.class_source import methods_of
from regraft.model.compilation import attached, compile_arguments, detached
from regraft.model.copying import header_of
from regraft.model.describe import LiveLayers, LiveVariables, describe_model, variables_in
from regraft.model.hub_classes import PREPROCESSOR, in_hub
from regraft.model.internals import state_of
from regraft.model.jit_compile import keep_auto
from regraft.model.optimizers import build_optimizer, optimizer_like
from regraft.model.parts import STEPS
from regraft.model.variables import settings_kept


def for_keras_file(checked: CheckedGraph, variables: LiveVariables) -> CheckedGraph:
    """Raises `EditError` if a config would leave something out. It is `checked` itself if nothing needs to change."""
    while unfit := _without_class_config(checked, variables):
        checked = check(_plain(checked, unfit), checked)
    if checked.graph.has_parts:  # Its `get_config` says whether they come back.
        check_layer_configs(checked)
        return checked
    if checked.graph.config_has_graph and shared_layers(checked, variables):
        checked = check(_plain(checked, _by_constructor(checked).keys()), checked)
    made = _by_constructor(checked)  # Their layers come from their constructors, and need no configs.
    done = {id(node.original) for graph in made.values() for _, node in graph.walk()}
    check_configs(replace(checked, graph=_plain(checked, made)), done=done)
    if checked.graph.config_has_graph and shared_layers(checked, variables):
        checked = check(_without_nested_models(checked, variables), checked)
    return checked


def warn_of_what_is_left_out(saved: Graph, graph: Graph) -> None:
    own = graph.own and graph.own.original
    if graph.attributes.get(PREPROCESSOR) is not None and not saved.model_class:
        warnings.warn(
            f"No {graph.header['class_name']} has these layers, so the file holds a plain model, which takes what "
            "the preprocessor gives. Keep that with editor.model.preprocessor.save_to_preset(folder).",
            stacklevel=2,
        )
    if graph.subclassed == "traced" and own and (unused := [each.name for each in own.layer.weights]):
        warnings.warn(
            f"The file holds a plain model, without the weights that call does not use: {some(unused)}. "
            "editor.save and save_weights keep them.",
            stacklevel=2,
        )


def trains_alike(saved: Graph, graph: Graph) -> bool:
    """Whether a file that holds the one can be compiled like the other."""
    cls = graph.model_class
    return cls is saved.model_class or cls is None or methods_of(cls).keys().isdisjoint(STEPS)


def give_plain_saving(graph: Graph, layers: LiveLayers) -> None:
    """To each built model that is, or holds, one whose config is its constructor's arguments."""
    for _, identity, each in graph.models():
        if not each.has_parts and not all(inner.config_has_graph for *_, inner in each.models()):
            model: Any = layers[identity]
            model.__dict__.setdefault("save", functools.partial(_save, model))


def _save(model: Any, /, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    with refusing_file("save", filepath):
        graph, layers = describe_model(model, None)
        checked, variables = check(pruned(graph)), variables_in(graph, layers)
        saved = for_keras_file(checked, variables)
    if saved is not checked:
        with settings_kept(variables.values()):
            plain = build_model(saved, variables)[0]
        if trains_alike(saved.graph, graph):
            _compile_as(model, plain)
        warn_of_what_is_left_out(saved.graph, graph)
        model = plain
    return type(model).save(model, filepath, *args, **kwargs)


def _compile_as(model: Any, plain: Any) -> None:
    """The two have the same variables, and their optimizers get the same state."""
    if not (given := compile_arguments(model)) or model.optimizer is None:
        return
    given = attached(detached(given, {}), lambda reference: reference)
    keras.Model.compile(plain, **given | {"optimizer": optimizer_like(model.optimizer)})
    keep_auto(plain, given["jit_compile"])
    slots = {(id(weight), key): slot for weight, key, slot in state_of(model.optimizer)}
    build_optimizer(plain.optimizer, plain.trainable_variables, (), lambda w, key: slots.get((id(w), key)), {})


# Models whose config is their constructor's arguments


def _by_constructor(checked: CheckedGraph) -> dict[int, Graph]:
    models = checked.graph.models()
    return {identity: each for _, identity, each in models if not each.config_has_graph and not each.has_parts}


def _without_class_config(checked: CheckedGraph, variables: LiveVariables) -> set[int]:
    """The innermost such models. Once they are plain, the class of one around them may do."""
    if not (models := _by_constructor(checked)):
        return set()
    with settings_kept(variables.values()):
        layers = build_model(checked, variables)[1]
    unfit: set[int] = set()
    for identity, graph in reversed(models.items()):
        if unfit.isdisjoint(node.identity for _, node in graph.walk()):
            try:
                layers[identity].get_config()
            except NoClassConfig:
                unfit.add(identity)
                _refuse_an_own_call(graph)
    return unfit


def _refuse_an_own_call(graph: Graph) -> None:
    call = methods_of(graph.model_class or keras.Model).get("call")
    if call and not graph.subclassed and not in_hub(call[0].__module__):
        raise EditError(
            f'no arguments of {graph.header["class_name"]} build "{graph.settings["name"]}" as it is, and a plain '
            "model would lack its call(). Let its __init__ take (*args, **kwargs) and hand those on to keras.Model."
        )


def _plain(checked: CheckedGraph, identities: Container[int]) -> Graph:
    def visit(graph: Graph, identity: int) -> Graph:
        graph = graph.with_nodes(
            node.with_inner(visit(node.inner, node.identity)) if node.inner else node for node in graph.nodes.values()
        )
        header = checked.config_format.functional_header
        return (
            Graph(header, graph.settings, graph.nodes, graph.inputs, graph.outputs) if identity in identities else graph
        )

    return visit(checked.graph, OUTERMOST)


# Layers that are in several models


def shared_layers(checked: CheckedGraph, variables: Mapping[tuple[int, str], Any]) -> dict[int, int]:
    """For nodes with weights that are one layer in several models: the identity of the first, by that of each."""
    groups: dict[Hashable, list[int]] = {}
    for _, node in checked.graph.walk():
        if weights := tuple(id(variables[node.identity, name]) for name in checked.variables_of(node)):
            groups.setdefault((weights, repr(node.spec)), []).append(node.identity)
    return {identity: group[0] for group in groups.values() if len(group) > 1 for identity in group}


def refuse_shared_layers(checked: CheckedGraph, variables: LiveVariables, cause: str) -> None:
    shared = shared_layers(checked, variables)
    if paths := [path for path, node in checked.graph.walk() if node.identity in shared]:
        raise FormatError(f"{some(paths)} are one layer, {cause}. Export a .py file, in which they stay one.")


def _without_nested_models(checked: CheckedGraph, variables: LiveVariables) -> Graph:
    """The graph with its nested models opened, so that a shared layer is one node that is called several times."""
    graph, flat, shared = checked.graph, flatten(checked), shared_layers(checked, variables)
    for path, node in graph.walk():
        given = [value for call in node.calls for key, value in call.kwargs.items() if key != "inputs"]
        if node.inner and (
            node.inner.model_class or node.inner.own or any(each is not None for each in keras.tree.flatten(given))
        ):
            refuse_shared_layers(
                checked, variables, f'and Keras loads that only without nested models, but "{path}" cannot be opened up'
            )
    nodes: dict[str, Node] = {}
    names: dict[int, str] = {}
    refs: dict[Wire, Ref] = {}
    taken = set(graph.nodes)
    # A layer that is in the outermost model too keeps the name that it has there.
    outermost = {shared.get(node.identity, node.identity): name for name, node in graph.nodes.items()}
    for step in flat.steps.values():
        if (first := shared.get(step.node.identity, step.node.identity)) not in names:
            name = names[first] = outermost.get(first) or free_name(step.path.replace("/", "_"), taken)
            nodes[name] = replace(step.node.named(name), calls=())
            taken.add(name)
        node = nodes[names[first]]
        call = Call(*substitute([step.args, dict(step.kwargs)], lambda part: isinstance(part, Wire), refs.get))
        nodes[node.name] = replace(node, calls=(*node.calls, call))
        refs |= {wire: Ref(node.name, len(node.calls), wire.output) for wire in step.outputs}
    outputs = {}
    for old, wire in zip(graph.output_refs, flat.outputs, strict=True):
        outputs[old] = refs[wire]
        if refs[wire].layer != old.layer:  # Losses and labels go by an output's name.
            node = nodes.get(old.layer) or Node(
                old.layer, {**header_of(keras.layers.Identity), "config": {"name": old.layer}}
            )
            nodes[old.layer] = replace(node, calls=(*node.calls, Call.on(refs[wire])))
            outputs[old] = Ref(old.layer, len(node.calls))
    return pruned(replace(graph, nodes=nodes, outputs=map_refs(graph.outputs, outputs.get)))
