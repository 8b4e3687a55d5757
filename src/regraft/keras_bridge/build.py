"""Building a model around variables that exist, and making the variables that do not."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NoReturn

import keras

from regraft.errors import EditError, cause_of
from regraft.graph.order import Source, call_order
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import OUTERMOST, Graph, Node, Ref, Reference, map_refs
from regraft.keras_bridge.adoption import can_be_drawn, placeholder_for
from regraft.keras_bridge.check import blank_parts, policy_of
from regraft.keras_bridge.describe import LiveLayers, LiveVariables
from regraft.keras_bridge.instantiate import arguments
from regraft.keras_bridge.internals import (
    POLICY_ATTRIBUTE,
    Functional,
    forget_parameters,
    set_own_flag,
    tracked_parts,
    tracker_of,
)
from regraft.keras_bridge.originals import copier_for
from regraft.keras_bridge.parts import put_attributes
from regraft.keras_bridge.quantization import KERNELS, quantized, quantized_parts
from regraft.keras_bridge.randomness import own_generators_for
from regraft.keras_bridge.remaking import remake
from regraft.keras_bridge.variables import is_random_state, parts_of, variables_of, write


def draw_variables(checked: CheckedGraph, node: Node, paths: Collection[str]) -> dict[str, Any]:
    """New variables for some of a layer's paths, from the layer's own initializers."""
    remade = remake(node, checked.facts[node.identity].first_call, blank_parts(checked.graph))
    undrawn, specs = variables_of(remade.layer), checked.variables_of(node)
    if undrawn.keys() != specs.keys():  # A layer may name its sublayers after itself, and has been renamed.
        undrawn = dict(zip(specs, undrawn.values(), strict=False))
    for path in paths:
        variable = undrawn[path]
        try:
            if not can_be_drawn(variable) and is_random_state(variable):
                undrawn[path] = keras.random.SeedGenerator().state
                continue
            if not can_be_drawn(variable):
                raise ValueError("Its __init__ makes it, and no get_config() has the arguments of that.")
            remade.variables.fill(variable)
        except Exception as error:
            shape = tuple(variable.shape)
            raise EditError(f'{node.label} cannot make its "{path}" of shape {shape}. {cause_of(error)}') from error
    for prefix, part in quantized_parts(remade.layer).items():  # Their own initializers give zeros.
        if any(prefix + name in paths for name in KERNELS):
            values = {prefix + name: value for name, value in quantized(part).items() if prefix + name in paths}
            write([undrawn[path] for path in values], list(values.values()))
    return {path: undrawn[path] for path in paths}


def build_layer(checked: CheckedGraph, node: Node, variables: Mapping[tuple[int, str], Any]) -> Any:
    """One layer, in no model, that holds its variables."""
    return _Builder(checked, variables).part(Reference(node.identity))


def build_model(checked: CheckedGraph, variables: LiveVariables) -> tuple[Any, LiveLayers]:
    """A model of new layer objects that hold the given variables, and those objects, the models included.

    Layer objects are never reused: one that is in two models keeps the older one alive, and breaks feature extractors.
    """
    builder = _Builder(checked, variables)
    with own_generators_for(node for _, node in checked.graph.layers()):
        return builder.part(Reference(OUTERMOST)), builder.layers


def blank_model(checked: CheckedGraph) -> tuple[Any, LiveLayers]:
    """The same, with variables that have no values."""
    originals = ((node.identity, node.original) for _, node in checked.graph.layers())
    found = ((identity, variables_of(original.layer)) for identity, original in originals if original)
    placeholders = {(identity, path): placeholder_for(each) for identity, own in found for path, each in own.items()}
    return build_model(checked, placeholders)


def part_in(layers: LiveLayers, graph: Graph, reference: Reference) -> Any:
    """What a reference stands for in a model that has been built from `graph`."""
    identity = OUTERMOST if reference.identity == OUTERMOST else graph.by_identity[reference.identity].identity
    return parts_of(layers[identity])[reference.path] if reference.path else layers[identity]


class _Builder:
    """Makes each layer and model when it is first asked for, by the graph or by another that uses it."""

    def __init__(self, checked: CheckedGraph, variables: Mapping[tuple[int, str], Any]) -> None:
        self.layers: LiveLayers = {}
        self._checked, self._variables = checked, variables
        self._copiers: dict[int, Callable[[Any], Any]] = {}

    def part(self, reference: Reference) -> Any:
        graph = self._checked.graph
        if reference.identity == OUTERMOST:
            return self._model(OUTERMOST, graph)
        return self._of(graph.by_identity[reference.identity], reference.path)

    def _of(self, node: Node, path: str = "") -> Any:
        if node.inner:
            return self._model(node.identity, node.inner)
        original, identity = node.original, node.identity
        assert original is not None
        if identity not in self._copiers:
            own = {name: self._variables[identity, name] for name in self._checked.facts[identity].variables}
            self._copiers[identity] = copier_for(original, own, self.part)
            self.layers[identity] = self._copiers[identity](original.layer)
        return self._copiers[identity](parts_of(original.layer)[path] if path else original.layer)

    def _model(self, identity: int, graph: Graph) -> Any:
        """Keras' own constructor wires it. The user's would set its attributes anew, so it only gets that class."""
        if identity in self.layers:
            return self.layers[identity]
        stock = keras.Sequential if graph.is_sequential else Functional
        model = self.layers[identity] = stock.__new__(stock)
        name = graph.settings["name"]
        if graph.is_sequential:
            stock.__init__(model, [self._of(graph.nodes[layer]) for layer, _ in call_order(graph)], name=name)
        else:
            stock.__init__(model, *self._ends(graph), name=name)
        set_own_flag(model, graph.settings["trainable"])
        if "dtype" in graph.settings:
            vars(model)[POLICY_ATTRIBUTE] = policy_of(graph)
        if graph.model_class and (graph.is_sequential or not graph.began_sequential):
            object.__setattr__(model, "__class__", graph.model_class)
        if graph.own:
            _take_over(model, self._of(graph.own))
        if not graph.config_has_graph:
            vars(model)["get_config"] = partial(_refuse_a_config, graph.header["class_name"])
        return model

    def _ends(self, graph: Graph) -> tuple[Any, Any]:
        tensors: dict[Source, list[Any]] = {}

        def tensor(ref: Ref) -> Any:
            return tensors[ref.source][ref.output]

        for source in call_order(graph):
            layer, call = self._of(graph.nodes[source[0]]), graph.call_at(source)
            args, kwargs = arguments(call.args, call.kwargs, Ref, tensor)
            tensors[source] = keras.tree.flatten(layer(*args, **kwargs) if call.refs else layer.output)
        return map_refs(graph.inputs, tensor), map_refs(graph.outputs, tensor)


def _take_over(model: Any, own: Any) -> None:
    """Gives a model the attributes, weights, layers and metrics that a `ModelAttributes` holds for it."""
    tracker = tracker_of(model)
    for kind, parts in tracked_parts(own).items():
        for part in parts:
            tracker.add_to_store(kind, part)
    for name, value in own.attributes.items():
        if isinstance(value, keras.Layer) and id(value) in tracker.stored_ids["layers"]:
            setattr(model, name, value)
        else:  # Keras would track what it holds a second time, or the model itself.
            put_attributes(model, {name: value})
    forget_parameters(vars(model))


def _refuse_a_config(class_name: str) -> NoReturn:
    raise NotImplementedError(
        f"The config of a {class_name} is the arguments of its constructor, which would build it as it was before any "
        "edit. Save its weights alone, or let its __init__ take (*args, **kwargs) and hand those on to keras.Model."
    )
