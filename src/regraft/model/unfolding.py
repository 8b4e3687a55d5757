"""Turning subclassed models into Functional ones, where that is sure to compute the same, and else into one block."""

import inspect
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import keras

from regraft.errors import EditError, cause_of
from regraft.graph.edits import FIRST_INPUT
from regraft.graph.layer_paths import FreeNames, stem_of
from regraft.graph.nests import substitute
from regraft.graph.shapes import TensorSpec, is_shape
from regraft.graph.structure import Call
from regraft.model.call_tracing import (
    CannotFollow,
    check_arguments,
    form_of,
    line_naming,
    nodes_before,
    traced_outputs,
)
from regraft.model.class_source import methods_from, methods_of, reads_from, writes_in
from regraft.model.config_names import defined_in, home_of
from regraft.model.copying import Copier
from regraft.model.internals import (
    Functional,
    built_shapes,
    calls_in,
    layers_within,
    origin_of,
    set_call_signature,
    sublayers,
)
from regraft.model.layer_attributes import attributes_in
from regraft.model.model_arguments import correct_arguments
from regraft.model.out_of_memory import out_of_memory_in
from regraft.model.remaking import arguments, spec_of, symbolic
from regraft.model.traced_models import call_parameters_of, is_subclassed, layers_in_graph, traced_class
from regraft.model.trial_runs import Outcome, called, is_symbolic, made_up, outcome_of, trying, twin_of
from regraft.model.variables import UnallocatedVariables, make_unallocated

_MODES: tuple[dict[str, bool], ...] = ({}, {"training": False}, {"training": True})
_GRAPH_NAMES = frozenset(dir(Functional)) - frozenset(dir(keras.Model)) | {"output_names"}


class Unfolded:
    """A copy of a model or layer, on the same variables, in which each model that can be followed is Functional.

    One that neither is nor holds a subclassed model is not copied.

    Attributes:
        model: The copy. If the model itself cannot be followed, a Functional one whose only layer is the copy.
        is_block: Whether that is so.
        reasons: Why each subclassed model that is left cannot be followed, by its id.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.is_block = model, False
        self.reasons: dict[int, str] = {}
        self._sources: dict[int, Any] = {}
        if any(map(is_subclassed, within := layers_within(model))):
            copier = Copier([model], {})
            self.model = copier(model)
            self._sources = {id(copier(each)): each for each in within}
        for each in filter(is_subclassed, reversed(layers_within(self.model))):
            correct_arguments(each)
        self._copies = {id(each): copier(each) for each in self._sources.values()}

    def source_of(self, layer: Any) -> Any:
        """The one that it was copied from, which the user's losses may refer to, if that has all its variables."""
        source = self._sources.get(id(layer), layer)
        return source if source is layer or len(source.variables) == len(layer.variables) else layer

    def outermost(self, sample: Any) -> None:
        """`sample` has a `TensorSpec` for each of the data's inputs, if there is data."""
        model = self.model
        if not is_subclassed(model):
            return self.within(model)
        inputs = working_inputs(model, sample)
        # As for any model, numbers go in as floats, unless it needs them as they are, or as it would cast them.
        forms = [
            _cast(inputs, keras.config.floatx(), "int", "float"),
            inputs,
            _cast(inputs, model.input_dtype, "float"),
        ]
        for declared in {_dtypes(each): each for each in forms}.values():
            if self.unfold(model, declared, inputs):
                return None
        ends = _input_layers(inputs, {model.name})
        self.model, self.is_block = Functional(ends, called(model, ends), name=model.name), True
        return None

    def part(self, source: Any, call: Call | None) -> Any:
        """The copy of a layer that is called by no graph yet, unfolded for a call on `TensorSpec`s."""
        layer = self._copies.get(id(source), source)
        if is_subclassed(layer) and call:
            args, kwargs = arguments(call.args, call.kwargs, TensorSpec, symbolic)
            self._nested(layer, [(args, kwargs)])
        else:
            self.within(layer)
        return layer

    def within(self, model: Any) -> None:
        """Unfolds the subclassed models that a graph calls."""
        if not isinstance(model, keras.Sequential | Functional):
            return
        for layer in sublayers(model) if isinstance(model, keras.Sequential) else layers_in_graph(model):
            if not is_subclassed(layer):
                self.within(layer)
            elif id(layer) not in self.reasons and (nodes := calls_in(model, layer)):
                self._nested(layer, [(node.arguments.args, node.arguments.kwargs) for node in nodes])

    def _nested(self, model: Any, calls: list[tuple[Any, Any]]) -> None:
        forms = {repr(substitute(args, is_symbolic, lambda each: (each.shape, each.dtype))) for args, _ in calls}
        if len(forms) > 1 or any(len(args) != 1 or kwargs.keys() - {"training", "mask"} for args, kwargs in calls):
            reason = "is given several arguments, or inputs of several shapes"
            self.reasons[id(model)] = str(CannotFollow(line_naming(type(model)), reason))
            return
        inputs = calls[0][0][0]
        if not all(each.built for each in layers_within(model)):
            working_inputs(model, substitute(inputs, is_symbolic, spec_of))
        self.unfold(model, inputs)

    def unfold(self, model: Any, inputs: Any, tried_on: Any = None) -> bool:
        """Makes a subclassed model of the copy a Functional one for those symbolic tensors, if it can be followed."""
        try:
            _check_source(model)
            takes_training = _compare(model, inputs, inputs if tried_on is None else tried_on)
        except CannotFollow as error:
            self.reasons[id(model)] = str(error)
            return False
        self.reasons.pop(id(model), None)
        _give_graph(model, inputs, takes_training)
        self.within(model)
        return True


# Inputs


def working_inputs(model: Any, sample: Any) -> Any:
    """Symbolic tensors that the model runs on, from how it was built and from the data. Afterwards it is built."""
    failures = []
    for inputs in _possible_inputs(model, sample):
        try:
            _build(twin_of(model), inputs)
        except Exception as error:
            if out_of_memory_in(error):
                raise
            failures.append((inputs, error))
            continue
        if not all(each.built for each in layers_within(model)):
            _build(model, inputs).fill_rest()
        return inputs
    label = f'"{model.name}" ({type(model).__name__})'
    if not failures:
        raise EditError(f"{label} has never been called, so its inputs are unknown. Call it on a batch, or give data=.")
    inputs, cause = failures[0]
    shapes = " and ".join(str(each.shape) for each in keras.tree.flatten(inputs))
    advice = " Give data=, which tells the dtypes." if sample is None else ""
    raise EditError(f"{label} cannot take input of shape {shapes}. {cause_of(cause)}{advice}") from cause


def _build(model: Any, inputs: Any) -> UnallocatedVariables:
    mode = {} if _has_default_mode(type(model)) else {"training": False}
    with trying(seed=""):
        return make_unallocated(lambda: model(made_up(inputs), **mode))[1]


def _possible_inputs(model: Any, sample: Any) -> Iterator[Any]:
    """Keras notes the shapes that built it, and no dtypes. A size in which the data differs is left open."""
    shapes = built_shapes(model)
    if shapes is None and sample is None and model.built:  # Its `call` needs values. Its first layer is the best guess.
        shapes = next(filter(None, map(built_shapes, sublayers(model))), None)
    built = shapes and substitute(shapes, is_shape, lambda shape: keras.KerasTensor((None, *shape[1:])))
    if sample is not None:
        given = substitute(sample, lambda part: isinstance(part, TensorSpec), symbolic)
        with suppress(ValueError, TypeError):  # They are not of one structure or rank.
            yield keras.tree.map_structure(_of_either_shape, given, given if built is None else built)
        yield given
    for dtype in () if built is None else (keras.config.floatx(), "int32", "string"):
        yield substitute(built, is_symbolic, lambda each: keras.KerasTensor(each.shape, dtype))  # noqa: B023


def _of_either_shape(given: Any, built: Any) -> Any:
    shape = (size if size == other else None for size, other in zip(given.shape, built.shape, strict=True))
    return keras.KerasTensor(tuple(shape), given.dtype)


def _cast(inputs: Any, dtype: str, *kinds: str) -> Any:
    def cast(tensor: Any) -> Any:
        return keras.KerasTensor(tensor.shape, dtype) if any(each in tensor.dtype for each in kinds) else tensor

    return substitute(inputs, is_symbolic, cast)


def _dtypes(inputs: Any) -> tuple[str, ...]:
    return tuple(each.dtype for each in keras.tree.flatten(inputs))


def _input_layers(inputs: Any, taken: set[str]) -> Any:
    """Each under its key, if it has one."""
    names, made = FreeNames(), []
    for path, tensor in keras.tree.flatten_with_path(inputs):
        stem = "_".join(str(each + 1) if isinstance(each, int) else each for each in path)
        stem = stem if path and isinstance(path[0], str) else f"{FIRST_INPUT}_{stem}".removesuffix("_")
        taken = taken | {name := names.next(stem.replace("/", "_"), taken)}
        made.append(keras.Input(batch_shape=tensor.shape, dtype=tensor.dtype, name=name))
    return keras.tree.pack_sequence_as(inputs, made)


# Whether a graph does the same


def _check_source(model: Any) -> None:
    """Refuses what no trace would show."""
    cls = type(model)
    for name, parameter in list(call_parameters_of(cls).items())[1:]:
        if name not in ("training", "mask") and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            raise CannotFollow(line_naming(cls), f'takes "{name}" besides its inputs')
    if "mask" in call_parameters_of(cls) and (line := line_naming(cls, "mask")) != line_naming(cls):
        raise CannotFollow(line, "uses the mask that it is given")
    making = set(methods_from(cls, ["__init__", "build"]))
    others = [function for each in methods_of(cls).values() for function in each if function not in making]
    read = {each.name for each in reads_from(cls, ["call"]) if each.is_own}
    for name, line in (each for function in others for each in writes_in(function)):
        if name in read and name in attributes_in(model):
            raise CannotFollow(line, f'depends on the attribute "{name}", which changes')
    hidden = _GRAPH_NAMES & {*attributes_in(model), *methods_of(cls)}
    for each in reads_from(cls, methods_of(cls).keys() - {"__init__", "build", "call"}, skipping=["call"]):
        if each.is_own and each.name in hidden:
            raise CannotFollow(each.line, f'has an attribute "{each.name}", which means something else in a graph')


def _compare(model: Any, inputs: Any, tried_on: Any) -> bool:
    """Runs the model and its graph in each mode. Returns whether `fit` and `predict` are to give it `training`."""
    cls, graph = type(model), twin_of(model)
    _give_graph(graph, inputs, takes_training=True)
    outcomes: list[Outcome] = []
    for mode in _MODES if _has_default_mode(cls) else _MODES[1:]:
        try:
            outcomes.append(outcome_of(twin_of(model), tried_on, **mode))
            agrees = outcomes[-1].agrees_with(outcome_of(graph, tried_on, **mode))
        except Exception as error:
            if out_of_memory_in(error):
                raise
            raise CannotFollow(
                line_naming(cls, "shape"), f"fails as a graph ({cause_of(error).removesuffix('.')})"
            ) from None
        if not agrees:
            line = line_naming(cls, r"training=(False|True)", "shape", "training", "mask")
            raise CannotFollow(line, f"gives other results as a graph{' in training' * mode.get('training', False)}")
    # Keras gives none to a `call` that does not name it, and then no layer is in training.
    return "training" in call_parameters_of(cls) or all(map(outcomes[0].agrees_with, outcomes[1:]))


def _has_default_mode(cls: type) -> bool:
    parameter = call_parameters_of(cls).get("training")
    return parameter is None or parameter.default is not inspect.Parameter.empty


def _give_graph(model: Any, inputs: Any, takes_training: bool) -> None:
    cls, other = type(model), twin_of(model)
    ends = _input_layers(inputs, set())
    outputs = traced_outputs(model, ends, training=True)
    nodes = nodes_before(outputs)
    check_arguments(model, nodes)
    if idle := next((each.name for each in keras.tree.flatten(ends) if origin_of(each)[1] not in nodes), None):
        raise CannotFollow(line_naming(cls), f'does not use the input "{idle}"')
    in_inference = nodes_before(traced_outputs(other, _input_layers(inputs, set()), training=False))
    branch = CannotFollow(line_naming(cls, r"(?<!training=)training(?!=)"), "does something else in training")
    called_then = set(_places_of_layers(other, in_inference))
    pairs = zip(nodes, _places_of_layers(model, nodes), strict=True)
    extra = {node for node, place in pairs if place not in called_then and _acts_only_in_training(node)}
    if list(_wiring(model, nodes, extra)) != list(_wiring(other, in_inference, ())):
        raise branch
    twins = iter(in_inference)
    for node in nodes:
        then = False if node in extra else next(twins).arguments.kwargs.get("training")
        if (now := node.arguments.kwargs.get("training")) is True and then is False:
            del node.arguments.kwargs["training"]  # It is handed on, which a graph does by itself.
        elif now != then and node not in extra:
            raise branch
    _name_apart(nodes, keras.tree.flatten(ends), model)
    try:
        graph = Functional(ends, outputs, name=model.name)
    except ValueError as error:
        raise CannotFollow(line_naming(cls), f"makes no graph ({cause_of(error).removesuffix('.')})") from None
    for name in _GRAPH_NAMES & attributes_in(model).keys():
        delattr(model, name)
    vars(model).update({name: value for name, value in vars(graph).items() if name not in vars(model)})
    object.__setattr__(model, "__class__", traced_class(cls))
    set_call_signature(model, takes_training)


def _acts_only_in_training(node: Any) -> bool:
    """As in `if training: x = self.dropout(x)`, where the graph can have the layer in either mode."""
    homes = home_of(keras.layers.Dropout), home_of(keras.layers.RandomFlip)
    return defined_in(type(node.operation), homes) and len(node.input_tensors) == len(node.outputs) == 1


def _places_of_layers(model: Any, nodes: list[Any]) -> list[int | None]:
    layers = {id(each): place for place, each in enumerate(layers_within(model))}
    return [layers.get(id(node.operation)) for node in nodes]


def _wiring(model: Any, nodes: list[Any], skipped: Collection[Any]) -> Iterator[object]:
    """Equal for two copies of a model that were traced alike, apart from the `skipped` calls."""
    nodes = [node for node in nodes if node not in skipped]
    places = {node: place for place, node in enumerate(nodes)}

    def feed(tensor: Any) -> tuple[int, int]:
        _, call, output = origin_of(tensor)
        return feed(call.input_tensors[0]) if call in skipped else (places[call], output)

    for node, layer in zip(nodes, _places_of_layers(model, nodes), strict=True):
        yield layer, form_of(node), list(map(feed, node.input_tensors))


def _name_apart(nodes: list[Any], inputs: list[Any], model: Any) -> None:
    """A subclassed model may have two layers of one name. Operations are numbered in the order of their calls."""
    held, names = set(map(id, layers_within(model))), FreeNames()
    taken = {origin_of(each)[0].name for each in inputs}
    operations = dict.fromkeys(node.operation for node in nodes if node.input_tensors)
    chosen = {each.name for each in operations if id(each) in held}
    for operation in operations:
        is_named = id(operation) in held or isinstance(operation, keras.Layer)
        if not is_named or operation.name in taken or (id(operation) not in held and operation.name in chosen):
            operation.name = names.next(
                operation.name if is_named else stem_of(type(operation).__name__), taken, chosen
            )
        taken.add(operation.name)
