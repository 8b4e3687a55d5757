"""Finding out, for a layer with no rule, what the axes that an edit resizes are made of.

Units are entries that can be shuffled, in all their axes at once, with no change of the outputs. So each way to divide
the axes is tried, and whatever the layer does in between (split, slice, reshape, gate, repeat) need not be known.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
from keras import ops

from regraft.model.block_runs import BlockRunner
from regraft.repair.block_probes import BlockProbe, Indices, Input, Tensor, TensorAxis, difference, masked, moved
from regraft.repair.block_projections import projections_in

_MOST_DIVISIONS, _MOST_ORDERED_DIVISIONS = 32, 6
_MOST_WRITERS = 4
_BETTER = 0.9


@dataclass(frozen=True, eq=False)
class Width:
    """Units or heads whose number the edit changes.

    Attributes:
        index: For each new unit, the old one or -1, unless others are chosen.
        is_free: Whether their order means nothing, so that a narrowing may keep any.
        gain: A factor for the weights that make them, which those that read them undo. Attention divides its scores
            by the root of a head's size.
    """

    old: int
    index: Any
    is_free: bool = True
    gain: float = 1.0

    @property
    def new(self) -> int:
        return len(self.index)


Factors = tuple[int | Width, ...]
"""An axis as a flattened grid. The last varies fastest."""
Division = dict[TensorAxis, Factors]


def _first(old: int, new: int) -> Any:
    return np.where(np.arange(new) < old, np.arange(new), -1)


def _spread(old: int, new: int) -> Any:
    index = np.full(new, -1)
    index[np.arange(old)[::-1] * new // old] = np.arange(old)[::-1]
    return index


def _shifted(old: int, new: int, by: int) -> Any:
    index = np.arange(new) + by
    return np.where((index >= 0) & (index < old), index, -1)


_PLACEMENTS: tuple[Callable[[int, int], Any], ...] = (
    _first,
    lambda old, new: np.arange(new) * old // new,  # Key heads that query heads share
    _spread,  # Rotary frequencies
    lambda old, new: _shifted(old, new, (old - new) // 2),  # A kernel's window
    lambda old, new: _shifted(old, new, old - new),  # The first part of a concatenation
)


def entries(factors: Factors, chosen: Mapping[Width, Any]) -> Any:
    """For each entry of the new axis, the old one or -1."""
    return _grid((np.arange(f), f) if isinstance(f, int) else (chosen.get(f, f.index), f.old) for f in factors)


def units_along(factors: Factors, width: Width) -> Any:
    """For each entry of the old axis, its unit."""
    sizes = [each if isinstance(each, int) else each.old for each in factors]
    return np.unravel_index(np.arange(math.prod(sizes)), sizes)[factors.index(width)]


def widths_in(division: Division) -> list[Width]:
    return list(dict.fromkeys(each for factors in division.values() for each in factors if isinstance(each, Width)))


def _grid(parts: Iterator[tuple[Any, int]]) -> Any:
    index = np.zeros(1, np.int64)
    for part, size in parts:
        index = np.where((index[:, None] >= 0) & (part >= 0), index[:, None] * size + part, -1).ravel()
    return index


def _with_width(division: Division, old: Width, new: Width) -> Division:
    return {axis: tuple(new if each is old else each for each in factors) for axis, factors in division.items()}


class BlockAxes:
    """How the axes of one layer's weights, inputs and outputs follow an edit.

    Args:
        inputs: Those to try the old layer on, and those for the new one.
        counts: The old and the new value of each whole-number setting that has changed.

    Attributes:
        division: What each axis that changes is made of.
        is_exact: Whether the new layer can compute what the old one does with the units that both have.
        projections: The old layer's, in the order of their calls.
    """

    def __init__(
        self, old: BlockRunner, new: BlockRunner, inputs: Sequence[Sequence[Any]], counts: Collection[tuple[int, int]]
    ) -> None:
        pairs = ((path, each, new.weights[path]) for path, each in old.weights.items() if path in new.weights)
        noisy = {path for path, then, now in pairs if tuple(then.shape) != tuple(now.shape)}
        self._old = BlockProbe(old, inputs[0], noisy)
        self._new = BlockProbe(new, inputs[1], noisy)
        self._counts, self._shapes = counts, (self._old.shapes(), self._new.shapes())
        found = projections_in(old)
        self.projections = {path: found[path] for path in self._old.called if path in found}
        self.division: Division = {}
        groups = [self._divided(axes) for axes in self._by_ratio()]
        for group in itertools.chain(*groups):
            self.division |= group[0]
        error = self._error(self.division)
        for options in itertools.chain(*groups):
            error = self._best_of(options, error)
        if error > self._old.rounding:
            error = self._with_heads_that_share_a_width(error)
        self.is_exact = error <= self._old.rounding
        for width in widths_in(self.division):
            self._separate(width)
        self._zero = self._zero_blocks()
        del self._old, self._new

    @property
    def loses_units(self) -> bool:
        return any(len(set(width.index) - {-1}) < width.old for width in widths_in(self.division))

    def indices(self, chosen: Mapping[Width, Any]) -> dict[TensorAxis, Any]:
        return {axis: entries(factors, chosen) for axis, factors in self.division.items()}

    def gain(self, path: str) -> float:
        return self._gain(self.division, path)

    def reads(self, axis: TensorAxis) -> bool:
        """Whether it is known to be summed over."""
        projection = self.projections.get(str(axis.tensor).rpartition("/")[0])
        return projection is not None and projection.kernel == axis.tensor and axis.axis in projection.summed

    def new_entries(self, path: Tensor, drawn: Any, indices: Indices) -> Any:
        """`drawn`, with zero wherever a new entry would change the outputs."""
        return _with_zeros(path, drawn, self._zero, indices)

    # Dividing axes into units

    def _by_ratio(self) -> list[list[TensorAxis]]:
        """The axes that change, in the order of the computation. Those of one width grow by the same factor."""
        groups: dict[Fraction, list[TensorAxis]] = defaultdict(list)
        then, now = self._shapes
        for name in (name for name in then if len(then[name]) == len(now.get(name, ()))):
            for axis, (old, new) in enumerate(zip(then[name], now.get(name, ()), strict=True)):
                if old != new and old and new:
                    groups[Fraction(new, old)].append(TensorAxis(name, axis))
        return [sorted(axes, key=self._place_in_call) for axes in groups.values()]

    def _place_in_call(self, axis: TensorAxis) -> tuple[float, bool]:
        if not isinstance(axis.tensor, str):
            return -1 if isinstance(axis.tensor, Input) else math.inf, False
        called = self._old.called
        return called.get(axis.tensor.rpartition("/")[0], len(called)), self._is_last(axis)

    def _is_last(self, axis: TensorAxis) -> bool:
        return axis.axis == len(self._shapes[0][axis.tensor]) - 1

    def _sizes(self, axis: TensorAxis) -> tuple[int, int]:
        return self._shapes[0][axis.tensor][axis.axis], self._shapes[1][axis.tensor][axis.axis]

    def _divided(self, axes: list[TensorAxis]) -> list[list[Division]]:
        """For each width among these axes, the ways in which it may be placed, the likeliest first."""
        by_size: dict[tuple[int, int], list[TensorAxis]] = defaultdict(list)
        for axis in axes:
            by_size[self._sizes(axis)].append(axis)
        if len(by_size) > 1:  # One width may be a share of another.
            apart = [next(self._divisions(each)) for each in by_size.values()]
            if all(map(self._is_symmetric, apart)):
                return [[each, self._with_gain(each)] for each in apart]
        divisions = list(itertools.islice(self._divisions(axes), _MOST_DIVISIONS))
        if free := next(filter(self._is_symmetric, divisions), None):
            return [[free, self._with_gain(free)]]
        options = []
        for division, placement in itertools.product(divisions[:_MOST_ORDERED_DIVISIONS], _PLACEMENTS):
            (width,) = widths_in(division)
            placed = _with_width(division, width, Width(width.old, placement(width.old, width.new), is_free=False))
            options += [placed, self._with_gain(placed)]
        return [options]

    def _divisions(self, axes: Sequence[TensorAxis]) -> Iterator[Division]:
        """Into (outer, units, inner): first with the most units, then with as many as a setting says."""
        sizes = list(dict.fromkeys(map(self._sizes, axes)))
        most, ratio = math.gcd(*(old for old, _ in sizes)), Fraction(sizes[0][1], sizes[0][0])
        possible = [count for count in divisors(most)[::-1] if (count * ratio).denominator == 1]
        said = [old for old, new in self._counts if old in possible and new == old * ratio]
        for count in dict.fromkeys([most, *said, *possible]):
            width = Width(count, _first(count, int(count * ratio)))
            outers = [sorted(divisors(old // count), key=lambda n: (n > 1, n < old // count)) for old, _ in sizes]
            ranked = itertools.product(*map(enumerate, outers))
            for picked in sorted(itertools.islice(ranked, 4096), key=lambda pairs: sum(rank for rank, _ in pairs)):
                outer = {size: each for size, (_, each) in zip(sizes, picked, strict=True)}
                yield {a: (n := outer[self._sizes(a)], width, self._sizes(a)[0] // count // n) for a in axes}

    def _is_symmetric(self, division: Division, width: Width | None = None) -> bool:
        """Tried on the layer that has more of the units."""
        width = width or widths_in(division)[0]
        grows = width.new > width.old
        order = np.random.default_rng(0).permutation(max(width.old, width.new))
        shuffle = np.roll(order, 1)[np.argsort(order)]  # None keeps its place.

        def part(factor: int | Width) -> tuple[Any, int]:
            size = factor if isinstance(factor, int) else factor.new if grows else factor.old
            return shuffle if factor is width else np.arange(size), size

        shuffles = {axis: _grid(map(part, factors)) for axis, factors in division.items()}
        return (self._new if grows else self._old).is_symmetric(shuffles)

    def _separate(self, width: Width) -> None:
        """One setting may size several sets of units, each of which keeps its own best. A projection ends a set."""
        axes = [axis for axis, factors in self.division.items() if width in factors]
        begun: Division = {}
        for axis in sorted(axes, key=self._place_in_call)[:-1] if width.is_free else ():
            begun[axis] = self.division[axis]
            if self.reads(axis) and self._is_symmetric(begun, width):
                self.division |= _with_width(begun, width, replace(width))
                begun = {}

    def _with_heads_that_share_a_width(self, error: float) -> float:
        """With fewer heads that are each wider, no weight changes its shape."""
        explained = {(width.old, width.new) for width in widths_in(self.division)}
        for old, new in (pair for pair in self._counts if pair not in explained and 0 < pair[1] < pair[0]):
            paths, found = list(self.projections), Division()
            for end in range(1, len(paths)):
                starts = range(end - 1, max(end - 1 - _MOST_WRITERS, -1), -1)
                options = (each for at in starts for each in self._as_heads(paths[at:end], paths[end], old, new))
                found |= next((each for each in options if self._is_symmetric_with_noise(each)), Division())
            if found:
                error = self._best_of([found, self._with_gain(found, lambda width: width.new > width.old)], error)
        return error

    def _as_heads(self, writers: Sequence[str], reader: str, old: int, new: int) -> Iterator[Division]:
        shapes, made = self._shapes[0], [self.projections[path] for path in writers]
        axes = [TensorAxis(path, len(shapes[path]) - 1) for each in made for path in (each.kernel, each.bias) if path]
        axes.append(TensorAxis(self.projections[reader].kernel, self.projections[reader].summed[-1]))
        size = self._sizes(axes[-1])[0]
        if size % old or size % new or any(axis in self.division or self._sizes(axis)[0] % size for axis in axes):
            return
        heads, each = Width(old, _first(old, new)), Width(size // old, _first(size // old, size // new))
        yield {axis: (self._sizes(axis)[0] // size, heads, each) for axis in axes}
        yield {axis: (heads, self._sizes(axis)[0] // size, each) for axis in axes}

    def _is_symmetric_with_noise(self, division: Division) -> bool:
        self._old = self._old.with_noise({str(axis.tensor) for axis in division})
        return self._is_symmetric(division)

    # Placing the old units among the new

    def _with_gain(self, division: Division, takes: Callable[[Width], bool] = bool) -> Division:
        for width in filter(takes, widths_in(division)):
            division = _with_width(division, width, replace(width, gain=(width.new / width.old) ** 0.25))
        return division

    def _gain(self, division: Division, name: Tensor) -> float:
        own = ((axis, factors) for axis, factors in division.items() if axis.tensor == name and isinstance(name, str))
        return math.prod(
            each.gain if self._is_last(axis) else 1 / each.gain
            for axis, factors in own
            for each in factors
            if isinstance(each, Width)
        )

    def _best_of(self, options: Sequence[Division], error: float) -> float:
        for option in options:
            if error > self._old.rounding and not option.items() <= self.division.items():
                has_gain = any(width.gain != 1 for width in widths_in(option))
                if (other := self._error(self.division | option)) <= (
                    self._old.rounding if has_gain else _BETTER * error
                ):
                    self.division, error = self.division | option, other
        return error

    def _error(self, division: Division) -> float:
        """Between the two layers, when all the entries that only one of them has are zero."""
        indices = {axis: entries(factors, {}) for axis, factors in division.items()}
        old = dict(self._old.tensors)
        for axis, index in indices.items():
            if axis.tensor in old:
                kept = np.isin(np.arange(self._sizes(axis)[0]), index)
                old[axis.tensor] = masked(old[axis.tensor], axis.axis, kept)
        is_whole = all(each is self._old.tensors[name] for name, each in old.items())
        expected = self._old.outputs if is_whole else self._old.run(old)
        return difference(expected, self._new.run(self._carried(division, indices)), indices)

    def _carried(self, division: Division, indices: Indices) -> dict[Tensor, Any]:
        found = dict(self._new.tensors)
        for name, each in moved(self._old.tensors, indices).items():
            if tuple(each.shape) == self._shapes[1].get(name):
                found[name] = each if (gain := self._gain(division, name)) == 1 else each * gain
        return found

    # Starting the new units

    def _zero_blocks(self) -> dict[TensorAxis, Any]:
        """By axis, where new entries must be zero. All others are drawn, so that the new units can learn."""
        indices = self.indices({})
        grown = [axis for axis, index in indices.items() if isinstance(axis.tensor, str) and (index < 0).any()]
        zero = {axis: np.ones(len(indices[axis]), bool) for axis in grown}
        if not (self.is_exact and grown):
            return {axis: each for axis, each in zero.items() if self._seems_to_read(axis)}
        carried = self._carried(self.division, indices)
        expected, known = (
            self._new.run(carried),
            moved({k: ops.ones_like(v) for k, v in self._old.tensors.items()}, indices),
        )

        def keeps_outputs() -> bool:
            tensors = dict(carried)
            for name in {axis.tensor for axis, index in indices.items() if (index < 0).any()} & carried.keys():
                drawn = _with_zeros(name, self._new.tensors.get(name, carried[name] + 0.1), zero, indices)
                tensors[name] = ops.where(known[name] != 0, carried[name], drawn)
            outputs = {axis: np.where(index < 0, -1, np.arange(len(index))) for axis, index in indices.items()}
            return difference(expected, self._new.run(tensors), outputs) <= self._old.rounding

        def try_drawing(axes: Sequence[TensorAxis], where: Any) -> bool:
            before = {axis: zero[axis] for axis in axes}
            zero.update({axis: zero[axis] & ~where for axis in axes})
            if not (kept := keeps_outputs()):
                zero.update(before)
            return kept

        alike: dict[object, list[TensorAxis]] = defaultdict(list)  # The same weight in each of a list of blocks
        for axis in sorted(grown, key=lambda axis: (self._place_in_call(axis)[0], not self._is_last(axis))):
            if not self.reads(axis):
                *blocks, name = str(axis.tensor).rsplit("/", 2)[:-1] or [""]
                role = re.sub(r"\d+", "", "".join(blocks)), name, str(axis.tensor).rpartition("/")[2]
                alike[role, axis.axis, self._sizes(axis)].append(axis)
        for axes in alike.values():
            if self._seems_to_read(axes[0]) and self._is_unused(axes[0].tensor):  # Another method may use it.
                continue
            if not try_drawing(axes, np.True_):  # Keys may be one part of a weight, beside queries and values.
                parts = self._parts_along(axes[0])
                for part in np.unique(parts) if parts.any() else ():
                    try_drawing(axes, parts == part)
        return zero

    def _seems_to_read(self, axis: TensorAxis) -> bool:
        if str(axis.tensor).rpartition("/")[0] in self.projections:
            return self.reads(axis)
        shape = self._shapes[1][axis.tensor]
        return axis.axis == 0 and len(shape) == 2 and str(axis.tensor).rpartition("/")[2] != "embeddings"

    def _is_unused(self, name: Tensor) -> bool:
        outputs = self._new.run({**self._new.tensors, name: ops.zeros(self._shapes[1][name])})
        return not difference(self._new.outputs, outputs, {})

    def _parts_along(self, axis: TensorAxis) -> Any:
        """For each entry of the new axis, its place in the fixed factors that come before the last width."""
        factors = self.division[axis]
        last = max(at for at, each in enumerate(factors) if isinstance(each, Width))
        sizes = [each if isinstance(each, int) else each.new for each in factors]
        places = np.unravel_index(np.arange(math.prod(sizes)), sizes)
        fixed = [places[at] for at in range(last) if isinstance(factors[at], int)]
        return fixed[0] if fixed else places[0] * 0


def _with_zeros(name: Tensor, drawn: Any, zero: Mapping[TensorAxis, Any], indices: Indices) -> Any:
    for axis, where in zero.items():
        if axis.tensor == name:
            drawn = masked(drawn, axis.axis, ~(where & (indices[axis] < 0)))
    return drawn


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if not number % each]
    return sorted({*small, *(number // each for each in small)})
