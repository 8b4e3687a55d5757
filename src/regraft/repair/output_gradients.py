"""How much a model's outputs move when a tensor inside it does."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from regraft.backend import backend
from regraft.graph.flat_graph import FlatGraph, StepKey, Wire
from regraft.model.forward_passes import LayerRunner, on_host
from regraft.model.internals import mask_of, set_mask


class Tap(NamedTuple):
    """A tensor as one step reads it or, with no `reader`, as all do."""

    wire: Wire
    reader: StepKey | None = None


class OutputGradients:
    """Gradients of a random mix of the outputs. Their mean square is how far the outputs would move, with no labels.

    `classes` has "softmax", "sigmoid" or "logits" for each output that gives classes.
    """

    def __init__(
        self, flat: FlatGraph, runner: LayerRunner, taps: Collection[Tap], classes: Mapping[Wire, str]
    ) -> None:
        self._flat, self._runner, self._taps, self._classes = flat, runner, list(taps), classes
        self._steps = flat.leading_to(flat.outputs, flat.inputs)
        self._random = np.random.default_rng(0)
        self._zeros: dict[int, list[Any]] = {}

    def on(self, arrays: Sequence[Any], wanted: Sequence[Wire]) -> tuple[dict[Wire, Any], dict[Tap, Any]]:
        """For one batch: the `wanted` tensors with their masks, and the gradient at each tap, on the host."""
        inputs, rows = self._runner.input_tensors(arrays), len(arrays[0])
        masks: dict[Wire, Any] = {}
        if rows not in self._zeros:  # This also makes the layers, which cannot be done while gradients are recorded.
            with backend.no_gradients():
                tensors = self._forward(inputs, {})
            self._zeros[rows] = [ops.zeros(tensors[t.wire].shape, tensors[t.wire].dtype) for t in self._taps]

        def mixed(zeros: Sequence[Any]) -> tuple[Any, list[Any]]:
            tensors = self._forward(inputs, dict(zip(self._taps, zeros, strict=True)))
            floats = (wire for wire in self._flat.outputs if "float" in self._flat.spec_of(wire).dtype)
            total = sum(self._mixed(tensors[wire], self._classes.get(wire)) for wire in floats)
            masks.update({wire: mask_of(tensors[wire]) for wire in wanted})
            return total, [ops.stop_gradient(tensors[wire]) for wire in wanted]

        gradients, values = backend.gradients(mixed, self._zeros[rows])
        found = dict(zip(wanted, values, strict=True))
        for wire, mask in masks.items():
            if mask is not None:
                set_mask(found[wire], mask)
        return found, dict(zip(self._taps, map(on_host, gradients), strict=True))

    def _forward(self, inputs: Mapping[Wire, Any], added: Mapping[Tap, Any]) -> dict[Wire, Any]:
        def tapped(tensor: Any, tap: Tap) -> Any:
            if tap not in added:
                return tensor
            moved = tensor + added[tap]
            if (mask := mask_of(tensor)) is not None:
                set_mask(moved, mask)
            return moved

        tensors = dict(inputs)
        for step in self._steps:
            given = {wire: tapped(tensors[wire], Tap(wire, step.key)) for wire in step.inputs}
            made = self._runner.run([step], given, step.outputs)
            tensors |= {wire: tapped(tensor, Tap(wire)) for wire, tensor in made.items()}
        return tensors

    def _mixed(self, output: Any, classes: str | None) -> Any:
        """Scaled so that each output counts alike. Classes count by how likely they are, as in a cross-entropy."""
        y = ops.cast(output, "float32")
        if classes == "logits":
            y, classes = (ops.softmax(y), "softmax") if y.shape[-1] > 1 else (ops.sigmoid(y), "sigmoid")
        if classes == "sigmoid":
            y = ops.stack([y, 1 - y], axis=-1)
        signs = ops.convert_to_tensor(self._random.integers(2, size=y.shape, dtype=np.int8).astype(np.float32) * 2 - 1)
        size = float(np.prod(y.shape[1:-1] if classes else y.shape[1:]))
        if classes:
            return ops.sum(ops.sqrt(y + 1e-12) * signs) / size**0.5
        spread = ops.stop_gradient(ops.sqrt(ops.mean(ops.var(y, axis=0)) + 1e-3 * ops.mean(ops.square(y)) + 1e-30))
        return ops.sum(y * signs) / spread / size**0.5
