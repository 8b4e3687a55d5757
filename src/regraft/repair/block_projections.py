"""The sublayers of a block that begin with a linear map, each as a matrix that least squares can solve."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from regraft.channels.axes import KernelAxis
from regraft.channels.rule_context import Projection
from regraft.graph.flat_graph import Wire
from regraft.model.block_runs import BlockRunner, ChainRunner
from regraft.model.forward_passes import on_host
from regraft.repair.least_squares import Patches, solve_ridge

_CONVOLUTIONS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
_HELD_OUT, _ENOUGH_PER_FEATURE, _MOST_HELD_OUT_IF_SCARCE = 1 / 8, 8, 256


@dataclass(frozen=True)
class BlockProjection:
    """Weights go by path within the block.

    Attributes:
        summed: The kernel's axes that it sums over. In that order they make the rows of its matrix.
        channels: The input's axes that go with them. A convolution has a `window` instead.
        can_solve: Whether the kernel and bias are all that it computes with, as they are.
    """

    kernel: str
    bias: str | None
    summed: tuple[int, ...]
    channels: tuple[int, ...]
    window: tuple[KernelAxis, ...] = ()
    can_solve: bool = True

    def positions(self, x: Any) -> tuple[int, ...]:
        """The shape of the places in `x` at which it is applied, from the batch on."""
        if self.window:
            return x.shape[0], *self._patches(np.broadcast_to(np.float32(0), tuple(x.shape))).grid
        channels = [axis % len(x.shape) for axis in self.channels]
        return tuple(size for axis, size in enumerate(x.shape) if axis not in channels)

    def features(self, x: Any, places: Any) -> Any:
        """What it reads, on the host: a row for each of `places`, which count through `positions`."""
        if self.window:
            rows, *positions = np.unravel_index(places, self.positions(x))
            return self._patches(on_host(x)).at(rows, positions)
        x = np.moveaxis(on_host(x), self.channels, range(-len(self.channels), 0))
        return x.reshape(-1, math.prod(x.shape[-len(self.channels) :]))[places]

    def channels_last(self, result: Any) -> Any:
        """For an array on the host that has the shape of its result."""
        return np.moveaxis(result, 1, -1) if self.window and self.channels == (1,) else result

    def matrix(self, kernel: Any) -> Any:
        """On the host."""
        kernel = np.moveaxis(on_host(kernel), self.summed, range(len(self.summed)))
        return kernel.reshape(math.prod(kernel.shape[: len(self.summed)]), -1)

    def result(self, features: Any, values: Mapping[str, Any]) -> Any:
        """Before any activation."""
        product = features @ self.matrix(values[self.kernel])
        return product + on_host(values[self.bias]).ravel() if self.bias else product

    def solved(self, features: Any, missing: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        """The kernel and bias that add `missing` to its result. The last rows choose the ridge, and are not fitted."""
        if not (finite := np.isfinite(missing).all(axis=1)).all():
            features, missing = features[finite], missing[finite]
        rows, is_scarce = len(features), len(features) < _ENOUGH_PER_FEATURE * features.shape[1]
        seen = rows - min(math.ceil(rows * _HELD_OUT), _MOST_HELD_OUT_IF_SCARCE if is_scarce else rows)
        if seen < 2:
            return {}
        solution, kernel = solve_ridge(features, missing, seen, self.bias is not None), values[self.kernel]
        order = [*self.summed, *(axis for axis in range(len(kernel.shape)) if axis not in self.summed)]
        change = solution.kernel.reshape([kernel.shape[axis] for axis in order]).transpose(np.argsort(order))
        changes = {self.kernel: change}
        if self.bias:
            changes[self.bias] = solution.bias.reshape(tuple(values[self.bias].shape))
        added = {path: ops.cast(np.ascontiguousarray(each, np.float32), kernel.dtype) for path, each in changes.items()}
        return {path: ops.convert_to_tensor(values[path]) + each for path, each in added.items()}

    def _patches(self, x: Any) -> Patches:
        return Patches(Projection(Wire(0, 0), self.kernel, "", self.channels[0], self.window), x)


def slopes_between(pushed: Any, moved: Any) -> Any:
    """How far each column of one matrix has moved for a push of the same column of another."""
    return np.sum(moved * pushed, axis=0) / (np.sum(np.square(pushed), axis=0) + 1e-30)


def inverted(slopes: Any) -> Any:
    """The push that moves each column by one. It is less where a column hardly moves."""
    return slopes / (np.maximum(np.square(slopes), 1e-3 * np.median(np.square(slopes))) + 1e-30)


def noise_like(kernel: Any) -> Any:
    """A small change of a kernel on the host."""
    return np.random.default_rng(0).standard_normal(kernel.shape, np.float32) * (0.05 * kernel.std() + 1e-4)


def projections_in(runner: BlockRunner | ChainRunner) -> dict[str, BlockProjection]:
    """By the sublayer's path."""
    found = ((path, _projection(path, layer, runner.weights)) for path, layer in runner.sublayers.items())
    return {path: projection for path, projection in found if projection}


def _projection(path: str, layer: Any, weights: Mapping[str, Any]) -> BlockProjection | None:
    kernel, bias = f"{path}/kernel", f"{path}/bias" if f"{path}/bias" in weights else None
    if kernel not in weights:
        return None
    shape, own = tuple(weights[kernel].shape), [weights[each] for each in (kernel, bias) if each]
    can_solve = len(layer.weights) == len(own) and not any(each.constraint for each in own)

    def computes_like(*classes: type) -> bool:
        return any(type(layer).call is getattr(each, "call") for each in classes)  # noqa: B009

    if computes_like(keras.layers.Dense):
        return BlockProjection(kernel, bias, (0,), (-1,), (), can_solve)
    if computes_like(*_CONVOLUTIONS) and layer.groups == 1:
        sizes = zip(layer.kernel_size, layer.strides, layer.dilation_rate, strict=True)
        window = tuple(KernelAxis(*each, layer.padding) for each in sizes)
        channels = 1 if layer.data_format == "channels_first" else -1
        return BlockProjection(kernel, bias, tuple(range(len(shape) - 1)), (channels,), window, can_solve)
    if not computes_like(keras.layers.EinsumDense):
        return None
    given, letters, made = layer.equation.replace("->", ",").split(",")
    summed = tuple(axis for axis, letter in enumerate(letters) if letter not in made)
    if not summed or any(letters[axis] not in given for axis in summed):
        return None
    before, _, after = given.partition("...")
    places = {letter: at for at, letter in enumerate(before)} | {each: at - len(after) for at, each in enumerate(after)}
    columns = [letter for letter in letters if letter in made]
    is_matrix = set(columns).isdisjoint(given) and (not bias or [c for c in made if c in layer.bias_axes] == columns)
    channel_axes = tuple(places[letters[axis]] for axis in summed)
    return BlockProjection(kernel, bias, summed, channel_axes, (), can_solve and is_matrix)
