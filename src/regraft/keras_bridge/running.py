"""Running some of a graph's layers on a batch, one by one and in inference mode. No variable is written."""

import functools
import inspect
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np

from regraft.backend import backend
from regraft.graph.flat import Flat, Step, Wire
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Original
from regraft.keras_bridge.adoption import settings_kept
from regraft.keras_bridge.build import build_layer
from regraft.keras_bridge.instantiate import arguments
from regraft.keras_bridge.internals import layers_within, mask_of, set_mask
from regraft.keras_bridge.originals import blank_copy
from regraft.keras_bridge.randomness import own_generators, own_generators_for
from regraft.keras_bridge.stock import is_stock
from regraft.keras_bridge.variables import variables_of

Key = tuple[int, str]


class Layers:
    """Layer objects for runners to share, since making one takes longer than calling it.

    `built` are those of a model that exists, by identity, with the graph that it was built from.
    """

    def __init__(self, checked: CheckedGraph, built: Mapping[int, Any]) -> None:
        self._facts, self._built = checked.facts, built
        self._layers: dict[tuple[int, ...], Any] = {}

    def of(self, checked: CheckedGraph, step: Step, variables: Mapping[Key, Any]) -> Any:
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


class Runner:
    """`values` stand in for those of some variables. It is read at each call, so it may grow in between."""

    def __init__(self, flat: Flat, layers: Layers, variables: Mapping[Key, Any], values: Mapping[Key, Any]) -> None:
        self._flat, self._layers, self._variables, self._values = flat, layers, variables, values

    def value(self, key: Key) -> Any:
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
            yield step
            if any(wire in last_user or wire in wanted for wire in step.outputs):
                tensors.update(zip(step.outputs, self._call(step, tensors), strict=True))
            for wire in step.inputs:
                if last_user[wire] is step and wire not in wanted:
                    tensors.pop(wire, None)

    def _call(self, step: Step, tensors: Mapping[Wire, Any]) -> list[Any]:
        identity = step.node.identity
        own = {name: self._variables[identity, name] for name in self._flat.checked.variables_of(step.node)}
        layer = self._layers.of(self._flat.checked, step, self._variables)
        args, kwargs = arguments(step.args, dict(step.kwargs), Wire, tensors.__getitem__)
        kwargs |= {"training": False} if "training" in kwargs or takes_training(layer.__class__) else {}
        values = [(own[name], self._values[identity, name]) for name in own if (identity, name) in self._values]
        scope = keras.StatelessScope(values, initialize_variables=False)
        with own_generators_for([step.node]), scope, backend.no_gradients(), quiet_about_masks():
            return list(keras.tree.flatten(layer(*args, **kwargs)))


def _forgets_calls(layer: Any) -> bool:
    parts = layers_within(layer) or [layer]
    return all(is_stock(type(part)) and not getattr(part, "stateful", False) for part in parts)


def quiet_about_masks() -> AbstractContextManager[Any]:
    """Keras warns of a dropped mask whenever the model is built. Once is enough."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def joined_batches(parts: Sequence[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    whole = keras.ops.concatenate(parts, axis=0)
    if mask_of(parts[0]) is not None:
        set_mask(whole, keras.ops.concatenate([mask_of(part) for part in parts], axis=0))
    return whole


def on_host(tensor: Any) -> Any:
    array = keras.ops.convert_to_numpy(tensor)
    return array if array.dtype == np.float32 else array.astype(np.float32)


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


@functools.lru_cache(maxsize=256)
def takes_training(kind: Any) -> bool:
    """Left to its default, an augmentation takes it to be training."""
    return issubclass(kind, keras.Layer) and "training" in inspect.signature(kind.call).parameters
