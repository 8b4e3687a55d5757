"""Working out a graph's shapes, with no model and no allocation. Only layers that an edit reaches are looked at."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import keras

from regraft.errors import EditError, cause_of, suggest
from regraft.graph.nests import leaves, sharing
from regraft.graph.order import call_order
from regraft.graph.shapes import CheckedGraph, LayerFacts, Spare, TensorSpec, sizes_agree
from regraft.graph.structure import Call, Graph, Node, Ref, map_refs
from regraft.keras_bridge.describe import serialize, spec_from
from regraft.keras_bridge.dialect import installed_dialect
from regraft.keras_bridge.hollow import Hollow, hollow, make_hollow
from regraft.keras_bridge.instantiate import arguments, explain, instantiate, settle, spec_of, symbolic
from regraft.keras_bridge.lookalikes import Lookalikes
from regraft.keras_bridge.parts import layers_within
from regraft.keras_bridge.safety import Claims, admit_node
from regraft.keras_bridge.stamps import mould_of
from regraft.keras_bridge.stock import defined_in, home_of
from regraft.keras_bridge.symbols import trace_shapes
from regraft.keras_bridge.variables import describe_variables

Specs = tuple[TensorSpec, ...]
_FAMILIES = ("ReLU", "Conv2D", "BatchNormalization", "MaxPooling2D", "Dropout", "Flatten")
_TAKE_ONE_TENSOR = (
    *(home_of(getattr(keras.layers, name)) for name in _FAMILIES),
    *(f"{getattr(keras.layers, name).__module__}." for name in ("Dense", "EinsumDense", "Embedding", "Masking")),
)


def check(graph: Graph, previous: CheckedGraph | None = None) -> CheckedGraph:
    """Raises `EditError` unless every layer can be made and takes its inputs."""
    checker = Checker(graph, previous)
    return CheckedGraph(checker.check(graph), checker.facts, checker.tensors, installed_dialect())


def build_alone(node: Node, first_call: Any, *, allocating: bool = False) -> tuple[Any, Specs, Hollow, bool]:
    """The node's layer, built without values: the layer, its outputs, its variables, and `LayerFacts.builds_alone`."""

    def make() -> tuple[Any, Specs, bool]:
        try:
            layer = instantiate(node)
        except EditError:
            raise
        except Exception as error:
            raise EditError(explain(node, error)) from error
        outputs = (spec_of(layer.output),) if node.is_input else _call(node, layer, first_call)
        return layer, outputs, build_sublayers(layer, first_call)

    (layer, outputs, traced), made, allocates = (make(), Hollow(), True) if allocating else make_hollow(make)
    settle(layer, node)
    return layer, outputs, made, allocates or traced


def build_sublayers(layer: Any, call: Any) -> bool:
    """Traces a layer whose `build` leaves a sublayer unbuilt, such as a PReLU that is given as an activation."""
    if all(part.built for part in layers_within(layer)):
        return False
    count = len(layer.variables)
    args, kwargs = arguments(call[0], call[1], TensorSpec, symbolic)
    with suppress(Exception):  # Its shapes are known already. What cannot be traced here is built by its first batch.
        trace_shapes(layer.call, *args, **kwargs)
    return len(layer.variables) > count


def _call(node: Node, layer: Any, call: Any) -> Specs:
    _refuse_a_list(node, layer, call)
    try:
        args, kwargs = arguments(call[0], call[1], TensorSpec, symbolic)
        outputs = tuple(spec_of(tensor) for tensor in keras.tree.flatten(layer(*args, **kwargs)))
        if empty := next((spec for spec in outputs if any(size is not None and size < 1 for size in spec.shape)), None):
            raise ValueError(f"Its output would be empty, with shape {empty.shape}")
    except Exception as error:
        shapes = " and ".join(str(spec.shape) for spec in leaves(call, TensorSpec))
        raise EditError(
            f"{node.label} cannot take input of shape {shapes}. {cause_of(error)}{_remedy(node, call)}"
        ) from error
    return outputs


def _remedy(node: Node, call: Any) -> str:
    shapes = [spec.shape for spec in leaves(call, TensorSpec)]
    if node.class_name == "Reshape":
        key = "newshape" if node.is_operation else "target_shape"
        return f" Change its {key} in the same editor.batch(), or choose a width that it can follow."
    if node.class_name in ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate"):
        if len(set(shapes)) > 1:
            return " Make its inputs match: change both branches in one editor.batch(), or put a layer on one of them."
        if node.is_operation and len(shapes) == 1:
            return " Its constant cannot follow a width: replace the operation in the same editor.batch()."
    elif isinstance(groups := node.settings.get("groups"), int) and groups > 1:
        return f" Choose widths that are multiples of {groups}, or change its groups in the same editor.batch()."
    return ""


def _refuse_a_list(node: Node, layer: Any, call: Any) -> None:
    """Some of these layers take a list when shapes are worked out, and then stack it along the batch."""
    if defined_in(type(layer), _TAKE_ONE_TENSOR) and (count := len(list(leaves(call[0][:1], TensorSpec)))) > 1:
        raise EditError(
            f"{node.label} takes one input, but would get {count}. Merge them first, with a Concatenate or an Add."
        )


@contextmanager
def _inside(model: Node) -> Iterator[None]:
    """Gives the whole path of the layer that an error begins with."""
    try:
        yield
    except EditError as error:
        text = str(error)
        if not re.match(rf'"([^"]*/)?{re.escape(model.name)}/', text):  # A refusal of its config has the path.
            text = f'"{model.name}/{text[1:]}' if text.startswith('"') else f'in "{model.name}", {text}'
        raise EditError(text) from error.__cause__


def _same_layer(old: Node, new: Node) -> bool:
    return (old.name, old.spec, old.objects, old.flags) == (new.name, new.spec, new.objects, new.flags)


def _same_objects(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    return old.keys() == new.keys() and all(old[key] is new[key] for key in old)


class Checker:
    def __init__(self, graph: Graph, previous: CheckedGraph | None) -> None:
        self._graph = graph
        self._claims: Claims = {}
        self._lookalikes = Lookalikes()
        self._previous = previous.facts if previous else {}
        self._old_tensors = previous.tensors if previous else {}
        self._old_nodes = {node.identity: node for _, node in previous.graph.walk()} if previous else {}
        self._layers: dict[int, Any] = {}
        self.facts: dict[int, LayerFacts] = {}
        self.tensors: dict[int, Mapping[int, Specs]] = {}

    def check(self, graph: Graph) -> Graph:
        """Records facts and shapes, and returns the graph with every layer's defaults filled in."""
        nodes = dict(graph.nodes)
        found = self._flow(graph, nodes, {})
        for name, node in nodes.items():
            own = {index: found[name, index] for index in range(len(node.calls))}
            old = self._old_tensors.get(node.identity)
            self.tensors[node.identity] = old if old == own else own  # Shared, since undo keeps every revision.
        return graph.with_nodes(nodes.values())

    def _flow(self, graph: Graph, nodes: dict[str, Node], given: dict[str, TensorSpec]) -> dict[tuple[str, int], Specs]:
        found: dict[tuple[str, int], Specs] = {}

        def tensor(ref: Ref) -> TensorSpec:
            outputs = found[ref.source]
            if ref.output >= len(outputs):
                raise EditError(f"output {ref.output} of {nodes[ref.layer].label} is in use, but it would be gone.")
            return outputs[ref.output]

        for name, index in call_order(graph):
            node = nodes[name]
            call = node.calls[index]
            facts = self._previous.get(node.identity) if self._old_nodes.get(node.identity) is node else None
            if (
                facts
                and len(node.calls) == 1
                and name not in given
                and not self._has_changed(node, facts, call, tensor)
            ):
                found[name, index] = self.facts.setdefault(node.identity, facts).first_outputs
                if len(facts.first_outputs) == 1:
                    continue
            specs = map_refs([call.args, call.kwargs], tensor)
            if name in given:
                found[name, index] = (given[name],)
            elif node.inner:
                nodes[name], found[name, index] = self._nested(node, specs)
            else:
                nodes[name], found[name, index] = self._layer(node, specs)
            if graph.is_sequential and len(found[name, index]) > 1 and name != graph.outputs.layer:
                raise EditError(f"{node.label} would give several outputs, but a Sequential passes on only one.")
        for ref in graph.output_refs:
            tensor(ref)
        return found

    def _has_changed(self, node: Node, facts: LayerFacts, call: Call, tensor: Callable[[Ref], TensorSpec]) -> bool:
        """Whether a layer that the edit has left alone is fed other shapes, now or in an earlier call of its model."""
        return self.facts.get(node.identity, facts) is not facts or tuple(map(tensor, call.refs)) != facts.first_inputs

    def _layer(self, node: Node, call: Any) -> tuple[Node, Specs]:
        facts = self.facts.get(node.identity)
        if facts is None:
            facts = self._previous.get(node.identity)
            if facts is None or facts.first_call != call or not _same_layer(self._old_nodes[node.identity], node):
                node, facts = self._learn(node, call)
            self.facts[node.identity] = facts
            node = node if node.spec is facts.spec else replace(node, spec=facts.spec)
        if facts.first_call == call:
            return node, facts.first_outputs
        if node.identity not in self._layers:
            self._layers[node.identity] = build_alone(node, facts.first_call)[0]
        with hollow():
            return node, _call(node, self._layers[node.identity], call)

    def _learn(self, node: Node, call: Any) -> tuple[Node, LayerFacts]:
        facts = self._lookalikes.facts_for(node, call)
        if facts is None:
            admitted = admit_node(node, self._graph.paths[node.identity], self._claims)
            facts = self._examine(admitted, call)
            node = node if _same_objects(node.objects, admitted.objects) else replace(node, objects=admitted.objects)
            self._lookalikes.note(node, facts)
        return node, replace(facts, spec=sharing(facts.spec, node.spec))

    def _examine(self, node: Node, call: Any) -> LayerFacts:
        layer, outputs, made, builds_alone = build_alone(node, call)
        self._layers[node.identity] = layer
        try:
            entry = serialize(layer)
        except Exception as error:
            raise EditError(explain(node, error)) from error
        if node.is_input and (ignored := [key for key in node.settings if key not in entry["config"]]):
            known = list(entry["config"])
            if unknown := [key for key in ignored if key not in ("shape", "ragged", "optional")]:
                raise EditError(f'{node.label} has no setting "{unknown[0]}". {suggest(unknown[0], known)}')
        return LayerFacts(
            spec_from(entry),
            entry.get("build_config"),
            call,
            outputs,
            describe_variables(layer),
            builds_alone,
            Spare(mould) if not builds_alone and (mould := mould_of(layer, call, bool(made.assigned))) else None,
        )

    def _nested(self, node: Node, call: Any) -> tuple[Node, Specs]:
        inner = node.inner
        assert inner is not None
        incoming = list(leaves(call[0][:1] or call[1].get("inputs"), TensorSpec))
        names = [ref.layer for ref in inner.input_refs]
        if len(incoming) != len(names):
            raise EditError(f"{node.label} takes {len(names)} inputs, but would get {len(incoming)}.")
        first = node.identity not in self.tensors
        for name, spec in zip(names, incoming, strict=True):
            declared = inner.nodes[name].settings.get("batch_shape")
            if isinstance(declared, list) and not sizes_agree(spec.shape, declared):
                if not first:
                    raise EditError(f"{node.label} is called on shapes {tuple(declared)} and {spec.shape}.")
                inner = inner.with_node(inner.nodes[name].with_settings({"batch_shape": list(spec.shape)}))
        if first:
            self.tensors[node.identity] = {}
            with _inside(node):
                inner = self.check(inner)
        # The model may declare (None, None, 3) and be given (32, 32, 3), so its outputs follow what it is given.
        given = {
            name: replace(self.tensors[inner.nodes[name].identity][0][0], shape=spec.shape)
            for name, spec in zip(names, incoming, strict=True)
        }
        with _inside(node):
            found = self._flow(inner, dict(inner.nodes), given)
        outputs = tuple(found[ref.source][ref.output] for ref in inner.output_refs)
        return node.with_inner(inner), found[inner.outputs.source] if inner.is_sequential else outputs
