"""What a rule is shown of one call of a layer, and what it says about it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from regraft.channels.axes import Axes, Fixed, KernelAxis, Layout, Ties, Units, size_of, units_in
from regraft.graph.flat_graph import Step, Wire
from regraft.graph.shapes import Shape, VariableSpec
from regraft.graph.structure import SettingPath, setting_at

IN_CALL = "<arguments>"
"""What a setting's path begins with where it leads into the positional arguments of the layer's only call."""


class Reads(NamedTuple):
    """An axis that a weight sums over. Its new entries are zero, where those of any other axis are drawn."""

    layout: Layout


Axis = Layout | Reads | KernelAxis


class WeightAxes(NamedTuple):
    """`gain` is a factor that the layer divides this weight by."""

    path: str
    axes: tuple[Axis, ...]
    gain: float = 1.0


class WidthSetting(NamedTuple):
    """A setting that is the size of `layout` or, with a `filler`, has a value for each of its channels.

    One that is `chosen` is a width that a user may ask for. The others only repeat a width.
    """

    layout: Layout
    chosen: bool = False
    filler: float | None = None


class Recurrence(NamedTuple):
    """How a recurrent layer feeds its output back, through the `kernel` of that role. The rest are its settings."""

    kernel: str
    gates: int
    activation: str
    recurrent_activation: str
    reset_after: bool
    go_backwards: bool


@dataclass(frozen=True)
class Projection:
    """A linear map from an input's channels, which least squares can solve. Weights are given by role.

    Attributes:
        axis: The input's axis of channels, from the end.
        window: For a convolution, the axes of its kernel.
        depthwise: A kernel that the input goes through first.
        recurrence: What else the gates of a recurrent layer are given.
    """

    wire: Wire
    kernel: str
    bias: str
    axis: int = -1
    window: tuple[KernelAxis, ...] = ()
    depthwise: str | None = None
    recurrence: Recurrence | None = None


@dataclass
class LayerLayout:
    """What a rule has said of one call of a layer.

    Attributes:
        weights: By role, which is the same for every layer of a type.
        mixes: Axes of which each channel affects the others, so that adding one changes the function.
        positions: Axes of space or time, which do not follow a change of width.
        ordered: Axes whose channels have a meaning by their place, so that the first ones stay.
        stretched: Axes of one channel that a broadcast repeats.
        guessed: Whether the layer has no rule.
    """

    units: list[Units] = field(default_factory=list)
    weights: dict[str, WeightAxes] = field(default_factory=dict)
    settings: dict[SettingPath, WidthSetting] = field(default_factory=dict)
    projections: list[Projection] = field(default_factory=list)
    mixes: list[Layout] = field(default_factory=list)
    positions: list[Layout] = field(default_factory=list)
    ordered: list[Layout] = field(default_factory=list)
    stretched: list[Layout] = field(default_factory=list)
    guessed: bool = False

    @property
    def kernel_axes(self) -> list[KernelAxis]:
        return [axis for weight in self.weights.values() for axis in weight.axes if isinstance(axis, KernelAxis)]

    @cached_property
    def involved(self) -> frozenset[Units]:
        """The units in the axes of its weights, and in those that it mixes. To be read once the rule has run."""
        axes = (axis for weight in self.weights.values() for axis in weight.axes if not isinstance(axis, KernelAxis))
        return frozenset(units for layout in (*map(layout_of, axes), *self.mixes) for units in units_in(layout))


class RuleMismatch(Exception):
    """The layer is not of the form that its rule knows."""


@dataclass
class RuleContext:
    """One call of a layer, as its rule sees it. The rule's calls of these methods fill `found`.

    Attributes:
        operands: The axes of each input other than masks.
        shapes: Those of the outputs.
        settings: The layer's config.
        within: For a layer inside a wrapper, where its config is in the wrapper's.
        prefix: For such a layer, what the paths of its variables start with.
        slices: For a slice, all those that are taken of the same tensor.
    """

    step: Step
    operands: Sequence[Axes]
    shapes: Sequence[Shape]
    variables: Mapping[str, VariableSpec]
    ties: Ties
    rule_for: Callable[[Any], Rule | None]
    settings: Mapping[str, Any]
    found: LayerLayout = field(default_factory=LayerLayout)
    within: SettingPath = ()
    prefix: str = ""
    slices: Sequence[Step] = ()

    @property
    def x(self) -> Axes:
        """The axes of the first input."""
        return self.operands[0]

    def wrapped(self, key: str, prefix: str = "", **changes: Any) -> list[Axes]:
        """Applies the rule of the layer in the setting `key`, whose variables' paths start with `prefix`."""
        entry = self.settings[key]
        if (rule := self.rule_for(entry)) is None:
            raise RuleMismatch
        within, prefix = (*self.within, key, "config"), self.prefix + prefix
        return rule(replace(self, settings=entry["config"], within=within, prefix=prefix, **changes))

    def units(self, name: str, size: int, *, minor: bool = False, steady: bool = False) -> Units:
        self.found.units.append(units := Units(self.step.node.identity, self.prefix + name, size, minor, steady))
        return units

    def width(self, *path: str | int, name: str = "width", minor: bool = False) -> Units:
        """The units that a setting counts."""
        units = self.units(name, setting_at(self.settings, path), minor=minor)
        self.setting(path, units, chosen=True)
        return units

    def setting(self, path: SettingPath, layout: Layout, *, chosen: bool = False, filler: float | None = None) -> None:
        self.found.settings[*self.within, *path] = WidthSetting(layout, chosen, filler)

    def weight(self, name: str, *axes: Axis, gain: float = 1.0) -> None:
        """Describes the variable whose path ends in `name`, if the layer has one."""
        for path, spec in self.variables.items():
            if path.startswith(self.prefix) and f"/{path}".endswith(f"/{name}"):
                if spec.shape != tuple(a.size if isinstance(a, KernelAxis) else size_of(layout_of(a)) for a in axes):
                    raise RuleMismatch
                self.found.weights[self.prefix + name] = WeightAxes(path, axes, gain)
                self._low_rank(name, axes, gain)
                return

    def _low_rank(self, name: str, axes: tuple[Axis, ...], gain: float) -> None:
        """A LoRA adds the product of two weights to a kernel."""
        folder, slash, last = name.rpartition("/")
        stem, path = f"{folder}{slash}lora_{last}", self.found.weights[self.prefix + name].path
        if spec := self.variables.get(f"{path.removesuffix(last)}lora_{last}_b"):
            self.weight(f"{stem}_a", *axes[:-1], rank := Fixed(spec.shape[0]), gain=gain)
            self.weight(f"{stem}_b", Reads(rank), axes[-1])

    def projects(self, operand: int, kernel: str, bias: str, **geometry: Any) -> None:
        """The layer begins with a linear map of that input, which a refit can solve."""
        folder, slash, last = kernel.rpartition("/")
        is_under_lora = f"{self.prefix}{folder}{slash}lora_{last}_a" in self.found.weights
        if self.prefix + kernel in self.found.weights and not is_under_lora:
            wire = self.step.operands[operand]
            self.found.projections.append(Projection(wire, self.prefix + kernel, self.prefix + bias, **geometry))

    def tie(self, one: Layout, other: Layout) -> bool:
        """The two axes must have the same channels, as in a merge. Returns whether they can."""
        if not (tied := self.ties.tie(one, other)):
            self.mixes(one, other)
        return tied

    def mixes(self, *layouts: Layout) -> None:
        """Each channel of these axes affects the others, so that adding one changes the function."""
        self.found.mixes += layouts

    def keeps_order(self, layout: Layout) -> None:
        """Its channels have a meaning by their place, so a narrowing keeps the first ones."""
        self.found.ordered.append(layout)

    def slides_over(self, *layouts: Layout) -> None:
        """These are axes of space or time, which do not follow a change of width."""
        self.found.positions += layouts
        self.mixes(*layouts)

    def moved(self, channel_axis: int, channels: Layout) -> Axes:
        """The output of a layer that works on positions. Those that keep their number keep their layout."""
        x, shape = self.x, self.shapes[0]
        channel_axis %= len(x)
        self.slides_over(*(layout for axis, layout in enumerate(x) if axis not in (0, channel_axis)))
        if len(shape) != len(x):
            return x[0], channels
        return tuple(
            channels if axis == channel_axis else layout if size_of(layout) == (size or 0) else Fixed(size)
            for axis, (layout, size) in enumerate(zip(x, shape, strict=True))
        )

    def opaque(self, output: int, axis: int) -> Layout:
        """An axis of an output that is related to the inputs in no known way."""
        if (size := self.shapes[output][axis]) is None or axis == 0:
            return Fixed(size)
        units = self.units(f"call {self.step.key[1]} output {output} axis {axis}", size)
        self.keeps_order(units)
        return units


Rule = Callable[[RuleContext], list[Axes]]
"""Describes a layer's weights, and returns the axes of each of its outputs."""


def layout_of(axis: Layout | Reads) -> Layout:
    return axis.layout if isinstance(axis, Reads) else axis
