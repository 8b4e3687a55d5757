"""Running a graph's layers one by one, with no model. No variable is written."""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from regraft.backend import backend
from regraft.backend.interface import TensorFunction
from regraft.graph.flat_graph import FlatGraph, Step, StepKey, Wire
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Node, Original, setting_at
from regraft.model.build import build_layer
from regraft.model.cancelling import Cancelled, raise_if_cancelled
from regraft.model.check import blank_parts
from regraft.model.config_names import is_stock
from regraft.model.copying import blank_copy
from regraft.model.internals import OVERRULES_TRAINING, layers_within, make_seed_generator, mask_of, set_mask
from regraft.model.keras_context import KerasContext, own_generators, own_generators_for
from regraft.model.remaking import arguments, symbolic
from regraft.model.variables import fetch, settings_kept, unallocated, variables_of

VariableKey = tuple[int, str]
_open_scope: ContextVar[Any] = ContextVar("stateless scope", default=None)
_MOST_STEPS_TRACED = 40  # Beyond that, a trace would hold up training for more than a second.
_FUNCTIONS_KEPT = 12
_VALUES_INTO_A_BLOCK = 2**20
LossAndRest = Callable[[dict[int, Any]], tuple[Any, list[Any]]]


def quiet_about_masks() -> AbstractContextManager[Any]:
    """Keras warns of a dropped mask whenever the model is built. Once is enough."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


@functools.lru_cache(maxsize=256)
def takes_training(kind: Any) -> bool:
    """Left to its default, an augmentation takes it to be training."""
    return issubclass(kind, keras.Layer) and "training" in inspect.signature(kind.call).parameters


def run_with_random_weights(original: Original, args: Any, kwargs: Any, generator: np.random.Generator) -> list[Any]:
    """A layer's outputs, to see what kind of values it gives whatever it has learned."""
    layer = blank_copy(original)
    weights = [each for each in variables_of(layer).values() if "float" in each.dtype]
    drawn = [generator.standard_normal(each.shape, np.float32) for each in weights]
    values = [(each, abs(new) if "variance" in each.name else new) for each, new in zip(weights, drawn, strict=True)]
    with (
        own_generators(),
        keras.StatelessScope(values, initialize_variables=False),
        backend.no_gradients(),
        quiet_about_masks(),
    ):
        return list(keras.tree.flatten(layer(*args, **kwargs)))


# One pass, as for a refit


class LayerObjects:
    """Layer objects for runners to share, since making one takes longer than calling it.

    `built` are those of a model that exists, by identity, with the graph that it was built from.
    """

    def __init__(self, checked: CheckedGraph, built: Mapping[int, Any]) -> None:
        self._facts, self._built = checked.facts, built
        self._layers: dict[tuple[int, ...], Any] = {}

    def of(self, checked: CheckedGraph, step: Step, variables: Mapping[VariableKey, Any]) -> Any:
        identity, original = step.node.identity, step.node.original
        used = (
            variables if original and original.uses else [(identity, name) for name in checked.variables_of(step.node)]
        )
        key = (id(checked.facts[identity]), *(id(variables[each]) for each in used))
        if key not in self._layers and identity in self._built and checked.facts[identity] is self._facts[identity]:
            layer = self._built[identity]
            if _forgets_calls(layer) and tuple(map(id, variables_of(layer).values())) == key[1:]:
                self._layers[key] = layer
        if key not in self._layers:
            with settings_kept(variables[each] for each in used):
                self._layers[key] = build_layer(checked, step.node, variables)
        return self._layers[key]


class LayerRunner:
    """Runs some of a graph's layers on a batch, eagerly and in inference mode.

    `values` stand in for those of some variables. It is read at each call, so it may grow in between.
    """

    def __init__(
        self,
        flat: FlatGraph,
        layers: LayerObjects,
        variables: Mapping[VariableKey, Any],
        values: Mapping[VariableKey, Any],
        *,
        for_gradients: bool = False,
    ) -> None:
        self._flat, self._layers, self._variables, self._values = flat, layers, variables, values
        self._gradient_scope = nullcontext if for_gradients else backend.no_gradients

    def value(self, key: VariableKey) -> Any:
        return self._values.get(key, self._variables[key])

    def input_tensors(self, arrays: Sequence[Any]) -> dict[Wire, Any]:
        """The model's inputs. As in Keras, a last axis of 1 is added or dropped as needed."""
        tensors = {}
        for wire, array in zip(self._flat.inputs, arrays, strict=True):
            spec = self._flat.spec_of(wire)
            array = array.reshape((*array.shape, 1)[: len(spec.shape)])
            tensors[wire] = keras.ops.convert_to_tensor(array if spec.dtype == "string" else array.astype(spec.dtype))
        return tensors

    def run(self, steps: Sequence[Step], tensors: dict[Wire, Any], wanted: Collection[Wire]) -> dict[Wire, Any]:
        for _ in self.each(steps, tensors, wanted):
            pass
        return {wire: tensors[wire] for wire in wanted}

    def each(self, steps: Sequence[Step], tensors: dict[Wire, Any], wanted: Collection[Wire] = ()) -> Iterator[Step]:
        """Yields each step, then runs it if its outputs are needed. `tensors` holds only those that still are."""
        last_user = {wire: step for step in steps for wire in step.inputs}
        for step in steps:
            raise_if_cancelled()
            yield step
            if any(wire in last_user or wire in wanted for wire in step.outputs):
                tensors.update(zip(step.outputs, self._call_in_parts(step, tensors), strict=True))
            for wire in step.inputs:
                if last_user[wire] is step and wire not in wanted:
                    tensors.pop(wire, None)

    def _call_in_parts(self, step: Step, tensors: Mapping[Wire, Any]) -> list[Any]:
        """A block holds many times its input while it runs, so a large batch goes through it a few rows at a time."""
        specs = (*map(self._flat.spec_of, step.inputs), *step.specs)
        if not step.node.is_block or any(spec.shape[:1] != (None,) or spec.ragged or spec.sparse for spec in specs):
            return self._call(step, tensors)
        rows, *sizes = tensors[step.main].shape
        at_once = max(1, _VALUES_INTO_A_BLOCK // math.prod(sizes))
        if rows <= at_once or any(tensors[wire].shape[0] != rows for wire in step.inputs):
            return self._call(step, tensors)
        cuts = (slice(start, start + at_once) for start in range(0, rows, at_once))
        parts = [self._call(step, {wire: _rows_of(tensors[wire], cut) for wire in step.inputs}) for cut in cuts]
        return list(map(joined_batches, zip(*parts, strict=True)))

    def _call(self, step: Step, tensors: Mapping[Wire, Any]) -> list[Any]:
        identity = step.node.identity
        own = {name: self._variables[identity, name] for name in self._flat.checked.variables_of(step.node)}
        layer = self._layers.of(self._flat.checked, step, self._variables)
        args, kwargs = arguments(step.args, dict(step.kwargs), Wire, tensors.__getitem__)
        kwargs |= {"training": False} if "training" in kwargs or takes_training(layer.__class__) else {}
        values = [(own[name], self._values[identity, name]) for name in own if (identity, name) in self._values]
        scope = keras.StatelessScope(values, initialize_variables=False)
        with own_generators_for([step.node]), scope, self._gradient_scope(), quiet_about_masks():
            return list(keras.tree.flatten(layer(*args, **kwargs)))


def _forgets_calls(layer: Any) -> bool:
    parts = layers_within(layer) or [layer]
    return all(is_stock(type(part)) and not getattr(part, "stateful", False) for part in parts)


def _rows_of(tensor: Any, rows: slice) -> Any:
    part = tensor[rows]
    if (mask := mask_of(tensor)) is not None:
        set_mask(part, mask[rows])
    return part


def joined_batches(parts: Sequence[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    whole = keras.ops.concatenate(parts, axis=0)
    if mask_of(parts[0]) is not None:
        set_mask(whole, keras.ops.concatenate([mask_of(part) for part in parts], axis=0))
    return whole


def on_host(tensor: Any) -> Any:
    return keras.ops.convert_to_numpy(tensor).astype(np.float32, copy=False)


# Repeated passes, as for pictures


class RepeatedPasses:
    """Passes that are repeated many times a second, and compiled once that pays. Callers hold the editor's lock."""

    def __init__(self, flat: FlatGraph, variables: Mapping[VariableKey, Any], context: KerasContext) -> None:
        self.flat, self.variables, self.context = flat, variables, context
        self.traces = len(flat.steps) <= _MOST_STEPS_TRACED
        self._layers: dict[int, Any] = {}
        self._penalties: dict[int, tuple[Any, Any]] = {}
        self._functions: dict[Hashable, tuple[_LazilyCompiled, Any]] = {}
        self._runs_user_code = any(_runs_user_code(step) for step in flat.steps.values())
        self._pinned = _pinned_to_inference(flat)

    def run(self, purpose: Hashable, make: Callable[[], tuple[TensorFunction, Any]], arrays: Sequence[Any]) -> Any:
        """A function's results on the host, and its notes. `make` gives both, once for each `purpose` and shape."""
        key = (purpose, *((array.shape, array.dtype) for array in arrays))
        with self.context.local(), quiet_about_masks(), self._guarded():
            if (entry := self._functions.pop(key, None)) is None:
                function, notes = make()
                entry = _LazilyCompiled(function, list(self.variables.values()), self.traces), notes
            self._functions[key] = entry
            if len(self._functions) > _FUNCTIONS_KEPT:
                del self._functions[next(iter(self._functions))]
            results = entry[0]([keras.ops.convert_to_tensor(array) for array in arrays])
            return list(map(fetch, results)), entry[1]

    def steps_to(self, wires: Collection[Wire], given: Collection[Wire] = ()) -> list[Step]:
        """The steps that give those tensors, with their layers made: that cannot be done within a trace."""
        steps = [step for step in self.flat.leading_to(wires, given) if not step.node.is_input]
        for step in steps:
            if step.node.identity not in self._layers:
                raise_if_cancelled()
                self._make_layer(step)
        return steps

    def layer_of(self, node: Node) -> Any:
        """The object that runs for one of the steps that `steps_to` has given."""
        return self._layers[node.identity]

    def forward(
        self, steps: Sequence[Step], inputs: Sequence[Any], training: bool, given: dict[Wire, Any] | None = None
    ) -> Iterator[tuple[Wire, Any]]:
        """Each tensor as it is worked out, unless it is `given`. To be run in a `stateless` scope."""
        tensors = dict(zip(self.flat.inputs, inputs, strict=True)) | (given or {})
        last_user = {wire: step for step in steps for wire in step.inputs}
        yield from tensors.copy().items()
        for step in steps:
            raise_if_cancelled()
            layer = self._layers[step.node.identity]
            args, kwargs = arguments(step.args, dict(step.kwargs), Wire, tensors.__getitem__)
            if takes_training(layer.__class__):
                kwargs["training"] = training and step.key not in self._pinned
            outputs = list(zip(step.outputs, keras.tree.flatten(layer(*args, **kwargs)), strict=True))
            tensors.update((wire, tensor) for wire, tensor in outputs if wire in last_user)
            for wire in step.inputs:
                if last_user[wire] is step:
                    tensors.pop(wire, None)
            yield from outputs

    def infer(
        self,
        steps: Sequence[Step],
        inputs: Sequence[Any],
        wires: Collection[Wire],
        given: dict[Wire, Any] | None = None,
    ) -> dict[Wire, Any]:
        with stateless():
            return {wire: tensor for wire, tensor in self.forward(steps, inputs, False, given) if wire in wires}

    def penalties(self) -> list[Any]:
        """What the regularizers of the trainable weights add to the loss."""
        return [regularizer(variable) for variable, regularizer in self._penalties.values()]

    def _make_layer(self, step: Step) -> None:
        identity, specs = step.node.identity, self.flat.checked.variables_of(step.node)
        own = {name: self.variables[identity, name] for name in specs}
        with settings_kept(own.values()):
            self._layers[identity] = build_layer(self.flat.checked, step.node, self.variables)
            # Until the live model is built again, the variables themselves have the settings from before the edit.
            for name, held in own.items():
                if specs[name].trainable and held.regularizer is not None:
                    self._penalties[id(own[name])] = own[name], held.regularizer

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        with backend.no_gradients(), own_generators() if self._runs_user_code else backend.generators_kept():
            if self._runs_user_code:
                make_seed_generator()
            yield


class _LazilyCompiled:
    """Calls `function` on tensors whose shapes stay the same. It reads `variables`, and writes none."""

    def __init__(self, function: TensorFunction, variables: Sequence[Any], may_trace: bool) -> None:
        self._function, self._variables = function, variables
        calls = backend.eager_calls_before_trace
        self._calls_left = calls if may_trace and calls is not None else -1

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        self._calls_left -= 1
        if self._calls_left == -1:
            try:
                compiled = backend.compile(self._function, self._variables, tensors, stateless)
                results = compiled(tensors)
            except Cancelled:
                self._calls_left += 1
                raise
            except Exception:  # A layer of the user's may run only eagerly.
                return self._function(tensors)
            self._function = compiled
            return results
        return self._function(tensors)


@contextmanager
def stateless(values: dict[int, Any] | None = None) -> Iterator[Any]:
    """A scope that takes every write to a variable. `values` stand in for variables by id, as do an outer scope's."""
    scope, outer = keras.StatelessScope(collect_losses=True, initialize_variables=False), _open_scope.get()
    scope.state_mapping = {**(outer.state_mapping if outer else {}), **(values or {})}
    token = _open_scope.set(scope)
    try:
        with scope:
            yield scope
    finally:
        _open_scope.reset(token)


def squared_gradients(function: LossAndRest, variables: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Each variable's sum of squared gradients, and whatever else `function` gives.

    `function` takes values that stand in for the variables, by id.
    """

    def call(values: Sequence[Any]) -> tuple[Any, list[Any]]:
        return function(dict(zip(map(id, variables), values, strict=True)))

    gradients, rest = backend.gradients(call, list(map(backend.tensor_of, variables)))
    return [keras.ops.sum(keras.ops.square(keras.ops.cast(each, "float32"))) for each in gradients], rest


def _runs_user_code(step: Step) -> bool:
    return bool(step.node.objects) or not str(step.node.spec.get("module")).startswith("keras")


def _pinned_to_inference(flat: FlatGraph) -> set[StepKey]:
    """The steps that are called with `training=False`, themselves or through a nested model."""
    if OVERRULES_TRAINING:
        return set()
    nested = ((path, node.calls) for path, node in flat.checked.graph.walk() if node.inner)
    within = tuple(f"{path}/" for path, calls in nested if all(call.kwargs.get("training") is False for call in calls))
    return {
        key for key, step in flat.steps.items() if step.kwargs.get("training") is False or step.path.startswith(within)
    }


# Masks


@dataclass
class MaskFlow:
    """The tensors that carry a mask, and the calls that are given one and make use of it."""

    wires: set[Wire] = field(default_factory=set)
    users: set[StepKey] = field(default_factory=set)


def makes_mask(node: Node) -> bool:
    if node.inner:
        return False
    settings = node.spec["config"]
    if "layer" in settings and setting_at(settings, ("layer", "config", "mask_zero")):
        return True
    return node.class_name == "Masking" or bool(settings.get("mask_zero"))


def masks_in(flat: FlatGraph) -> MaskFlow:
    """How far each mask gets. The layers are asked, since releases of Keras differ in which ones pass it on."""
    found, tensors = MaskFlow(), dict[Wire, Any]()

    def tensor(wire: Wire) -> Any:
        return tensors[wire] if wire in tensors else symbolic(flat.spec_of(wire))

    for step in flat.steps.values():
        if step.inputs != step.operands:  # It is given a mask as an argument.
            found.users.add(step.key)
        given = not found.wires.isdisjoint(step.inputs)
        if not given and not makes_mask(step.node):
            continue
        assert step.node.original is not None
        layer = blank_copy(step.node.original, blank_parts(flat.checked.graph))
        args, kwargs = arguments(step.args, dict(step.kwargs), Wire, tensor)
        try:
            with own_generators_for([step.node]), unallocated(), quiet_about_masks():
                outputs = keras.tree.flatten(layer(*args, **kwargs))
        except Exception:
            continue  # It cannot be called symbolically with a mask, so nothing can be said of it.
        tensors.update(zip(step.outputs, outputs, strict=True))
        found.wires.update(wire for wire in step.outputs if mask_of(tensors[wire]) is not None)
        if given and any(name.endswith("mask") for name in inspect.signature(layer.call).parameters):
            found.users.add(step.key)
    return found
