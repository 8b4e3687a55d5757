"""What layers give for one row."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from regraft.backend.interface import TensorFunction
from regraft.graph.flat import Wire
from regraft.graph.names import holder_of
from regraft.graph.structure import Ref
from regraft.insight.layers import LayerIndex
from regraft.insight.pictures import Picture
from regraft.insight.sample import Sample
from regraft.insight.windows import Window, activation_window
from regraft.keras_bridge.fetching import is_small
from regraft.keras_bridge.passes import Passes
from regraft.training.heads import last_activation

_SMALLEST_FLAT_IMAGE = 25
_BOUNDED = ("sigmoid", "hard_sigmoid", "sparse_sigmoid", "softmax", "sparsemax", "tanh", "hard_tanh", "softsign")


def activations(index: LayerIndex, passes: Passes, row: Sample, paths: Sequence[str], size: int) -> dict[str, Picture]:
    wires = {path: wire for path in paths if (wire := index.wire(path)) and index.is_numeric(wire)}
    fed = dict(zip(index.flat.inputs, row.inputs, strict=True))
    pictures = {wire: input_picture(index, wire, fed[wire][0], size) for wire in wires.values() if wire in fed}
    if inner := tuple(sorted(set(wires.values()) - fed.keys())):
        copies = max(index.flat.spec_of(wire).shape[0] or 1 for wire in fed)  # For a model with a fixed batch size.
        inputs = [np.repeat(array, copies, axis=0) for array in row.inputs]
        parts, windows = passes.run(
            ("activations", inner, size), lambda: _window_function(index, passes, inner, size), inputs
        )
        bounded = {wire for path, wire in wires.items() if _activation_of(index, path) in _BOUNDED}
        for (wire, (window, was_cut)), part in zip(windows.items(), parts, strict=True):
            part = part[0] if part.ndim else part
            pictures[wire] = window.draw(part if was_cut else part[window.slices], wire in bounded)
    return {path: picture for path, wire in wires.items() if (picture := pictures.get(wire))}


def input_picture(index: LayerIndex, wire: Wire, values: Any, size: int) -> Picture | None:
    """Of one row of an input."""
    if not index.is_numeric(wire) or not values.size:
        return None
    side, channels_first = math.isqrt(values.size), index.is_channels_first(wire)
    if values.ndim == 1 and side * side == values.size >= _SMALLEST_FLAT_IMAGE:
        values, channels_first = values.reshape(side, side, 1), False
    window = activation_window(values.shape, size, channels_first=channels_first, may_be_photo=True)
    return window.draw(np.asarray(values[window.slices], np.float64))


def _window_function(index: LayerIndex, passes: Passes, wires: Sequence[Wire], size: int) -> tuple[TensorFunction, Any]:
    """A function that gives what there is to show of each tensor, and notes its window and whether it was cut to it."""
    steps = passes.steps_to(wires)
    windows: dict[Wire, tuple[Window, bool]] = {}

    def cut(inputs: Sequence[Any]) -> list[Any]:
        parts = []
        for wire, tensor in passes.infer(steps, inputs, wires).items():
            if math.prod(tensor.shape):
                window = activation_window(
                    tuple(tensor.shape)[1:],
                    size,
                    channels_first=index.is_channels_first(wire),
                    may_be_photo=wire in index.flat.outputs or not _follows_a_kernel(index, wire),
                )
                windows[wire] = window, not is_small(tensor)
                parts.append(tensor if is_small(tensor) else tensor[(slice(1), *window.slices)])
        return parts

    return cut, windows


def _activation_of(index: LayerIndex, path: str) -> str:
    return last_activation(holder_of(index.flat.checked.graph, path), Ref(index.nodes[path].name))


def _follows_a_kernel(index: LayerIndex, wire: Wire) -> bool:
    """After one, three channels are no longer red, green and blue."""
    if index.flat.spec_of(wire).shape[1:].count(3) == 0:
        return True
    return any("kernel" in index.flat.checked.variables_of(step.node) for step in index.flat.leading_to([wire]))
