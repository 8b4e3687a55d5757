"""Working out a graph's shapes, with no model and no allocation. Only layers that an edit reaches are looked at."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, NoReturn

import keras

from regraft.errors import EditError, cause_of, suggest
from regraft.graph.model_config import HEADER_KEYS
from regraft.graph.nests import leaves, sharing
from regraft.graph.shapes import CheckedGraph, ConfigFormat, LayerFacts, TensorSpec, sizes_agree
from regraft.graph.structure import OUTERMOST, Call, Graph, Node, Original, Ref, Reference, map_refs
from regraft.graph.wiring import CallKey, call_order
from regraft.model.attribute_following import with_attributes_followed
from regraft.model.config_names import defined_in, find_stock, home_of, is_stock
from regraft.model.config_safety import LambdaKeys, safe_config, safe_node
from regraft.model.copying import blank_copy, original_of
from regraft.model.inner_calls import trace_calls
from regraft.model.internals import layers_within, sublayers
from regraft.model.keras_context import custom_objects, own_generators, own_generators_for
from regraft.model.quantization import unquantized_specs
from regraft.model.remaking import CannotTake, LayerError, call_symbolically, has_other_settings, remake, set_flags
from regraft.model.variables import describe_variables, parts_of, trainable_flags, unallocated

Specs = tuple[TensorSpec, ...]
_Outputs = dict[CallKey, Specs]
_INPUT_ALIASES = ("shape", "ragged", "optional")
_FAMILIES = ("ReLU", "Conv2D", "BatchNormalization", "MaxPooling2D", "Dropout", "Flatten")
_TAKE_ONE_TENSOR = (
    *(home_of(getattr(keras.layers, name)) for name in _FAMILIES),
    *(f"{getattr(keras.layers, name).__module__}." for name in ("Dense", "EinsumDense", "Embedding", "Masking")),
)


def check(graph: Graph, previous: CheckedGraph | None = None) -> CheckedGraph:
    """Raises `EditError` unless every layer can be made and takes its inputs."""
    return GraphChecker(graph, previous).checked()


def check_partly(graph: Graph, previous: CheckedGraph, broken: Collection[str]) -> tuple[CheckedGraph, dict[str, str]]:
    """The part of a graph that works, with no outputs, and by path what `check` would say of each layer that fails.

    The layers at the paths in `broken` are left out, as are those that fail and all that either feed.
    """
    return GraphChecker(replace(graph, outputs=[]), previous).partly_checked(broken)


def check_uses(graph: Graph, user: str, uses: Iterable[Reference], layer: str = "") -> None:
    """Refuses a graph that lacks a layer or weight which something uses from outside, as a closure does."""
    for identity, path in uses:
        node = graph.by_identity.get(identity)
        if identity != OUTERMOST and (
            not node or (path and path not in parts_of(node.original and node.original.layer))
        ):
            raise EditError(f"{user} uses a layer or weight that would be gone. Change that first.", layer=layer)


def blank_parts(graph: Graph, known: Mapping[int, Node] | None = None) -> Callable[[Reference], Any]:
    """Resolves references to parts that have no values. `known` are nodes that are further on than the graph's."""

    def resolve(reference: Reference) -> Any:
        node = graph.by_identity.get(reference.identity)
        node = node and (known or {}).get(node.identity, node)
        return parts_of(node.original.layer).get(reference.path, reference) if node and node.original else reference

    return resolve


def policy_of(graph: Graph) -> Any:
    """The dtype policy of a model whose settings have one."""
    written, objects = safe_config(graph.settings["dtype"], None)
    try:
        with custom_objects(objects):
            return keras.dtype_policies.get(written)
    except Exception as error:
        raise EditError(f'the model "{graph.settings["name"]}" cannot have this dtype. {cause_of(error)}') from error


@functools.cache
def installed_format() -> ConfigFormat:
    """How the installed Keras writes a model's config."""
    x = keras.Input((1,), name="x")
    chain = keras.Sequential([keras.Input((1,), name="x"), keras.layers.Identity(name="same")], name="chain")
    written = keras.saving.serialize_keras_object(keras.Model(x, chain(x), name="probe"))
    nested = written["config"]["layers"][1]
    return ConfigFormat(
        functional_header={key: written[key] for key in HEADER_KEYS},
        writes_build_input_shape="build_input_shape" in nested["config"],
    )


class GraphChecker:
    """Goes through a graph's calls in order. Use `check`, unless each layer is to be vetted before it is made."""

    def __init__(self, graph: Graph, previous: CheckedGraph | None) -> None:
        self._graph, self._before = graph, previous.graph if previous else None
        self._claims: LambdaKeys = {}
        self._nodes: dict[int, Node] = {}
        self._resolve = blank_parts(graph, self._nodes)
        self._previous = previous.facts if previous else {}
        self._old_tensors = previous.tensors if previous else {}
        self._old_nodes = {node.identity: node for _, node in previous.graph.walk()} if previous else {}
        self.facts: dict[int, LayerFacts] = {}
        self.tensors: dict[int, Mapping[int, Specs]] = {}

    def checked(self) -> CheckedGraph:
        graph = with_attributes_followed(self._check(self._graph), self._before)
        for path, user, uses in _uses_in(graph):
            check_uses(graph, user, uses, path)
        return CheckedGraph(graph, self.facts, self.tensors, installed_format(), trace_calls)

    def partly_checked(self, broken: Collection[str]) -> tuple[CheckedGraph, dict[str, str]]:
        graph, nodes, found, problems = self._graph, dict(self._graph.nodes), _Outputs(), {}
        left_out = _with_all_fed(graph, broken)
        for name, index in call_order(graph):
            try:
                if name not in left_out:
                    self._check_call(graph, nodes, found, name, index)
            except EditError as error:
                problems[error.layer] = str(error)
                left_out |= _with_all_fed(graph, [name, error.layer])
        whole = graph.with_nodes(nodes.values())
        with suppress(EditError):  # The attribute then uses what is gone, which is said below.
            whole = with_attributes_followed(whole, self._before)
        for path, user, uses in _uses_in(whole):
            try:
                check_uses(whole, user, uses)
            except EditError as error:
                problems.setdefault(path, str(error))
        rest = self._recorded(graph, {name: node for name, node in nodes.items() if name not in left_out}, found)
        facts = {identity: each for identity, each in self.facts.items() if identity in rest.by_identity}
        tensors = {identity: each for identity, each in self.tensors.items() if identity in rest.by_identity}
        return CheckedGraph(rest, facts, tensors, installed_format(), trace_calls), problems

    def _check(self, graph: Graph) -> Graph:
        nodes = dict(graph.nodes)
        found = self._flow(graph, nodes, {})
        if "dtype" in graph.settings:
            policy_of(graph)
        if graph.model_class and graph.began_sequential and not graph.is_sequential:
            _refuse_to_lose_methods(graph.model_class)
        return self._recorded(graph, nodes, found)

    def _recorded(self, graph: Graph, nodes: dict[str, Node], found: _Outputs) -> Graph:
        """Records the shapes, and returns the graph of those nodes, which have their defaults filled in."""
        for name, node in nodes.items():
            own = {index: found[name, index] for index in range(len(node.calls))}
            old = self._old_tensors.get(node.identity)
            self.tensors[node.identity] = old if old == own else own  # Shared, since undo keeps every revision.
        if graph.own and graph.own.original:
            variables = describe_variables(graph.own.original.layer)
            self.facts[graph.own.identity] = LayerFacts(graph.own.spec, None, (), (), variables)
        return graph.with_nodes(nodes.values())

    def _flow(self, graph: Graph, nodes: dict[str, Node], given: Mapping[str, TensorSpec]) -> _Outputs:
        """The outputs of every call. `given` are those of the inputs of a nested model."""
        found = _Outputs()
        for name, index in call_order(graph):
            if name in given:
                found[name, index] = (given[name],)
            else:
                self._check_call(graph, nodes, found, name, index)
        for ref in graph.output_refs:
            self._tensor(nodes, found, ref)
        return found

    def _check_call(self, graph: Graph, nodes: dict[str, Node], found: _Outputs, name: str, index: int) -> None:
        """Adds its outputs to `found`, and puts the checked node into `nodes`."""
        node, tensor = nodes[name], functools.partial(self._tensor, nodes, found)
        call = node.calls[index]
        facts = self._previous.get(node.identity) if self._old_nodes.get(node.identity) is node else None
        is_simple = len(node.calls) == 1 and not _uses_others(node)
        if facts and is_simple and not self._has_changed(node, facts, call, tensor):
            found[name, index] = self.facts.setdefault(node.identity, facts).first_outputs
            if len(facts.first_outputs) == 1:
                return
        specs = map_refs([call.args, call.kwargs], tensor)
        if node.inner:
            nodes[name], found[name, index] = self._nested(node, specs)
        else:
            with self._blaming(node, specs):
                nodes[name], found[name, index] = self._layer(node, specs)
        if graph.is_sequential and len(found[name, index]) > 1 and name != graph.outputs.layer:
            self._refuse(node, "would give several outputs, but a Sequential passes on only one.")

    def _tensor(self, nodes: dict[str, Node], found: _Outputs, ref: Ref) -> TensorSpec:
        outputs = found[ref.source]
        if ref.output >= len(outputs):
            with self._blaming(source := nodes[ref.layer]):
                raise EditError(f"output {ref.output} of {source.label} is in use, but it would be gone.")
        return outputs[ref.output]

    @contextmanager
    def _blaming(self, node: Node, call: Any = ()) -> Iterator[None]:
        try:
            yield
        except EditError as error:
            blamed = _blamed(error, self._graph.paths[node.identity], node)
            blamed.input_width = next((shape[-1] for shape in _shapes_in(call)[:1] if shape), None)
            raise blamed from error.__cause__

    @contextmanager
    def _inside(self, model: Node) -> Iterator[None]:
        """What none of its layers is blamed for is the nested model's own fault."""
        try:
            yield
        except EditError as error:
            if error.layer:
                raise
            path = self._graph.paths[model.identity]
            raise EditError(f"{_within(path.split('/'))}{error}", layer=path) from error.__cause__

    def _refuse(self, node: Node, problem: str) -> NoReturn:
        raise _blamed(LayerError(node, problem), self._graph.paths[node.identity], node)

    def _has_changed(self, node: Node, facts: LayerFacts, call: Call, tensor: Callable[[Ref], TensorSpec]) -> bool:
        """Whether a layer that the edit has left alone is fed other shapes, now or in an earlier call of its model."""
        return self.facts.get(node.identity, facts) is not facts or tuple(map(tensor, call.refs)) != facts.first_inputs

    def _layer(self, node: Node, call: Any) -> tuple[Node, Specs]:
        facts = self.facts.get(node.identity)
        if facts is None:
            facts = self._previous.get(node.identity)
            if facts is None or facts.first_call != call or not _same_layer(self._old_nodes[node.identity], node):
                earlier = facts if facts and _computes_alike(self._old_nodes[node.identity], node) else None
                node, facts = self._examine(node, call)
                if earlier and earlier.first_call == call:
                    facts.flop_counts.update(earlier.flop_counts)
            self.facts[node.identity] = facts
            node = self._nodes[node.identity] = node if node.spec is facts.spec else replace(node, spec=facts.spec)
        node = self._nodes.get(node.identity, node)  # A model that is nested twice has the same nodes in both places.
        return node, facts.first_outputs if facts.first_call == call else self._outputs(node, call)

    def _outputs(self, node: Node, call: Any) -> Specs:
        assert node.original is not None
        known = next((outputs for its_call, outputs in node.original.calls if its_call == call), None)
        if known is not None and not (self._previous and _uses_others(node)):
            return tuple(known)
        layer = blank_copy(node.original, self._resolve)
        with _taking(node, call), own_generators_for([node]), unallocated():
            return _not_empty(call_symbolically(node, layer, call))

    def _examine(self, node: Node, call: Any) -> tuple[Node, LayerFacts]:
        """The node with an original that has its settings and takes `call`."""
        old = node.original
        if old and _is_built_for(old, call) and not has_other_settings(node):
            node = replace(
                node, spec=old.spec if node.spec == old.spec else node.spec, original=self._renamed_or_frozen(node, old)
            )
            outputs = self._outputs(node, call)
        else:
            node, outputs = self._remade(node, call)
        original = node.original
        assert original is not None
        variables = describe_variables(original.layer)
        is_quantized = any(part.quantization_mode for part in layers_within(original.layer))
        with own_generators() if is_quantized else nullcontext():
            unquantized = unquantized_specs(original.layer, variables) if is_quantized else None
        return node, LayerFacts(node.spec, original.build_config, call, outputs, variables, unquantized)

    def _renamed_or_frozen(self, node: Node, old: Original) -> Original:
        if (old.layer.name, old.spec, old.flags) == (node.name, node.spec, node.flags):
            return old
        layer = blank_copy(old)
        layer.name = node.name
        if isinstance(layer, keras.Layer) and (old.spec["config"].get("trainable"), old.flags) != _freezing(node):
            flags = dict.fromkeys(trainable_flags(layer), node.trainable)
            if flags.keys() - node.flags.keys():
                flags |= self._frozen_from_the_start(node, old)
            set_flags(layer, {**flags, **node.flags})
        return replace(old, layer=layer, spec=node.spec, flags=node.flags)

    def _frozen_from_the_start(self, node: Node, old: Original) -> Mapping[str, bool]:
        """Unfreezing leaves frozen what the layer itself has made so, such as the kernel under a LoRA."""
        if node.trainable and (sublayers(old.layer) or getattr(old.layer, "lora_enabled", False)):
            with suppress(Exception), own_generators():  # No config makes it.
                plain = replace(node, original=None)
                return trainable_flags(remake(plain, old.calls[0][0], self._resolve).layer)
        return {}

    def _remade(self, node: Node, call: Any) -> tuple[Node, Specs]:
        if node.original is None or has_other_settings(node):
            safe = safe_node(node, self._graph.paths[node.identity], self._claims)
            node = replace(safe, objects=node.objects) if _same_objects(node.objects, safe.objects) else safe
        with _taking(node, call), own_generators(node.name):
            remade = remake(node, call, self._resolve)
            outputs = _not_empty(remade.outputs)
        outside = {id(self._resolve(each)): each for each in (node.original.uses if node.original else ())}
        original = original_of(remade.layer, outside, ((call, outputs),))
        written = original.spec["config"]
        if node.is_input and (unknown := [key for key in node.settings if key not in (*written, *_INPUT_ALIASES)]):
            raise LayerError(node, f'has no setting "{unknown[0]}". {suggest(unknown[0], written)}')
        spec = sharing(original.spec, node.spec)
        original = replace(original, spec=spec, flags=node.flags, is_its_config=remade.is_its_config)
        return replace(node, spec=spec, original=original, assigned={}), outputs

    def _nested(self, node: Node, call: Any) -> tuple[Node, Specs]:
        inner = node.inner
        assert inner is not None
        incoming = list(leaves(call[0][:1] or call[1].get("inputs"), TensorSpec))
        names = [ref.layer for ref in inner.input_refs]
        if len(incoming) != len(names):
            self._refuse(node, f"takes {len(names)} inputs, but would get {len(incoming)}.")
        first = node.identity not in self.tensors
        for at, (name, spec) in enumerate(zip(names, incoming, strict=True)):
            declared = inner.nodes[name].settings.get("batch_shape")
            if isinstance(declared, list) and declared[-1:] == [1] and sizes_agree(spec.shape, declared[:-1]):
                spec = incoming[at] = replace(spec, shape=(*spec.shape, 1))  # Keras adds the axis.
            if isinstance(declared, list) and not sizes_agree(spec.shape, declared):
                if not first:
                    self._refuse(node, f"is called on shapes {tuple(declared)} and {spec.shape}.")
                inner = inner.with_node(inner.nodes[name].with_settings({"batch_shape": list(spec.shape)}))
        if first:
            self.tensors[node.identity] = {}
            with self._inside(node):
                inner = self._check(inner)
        # The model may declare (None, None, 3) and be given (32, 32, 3), so its outputs follow what it is given.
        given = {
            name: replace(self.tensors[inner.nodes[name].identity][0][0], shape=spec.shape)
            for name, spec in zip(names, incoming, strict=True)
        }
        with self._inside(node):
            found = self._flow(inner, dict(inner.nodes), given)
        outputs = tuple(found[ref.source][ref.output] for ref in inner.output_refs)
        return node.with_inner(inner), found[inner.outputs.source] if inner.is_sequential else outputs


# Wording a refusal


@contextmanager
def _taking(node: Node, call: Any) -> Iterator[None]:
    """Says why a layer does not take its inputs."""
    _refuse_a_list(node, call)
    try:
        yield
    except EditError:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, CannotTake) else error
        assert cause is not None
        shapes = " and ".join(str(spec.shape) for spec in leaves(call, TensorSpec))
        raise LayerError(
            node, f"cannot take input of shape {shapes}. {cause_of(cause)}{_remedy(node, call)}"
        ) from cause


def _not_empty(outputs: Specs) -> Specs:
    """Beside others, an empty tensor may stand for one that was not asked for, such as a cache."""
    if outputs and all(any(size is not None and size < 1 for size in spec.shape) for spec in outputs):
        raise ValueError(f"Its output would be empty, with shape {outputs[0].shape}")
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


def _refuse_a_list(node: Node, call: Any) -> None:
    """Some of these layers take a list when shapes are worked out, and then stack it along the batch."""
    if (count := len(list(leaves(call[0][:1], TensorSpec)))) > 1:
        cls = find_stock(node.spec.get("module"), node.class_name, function=False)
        if cls and defined_in(cls, _TAKE_ONE_TENSOR):
            raise LayerError(
                node, f"takes one input, but would get {count}. Merge them first, with a Concatenate or an Add."
            )


def _refuse_to_lose_methods(cls: type) -> None:
    """A Sequential that is no longer a chain is built as a plain Functional model."""
    own = (name for base in cls.__mro__ if not is_stock(base) for name in vars(base))
    if lost := [name for name in own if name[0] != "_" and hasattr(keras.Model, name) and "config" not in name]:
        raise EditError(
            f'a {cls.__name__} is a Sequential, which must stay a chain. Otherwise it would lose its "{lost[0]}".'
        )


def _blamed(error: EditError, path: str, node: Node) -> EditError:
    """The refusal of a layer, with its whole path. One that has a `layer` names that path already."""
    if isinstance(error, LayerError):
        return EditError(f'"{path}" ({node.class_name}) {error.problem}', layer=path)
    return EditError(f"{'' if error.layer else _within(path.split('/')[:-1])}{error}", layer=path)


def _within(models: list[str]) -> str:
    return "".join(f'in "{name}", ' for name in models)


# Asking about nodes


def _shapes_in(call: Any) -> list[Any]:
    return [spec.shape for spec in leaves(call, TensorSpec)]


def _with_all_fed(graph: Graph, paths: Iterable[str]) -> set[str]:
    """The names of the outermost layers that are or hold those, and of all that depend on them."""
    names = {path.partition("/")[0] for path in paths}
    while fed := {name for name, node in graph.nodes.items() if not names.isdisjoint(node.feeders)} - names:
        names |= fed
    return names


def _uses_in(graph: Graph) -> Iterator[tuple[str, str, Iterable[Reference]]]:
    """Each layer or model that uses others: its path, the words for it, and what it uses."""
    for prefix, node in graph.layers():
        if node.original and node.original.uses:
            user = node.label if node.calls else f'an attribute of "{prefix[:-1] or graph.settings["name"]}"'
            yield prefix[:-1], user, node.original.uses


def _same_layer(old: Node, new: Node) -> bool:
    alike = (old.name, old.spec, old.flags, old.original) == (new.name, new.spec, new.flags, new.original)
    return alike and old.objects == new.objects and not new.assigned and not _uses_others(new)


def _computes_alike(old: Node, new: Node) -> bool:
    """Whether it is at most renamed, frozen or unfrozen."""
    return bool(new.original and new.original is old.original) and not has_other_settings(new) and not _uses_others(new)


def _uses_others(node: Node) -> bool:
    """Such a layer is checked each time, since what it uses may have changed."""
    return bool(node.original and node.original.uses)


def _same_objects(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    return old.keys() == new.keys() and all(old[key] is new[key] for key in old)


def _freezing(node: Node) -> tuple[Any, Mapping[str, bool]]:
    return node.settings.get("trainable"), node.flags


def _is_built_for(original: Original, call: Any) -> bool:
    if not all(part.built for part in layers_within(original.layer)[:1]):
        return False
    return any(_shapes_in(known) == _shapes_in(call) for known, _ in original.calls)
