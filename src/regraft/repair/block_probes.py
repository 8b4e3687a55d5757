"""Experiments on a layer with no rule: moving the entries of its weights, and seeing whether its outputs change.

They use seeded noise for the weights in question, since trained ones may be too small to tell by.
"""

import functools
import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from regraft.backend import backend
from regraft.model.block_runs import BlockRunner
from regraft.model.forward_passes import on_host
from regraft.model.internals import layers_within

_LEAST_ROUNDING = 3e-5


@dataclass(frozen=True)
class Input:
    number: int


@dataclass(frozen=True)
class Output:
    number: int


Tensor = str | Input | Output
"""A weight by its path within the layer, or one of the call's inputs or outputs."""


class TensorAxis(NamedTuple):
    tensor: Tensor
    axis: int


Indices = Mapping[TensorAxis, Any]
"""For each entry of some axes, the entry that it is taken from, or -1."""


class BlockProbe:
    """A layer with noise for its vectors and the weights in `noisy`.

    Attributes:
        tensors: The inputs, and the values that stand in for weights.
        called: The sublayers' paths, in the order in which their first calls end.
        rounding: The largest `difference` that rounding explains.
    """

    def __init__(self, runner: BlockRunner, inputs: Sequence[Any], noisy: Collection[str]) -> None:
        self.runner, self.called = runner, dict[str, int]()
        self.rounding = rounding_of(runner)
        weights = {path: each for path, each in runner.weights.items() if path in noisy or len(each.shape) < 2}
        self.tensors: dict[Tensor, Any] = {path: _noise(path, each) for path, each in weights.items()}
        self.tensors |= {Input(at): each for at, each in enumerate(inputs)}
        self._inputs, self.outputs = inputs, self.run(self.tensors)

    def with_noise(self, paths: Collection[str]) -> "BlockProbe":
        """For those weights too."""
        noisy = {name for name in self.tensors if isinstance(name, str)}
        return self if noisy.issuperset(paths) else BlockProbe(self.runner, self._inputs, noisy.union(paths))

    def shapes(self) -> dict[Tensor, tuple[int, ...]]:
        outputs = ((Output(at), each) for at, each in enumerate(self.outputs))
        tensors: list[tuple[Tensor, Any]] = [*self.runner.weights.items(), *self.tensors.items(), *outputs]
        return {name: tuple(each.shape) for name, each in tensors}

    def run(self, tensors: Mapping[Tensor, Any]) -> list[Any]:
        def watch(path: str, *_: Any) -> None:
            self.called.setdefault(path, len(self.called))

        inputs = [tensors[Input(at)] for at in range(len(self.runner.specs))]
        values = {path: each for path, each in tensors.items() if isinstance(path, str)}
        return list(map(on_host, self.runner(inputs, values, watch)))

    def is_symmetric(self, shuffles: Indices) -> bool:
        """Whether the outputs stay as they are, but for their own shuffles, when all those axes are shuffled."""
        outputs = self.run(moved(self.tensors, shuffles))
        return difference(self.outputs, outputs, shuffles) <= self.rounding


def rounding_of(runner: BlockRunner) -> float:
    """The largest `difference` that the layer's precision explains."""
    dtypes = {each.compute_dtype for each in layers_within(runner.layer)}
    return max([_LEAST_ROUNDING, *(10 * _error_of_a_product(dtype) for dtype in dtypes if "float" in dtype)])


@functools.cache
def _error_of_a_product(dtype: str) -> float:
    """Measured, since a GPU may multiply float32 with fewer bits."""
    matrix = np.random.default_rng(0).standard_normal((128, 128), np.float32)
    tensor = ops.cast(matrix, dtype)
    return difference([matrix.astype(np.float64) @ matrix], [on_host(ops.matmul(tensor, tensor))], {})


def moved(tensors: Mapping[Tensor, Any], indices: Indices) -> dict[Tensor, Any]:
    """With zero where an index is -1."""
    found = dict(tensors)
    for (name, axis), index in indices.items():
        if name in found:
            found[name] = masked(backend.gather(found[name], np.maximum(index, 0), axis), axis, index >= 0)
    return found


def masked(tensor: Any, axis: int, kept: Any) -> Any:
    if kept.all():
        return tensor
    along = kept.reshape([-1 if each == axis else 1 for each in range(len(tensor.shape))])
    return ops.where(along, ops.convert_to_tensor(tensor), ops.zeros((), tensor.dtype))


def difference(old: Sequence[Any], new: Sequence[Any], indices: Indices) -> float:
    """The root mean square of how the outputs differ where both have entries, as a share of the old ones' spread."""
    if len(old) != len(new):
        return math.inf
    found = [0.0]
    for at, (then, now) in enumerate(zip(old, new, strict=True)):
        for (name, axis), index in indices.items():
            if name == Output(at):
                then, now = then.take(index[index >= 0], axis), now.compress(index >= 0, axis)
        if then.shape != now.shape or not np.array_equal(finite := np.isfinite(then), np.isfinite(now)):
            return math.inf
        then, now = then[finite].astype(np.float64), now[finite]
        if then.size and (gap := np.mean(np.square(now - then))):
            found.append(math.sqrt(gap / (then.var() + 1e-3 * np.mean(np.square(then)) or 1)))
    return max(found)


def _noise(path: str, weight: Any) -> Any:
    shape, generator = tuple(weight.shape), np.random.default_rng(zlib.crc32(path.encode()))
    if "float" not in weight.dtype:
        return ops.convert_to_tensor(generator.integers(0, 3, shape), weight.dtype)
    if len(shape) < 2:  # It may be a variance.
        return ops.cast(np.asarray(generator.uniform(0.25, 1, shape), np.float32), weight.dtype)
    scale = np.float32(math.prod(shape[:-1]) ** -0.5)
    return ops.cast(generator.standard_normal(shape, np.float32) * scale, weight.dtype)
