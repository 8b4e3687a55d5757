"""Running layers apart from the model, with stand-ins for weights, and watching sublayers. No variable is written."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras
import numpy as np

from regraft.backend import backend
from regraft.graph.flat_graph import FlatGraph, Step, Wire
from regraft.graph.shapes import TensorSpec
from regraft.model.build import build_layer
from regraft.model.forward_passes import VariableKey, quiet_about_masks, takes_training
from regraft.model.internals import make_seed_generator, mask_of
from regraft.model.keras_context import own_generators
from regraft.model.remaking import arguments
from regraft.model.variables import parts_of, settings_kept

Watch = Callable[[str, Any, Any], None]
"""Is given a sublayer's path, first argument and result, as each call of one ends."""


class BlockRunner:
    """One call of a layer, eagerly and in inference mode, on a copy of the layer that no model has.

    Attributes:
        sublayers: By path within the layer.
        weights: Its variables other than states, by path within the layer.
    """

    def __init__(self, flat: FlatGraph, step: Step, variables: Mapping[VariableKey, Any]) -> None:
        self.step, self.specs = step, [flat.spec_of(wire) for wire in step.inputs]
        specs = flat.checked.variables_of(step.node)
        self.weights = {path: variables[step.node.identity, path] for path, spec in specs.items() if spec.is_weight}
        uses_others = step.node.original and step.node.original.uses
        with settings_kept(variables.values() if uses_others else self.weights.values()):
            self.layer = build_layer(flat.checked, step.node, variables)
        parts = parts_of(self.layer).items()
        self.sublayers = {path: part for path, part in parts if path and isinstance(part, keras.Layer)}

    def __call__(
        self, inputs: Sequence[Any], values: Mapping[str, Any] | None = None, watch: Watch | None = None
    ) -> list[Any]:
        """`inputs` has a tensor for each of the step's inputs. `values` stand in for weights, by path."""
        given = dict(zip(self.step.inputs, inputs, strict=True))
        args, kwargs = arguments(self.step.args, dict(self.step.kwargs), Wire, given.__getitem__)
        kwargs |= {"training": False} if "training" in kwargs or takes_training(self.layer.__class__) else {}
        stand_ins = [(self.weights[path], value) for path, value in (values or {}).items()]
        with (
            own_generators(self.step.path),
            backend.no_gradients(),
            quiet_about_masks(),
            watching(self.sublayers, watch),
        ):
            make_seed_generator()
            with keras.StatelessScope(stand_ins, initialize_variables=False):
                return list(keras.tree.flatten(self.layer(*args, **kwargs)))

    def random_inputs(self, rows: int = 2, unknown: int = 4) -> list[Any]:
        """Seeded noise, and ones for ids and masks. `unknown` is for each size that the model leaves open."""
        found = {
            wire: random_tensor(spec, rows, unknown, seed=at if wire in self.step.operands else None)
            for at, (wire, spec) in enumerate(zip(self.step.inputs, self.specs, strict=True))
        }
        return [found[wire] for wire in self.step.inputs]

    def unpadded(self, inputs: Sequence[Any], positions: Sequence[int]) -> Any:
        """For a tensor of that shape less its channels: True wherever no mask of the inputs says it is padding."""
        step, shape = self.step, tuple(positions)
        given = zip(step.inputs, self.specs, inputs, strict=True)
        sides = (each for wire, spec, each in given if wire not in step.operands or "float" not in spec.dtype)
        for mask in (each for each in (mask_of(inputs[step.inputs.index(step.main)]), *sides) if each is not None):
            if [size for size in mask.shape if size != 1] == [size for size in shape if size != 1]:
                array = keras.ops.convert_to_numpy(mask).reshape(shape)
                if array.any() and np.isin(array, (0, 1)).all():  # It is neither ids nor a mask that is added.
                    return array.astype(bool)
        return np.ones(shape, bool)


class ChainRunner:
    """Calls that each feed the next, run as one block. Paths are those in the model.

    Attributes:
        inputs: The tensors that they take from other layers.
        sublayers: The layers other than blocks, and the sublayers of all.
        keys: Where each of the `weights` is among the model's variables.
    """

    def __init__(self, flat: FlatGraph, steps: Sequence[Step], variables: Mapping[VariableKey, Any]) -> None:
        self.runners = [BlockRunner(flat, step, variables) for step in steps]
        made = {wire for step in steps for wire in step.outputs}
        self.inputs = list(dict.fromkeys(wire for step in steps for wire in step.inputs if wire not in made))
        self.keys, self.sublayers = dict[str, VariableKey](), dict[str, Any]()
        for step, runner in zip(steps, self.runners, strict=True):
            self.keys |= {f"{step.path}/{path}": (step.node.identity, path) for path in runner.weights}
            self.sublayers |= {f"{step.path}/{path}": layer for path, layer in runner.sublayers.items()}
            self.sublayers |= {} if step.node.is_block else {step.path: runner.layer}
        self.weights = {path: variables[key] for path, key in self.keys.items()}

    def __call__(self, inputs: Mapping[Wire, Any], values: Mapping[str, Any], watch: Watch) -> list[Any]:
        """The outputs of the last."""
        tensors = dict(inputs)
        for runner in self.runners:
            step, given = runner.step, [tensors[wire] for wire in runner.step.inputs]
            own = {self.keys[path][1]: each for path, each in values.items() if self.keys[path][0] == step.key[0]}
            outputs = runner(given, own, lambda path, *seen: watch(f"{step.path}/{path}", *seen))  # noqa: B023
            watch(step.path, given[0], outputs[0])
            tensors.update(zip(step.outputs, outputs, strict=False))
        return outputs

    def unpadded(self, inputs: Mapping[Wire, Any], positions: Sequence[int]) -> Any:
        return self.runners[0].unpadded([inputs[wire] for wire in self.runners[0].step.inputs], positions)


def watching(sublayers: Mapping[str, Any], watch: Watch | None) -> AbstractContextManager[None]:
    """A scope in which `watch` hears of each call of these layers, which are given by path."""

    def heard(path: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def watched_call(*args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            assert watch is not None
            watch(path, next(iter((*args, *kwargs.values())), None), result)
            return result

        return watched_call

    return wrapping(sublayers if watch else {}, heard)


@contextmanager
def wrapping(watched: Mapping[str, Any], wrap: Callable[[str, Any], Any]) -> Iterator[None]:
    """A scope in which each layer's `call` is what `wrap` makes of its path and that method."""
    own_calls = {path: vars(layer)["call"] for path, layer in watched.items() if "call" in vars(layer)}
    for path, layer in watched.items():
        vars(layer)["call"] = wrap(path, layer.call)
    try:
        yield
    finally:
        for path, layer in watched.items():
            del vars(layer)["call"]
            vars(layer).update({"call": own_calls[path]} if path in own_calls else {})


def random_tensor(spec: TensorSpec, rows: int, unknown: int, seed: int | None = 0) -> Any:
    """Ones if there is no seed, or it holds no floats."""
    shape = [size or (unknown if axis else rows) for axis, size in enumerate(spec.shape)]
    is_noise = "float" in spec.dtype and seed is not None
    array = np.random.default_rng(seed).standard_normal(shape, np.float32) if is_noise else np.ones(shape, np.float32)
    return keras.ops.cast(keras.ops.convert_to_tensor(array), spec.dtype)
