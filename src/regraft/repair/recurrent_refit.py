"""Refitting a narrowed recurrent layer, so that the units that stay make up for those that no longer feed back."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from regraft.channels.channel_layout import ChannelLayout
from regraft.channels.rule_context import Projection
from regraft.graph.flat_graph import Step, Wire
from regraft.model.forward_passes import on_host
from regraft.model.internals import mask_of
from regraft.repair.function_change import RefitTarget
from regraft.repair.graph_match import GraphMatch
from regraft.repair.least_squares import SEEN_SHARE, ProjectionFit, RefitBudget, WeightLookup, solve_ridge
from regraft.weights.revision import Key

_ROUNDS = 3
_FEWEST_ROWS, _STEPS_PER_EQUATION = 64, 2


class _Weights(NamedTuple):
    """Each has an axis of gates and then one of units. `bias` has a row for each kernel, as a GRU's may."""

    kernel: Any
    recurrent: Any
    bias: Any


class _Run(NamedTuple):
    """By row and time step: the output of the step before, what each gate is given, and the output."""

    previous: Any
    gates: Any
    outputs: Any


class _Cell:
    """One direction of a recurrent layer with some `rows` of its inputs, on the host. Time is in the order it runs."""

    def __init__(
        self, layout: ChannelLayout, step: Step, projection: Projection, tensors: Mapping[Wire, Any], rows: Any
    ) -> None:
        assert projection.recurrence is not None
        found, self.recurrence = layout.by_step[step.key], projection.recurrence
        roles = projection.kernel, self.recurrence.kernel, projection.bias
        self.keys = [(step.node.identity, found.weights[role].path) for role in roles if role in found.weights]
        self.units = found.weights[self.recurrence.kernel].axes[0]
        order = slice(None, None, -1 if self.recurrence.go_backwards else 1)
        self.x = on_host(tensors[projection.wire])[rows, order]
        given = step.kwargs.get("mask")
        mask = tensors[given] if isinstance(given, Wire) else mask_of(tensors[projection.wire])
        self.mask = np.ones(self.x.shape[:2], bool) if mask is None else on_host(mask)[rows, order] > 0
        states = [on_host(tensors[wire])[rows] for wire in step.operands[1:]]
        each = len(states) // len(found.projections)
        self._states = states[found.projections.index(projection) * each :][:each]

    @property
    def has_bias(self) -> bool:
        return len(self.keys) > 2

    def weights(self, value: WeightLookup) -> _Weights:
        kernel, recurrent, *given = (on_host(value(key)) for key in self.keys)
        bias = np.zeros((2, kernel.shape[1]), np.float32)
        for each in given:
            bias.flat[: each.size] = each
        return _Weights(*(each.reshape(len(each), self.recurrence.gates, -1) for each in (kernel, recurrent, bias)))

    def values(self, weights: _Weights, variables: Mapping[Key, Any]) -> dict[Key, Any]:
        """Within their constraints, or else the first training step would undo the fit."""
        values = {}
        for key, array in zip(self.keys, weights, strict=False):
            variable = variables[key]
            value = ops.convert_to_tensor(np.resize(array, tuple(variable.shape)), variable.dtype)
            values[key] = variable.constraint(value) if variable.constraint else value
        return values

    def run(self, weights: _Weights) -> _Run:
        from_input = _times(self.x, weights.kernel) + weights.bias[0]
        zeros = np.zeros((len(self.x), weights.bias.shape[-1]), np.float32)
        (output, memory), steps = [*self._states, zeros, zeros][:2], []
        for time in range(self.x.shape[1]):
            gates, *states = self._step(weights, from_input[:, time], output, memory)
            previous, counts = output, self.mask[:, time, None]
            output, memory = (np.where(counts, new, old) for new, old in zip(states, (output, memory), strict=True))
            steps.append((previous, gates, output))
        return _Run(*(np.stack(each, axis=1) for each in zip(*steps, strict=True)))

    def gate(self, x: Any) -> Any:
        return _activated(self.recurrence.recurrent_activation, x)

    def candidate_from_state(self, weights: _Weights, previous: Any, reset: Any) -> Any:
        """What a GRU's last gate gets from the step before."""
        if self.recurrence.reset_after:
            return reset * (previous @ weights.recurrent[:, 2] + weights.bias[1, 2])
        return (reset * previous) @ weights.recurrent[:, 2]

    def _step(self, weights: _Weights, from_input: Any, output: Any, memory: Any) -> tuple[Any, Any, Any]:
        gates, activation = from_input + _times(output, weights.recurrent) + weights.bias[1], self.recurrence.activation
        if self.recurrence.gates == 1:
            return gates, _activated(activation, gates[:, 0]), memory
        opened = self.gate(gates)
        if self.recurrence.gates == 4:
            memory = opened[:, 1] * memory + opened[:, 0] * _activated(activation, gates[:, 2])
            return gates, opened[:, 3] * _activated(activation, memory), memory
        gates[:, 2] = from_input[:, 2] + self.candidate_from_state(weights, output, opened[:, 1])
        return gates, opened[:, 0] * output + (1 - opened[:, 0]) * _activated(activation, gates[:, 2]), memory


def refit_recurrence(
    target: RefitTarget,
    match: GraphMatch,
    old: tuple[WeightLookup, Mapping[Wire, Any]],
    new: tuple[WeightLookup, Mapping[Wire, Any]],
    variables: Mapping[Key, Any],
    budget: RefitBudget,
    shares: int,
    *,
    solve: bool,
) -> ProjectionFit | None:
    """Solves both kernels and the bias, so that each gate is given what it was. None if the two cannot be compared.

    The first solve reads the old model's states. Each further one reads those that the last gave, errors and all, as
    the layer will. The weights whose outputs are nearest to the old ones on held-out rows are kept.
    """
    shape, old_shape = tuple(new[1][target.new.wire].shape), tuple(old[1][target.old.wire].shape)
    if shape[:-1] != old_shape[:-1] or len(shape) != 3:
        return None
    kernel = variables[target.step.node.identity, match.new.by_step[target.step.key].weights[target.new.kernel].path]
    assert target.new.recurrence is not None
    features = shape[-1] + kernel.shape[1] // target.new.recurrence.gates
    count = budget.equations(features, kernel.shape[1], shares)
    used = min(shape[0], max(_FEWEST_ROWS, _STEPS_PER_EQUATION * count // shape[1]))
    rows, seen_rows = np.arange(used) * shape[0] // used, int(used * SEEN_SHARE)
    was = _Cell(match.old, target.old_step, target.old, old[1], rows)
    cell = _Cell(match.new, target.step, target.new, new[1], rows)
    kept = match.between(was.units, cell.units).entries()
    if (kept < 0).any() or was.recurrence.gates != cell.recurrence.gates:
        return None
    wanted = _Run(*(each[..., kept] for each in was.run(was.weights(old[0]))))
    counts = was.mask & cell.mask & np.isfinite(wanted.outputs).all(axis=-1) & np.isfinite(cell.x).all(axis=-1)
    places = np.flatnonzero(counts)
    places = np.sort(np.random.default_rng(0).choice(places, min(count, len(places)), replace=False))
    seen, at = int(np.searchsorted(places, seen_rows * shape[1])), np.unravel_index(places, counts.shape)
    if not 1 < seen < len(places):
        return None
    counts[:seen_rows] = False
    spread = float(np.var(wanted.outputs[counts], axis=0).mean()) or 1.0

    def error_of(run: _Run) -> float:
        return float(np.mean(np.square(run.outputs[counts] - wanted.outputs[counts]))) / spread

    carried, previous = cell.weights(new[0]), wanted.previous
    with np.errstate(all="ignore"):  # The states of a poor fit may grow without bound.
        before = error_of(cell.run(carried))
        best = ProjectionFit({}, before, before)
        for _ in range(_ROUNDS if solve and not best.was_exact else 0):
            values = cell.values(_solved(cell, carried, cell.x[at], previous[at], wanted.gates[at], seen), variables)
            run = cell.run(cell.weights(values.__getitem__))
            if (error := error_of(run)) < best.error:
                best = ProjectionFit(values, before, error)
            if not np.isfinite((previous := run.previous)[at]).all():
                break
    return best


def _solved(cell: _Cell, carried: _Weights, x: Any, previous: Any, wanted: Any, seen: int) -> _Weights:
    """A row of `x`, `previous` and `wanted` is one time step. Only the first `seen` are fitted."""
    weights = _Weights(*(each.copy() for each in carried))

    def given(state: Any) -> Any:
        return _times(x, weights.kernel) + _times(state, weights.recurrent) + weights.bias.sum(axis=0)

    def solve(gates: slice, state: Any, missing: Any) -> None:
        solution = solve_ridge(np.hstack([x, state]), missing[:, gates].reshape(len(x), -1), seen, cell.has_bias)
        change = solution.kernel.reshape(len(solution.kernel), -1, wanted.shape[-1])
        weights.kernel[:, gates] += change[: x.shape[1]]
        weights.recurrent[: state.shape[1], gates] += change[x.shape[1] :]
        weights.bias[0, gates] += solution.bias.reshape(-1, wanted.shape[-1])

    is_gru = cell.recurrence.gates == 3
    solve(slice(2 if is_gru else None), previous, wanted - given(previous))
    if not is_gru:
        return weights
    reset = cell.gate(given(previous)[:, 1])
    if not cell.recurrence.reset_after:
        solve(slice(2, 3), reset * previous, wanted - given(reset * previous))
        return weights

    def missing() -> Any:
        from_input = x @ weights.kernel[:, 2] + weights.bias[0, 2]
        return wanted[:, 2] - from_input - cell.candidate_from_state(weights, previous, reset)

    # Each unit's own gate scales its column of the recurrent kernel. Their mean lets one solve serve all units.
    mean = reset.mean(axis=0)
    for _ in range(2):
        solution = solve_ridge(np.hstack([x, previous]), missing(), seen, cell.has_bias)
        weights.recurrent[:, 2] += solution.kernel[x.shape[1] :] * mean / np.maximum(np.mean(reset**2, axis=0), 1e-2)
        solve(slice(2, 3), previous[:, :0], np.broadcast_to(missing()[:, None], wanted.shape))
    return weights


def _times(x: Any, kernel: Any) -> Any:
    return np.tensordot(x, kernel, 1)


def _activated(name: str, x: Any) -> Any:
    return on_host(keras.activations.get(name)(ops.convert_to_tensor(x)))
