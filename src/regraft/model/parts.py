"""A subclassed model whose own step runs the models that it holds, and the graph that has those side by side."""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import keras

from regraft.errors import EditError, cause_of, some
from regraft.graph.layer_paths import free_name, looks_automatic
from regraft.graph.nests import leaves, substitute
from regraft.graph.shapes import TensorSpec
from regraft.graph.structure import Call, Graph, Node, Ref, Reference
from regraft.model.class_source import reads_from
from regraft.model.copying import header_of
from regraft.model.internals import Functional, layers_within, sublayers
from regraft.model.layer_attributes import attributes_in
from regraft.model.traced_models import call_parameters_of
from regraft.model.variables import UnallocatedVariables, holding_attributes, make_unallocated, variables_of

STEPS = ("train_step", "compute_loss", "test_step")


class SeenCall(NamedTuple):
    """How a part is called: `call` has a `TensorSpec` for each tensor. `outputs` is empty if they are not known."""

    call: Call
    outputs: tuple[TensorSpec, ...] = ()


class Part(NamedTuple):
    """`seen` is None for one whose inputs are known without it: it declares them, or has a node already."""

    layer: Any
    name: str
    seen: SeenCall | None


def has_call(cls: Any) -> bool:
    return cls.call is not keras.Model.call


def check_can_run(graph: Graph, step: str) -> None:
    """Refuses a model with parts that has neither a `call` nor that step of its own."""
    cls: Any = graph.model_class
    if not graph.has_parts or has_call(cls) or getattr(cls, step) is not getattr(keras.Model, step):
        return
    if step == "test_step":
        raise EditError(f"the {cls.__name__} has no test_step() and no call(), so it has losses only in training.")
    raise EditError(f"the {cls.__name__} has no call(). Ask one of its parts, as in {a_part_in(graph)}.predict(x).")


def a_part_in(graph: Graph) -> str:
    """The code that gets one, for a message."""
    models = {Reference(node.identity): node.name for node in graph.nodes.values() if node.inner}
    attributes = graph.attributes.items()
    named = (f"editor.model.{name}" for name, each in attributes if isinstance(each, Reference) and each in models)
    return next(named, f'editor.model.get_layer("{next(iter(models.values()), graph.output_refs[0].layer)}")')


def trains_parts(model: Any) -> bool:
    """Whether it is a subclassed model that has no `call`, or whose step itself uses a model that it holds."""
    if isinstance(model, keras.Sequential | Functional):
        return False
    held = {name for name, value in attributes_in(model).items() if next(leaves(value, keras.Model), None) is not None}
    reads = (read for read in reads_from(type(model), STEPS) if read.line.code.co_name != "call")
    return (
        not has_call(type(model))
        or _needs_more_arguments(model)
        or any(read.is_own and read.name in held for read in reads)
    )


def made_again(model: Any, paths: Collection[str]) -> tuple[Any, UnallocatedVariables]:
    """One whose own weights at those paths can be drawn. Each argument of its constructor is the attribute so named."""
    cls, attributes = type(model), attributes_in(model)
    arguments = {name: attributes[name] for name in inspect.signature(cls.__init__).parameters if name in attributes}
    refusal = f"only the constructor of {cls.__name__} can make {some(list(paths))} anew"
    try:
        again, made = make_unallocated(lambda: cls(**arguments))
    except Exception as error:
        raise EditError(
            f"{refusal}, and the model's attributes do not have its arguments. {cause_of(error)}"
        ) from error
    if not variables_of(again).keys() >= set(paths):
        raise EditError(f"{refusal}, and it does not.")
    return again, made


def _needs_more_arguments(model: Any) -> bool:
    """Than Keras' own steps give to `call`."""
    _, *others = call_parameters_of(type(model)).values()
    needed = (each for each in others if each.kind is each.POSITIONAL_OR_KEYWORD and each.default is each.empty)
    return any(each.name not in ("training", "mask") for each in needed)


def outermost_layers(model: Any) -> list[Any]:
    """The layers and models that it holds, without those that are also inside one of the others."""
    inside = {id(each) for layer in sublayers(model) for each in layers_within(layer)[1:]}
    return [layer for layer in sublayers(model) if id(layer) not in inside]


def declares_inputs(layer: Any) -> bool:
    first = sublayers(layer)[:1] if isinstance(layer, keras.Sequential) else ()
    return isinstance(layer, Functional) or any(isinstance(each, keras.layers.InputLayer) for each in first)


def parts_in(model: Any, seen: Mapping[int, SeenCall], known: Mapping[int, Node]) -> list[Part]:
    """Those whose inputs can be told. One with an automatic name, or with another's, is named after its attribute.

    `seen` and `known` go by the layers' ids.
    """
    layers, attributes, parts = outermost_layers(model), holding_attributes(model), list[Part]()
    for layer in layers:
        is_told = declares_inputs(layer) or id(layer) in known
        call = None if is_told else seen.get(id(layer)) or _as_built(layer)
        is_vague = looks_automatic(layer.name, type(layer).__name__) or sum(e.name == layer.name for e in layers) > 1
        name = attributes.get(id(layer), layer.name) if is_vague and id(layer) not in known else layer.name
        if is_told or call:
            parts.append(Part(layer, free_name(name, [part.name for part in parts]), call))
    return parts


def _as_built(layer: Any) -> SeenCall | None:
    shape = (layer.get_build_config() or {}).get("input_shape") if layer.built else None
    if not shape or not all(isinstance(size, int | None) for size in shape):
        return None
    return SeenCall(Call([TensorSpec((None, *shape[1:]), layer.input_dtype)]))


def side_by_side(
    parts: Sequence[Part], nodes: Sequence[Node], earlier: Graph | None
) -> tuple[dict[str, Node], list[Ref], list[Ref]]:
    """The nodes, inputs and outputs of the graph. `nodes` are the parts', and `earlier` is the graph they were in."""
    taken, found = {part.name for part in parts}, list[Node]()
    for part, node in zip(parts, nodes, strict=True):
        if earlier and node.feeders and earlier.nodes.keys() >= set(node.feeders):
            found += [*map(earlier.nodes.__getitem__, node.feeders), node]
        else:
            found += _with_inputs(part, node if node.name == part.name else node.named(part.name), taken)
    return (
        {node.name: node for node in found},
        [Ref(node.name) for node in found if node.is_input],
        outputs_of_all(found),
    )


def outputs_of_all(nodes: Sequence[Node]) -> list[Ref]:
    counts = ((node.name, len(node.inner.output_refs) if node.inner else 1) for node in nodes if not node.is_input)
    return [Ref(name, 0, output) for name, count in counts for output in range(count)]


def _with_inputs(part: Part, node: Node, taken: set[str]) -> Iterator[Node]:
    """An input for each tensor that the part takes, and then its node, which is called on them."""
    inputs: list[Node] = []

    def input_for(spec: TensorSpec) -> Ref:
        taken.add(name := free_name(f"{node.name}_input", taken))
        config = {"batch_shape": list(spec.shape), "dtype": spec.dtype, "sparse": spec.sparse, "name": name}
        inputs.append(Node(name, {**header_of(keras.layers.InputLayer), "config": config}, (Call(),)))
        return Ref(name)

    def declared(ref: Ref) -> TensorSpec:
        assert node.inner is not None
        settings = node.inner.nodes[ref.layer].settings
        return TensorSpec(tuple(settings["batch_shape"]), settings["dtype"], bool(settings.get("sparse")))

    if part.seen:
        call = [part.seen.call.args, part.seen.call.kwargs]
        if node.original and part.seen.outputs and part.layer.built:
            node = replace(node, original=replace(node.original, calls=((call, part.seen.outputs),)))
    else:
        assert node.inner is not None
        call = [[substitute(node.inner.inputs, lambda each: isinstance(each, Ref), declared)], {}]
    args, kwargs = substitute(call, lambda each: isinstance(each, TensorSpec), input_for)
    yield from inputs
    yield replace(node, calls=(Call(args, kwargs),))
