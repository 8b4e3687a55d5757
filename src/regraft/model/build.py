"""Building a model around variables that exist, and making the variables that do not."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import keras

from regraft.errors import EditError, cause_of
from regraft.graph.layer_paths import within
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import OUTERMOST, Graph, Node, Ref, Reference, map_refs
from regraft.graph.wiring import CallKey, call_order
from regraft.model.attribute_following import LAYER_ORDER
from regraft.model.check import blank_parts, check, policy_of
from regraft.model.class_configs import class_config, config_with_parts, refuse_a_config
from regraft.model.config_safety import safe_config
from regraft.model.copying import blank_copy, copier_for, put_attributes
from regraft.model.describe import LiveLayers, LiveVariables, describe_own, nodes_of
from regraft.model.held_outputs import with_tensors
from regraft.model.hub_classes import is_hub_class
from regraft.model.hub_methods import give_hub_methods
from regraft.model.internals import (
    POLICY_ATTRIBUTE,
    Functional,
    forget_parameters,
    list_tracked_layers,
    set_call_signature,
    set_own_flag,
    sublayers,
    tracked_parts,
    tracker_of,
)
from regraft.model.keras_context import custom_objects, own_generators, own_generators_for
from regraft.model.layer_attributes import cannot_be_made, differences, lacks
from regraft.model.parts import made_again
from regraft.model.quantization import KERNELS, quantized, quantized_parts
from regraft.model.remaking import arguments, lacking_in_config, remake
from regraft.model.traced_models import traced_class
from regraft.model.trial_runs import called
from regraft.model.variables import (
    UnallocatedVariables,
    can_be_drawn,
    is_random_state,
    make_unallocated,
    parts_of,
    placeholder_for,
    variables_of,
    write,
)
from regraft.model.wiring_methods import follow_methods


def draw_variables(checked: CheckedGraph, node: Node, paths: Collection[str]) -> dict[str, Any]:
    """New variables for some of a layer's paths, from the layer's own initializers."""
    if not node.calls:  # It stands for a model's own attributes and weights.
        return _draw_own_variables(checked, node, paths)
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
    return _ModelBuilder(checked, variables).part(Reference(node.identity))


def build_model(checked: CheckedGraph, variables: LiveVariables, *, may_draw: bool = True) -> tuple[Any, LiveLayers]:
    """A model of new layer objects that hold the given variables, and those objects, the models included.

    Layer objects are never reused: one that is in two models keeps the older one alive, and breaks feature extractors.
    Unless its layers `may_draw` random numbers, the generators that all threads share are left alone.
    """
    builder = _ModelBuilder(checked, variables)
    with own_generators_for(node for _, node in checked.graph.layers() if may_draw):
        model, block = builder.part(Reference(OUTERMOST)), checked.graph.block
    return builder.layers[block.identity] if block else model, builder.layers


def _blank_model(checked: CheckedGraph) -> tuple[Any, LiveLayers]:
    """As `build_model`, with variables that have no values."""
    return build_model(checked, _placeholders(checked.graph))


def blank_builder(checked: CheckedGraph) -> Callable[[Reference], Any]:
    """Builds the layer or model that a reference stands for, with variables that have no values."""
    return _ModelBuilder(checked, _placeholders(checked.graph)).part


def _placeholders(graph: Graph) -> LiveVariables:
    originals = ((node.identity, node.original) for _, node in graph.layers())
    found = ((identity, variables_of(original.layer)) for identity, original in originals if original)
    return {(identity, path): placeholder_for(each) for identity, own in found for path, each in own.items()}


def part_in(layers: LiveLayers, graph: Graph, reference: Reference) -> Any:
    """What a reference stands for in a model that has been built from `graph`."""
    identity = OUTERMOST if reference.identity == OUTERMOST else graph.by_identity[reference.identity].identity
    return parts_of(layers[identity])[reference.path] if reference.path else layers[identity]


class _ModelBuilder:
    """Makes each layer and model when it is first asked for, by the graph or by another that uses it."""

    def __init__(self, checked: CheckedGraph, variables: Mapping[tuple[int, str], Any]) -> None:
        self.layers: LiveLayers = {}
        self._checked, self._variables = checked, variables
        self._copiers: dict[int, Callable[[Any], Any]] = {}
        self._shared: dict[int, Node] = {}

    def part(self, reference: Reference) -> Any:
        graph = self._checked.graph
        if reference.identity == OUTERMOST:
            return self._model(OUTERMOST, graph)
        return self._of(graph.by_identity[reference.identity], reference.path)

    def _of(self, node: Node, path: str = "") -> Any:
        if node.inner:
            return self._model(node.identity, node.inner)
        if (first := self._first_of(node)) is not node:
            self.layers[node.identity] = self._of(first)
            return self._of(first, path)
        original, identity = node.original, node.identity
        assert original is not None
        if identity not in self._copiers:
            own = {name: self._variables[identity, name] for name in self._checked.facts[identity].variables}
            self._copiers[identity] = copier_for(original, own, self.part)
            self.layers[identity] = self._copiers[identity](original.layer)
        return self._copiers[identity](parts_of(original.layer)[path] if path else original.layer)

    def _first_of(self, node: Node) -> Node:
        """A layer that a constructor uses in two models stays one object, as the class's files expect."""
        if node.shared_as is None or (self._checked.graph.config_has_graph and not self._checked.graph.has_parts):
            return node
        first = self._shared.setdefault(node.shared_as, node)
        if first.identity == node.identity or (first.spec, first.flags) != (node.spec, node.flags):
            return node
        ours, theirs = (
            [id(self._variables[each.identity, path]) for path in self._checked.variables_of(each)]
            for each in (node, first)
        )
        return first if ours and ours == theirs else node

    def _model(self, identity: int, graph: Graph) -> Any:
        """Keras' own constructor wires it. The user's would set its attributes anew, so it only gets that class."""
        if identity in self.layers:
            return self.layers[identity]
        stock = keras.Model if graph.has_parts else keras.Sequential if graph.is_sequential else Functional
        model = self.layers[identity] = stock.__new__(stock)
        name = graph.settings["name"]
        if graph.has_parts:
            stock.__init__(model, name=name)
            self._hold_parts(model, graph)
        elif graph.is_sequential:
            stock.__init__(model, [self._of(graph.nodes[layer]) for layer, _ in call_order(graph)], name=name)
        else:
            stock.__init__(model, *self._ends(graph), name=name)
        set_own_flag(model, graph.settings["trainable"])
        if "dtype" in graph.settings:
            vars(model)[POLICY_ATTRIBUTE] = policy_of(graph)
        is_traced = graph.subclassed == "traced"
        if graph.model_class and (graph.is_sequential or not graph.began_sequential):
            object.__setattr__(model, "__class__", traced_class(graph.model_class) if is_traced else graph.model_class)
        if graph.own:
            _give_own_attributes(model, self._of(graph.own))
        if is_traced:
            list_tracked_layers(model)
            set_call_signature(model, graph.takes_training)
            follow_methods(model)
        if is_hub_class(type(model)) and not graph.subclassed:
            give_hub_methods(model)
        if not graph.config_has_graph:
            vars(model)["get_config"] = partial(refuse_a_config if graph.subclassed else class_config, model)
        return model

    def _hold_parts(self, model: Any, graph: Graph) -> None:
        """Also what an attribute holds of their insides. The other layers come with its own attributes."""
        assert graph.own is not None
        own, parts = self._of(graph.own), (self._of(node) for node in graph.nodes.values() if not node.is_input)
        for layer in dict.fromkeys([*parts, *own.attributes.get(LAYER_ORDER, ())]):
            if layer not in sublayers(own):
                tracker_of(model).add_to_store("layers", layer)
        vars(model).update(built=True, get_config=partial(config_with_parts, model))

    def _ends(self, graph: Graph) -> tuple[Any, Any]:
        tensors: dict[CallKey, list[Any]] = {}

        def tensor(ref: Ref) -> Any:
            return tensors[ref.source][ref.output]

        for source in call_order(graph):
            layer, call = self._of(graph.nodes[source[0]]), graph.call_at(source)
            args, kwargs = arguments(call.args, call.kwargs, Ref, tensor)
            tensors[source] = keras.tree.flatten(called(layer, *args, **kwargs) if call.refs else layer.output)
        return map_refs(graph.inputs, tensor), map_refs(graph.outputs, tensor)


def _give_own_attributes(model: Any, own: Any) -> None:
    """Gives a model the attributes, weights, layers and metrics that a `ModelAttributes` holds for it."""
    tracker = tracker_of(model)
    for kind, parts in tracked_parts(own).items():
        for part in parts:
            tracker.add_to_store(kind, part)
    for name, value in with_tensors(model, own.attributes).items():
        if name == LAYER_ORDER:
            for layer in value:  # A constructor may keep a sublayer of one of its layers too.
                if id(layer) not in tracker.stored_ids["layers"] and not isinstance(layer, keras.layers.InputLayer):
                    tracker.add_to_store("layers", layer)
            places = {id(layer): place for place, layer in enumerate(value)}
            held = tracked_parts(model)["layers"]
            list.sort(held, key=lambda layer: places.get(id(layer), len(places)))
        elif isinstance(value, keras.Layer) and id(value) in tracker.stored_ids["layers"]:
            setattr(model, name, value)
        else:  # Keras would track what it holds a second time, or the model itself.
            put_attributes(model, {name: value})
    forget_parameters(vars(model))


# Models of the user's own class, and whether a config would bring a model back


def with_own_attributes(checked: CheckedGraph) -> CheckedGraph:
    """Gives each model that has a class, and has never been an object, what the class's constructor sets."""
    for path, identity, graph in reversed(list(checked.graph.models())):
        if graph.model_class and not graph.own:
            try:
                own = _constructed(checked, identity)[0]
            except Exception as error:
                raise EditError(f"{_label(graph)} {cannot_be_made(error)}") from error
            checked = check(_with_own(checked.graph, path, own), checked)
    return checked


def _draw_own_variables(checked: CheckedGraph, own: Node, paths: Collection[str]) -> dict[str, Any]:
    """New values for weights of a model itself, as its constructor makes them."""
    identity = next(identity for _, identity, graph in checked.graph.models() if graph.own is own)
    if identity == OUTERMOST and checked.graph.has_parts:
        holder, made = made_again(_blank_model(checked)[0], paths)
    else:
        _, holder, made = _constructed(checked, identity)
    variables = {path: each for path, each in variables_of(holder).items() if path in paths}
    for variable in variables.values():
        made.fill(variable)
    return variables


def check_layer_configs(checked: CheckedGraph, *, done: set[int] | None = None) -> None:
    """As `check_configs`, for the layers alone."""
    resolve, done = blank_parts(checked.graph), set() if done is None else done
    for path, node in checked.graph.walk():
        if node.original and id(node.original) not in done:
            done.add(id(node.original))
            if node.original.uses:
                raise EditError(f'"{path}" ({node.class_name}) uses another layer, which its get_config() lacks.')
            if lack := lacking_in_config(node, resolve, strict=True):
                raise EditError(f'"{path}" ({node.class_name}) {lack}')


def check_configs(checked: CheckedGraph, *, done: set[int] | None = None) -> None:
    """Refuses a model that Keras would not get back from a config. Layers whose ids are in `done` have passed."""
    check_layer_configs(checked, done=done)
    for _, identity, graph in checked.graph.models():
        if not graph.config_has_graph:
            raise EditError(
                f"{_label(graph)} has no config that holds its layers. Export a .keras file, and open that."
            )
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


def _constructed(checked: CheckedGraph, identity: int) -> tuple[Node | None, Any, UnallocatedVariables]:
    """The model's `own` as its class makes it, the object that stands for that, and its variables with no values."""
    layers = _blank_model(checked)[1]
    graph = next(graph for _, each, graph in checked.graph.models() if each == identity)
    cls: Any = graph.model_class
    config, objects = safe_config(graph.arguments, graph.own.objects if graph.own else None)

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
        model, made = make_unallocated(construct)
    own, found = describe_own(model, identity, nodes_of(checked.graph, layers))
    return own, own and found[own.identity], made


def _with_own(graph: Graph, path: str, own: Node | None) -> Graph:
    def change(holder: Graph, name: str) -> Graph:
        node = holder.nodes[name]
        assert node.inner is not None
        return holder.with_node(node.with_inner(replace(node.inner, own=own)))

    return within(graph, path, change) if path else replace(graph, own=own)


def _label(graph: Graph) -> str:
    return f'the model "{graph.settings["name"]}" ({graph.header["class_name"]})'
