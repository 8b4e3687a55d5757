"""Rules for layers and operations that move channels, or work on positions and leave the channels alone."""

import math

import numpy as np

from regraft.channels.axes import Axes, Fixed, Layout, factors_of, grid, joined, size_of
from regraft.channels.elementwise_rules import axes_named, broadcast
from regraft.channels.rule_context import RuleContext, RuleMismatch

_UNKNOWN = 1_000_003  # A prime, so that an unknown size matches only another.
_SPATIAL = (
    "MaxPooling AveragePooling GlobalMaxPooling GlobalAveragePooling AdaptiveMaxPooling AdaptiveAveragePooling "
    "ZeroPadding Cropping UpSampling"
)


def spatial(layer: RuleContext) -> list[Axes]:
    axis = 1 if layer.settings.get("data_format") == "channels_first" else -1
    return [layer.moved(axis, layer.x[axis])]


def flatten(layer: RuleContext) -> list[Axes]:
    batch, *axes = layer.x
    if layer.settings.get("data_format") == "channels_first":
        axes = axes[1:] + axes[:1]
    return [(batch, grid(*axes))]


def concatenate(layer: RuleContext) -> list[Axes]:
    axes = list(layer.x)
    along = layer.settings["axis"] % len(axes)
    for other in layer.operands[1:]:
        for axis in range(1, len(axes)):
            if axis != along:
                layer.tie(axes[axis], other[axis])
    axes[along] = joined(*(operand[along] for operand in layer.operands))
    return [tuple(axes)]


def stack(layer: RuleContext) -> list[Axes]:
    for other in layer.operands[1:]:
        for pair in zip(layer.x[1:], other[1:], strict=True):
            layer.tie(*pair)
    along = layer.settings["axis"] % (len(layer.x) + 1)
    return [(*layer.x[:along], Fixed(len(layer.operands)), *layer.x[along:])]


def permute(layer: RuleContext) -> list[Axes]:
    order = [0, *layer.settings["dims"]] if "dims" in layer.settings else layer.settings["axes"]
    return [tuple(layer.x[axis] for axis in order)]


def move_axes(layer: RuleContext) -> list[Axes]:
    settings, places = layer.settings, np.empty([1 + at for at in range(len(layer.x))], bool)
    if "axis1" in settings:
        places = places.swapaxes(settings["axis1"], settings["axis2"])
    else:
        places = np.moveaxis(places, settings["source"], settings["destination"])
    return [tuple(layer.x[size - 1] for size in places.shape)]


def repeat(layer: RuleContext) -> list[Axes]:
    axes, axis = list(layer.x), layer.settings["axis"]
    if not isinstance(repeats := layer.settings["repeats"], int):
        raise RuleMismatch
    axes[axis] = grid(axes[axis], Fixed(repeats))
    return [tuple(axes)]


def repeat_vector(layer: RuleContext) -> list[Axes]:
    return [(layer.x[0], Fixed(layer.settings["n"]), layer.x[1])]


def reduce(layer: RuleContext) -> list[Axes]:
    named = axes_named(layer, layer.settings["axis"])
    layer.mixes(*(layer.x[axis] for axis in named))
    axes = [Fixed(1) if axis in named else layout for axis, layout in enumerate(layer.x)]
    return [tuple(each for axis, each in enumerate(axes) if layer.settings.get("keepdims") or axis not in named)]


def average(layer: RuleContext) -> list[Axes]:
    """The layer of this name is a merge, and the operation is a mean along an axis."""
    return reduce(layer) if "axis" in layer.settings else broadcast(layer)


def reshape(layer: RuleContext) -> list[Axes]:
    """Splits the axes into runs that hold the same entries before and after."""
    factors = [factor for layout in layer.x[1:] for factor in factors_of(layout) if factor != Fixed(1)]
    targets = [size or _UNKNOWN for size in layer.shapes[0][1:]]
    if _count(factors) != math.prod(targets):
        raise RuleMismatch
    axes: list[Layout] = []
    while targets:
        if targets[0] == 1 and (not factors or _count(factors[:1]) > 1):
            axes.append(Fixed(targets.pop(0)))
            continue
        taken, made = [factors.pop(0)], [targets.pop(0)]
        while _count(taken) != math.prod(made) or (factors and not targets):
            if _count(taken) <= math.prod(made):
                taken.append(factors.pop(0))
            else:
                made.append(targets.pop(0))
        if len(made) > 1 and not factors:
            made, targets = made + targets, []
        axes += [grid(*taken)] if len(made) == 1 else _split(layer, grid(*taken), made, len(axes))
    key, skipped = ("target_shape", 0) if "target_shape" in layer.settings else ("newshape", 1)
    for index, size in enumerate(layer.settings.get(key) or ()):
        if size != -1 and index >= skipped:
            layer.setting((key, index), axes[index - skipped])
    return [(layer.x[0], *axes)]


def _count(factors: list[Layout]) -> int:
    return math.prod(size_of(factor) or _UNKNOWN for factor in factors)


def _split(layer: RuleContext, whole: Layout, sizes: list[int], first: int) -> list[Layout]:
    if not size_of(whole):
        raise RuleMismatch
    parts: list[Layout] = [layer.units(f"axis {first + index}", size) for index, size in enumerate(sizes)]
    return parts if layer.tie(whole, grid(*parts)) else [Fixed(size) for size in sizes]


RULES = {
    " ".join(f"{name}{rank}D" for name in _SPATIAL.split() for rank in (1, 2, 3)): spatial,
    "Resizing CenterCrop RandomCrop RandomFlip RandomRotation RandomTranslation RandomZoom": spatial,
    "Flatten": flatten,
    "Concatenate": concatenate,
    "Stack": stack,
    "Permute Transpose": permute,
    "Swapaxes Moveaxis": move_axes,
    "Repeat": repeat,
    "RepeatVector": repeat_vector,
    "Mean Sum Max Min Amax Amin Std Var Any All": reduce,
    "Average": average,
    "Reshape ExpandDims Squeeze": reshape,
}
