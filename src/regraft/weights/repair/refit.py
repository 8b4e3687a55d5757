"""Solving one projection, so that on a sample it gives what it gave before the edit."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from regraft.weights.channels.site import Projection, Reads
from regraft.weights.channels.survey import Survey
from regraft.weights.channels.taps import Taps
from regraft.weights.repair import ridge
from regraft.weights.repair.budget import Budget
from regraft.weights.repair.drift import Target
from regraft.weights.repair.lineage import Lineage
from regraft.weights.repair.patches import Patches, alignments, as_kernel, as_matrix, scattered, through_depthwise
from regraft.weights.revision import Key

_SEEN_SHARE = 0.85
_ROUNDING = 1e-10

Lookup = Callable[[Key], Any]


class Fit(NamedTuple):
    """Errors are on rows that the solve has not seen, as a share of the variance of the old values.

    `values` is empty unless they beat those that were carried over.
    """

    values: dict[Key, Any]
    error_before: float
    error: float

    @property
    def was_exact(self) -> bool:
        return self.error_before <= _ROUNDING


class _Linear:
    """A projection with its weights, on one batch. The weights stay on the device."""

    def __init__(
        self, channel_layout: Survey, step_key: tuple[int, int], projection: Projection, value: Lookup, x: Any
    ) -> None:
        weights = channel_layout.findings[step_key].weights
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
        self._matrix = as_matrix(projection, self.kernel)
        self.features, self.outputs = self._matrix.shape

    def inputs(self, rows: Any, positions: list[Any]) -> Any:
        patches = self.patches.at(rows, positions)
        return patches if self._depthwise is None else through_depthwise(patches, self._depthwise)

    def __call__(self, inputs: Any) -> Any:
        return _affine(inputs, self._matrix, self.bias)

    def constrained(self, key: Key, value: Any) -> Any:
        return self.constraints[key](value) if key in self.constraints else value

    @property
    def made_axes(self) -> list[Any]:
        if not self.projection.window:
            return list(self.axes[1:])
        return [axis for axis in self.axes[-2:] if not isinstance(axis, Reads | Taps)]


def _affine(inputs: Any, matrix: Any, bias: Any | None) -> Any:
    result = ops.matmul(ops.convert_to_tensor(inputs), matrix)
    if bias is not None:
        # A GRU has a second row, which goes with its recurrent kernel.
        result = result + ops.reshape(ops.cast(bias, "float32"), (-1, matrix.shape[1]))[0]
    return ops.convert_to_numpy(result)


class Refit:
    """One target on one batch. `old_x` and `new_x` are what the projection is given in each model."""

    def __init__(self, target: Target, match: Lineage, old: tuple[Lookup, Any], new: tuple[Lookup, Any]) -> None:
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

    def fit(self, budget: Budget, shares: int, *, from_zero: bool, solve: bool = True) -> Fit | None:
        """None if the two cannot be compared. With `from_zero`, the present weights are no guide to the new ones."""
        old, new = self._old, self._new
        if not len(self._columns):
            return None
        origin = [0] * len(old.patches.grid)
        shares *= len(alignments(origin, old.patches.grid, new.patches.grid))  # Each one is solved.
        count = budget.equations(new.features, new.outputs, shares)
        rows, positions = scattered(self._rows, old.patches.grid, min(count, max(64, 2**24 // old.patches.width)))
        wanted = old(old.inputs(rows, positions))[:, self._sources]
        fits = []
        for aligned in alignments(positions, old.patches.grid, new.patches.grid):
            inside = np.ones(len(rows), bool)
            for at, length in zip(aligned, new.patches.grid, strict=True):
                inside &= (at >= 0) & (at < length)
            if inside.any():
                places = rows[inside], [at[inside] for at in aligned]
                fits.append(self._fit(*places, wanted[inside], from_zero, solve))
        return min(filter(None, fits), key=lambda fit: (not fit.was_exact, fit.error), default=None)

    def _fit(self, rows: Any, positions: list[Any], wanted: Any, from_zero: bool, solve: bool) -> Fit | None:
        inputs = self._new.inputs(rows, positions)
        missing = wanted - self._new(inputs)[:, self._columns]
        if not (finite := np.isfinite(missing).all(axis=1)).all():
            rows, inputs, wanted, missing = (each[finite] for each in (rows, inputs, wanted, missing))
        seen = int(np.searchsorted(rows, math.floor(self._rows * _SEEN_SHARE)))
        if not 1 < seen < len(rows):
            return None
        spread = float(np.var(wanted, axis=0).mean() + 1e-3 * np.mean(np.square(wanted))) or 1.0
        before = float(np.mean(np.square(missing[seen:]))) / spread
        unchanged = Fit({}, before, before)
        if unchanged.was_exact or not solve:
            return unchanged
        solution = ridge.solve(inputs, wanted if from_zero else missing, seen, self._new.bias is not None)
        values, error = self._values(solution, from_zero), solution.error
        if self._new.constraints:  # Or else the first training step would undo the fit.
            values, error = self._constrained(values, inputs, wanted, seen)
        return Fit(values, before, error / spread) if error / spread < before else unchanged

    def _constrained(self, values: dict[Key, Any], inputs: Any, wanted: Any, seen: int) -> tuple[dict[Key, Any], float]:
        """The kernel within its constraint, the best bias for that kernel, and their error."""
        new, values = self._new, dict(values)

        def missing() -> Any:
            matrix = as_matrix(new.projection, values[new.kernel_key])
            return wanted - _affine(inputs, matrix, new.bias_key and values[new.bias_key])[:, self._columns]

        values[new.kernel_key] = new.constrained(new.kernel_key, values[new.kernel_key])
        if new.bias_key:
            shift = np.zeros(math.prod(new.bias.shape), np.float32)
            shift[self._columns] = missing()[:seen].mean(axis=0)
            shifted = values[new.bias_key] + ops.convert_to_tensor(shift.reshape(new.bias.shape), new.bias.dtype)
            values[new.bias_key] = new.constrained(new.bias_key, shifted)
        return values, float(np.mean(np.square(missing()[seen:])))

    def _values(self, solution: ridge.Solution, from_zero: bool) -> dict[Key, Any]:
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
                as_kernel(new.projection, each, present.shape) if present is new.kernel else each.reshape(present.shape)
                for each in (change, stays)
            )
            change = ops.convert_to_tensor(np.ascontiguousarray(change), present.dtype)
            present = ops.convert_to_tensor(present)
            values[key] = ops.where(np.ascontiguousarray(stays), present, change) if from_zero else change + present
        return values
