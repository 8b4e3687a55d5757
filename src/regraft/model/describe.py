"""From live Keras objects to graph nodes."""

import inspect
import types
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import keras

from regraft.errors import EditError, cause_of
from regraft.graph.layer_paths import check_new_name
from regraft.graph.model_config import arguments_in
from regraft.graph.nests import leaves, substitute
from regraft.graph.shapes import TensorSpec
from regraft.graph.structure import OUTERMOST, Call, Graph, Json, Node, Original, Ref, Reference, new_identity
from regraft.model.attribute_following import LAYER_ORDER
from regraft.model.class_configs import configs_as_written
from regraft.model.config_names import is_stock, live_objects
from regraft.model.copying import header_of, original_of, serialize, unallocated_copy
from regraft.model.held_outputs import without_tensors
from regraft.model.hub_classes import is_hub_class, shared_preprocessor
from regraft.model.internals import (
    MASKING_ATTRIBUTE,
    POLICY_ATTRIBUTE,
    SUBCLASS_PREFIXES,
    Functional,
    build_shapes_of,
    calls_in,
    calls_of,
    is_given_training,
    layers_within,
    mask_of,
    operation_of,
    origin_of,
    sublayers,
    tracked_parts,
    tracker_of,
    writes_graph_in_config,
)
from regraft.model.layer_attributes import ModelAttributes, all_attributes, attributes_in, lacking_in
from regraft.model.parts import Part, parts_in, side_by_side
from regraft.model.remaking import lacking_in_config, spec_of
from regraft.model.traced_models import TracedModel, users_class
from regraft.model.unfolding import Unfolded
from regraft.model.variables import parts_of, variables_of

_TENSOR = "__keras_tensor__"
_WRAPPERS = ("TorchModuleWrapper", "TFSMLayer")

LiveVariables = dict[tuple[int, str], Any]
"""Variables by node identity and path within the layer."""


LiveLayers = dict[int, Any]
"""Layer objects and models, by node identity."""


def variables_in(graph: Graph, layers: LiveLayers) -> LiveVariables:
    found = ((node.identity, variables_of(layers.get(node.identity))) for _, node in graph.layers())
    return {(identity, path): each for identity, own in found for path, each in own.items()}


def describe_model(
    model: Any, sample: Any, known: Mapping[int, Node] | None = None, changed: Container[int] = ()
) -> tuple[Graph, LiveLayers]:
    """The model's graph and layers. `sample` has a `TensorSpec` for each of the data's inputs, if there is data.

    `known` are the nodes that its layers were built from, by the layers' ids. Those that have not `changed` stay.
    """
    if known and (was := known[id(model)].inner) and was.has_parts:
        return describe_with_parts(model, parts_in(model, {}, known), known, changed)
    if known:
        reader = _ModelReader(model, OUTERMOST, known, changed)
        return reader.graph(model, sample), reader.layers
    unfolded = Unfolded(model)
    unfolded.outermost(sample)
    reader = _ModelReader(unfolded.model, OUTERMOST, {}, (), unfolded.reasons)
    graph = reader.graph(unfolded.model, sample if isinstance(sample, TensorSpec) else None)
    layers = {identity: unfolded.source_of(each) for identity, each in reader.layers.items()}
    return replace(graph, subclassed="block") if unfolded.is_block else graph, layers


def describe_with_parts(
    model: Any, parts: Sequence[Part], known: Mapping[int, Node] | None = None, changed: Container[int] = ()
) -> tuple[Graph, LiveLayers]:
    if known:
        reader = _ModelReader(model, OUTERMOST, known, changed)
        return reader.graph_of_parts(model, parts), reader.layers
    unfolded = Unfolded(model)
    parts = [part._replace(layer=unfolded.part(part.layer, part.seen and part.seen.call)) for part in parts]
    reader = _ModelReader(unfolded.model, OUTERMOST, {}, (), unfolded.reasons)
    graph = reader.graph_of_parts(unfolded.model, parts)
    return graph, {identity: unfolded.source_of(each) for identity, each in reader.layers.items()}


def describe_layer(layer: Any, call: Call | None = None) -> tuple[Node, LiveVariables]:
    """`call` has a `TensorSpec` for each tensor that it is to be given, which a subclassed model is traced on."""
    if isinstance(layer, keras.KerasTensor) and isinstance(operation_of(layer), keras.layers.InputLayer):
        layer = operation_of(layer)
    if not isinstance(layer, keras.Layer):
        given = f"the class {layer.__name__}" if isinstance(layer, type) else f"a {type(layer).__name__}"
        raise EditError(f"a layer is needed, such as keras.layers.Dense(32), but this is {given}.")
    unfolded, calls = Unfolded(layer), calls_of(layer)[:1]
    reader = _ModelReader(copy := unfolded.part(layer, call), identity := new_identity(), {}, (), unfolded.reasons)
    node = reader.node(copy, identity, calls)
    variables, own = (
        variables_in(Graph({}, {}, {node.name: node}, [], []), reader.layers),
        set(map(id, layer.variables)),
    )
    return node, {key: each for key, each in variables.items() if copy is layer or id(each) in own}


def describe_own(model: Any, identity: int, known: Mapping[int, Node]) -> tuple[Node | None, LiveLayers]:
    """What a model holds besides its graph, whose layers are the `known` ones."""
    reader = _ModelReader(model, identity, known, ())
    return reader.own(model), reader.layers


def nodes_of(graph: Graph, layers: LiveLayers) -> dict[int, Node]:
    """The node that each layer or model was built from, by the object's id."""
    nodes = {OUTERMOST: Node("", {}, inner=graph, identity=OUTERMOST), **graph.by_identity}
    return {id(layer): nodes[identity] for identity, layer in layers.items()}


def references_to(graph: Graph, layers: LiveLayers) -> dict[int, Reference]:
    """For each part of a live model, by id."""
    found = ((node.identity, parts_of(layers[node.identity])) for _, node in graph.layers() if node.identity in layers)
    parts = {id(part): Reference(identity, path) for identity, own in found for path, part in own.items()}
    return parts | {id(each): Reference(identity) for identity, each in layers.items()}


def _has_graph(layer: Any) -> bool:
    return isinstance(layer, keras.Sequential | Functional)


def _has_graph_in_config(model: Any) -> bool:
    if isinstance(model, TracedModel):
        return False
    cls = type(model)
    return not isinstance(model, Functional) or (writes_graph_in_config(cls) and not is_hub_class(cls))


def _settings_of(model: Any) -> Json:
    return {"name": model.name, "trainable": model.trainable, "dtype": serialize(model.dtype_policy)}


def _operations_of(model: Any) -> list[Any]:
    return sublayers(model) if isinstance(model, keras.Sequential) else list(model.operations)


class _ModelReader:
    """Reads the layers' calls from Keras' nodes and not from a config, which a layer need not have."""

    def __init__(
        self,
        root: Any,
        identity: int,
        known: Mapping[int, Node],
        changed: Container[int],
        reasons: Mapping[int, str] | None = None,
    ) -> None:
        self.layers: LiveLayers = {identity: root}
        self._known, self._changed, self._reasons = known, changed, reasons or {}
        self._identities: dict[tuple[int, int], int] = {}
        self._olds: dict[int, Node | None] = {}
        self._outside = {id(root): Reference(identity)}
        if _has_graph(root):
            self._number(root)

    def _number(self, model: Any, layers: Sequence[Any] = ()) -> None:
        for layer in layers or _operations_of(model):
            old = self._known_in(model, layer)
            identity = old.identity if old and old.identity not in self.layers else new_identity()
            self._olds[identity] = old
            self.layers[identity], self._identities[id(model), id(layer)] = layer, identity
            self._outside.setdefault(id(layer), Reference(identity))
            if _has_graph(layer):
                self._number(layer)
            else:
                for path, part in parts_of(layer).items():
                    self._outside.setdefault(id(part), Reference(identity, path))

    def _known_in(self, model: Any, layer: Any) -> Node | None:
        """A layer that is in two models has a node in each."""
        old, holder = self._known.get(id(layer)), self._known.get(id(model))
        twin = (
            holder.inner.nodes.get(old.name) if old and old.shared_as is not None and holder and holder.inner else None
        )
        return twin if twin and old and twin.shared_as == old.shared_as else old

    def graph(self, model: Any, sample: TensorSpec | None) -> Graph:
        is_sequential = isinstance(model, keras.Sequential)
        nodes, inputs, outputs = self._chain(model, sample) if is_sequential else self._wiring(model)
        settings = _settings_of(model)
        graph = Graph(
            header_of(cls := users_class(type(model))), settings, nodes, inputs, outputs, began_sequential=is_sequential
        )
        if (was := self._known.get(id(model))) and was.inner:
            graph = replace(was.inner, settings=settings, nodes=nodes, inputs=inputs, outputs=outputs)
        if not is_stock(type(model)):
            config = _config_of(model)
            has_graph = _has_graph_in_config(model)
            graph = replace(graph, model_class=cls, arguments=arguments_in(config), config_has_graph=has_graph)
        if isinstance(model, TracedModel):
            graph = replace(graph, subclassed="traced", takes_training=is_given_training(model))
            graph = replace(graph, arguments=was.inner.arguments) if was and was.inner else graph
        return replace(graph, own=self.own(model))

    def graph_of_parts(self, model: Any, parts: Sequence[Part]) -> Graph:
        self._number(model, layers := [part.layer for part in parts])
        nodes = [self.node(each, self._identities[id(model), id(each)], calls_of(each)[:1]) for each in layers]
        wiring = side_by_side(parts, nodes, was.inner if (was := self._known.get(id(model))) else None)
        graph = Graph(header_of(type(model)), _settings_of(model), *wiring, model_class=type(model))
        return replace(graph, subclassed="parts", own=self.own(model, in_order=True))

    def node(self, layer: Any, identity: int, made: Sequence[Any]) -> Node:
        """`made` are Keras' nodes for its calls."""
        old = self._olds.get(identity, self._known.get(id(layer)))
        if _has_graph(layer):
            # An unbuilt Sequential gets a stand-in: a nested model's input follows whatever feeds it.
            inner = self.graph(layer, TensorSpec((), keras.config.floatx()))
            return (
                replace(old, name=layer.name, inner=inner)
                if old
                else Node(layer.name, {}, (), inner, identity=identity)
            )
        if old and id(layer) not in self._changed:
            return old
        parts = layers_within(layer) or [layer]
        if foreign := next((type(each).__name__ for each in parts if type(each).__name__ in _WRAPPERS), None):
            raise EditError(f'"{layer.name}" keeps its weights inside a {foreign}, where no edit can reach them.')
        calls = tuple(
            ([call.args, call.kwargs], tuple(map(spec_of, each.outputs)))
            for each in made
            for call in [_call_of(each, spec_of)]
        )
        original = original_of(layer, self._outside, calls)
        attributes = (value for part in parts for value in all_attributes(part).values())
        # Keras puts a wrapper of `build` on each layer, which would keep that layer and its weights alive.
        objects = live_objects([*parts, *(each for each in attributes if not _wraps_a_method(each))])
        base = old or Node("", {}, identity=identity, shared_as=self._outside[id(layer)].identity)
        base = replace(base, unfollowed=self._reasons.get(id(layer), base.unfollowed))
        objects = {**base.objects, **objects}
        return replace(
            base, name=layer.name, spec=original.spec, objects=objects, original=original, flags=original.flags
        )

    def _chain(self, model: Any, sample: TensorSpec | None) -> tuple[dict[str, Node], Ref, Ref]:
        layers, nodes = _operations_of(model), dict[str, Node]()
        if not (layers and isinstance(layers[0], keras.layers.InputLayer)):
            if not (layers and sample):
                raise EditError("a Sequential must start with an input. Add keras.Input(shape) as its first layer.")
            dtype = layers[0].compute_dtype if sample.dtype != "string" else sample.dtype
            config = {"batch_shape": list(sample.shape), "dtype": dtype, "name": "input"}
            nodes["input"] = Node("input", {**header_of(keras.layers.InputLayer), "config": config}, (Call(),))
        for layer in layers:
            if layer.name in nodes:
                check_new_name(layer.name, nodes)
            node = self.node(layer, self._identities[id(model), id(layer)], calls_in(model, layer))
            nodes[layer.name] = replace(node, calls=(Call.on(Ref(next(reversed(nodes)))) if nodes else Call(),))
        return nodes, Ref(next(iter(nodes))), Ref(next(reversed(nodes)))

    def _wiring(self, model: Any) -> tuple[dict[str, Node], Any, Any]:
        made = {layer: calls_in(model, layer) for layer in model.operations}

        def ref(tensor: Any) -> Ref:
            layer, call, output = origin_of(tensor)
            return Ref(layer.name, made[layer].index(call), output)

        nodes = {
            layer.name: replace(
                self.node(layer, self._identities[id(model), id(layer)], calls),
                calls=tuple(_call_of(each, ref) for each in calls),
            )
            for layer, calls in made.items()
        }
        inputs, outputs = (substitute(each, _is_symbolic, ref) for each in (model.input, model.output))
        return nodes, inputs, outputs

    def own(self, model: Any, *, in_order: bool = False) -> Node | None:
        """What the model object holds besides its graph, if anything."""
        attributes, shared = own_attributes(model), shared_preprocessor(model)
        order = [each for each in sublayers(model) if each is not shared]
        if in_order or (not _has_graph_in_config(model) and order != model.layers):
            attributes[LAYER_ORDER] = [each for each in order if not _has_graph(each) or id(each) in self._outside]
        attributes |= build_shapes_of(model) if in_order else {}
        stores = {
            store: [each for each in held if id(each) not in self._outside and each is not shared]
            for store, held in tracked_parts(model).items()
        }
        stores["layers"] = list(dict.fromkeys(self._apart_from_graph(stores["layers"])))
        if not attributes and not any(stores.values()):
            return None
        holder: Any = ModelAttributes(name="model")
        vars(holder).update(attributes=without_tensors(model, attributes), built=True)
        for store, held in stores.items():
            for each in held:
                tracker_of(holder).add_to_store(store, each)
        old = (was := self._known.get(id(model))) and was.inner and was.inner.own
        layer, uses = unallocated_copy(holder, self._outside)
        spec = {"class_name": type(model).__name__, "config": {}}
        node = replace(old or Node("", spec), name=model.name, original=Original(layer, spec, uses=uses))
        self.layers[node.identity] = holder
        return replace(node, objects=live_objects([*layers_within(holder)[1:], *attributes.values()]))

    def _apart_from_graph(self, layers: Sequence[Any]) -> Iterator[Any]:
        """Of a second model on the same layers, such as an encoder, only what it adds to them."""
        for layer in (each for each in layers if id(each) not in self._outside):
            is_apart = not any(id(part) in self._outside for part in layers_within(layer))
            yield from [layer] if is_apart else self._apart_from_graph(sublayers(layer))


def own_attributes(model: Any) -> dict[str, Any]:
    """Those that a plain model of the same graph does not have. What Keras notes of a subclass's methods is one."""
    usual = {"activity_regularizer": None, "autocast": True, "supports_jit": True, MASKING_ATTRIBUTE: False}
    found = {
        name: value
        for name, value in attributes_in(model).items()
        if name not in (POLICY_ATTRIBUTE, "get_config") and (name not in usual or value is not usual[name])
    }
    if is_stock(type(model)):
        return {name: value for name, value in found.items() if name != MASKING_ATTRIBUTE}
    return found | {name: value for name, value in vars(model).items() if name.startswith(SUBCLASS_PREFIXES)}


def _config_of(model: Any) -> Json:
    with suppress(Exception), configs_as_written():  # Whatever its get_config raises. Only files need one.
        return dict(serialize(arguments_in(type(model).get_config(model))))
    return {}


def _is_symbolic(part: Any) -> bool:
    return isinstance(part, keras.KerasTensor)


def _call_of(made: Any, stand_in: Callable[[Any], Any]) -> Call:
    """The arguments of one of Keras' nodes as JSON, with `stand_in(tensor)` for each tensor."""
    tensors, (args, kwargs) = made.arguments.keras_tensors, (made.arguments.args, made.arguments.kwargs)
    if not tensors:
        return Call()
    if next(leaves([args, kwargs], keras.Variable), None) is not None:
        raise EditError(f'"{made.operation.name}" is called on a variable. Use it inside a layer, such as a Lambda.')
    # Keras 3.13 writes the mask that a tensor carries into the call, where it would not follow an edit.
    carried = {id(mask_of(tensor)) for tensor in tensors} | {id(None)}
    masks = {key: keras.tree.flatten(value) for key, value in kwargs.items() if key.endswith("mask")}
    automatic = [key for key, each in masks.items() if any(map(_is_symbolic, each)) and carried >= set(map(id, each))]
    kwargs = {key: value for key, value in kwargs.items() if key not in automatic}
    places = {id(tensor): at for at, tensor in enumerate(tensors)}
    marked = substitute([list(args), kwargs], _is_symbolic, lambda tensor: {_TENSOR: places[id(tensor)]})
    written = substitute(
        serialize(marked),
        lambda part: isinstance(part, dict) and _TENSOR in part,
        lambda part: stand_in(tensors[part[_TENSOR]]),
    )
    return Call(*written)


def call_parameters(node: Node) -> tuple[str, ...]:
    """The names of the arguments that its layer can be called with."""
    cls = type(node.original.layer) if node.original else keras.Sequential if node.inner else None
    return tuple(inspect.signature(cls.call).parameters)[1:] if cls else ()


def live_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """For `Node.assigned`: each setting with its value if a config does not hold all of that, and else with None."""
    for key, layer in settings.items():
        is_layer = isinstance(layer, keras.Layer) and not _has_graph(layer)
        if is_layer and (lack := lacking_in_config(describe_layer(layer)[0], strict=False)):
            raise EditError(f"the {key} {lack} Use replace instead.")
    return {
        key: each if not isinstance(each, keras.Layer) and lacking_in(each) else None for key, each in settings.items()
    }


def describe_settings(settings: Mapping[str, Any]) -> tuple[Json, dict[str, Any]]:
    """Settings as JSON, and the live objects that they name."""
    try:
        plain = serialize(dict(settings))
    except Exception as error:
        raise EditError(f"a setting cannot be written into a config. {cause_of(error)}") from error
    return plain, live_objects(settings.values())


def _wraps_a_method(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and isinstance(inspect.unwrap(value), types.MethodType)
