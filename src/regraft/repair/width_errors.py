"""What each hidden width is worth: how far the model's outputs would move for each unit that it loses.

A refit recovers what the units that stay can tell of those that go. The rest is weighed by the outputs' gradients. So
one pass forward and back serves every width, and the cost is linear in the model's depth.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from regraft.channels.axes import Units
from regraft.channels.channel_layout import ChannelLayout
from regraft.channels.rule_context import Reads
from regraft.graph.flat_graph import Step, Wire
from regraft.model.forward_passes import LayerRunner, joined_batches, on_host
from regraft.repair.block_widths import BlockWidth, errors_by_size
from regraft.repair.importance import places_of, recovery_order, spread_over
from regraft.repair.least_squares import RefitBudget
from regraft.repair.output_gradients import OutputGradients, Tap
from regraft.repair.progress import advance
from regraft.repair.refit import RefitSample
from regraft.weights.revision import Revision

Width = Units | BlockWidth

MEASURING, RANKING = "Measuring the layers", "Ranking their units"
_ROWS, _FEWEST_ROWS, _OUTPUT_POSITIONS = 512, 8, 2048
_MOST_MULTIPLICATIONS, _VALUES_AT_ONCE = 1e12, 2**26
_POSITIONS_AT_ONCE, _BLOCK_POSITIONS, _BLOCK_VALUES = 2048, 4096, 2**27
_MOST_HEADS = 64


class WidthErrors(NamedTuple):
    """For each width, the squared error of the outputs at each size from 0 on. `rankings` has the best units first."""

    errors: dict[Width, Any]
    rankings: dict[Units, Any]
    rows: int


def width_errors(
    revision: Revision, widths: Sequence[Width], sample: RefitSample, classes: Mapping[Wire, str]
) -> WidthErrors:
    """`classes` is as for `OutputGradients`."""
    layout, flat = revision.channel_layout, revision.flat
    budget = RefitBudget(layout, sample.batch_size, sample.open_size(flat), thorough=True)
    found = _readings(layout)
    moments: dict[Units, list[_Moments]] = {}
    inside: dict[Width, Step] = {}
    for width in widths:
        if isinstance(width, BlockWidth):
            inside[width] = flat.calls[width.identity][0]
        elif readings := found.read.get(width) or (width not in found.inner and found.made.get(width)):
            whole, chosen = budget.can_choose(width.size, width.size), spread_over(readings)
            moments[width] = [_Moments(layout, width, each, whole, len(readings) / len(chosen)) for each in chosen]
        elif width in found.inner and width.size <= _MOST_HEADS:
            inside[width] = found.inner[width][0]
    layers = {step.key: _LayerSample(step, len(inside)) for step in inside.values()}
    parts: list[_Moments | _LayerSample] = [*(each for held in moments.values() for each in held), *layers.values()]
    runner = LayerRunner(flat, sample.layers, revision.variables(), {}, for_gradients=True)
    gradients = OutputGradients(flat, runner, dict.fromkeys(each.tap for each in parts), classes)
    wanted, rows = list(dict.fromkeys(wire for each in parts for wire in each.wires)), 0
    batches = list(_batches(layout, budget, sample))
    for done, arrays in enumerate(batches):
        advance(MEASURING, done / len(batches))
        tensors, at_taps = gradients.on(arrays, wanted)
        rows += len(arrays[0])
        for each in parts:
            each.add(tensors, at_taps[each.tap])
    result = WidthErrors({}, {}, rows)
    for done, width in enumerate([*moments, *inside]):
        advance(RANKING, done / (len(moments) + len(inside)))
        if isinstance(width, BlockWidth):
            layer = layers[inside[width].key]
            result.errors[width] = errors_by_size(revision, width, layer.inputs, layer.squares / rows)
            continue
        if width in moments:
            order, gains = _ranked(moments.pop(width), width.size, rows)
        else:
            gains = _gains_of_heads(revision, sample, width, found.inner[width][1], layers[inside[width].key]) / rows
            gains = gains[order := np.argsort(-gains, kind="stable")]
        result.rankings[width], result.errors[width] = order, np.cumsum([0.0, *gains[::-1]])[::-1]
    return result


def _batches(layout: ChannelLayout, budget: RefitBudget, sample: RefitSample) -> Iterator[list[Any]]:
    """Of one size. A row whose outputs have many positions, as a language model's do, counts for many."""
    flat = layout.flat
    positions = min(budget.values(flat.spec_of(wire).shape[:-1]) for wire in flat.outputs)
    cost = sum(budget.cost(layout, step) for step in flat.steps.values())
    rows = int(max(_FEWEST_ROWS, min(_ROWS, 8 * _OUTPUT_POSITIONS / positions, _MOST_MULTIPLICATIONS / 3 / cost)))
    shapes = [step.specs[0].shape for step in flat.steps.values()]
    blocks = [step.specs[0].shape for step in flat.steps.values() if step.node.is_block]
    held = sum(map(budget.values, [*shapes, *30 * blocks, *4 * [flat.spec_of(wire).shape for wire in flat.outputs]]))
    fixed = flat.spec_of(flat.inputs[0]).shape[0]
    arrays = sample.inputs(max(rows, fixed or 0))
    rows = len(arrays[0])
    size = fixed or rows // math.ceil(rows / max(1, _VALUES_AT_ONCE // held))
    for start in range(0, rows - size + 1, size):
        yield [x[start : start + size] for x in arrays]


class _Reading(NamedTuple):
    tap: Tap
    axis: int
    is_refitted: bool


class _Readings(NamedTuple):
    """By root: where weights sum over its channels, where they are made, and what reads them in their own layer."""

    read: dict[Units, list[_Reading]]
    made: dict[Units, list[_Reading]]
    inner: dict[Units, tuple[Step, str]]


def _readings(layout: ChannelLayout) -> _Readings:
    found = _Readings({}, {}, {})

    def axes_of(wire: Wire) -> dict[Units, int]:
        return {root: at for at, axis in enumerate(layout.axes[wire]) for root in layout.ties.roots(axis)}

    for key, layer in layout.by_step.items():
        step, solved = layout.flat.steps[key], {each.wire for each in layer.projections}
        axes = ((role, axis) for role, weight in layer.weights.items() for axis in weight.axes)
        read = {root: role for role, axis in axes if isinstance(axis, Reads) for root in layout.ties.roots(axis.layout)}
        given, made = {wire: axes_of(wire) for wire in step.operands}, axes_of(step.outputs[0])
        for wire, roots in given.items():
            for root in (each for each in roots if each in read or wire in solved):
                found.read.setdefault(root, []).append(_Reading(Tap(wire, key), roots[root], wire in solved))
        for root in (root for units in layer.units for root in layout.ties.roots(units)):
            if root in made:
                found.made.setdefault(root, []).append(_Reading(Tap(step.outputs[0]), made[root], False))
            elif root in read:
                found.inner[root] = step, read[root]
    return found


class _Moments:
    """Sums of products of the channels at one reading, and of their gradients. Unless `whole`, only the squares.

    It stands for `share` readings.
    """

    def __init__(self, layout: ChannelLayout, units: Units, reading: _Reading, whole: bool, share: float) -> None:
        self.tap, self.wires, self.count = reading.tap, [reading.tap.wire], 0
        self._axis, self._share, self._is_whole = reading.axis, share, whole and reading.is_refitted
        self._places = places_of(layout, layout.axes[reading.tap.wire][reading.axis], units).T
        self._products: Any = 0.0
        self._gradient_products: Any = 0.0

    def add(self, tensors: Mapping[Wire, Any], gradient: Any) -> None:
        x, g = (np.moveaxis(each, self._axis, -1) for each in (on_host(tensors[self.tap.wire]), gradient))
        x, g = x.reshape(-1, x.shape[-1]), g.reshape(-1, g.shape[-1])
        most = max(len(gradient), _POSITIONS_AT_ONCE // len(self._places))
        chosen = np.random.default_rng(self.count).permutation(len(x))[:most]
        left_out, x, g = len(x) / len(chosen), x[chosen], g[chosen]
        finite = np.isfinite(x).all(axis=1) & np.isfinite(g).all(axis=1)
        x, g = x[finite], g[finite]
        x -= x.mean(axis=0) if len(x) > 1 else 0  # A bias makes up for the mean.
        x, g = (np.take(each, self._places, axis=1).reshape(-1, self._places.shape[1]) for each in (x, g))
        self.count += len(x)
        self._products += self._product(x)
        self._gradient_products += self._product(g) * left_out * self._share

    def of(self, rows: int) -> tuple[Any, Any]:
        return self._products / max(self.count, 1), self._gradient_products / rows

    def _product(self, x: Any) -> Any:
        return (x.T @ x if self._is_whole else np.einsum("ij,ij->j", x, x)).astype(np.float64)


def _ranked(moments: Sequence[_Moments], size: int, rows: int) -> tuple[Any, Any]:
    """The channels from the most useful on, and the error that each one spares."""
    pairs = [each.of(rows) for each in moments]
    if all(covariance.ndim == 1 for covariance, _ in pairs):
        gains = np.sum([variances * squares for variances, squares in pairs], axis=0)
        return (order := np.argsort(-gains, kind="stable")), gains[order]
    pairs = [(np.diag(one), np.diag(other)) if one.ndim == 1 else (one, other) for one, other in pairs]
    order, gains = recovery_order(pairs, size, as_shares=False)
    # As many channels as there are rows explain those rows, but not the data.
    if 0 < (trusted := min(each.count for each in moments) // 2) < size:
        gains[trusted:] = np.maximum(gains[trusted:], gains[trusted] * trusted / np.arange(trusted, size))
    return order, np.maximum(gains, 0)


class _LayerSample:
    """For a layer with widths inside it: some rows of its inputs, and its first output's squared gradients by channel.

    It is one of `count` such layers.
    """

    def __init__(self, step: Step, count: int) -> None:
        self.step, self.tap, self.wires = step, Tap(step.outputs[0]), list(step.inputs)
        self.squares: Any = 0.0
        self._room, self._batches = _BLOCK_VALUES // count, list[list[Any]]()
        self._positions = 0

    @property
    def inputs(self) -> list[Any]:
        return [joined_batches(parts) for parts in zip(*self._batches, strict=True)]

    def add(self, tensors: Mapping[Wire, Any], gradient: Any) -> None:
        squares = np.square(gradient.reshape(-1, gradient.shape[-1]), dtype=np.float64)
        self.squares += squares[np.isfinite(squares).all(axis=1)].sum(axis=0)
        can_join = not self._batches or all(spec.shape[:1] == (None,) for spec in self.step.specs)
        if can_join and self._room >= 0 and self._positions < _BLOCK_POSITIONS:
            self._batches.append([tensors[wire] for wire in self.wires])
            self._room, self._positions = self._room - gradient.size, self._positions + len(squares)


def _gains_of_heads(revision: Revision, sample: RefitSample, units: Units, role: str, layer: _LayerSample) -> Any:
    """The weighted squared change of the layer's output, with each unit in turn left out where `role` reads it."""
    layout, step, values = revision.channel_layout, layer.step, dict[Any, Any]()
    weight = layout.by_step[step.key].weights[role]
    reading = ((at, axis.layout) for at, axis in enumerate(weight.axes) if isinstance(axis, Reads))
    at, axis = next((at, axis) for at, axis in reading if units in layout.ties.roots(axis))
    runner, key = LayerRunner(layout.flat, sample.layers, revision.variables(), values), (step.key[0], weight.path)
    kernel, inputs, gains = runner.value(key), dict(zip(step.inputs, layer.inputs, strict=True)), []

    def output() -> Any:
        y = on_host(runner.run([step], dict(inputs), step.outputs[:1])[step.outputs[0]])
        return y.reshape(-1, y.shape[-1])

    whole = output()
    for places in places_of(layout, axis, units):
        stays = np.ones(kernel.shape[at], np.float32)
        stays[places] = 0
        values[key] = kernel * ops.cast(stays.reshape(-1, *[1] * (len(kernel.shape) - at - 1)), kernel.dtype)
        gains.append(np.nan_to_num(np.square(output() - whole)).mean(axis=0) @ layer.squares)
    return np.array(gains)
