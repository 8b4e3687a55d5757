"""Solving one projection by ridge least squares within a budget, so that it gives what it gave before the edit."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from regraft.channels.axes import KernelAxis
from regraft.channels.channel_layout import ChannelLayout
from regraft.channels.rule_context import Projection, Reads
from regraft.graph.flat_graph import Step
from regraft.graph.shapes import Shape
from regraft.repair.function_change import RefitTarget
from regraft.repair.graph_match import GraphMatch
from regraft.weights.revision import Key

_MOST_ROWS = 2048
_BYTES, _THOROUGH_BYTES = 256 * 2**20, 2**30
_THOROUGH_STEPS = 8
_STEPS_FOR_RUNNING, _STEPS_FOR_SOLVING, _STEPS_FOR_CHOOSING = 3, 4, 3
# What a step costs besides its products, in multiplications that take as long.
_PER_STEP, _PER_LAYER, _PER_PARAMETER, _PER_VALUE = 2e7, 2e6, 60, 40
_STRENGTHS = (0.3, 1e-2, 3e-4, 1e-6)
# A weaker ridge gives larger weights, which are harder to train on from. It must be this much better.
_WORTH_IT = 0.97
# Large weights that cancel on nearly collinear inputs fit well until training moves those inputs. So the growth of the
# weights counts as the error that it would bring if the inputs changed by this share of their variance.
_INPUT_CHANGE = 1e-4
SEEN_SHARE = 0.85
_ROUNDING = 1e-10

WeightLookup = Callable[[Key], Any]


class RefitBudget:
    """How much data a repair may use, so that it costs a few training steps and bounded memory.

    Costs are counted in multiplications and not timed, so that the same edit always gives the same weights. `unknown`
    stands in for each size that the model leaves open. A `thorough` repair is one of the whole model, and gets more.
    """

    def __init__(self, channel_layout: ChannelLayout, batch_size: int, unknown: int, thorough: bool = False) -> None:
        self.batch_size, self._unknown = batch_size, unknown
        self._bytes = _THOROUGH_BYTES if thorough else _BYTES
        steps = channel_layout.flat.steps.values()
        params = sum(channel_layout.checked.params_of(node) for node in channel_layout.checked.graph.nodes.values())
        per_row = sum(self.cost(channel_layout, step) for step in steps)
        self._step = 3 * batch_size * per_row + _PER_PARAMETER * params + _PER_LAYER * len(steps) + _PER_STEP
        self._step *= _THOROUGH_STEPS if thorough else 1

    def cost(self, channel_layout: ChannelLayout, step: Step) -> float:
        """Of one row through one layer."""
        values = self.values(step.specs[0].shape)
        found = channel_layout.by_step[step.key]
        if not step.operands or step.node.class_name == "Embedding":
            return values * _PER_VALUE
        if found.kernel_axes:
            shape = step.specs[0].shape
            positions = values / (shape[1 if step.node.settings.get("data_format") == "channels_first" else -1] or 1)
        else:
            positions = self.values(channel_layout.flat.spec_of(step.operands[0]).shape[:-1])
        has_kernel = any(len(spec.shape) > 1 for spec in channel_layout.checked.variables_of(step.node).values())
        return channel_layout.checked.params_of(step.node) * positions * has_kernel + values * _PER_VALUE

    def values(self, shape: Shape) -> int:
        """In one row."""
        return math.prod(size or self._unknown for size in shape[1:])

    def rows(self, cost_per_row: float, held: Iterable[Shape]) -> int:
        """For a sample of which the tensors of the `held` shapes are in memory at once."""
        by_memory = self._bytes / (4 * sum(map(self.values, held)) or 1)
        by_time = _STEPS_FOR_RUNNING * self._step / (cost_per_row or 1)
        return int(max(self.batch_size, min(_MOST_ROWS, by_memory, by_time)))

    def rows_at_once(self, shapes: Iterable[Shape]) -> int:
        largest = max(map(self.values, shapes), default=1)
        return max(self.batch_size, _BYTES // (16 * largest))

    def equations(self, features: int, outputs: int, shares: int) -> int:
        """For one of `shares` least-squares problems."""
        allowed = _STEPS_FOR_SOLVING * self._step / shares
        # With more equations than features, the Gram matrix is of the features. Otherwise it is of the equations.
        many = (allowed - features**3) / (features * (features / 2 + 3 * outputs + _PER_VALUE * 4))
        count = features
        while count > 64 and count * (count**2 + features * (count / 2 + 3 * outputs + _PER_VALUE * 4)) > allowed:
            count = int(count * 0.9)
        count = min(int(many), 24 * features + _MOST_ROWS) if many > features else max(count, 64)
        return int(min(count, max(64, self._bytes / 32 / max(features, outputs))))

    def patches(self, width: int) -> int:
        """How many of that many values there is room for."""
        return max(64, self._bytes // 16 // width)

    def can_choose(self, channels: int, kept: int) -> bool:
        """Whether there is time to choose channels one by one."""
        return channels**3 + 8 * channels * kept**2 <= _STEPS_FOR_CHOOSING * self._step + 1e9


class ProjectionFit(NamedTuple):
    """Errors are on rows that the solve has not seen, as a share of the variance of the old values.

    `values` is empty unless they beat those that were carried over.
    """

    values: dict[Key, Any]
    error_before: float
    error: float

    @property
    def was_exact(self) -> bool:
        return self.error_before <= _ROUNDING


class _RidgeSolution(NamedTuple):
    kernel: Any
    bias: Any
    error: float


class ProjectionSolver:
    """One target on one batch. `old_x` and `new_x` are what the projection is given in each model."""

    def __init__(
        self, target: RefitTarget, match: GraphMatch, old: tuple[WeightLookup, Any], new: tuple[WeightLookup, Any]
    ) -> None:
        self._old = _Linear(match.old, target.old_step.key, target.old, *old)
        self._new = _Linear(match.new, target.step.key, target.new, *new)
        self._rows = len(old[1])
        old_axes, new_axes = self._old.made_axes, self._new.made_axes
        columns = np.zeros(1, np.int64) if len(old_axes) == len(new_axes) else np.full(self._new.outputs, -1)
        for axis in map(match.maps.between, old_axes, new_axes) if len(old_axes) == len(new_axes) else ():
            index = axis.entries()
            known = (columns[:, None] >= 0) & (index >= 0)
            columns = np.where(known, columns[:, None] * axis.old_size + index, -1).ravel()
        self._columns, self._sources = np.flatnonzero(columns >= 0), columns[columns >= 0]

    def fit(self, budget: RefitBudget, shares: int, *, from_zero: bool, solve: bool = True) -> ProjectionFit | None:
        """None if the two cannot be compared. With `from_zero`, the present weights are no guide to the new ones."""
        old, new = self._old, self._new
        if not len(self._columns):
            return None
        origin = [0] * len(old.patches.grid)
        shares *= len(_alignments(origin, old.patches.grid, new.patches.grid))  # Each one is solved.
        count = budget.equations(new.features, new.outputs, shares)
        rows, positions = _scattered(self._rows, old.patches.grid, min(count, budget.patches(old.patches.width)))
        wanted = old(old.inputs(rows, positions))[:, self._sources]
        fits = []
        for aligned in _alignments(positions, old.patches.grid, new.patches.grid):
            inside = np.ones(len(rows), bool)
            for at, length in zip(aligned, new.patches.grid, strict=True):
                inside &= (at >= 0) & (at < length)
            if inside.any():
                places = rows[inside], [at[inside] for at in aligned]
                fits.append(self._fit(*places, wanted[inside], from_zero, solve))
        return min(filter(None, fits), key=lambda fit: (not fit.was_exact, fit.error), default=None)

    def _fit(self, rows: Any, positions: list[Any], wanted: Any, from_zero: bool, solve: bool) -> ProjectionFit | None:
        inputs = self._new.inputs(rows, positions)
        missing = wanted - self._new(inputs)[:, self._columns]
        if not (finite := np.isfinite(missing).all(axis=1)).all():
            rows, inputs, wanted, missing = (each[finite] for each in (rows, inputs, wanted, missing))
        seen = int(np.searchsorted(rows, math.floor(self._rows * SEEN_SHARE)))
        if not 1 < seen < len(rows):
            return None
        spread = float(np.var(wanted, axis=0).mean() + 1e-3 * np.mean(np.square(wanted))) or 1.0
        before = float(np.mean(np.square(missing[seen:]))) / spread
        unchanged = ProjectionFit({}, before, before)
        if unchanged.was_exact or not solve:
            return unchanged
        solution = solve_ridge(inputs, wanted if from_zero else missing, seen, self._new.bias is not None)
        values, error = self._values(solution, from_zero), solution.error
        if self._new.constraints:  # Or else the first training step would undo the fit.
            values, error = self._constrained(values, inputs, wanted, seen)
        return ProjectionFit(values, before, error / spread) if error / spread < before else unchanged

    def _constrained(self, values: dict[Key, Any], inputs: Any, wanted: Any, seen: int) -> tuple[dict[Key, Any], float]:
        """The kernel within its constraint, the best bias for that kernel, and their error."""
        new, values = self._new, dict(values)

        def missing() -> Any:
            matrix = _as_matrix(new.projection, values[new.kernel_key])
            return wanted - _affine(inputs, matrix, new.bias_key and values[new.bias_key])[:, self._columns]

        values[new.kernel_key] = new.constrained(new.kernel_key, values[new.kernel_key])
        if new.bias_key:
            shift = np.zeros(math.prod(new.bias.shape), np.float32)
            shift[self._columns] = missing()[:seen].mean(axis=0)
            shifted = values[new.bias_key] + ops.convert_to_tensor(shift.reshape(new.bias.shape), new.bias.dtype)
            values[new.bias_key] = new.constrained(new.bias_key, shifted)
        return values, float(np.mean(np.square(missing()[seen:])))

    def _values(self, solution: _RidgeSolution, from_zero: bool) -> dict[Key, Any]:
        new, values = self._new, {}
        for key, present, solved in (
            (new.kernel_key, new.kernel, solution.kernel),
            (new.bias_key, new.bias, solution.bias[None]),
        ):
            if key is None or present is None:
                continue
            change = np.zeros((math.prod(present.shape) // new.outputs, new.outputs), np.float32)
            change[: len(solved), self._columns] = solved
            stays = np.ones(change.shape, bool)
            stays[: len(solved), self._columns] = False
            change, stays = (
                _as_kernel(new.projection, each, present.shape)
                if present is new.kernel
                else each.reshape(present.shape)
                for each in (change, stays)
            )
            change = ops.convert_to_tensor(np.ascontiguousarray(change), present.dtype)
            present = ops.convert_to_tensor(present)
            values[key] = ops.where(np.ascontiguousarray(stays), present, change) if from_zero else change + present
        return values


class _Linear:
    """A projection with its weights, on one batch. The weights stay on the device."""

    def __init__(
        self,
        channel_layout: ChannelLayout,
        step_key: tuple[int, int],
        projection: Projection,
        value: WeightLookup,
        x: Any,
    ) -> None:
        weights = channel_layout.by_step[step_key].weights
        self.projection, self.axes = projection, weights[projection.kernel].axes
        self.kernel_key = step_key[0], weights[projection.kernel].path
        self.bias_key, depthwise = (
            (step_key[0], weights[role].path) if role in weights else None
            for role in (projection.bias, projection.depthwise)
        )
        self.kernel = value(self.kernel_key)
        self.bias: Any = self.bias_key and value(self.bias_key)
        variables = {self.kernel_key: self.kernel, self.bias_key: self.bias}
        self.constraints = {
            key: each.constraint for key, each in variables.items() if getattr(each, "constraint", None)
        }
        self.patches = Patches(projection, x)
        self._depthwise = depthwise and value(depthwise)
        self._matrix = _as_matrix(projection, self.kernel)
        self.features, self.outputs = self._matrix.shape

    def inputs(self, rows: Any, positions: list[Any]) -> Any:
        patches = self.patches.at(rows, positions)
        return patches if self._depthwise is None else _through_depthwise(patches, self._depthwise)

    def __call__(self, inputs: Any) -> Any:
        return _affine(inputs, self._matrix, self.bias)

    def constrained(self, key: Key, value: Any) -> Any:
        return self.constraints[key](value) if key in self.constraints else value

    @property
    def made_axes(self) -> list[Any]:
        if not self.projection.window:
            return list(self.axes[1:])
        return [axis for axis in self.axes[-2:] if not isinstance(axis, Reads | KernelAxis)]


def _affine(inputs: Any, matrix: Any, bias: Any | None) -> Any:
    result = ops.matmul(ops.convert_to_tensor(inputs), matrix)
    if bias is not None:
        # A GRU has a second row, which goes with its recurrent kernel.
        result = result + ops.reshape(ops.cast(bias, "float32"), (-1, matrix.shape[1]))[0]
    return ops.convert_to_numpy(result)


class Patches:
    """What a projection reads from a batch, at any of its output's positions."""

    def __init__(self, projection: Projection, x: Any) -> None:
        self._x = np.moveaxis(x, projection.axis, -1)
        self._window = [*[KernelAxis()] * (x.ndim - 2 - len(projection.window)), *projection.window]
        self.grid = tuple(axis.length(n) for axis, n in zip(self._window, self._x.shape[1:-1], strict=True))
        self.width = math.prod(axis.size for axis in self._window) * self._x.shape[-1]

    def at(self, rows: Any, positions: Sequence[Any]) -> Any:
        """One row for each of `rows`, with its entries in the kernel's order."""
        count = len(self._window)
        index, inside = [rows.reshape(-1, *[1] * count)], np.ones((), bool)
        for axis, (kernel_axis, at) in enumerate(zip(self._window, positions, strict=True)):
            sources = kernel_axis.sources(at, self._x.shape[axis + 1])
            index.append(sources.reshape(len(rows), *[-1 if each == axis else 1 for each in range(count)]))
            inside = inside & (index[-1] >= 0)
        found = self._x[tuple(index)]
        if not inside.all():
            found[~np.broadcast_to(inside, found.shape[:-1])] = 0
        return found.reshape(len(rows), -1).astype(np.float32, copy=False)


def _scattered(rows: int, grid: Sequence[int], count: int) -> tuple[Any, list[Any]]:
    """At most `count` places in a batch, in the order of its rows: their rows, and their positions on each axis."""
    total = rows * math.prod(grid)
    places = np.arange(total) if total <= count else np.sort(np.random.default_rng(0).choice(total, count, False))
    found = np.unravel_index(places, (rows, *grid))
    return found[0], list(found[1:])


def _alignments(positions: Sequence[Any], old: Sequence[int], new: Sequence[int]) -> list[list[Any]]:
    """Where the old positions may be in a grid of another size: it is cropped or padded, or else scaled."""
    if tuple(old) == tuple(new):
        return [list(positions)]
    axes = list(zip(positions, old, new, strict=True))
    shifted = [at + (now - then) // 2 for at, then, now in axes]
    found = [shifted, [(2 * at * now + now - 1) // (2 * then) for at, then, now in axes]]
    # A sequence is more often padded at one end.
    return [list(positions), [positions[0] + new[0] - old[0]], *found] if len(axes) == 1 else found


def _as_matrix(projection: Projection, kernel: Any) -> Any:
    kernel = ops.cast(kernel, "float32")
    if not projection.window:
        return ops.reshape(kernel, (kernel.shape[0], -1))
    kernel = ops.swapaxes(kernel, -1, -2) if projection.window[0].transposed else kernel
    return ops.reshape(kernel, (-1, kernel.shape[-1]))


def _as_kernel(projection: Projection, matrix: Any, shape: Sequence[int]) -> Any:
    """The inverse of `_as_matrix`, for an array on the host."""
    if projection.window and projection.window[0].transposed:
        return matrix.reshape(*shape[:-2], shape[-1], shape[-2]).swapaxes(-1, -2)
    return matrix.reshape(shape)


def _through_depthwise(patches: Any, kernel: Any) -> Any:
    channels, multiplier = kernel.shape[-2:]
    kernel = ops.reshape(ops.cast(kernel, "float32"), (-1, channels, multiplier))
    each = ops.convert_to_tensor(patches.reshape(len(patches), -1, channels, 1))
    return ops.convert_to_numpy(ops.sum(each * kernel, axis=1)).reshape(len(patches), -1)


def solve_ridge(features: Any, targets: Any, seen: int, with_bias: bool) -> _RidgeSolution:
    """Fits the first `seen` equations. The strength is chosen by the error, which is the mean square on the others."""
    x, y = features.astype(np.float64), targets.astype(np.float64)
    x_mean, y_mean = (each[:seen].mean(axis=0) * with_bias for each in (x, y))
    x -= x_mean
    y -= y_mean
    x, x_rest, y, y_rest = x[:seen], x[seen:], y[:seen], y[seen:]
    few = seen < x.shape[1]
    gram, right = (x @ x.T, y) if few else (x.T @ x, x.T @ y)
    to_rest = x_rest @ x.T if few else x_rest
    diagonal = gram.diagonal().copy()
    scale = diagonal.sum() / len(gram) or 1.0
    best, least, best_size = np.zeros_like(right), np.inf, 0.0
    for strength in _STRENGTHS:
        np.fill_diagonal(gram, diagonal + strength * scale)
        solved = np.linalg.solve(gram, right)
        error = float(np.mean(np.square(to_rest @ solved - y_rest)))
        size = float(
            np.vdot(solved, right - strength * scale * solved if few else solved)
        )  # The kernel's squared norm.
        if not error + _INPUT_CHANGE * scale * (size - best_size) / y.size < _WORTH_IT * least:
            break
        best, least, best_size = solved, error, size
    kernel = x.T @ best if few else best
    return _RidgeSolution(kernel, y_mean - x_mean @ kernel, least)
