"""Passes through a graph that are repeated many times a second, on layer objects that are in no model."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import keras

from regraft.backend import backend
from regraft.backend.interface import TensorFunction
from regraft.graph.flat import Flat, Step, StepKey, Wire
from regraft.keras_bridge.adoption import settings_kept
from regraft.keras_bridge.build import build_layer
from regraft.keras_bridge.context import Context
from regraft.keras_bridge.fetching import fetch
from regraft.keras_bridge.instantiate import arguments
from regraft.keras_bridge.internals import OVERRULES_TRAINING, make_seed_generator
from regraft.keras_bridge.randomness import own_generators
from regraft.keras_bridge.running import Key, quiet_about_masks, takes_training
from regraft.keras_bridge.tracing import Warming, stateless

_MOST_STEPS_TRACED = 40  # Beyond that, a trace would hold up training for more than a second.
_FUNCTIONS_KEPT = 12


class Passes:
    """No variable is written. Callers hold a turn."""

    def __init__(self, flat: Flat, variables: Mapping[Key, Any], context: Context) -> None:
        self.flat, self.variables, self.context = flat, variables, context
        self.traces = len(flat.steps) <= _MOST_STEPS_TRACED
        self._layers: dict[int, Any] = {}
        self._penalties: dict[int, tuple[Any, Any]] = {}
        self._functions: dict[Hashable, tuple[Warming, Any]] = {}
        self._runs_user_code = any(_is_users(step) for step in flat.steps.values())
        self._pinned = _pinned_to_inference(flat)

    def run(self, purpose: Hashable, make: Callable[[], tuple[TensorFunction, Any]], arrays: Sequence[Any]) -> Any:
        """A function's results on the host, and its notes. `make` gives both, once for each `purpose` and shape."""
        key = (purpose, *((array.shape, array.dtype) for array in arrays))
        with self.context.local(), quiet_about_masks(), self._guarded():
            if (entry := self._functions.pop(key, None)) is None:
                function, notes = make()
                entry = Warming(function, list(self.variables.values()), self.traces), notes
            self._functions[key] = entry
            if len(self._functions) > _FUNCTIONS_KEPT:
                del self._functions[next(iter(self._functions))]
            results = entry[0]([keras.ops.convert_to_tensor(array) for array in arrays])
            return list(map(fetch, results)), entry[1]

    def steps_to(self, wires: Collection[Wire]) -> list[Step]:
        """The steps that give those tensors, with their layers made: that cannot be done within a trace."""
        steps = [step for step in self.flat.leading_to(wires) if not step.node.is_input]
        for step in steps:
            if step.node.identity not in self._layers:
                self._make_layer(step)
        return steps

    def forward(self, steps: Sequence[Step], inputs: Sequence[Any], training: bool) -> Iterator[tuple[Wire, Any]]:
        """Each tensor as it is worked out. To be run in a `stateless` scope."""
        tensors = dict(zip(self.flat.inputs, inputs, strict=True))
        last_user = {wire: step for step in steps for wire in step.inputs}
        yield from tensors.copy().items()
        for step in steps:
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

    def infer(self, steps: Sequence[Step], inputs: Sequence[Any], wires: Collection[Wire]) -> dict[Wire, Any]:
        with stateless():
            return {wire: tensor for wire, tensor in self.forward(steps, inputs, False) if wire in wires}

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


def _is_users(step: Step) -> bool:
    return bool(step.node.objects) or not str(step.node.spec.get("module")).startswith("keras")


def _pinned_to_inference(flat: Flat) -> set[StepKey]:
    """The steps that are called with `training=False`, themselves or through a nested model."""
    if OVERRULES_TRAINING:
        return set()
    nested = ((path, node.calls) for path, node in flat.checked.graph.walk() if node.inner)
    within = tuple(f"{path}/" for path, calls in nested if all(call.kwargs.get("training") is False for call in calls))
    return {
        key for key, step in flat.steps.items() if step.kwargs.get("training") is False or step.path.startswith(within)
    }
