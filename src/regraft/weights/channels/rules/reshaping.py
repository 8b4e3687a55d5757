"""Layers and operations that move channels, or work on positions and leave the channels alone."""

import math
from typing import Any

from regraft.weights.channels.layouts import Axes, Fixed, Layout, factors_of, grid, joined, size_of
from regraft.weights.channels.rules.elementwise import axes_named, broadcast
from regraft.weights.channels.site import NoFit, Site

_UNKNOWN = 1_000_003  # A prime, so that an unknown size matches only another.


def spatial(site: Site) -> list[Axes]:
    axis = 1 if site.settings.get("data_format") == "channels_first" else -1
    return [site.moved(axis, site.x[axis])]


def flatten(site: Site) -> list[Axes]:
    batch, *axes = site.x
    if site.settings.get("data_format") == "channels_first":
        axes = axes[1:] + axes[:1]
    return [(batch, grid(*axes))]


def concatenate(site: Site) -> list[Axes]:
    axes = list(site.x)
    along = site.settings["axis"] % len(axes)
    for other in site.operands[1:]:
        for axis in range(1, len(axes)):
            if axis != along:
                site.tie(axes[axis], other[axis])
    axes[along] = joined(*(operand[along] for operand in site.operands))
    return [tuple(axes)]


def stack(site: Site) -> list[Axes]:
    for other in site.operands[1:]:
        for pair in zip(site.x[1:], other[1:], strict=True):
            site.tie(*pair)
    along = site.settings["axis"] % (len(site.x) + 1)
    return [(*site.x[:along], Fixed(len(site.operands)), *site.x[along:])]


def permute(site: Site) -> list[Axes]:
    order = [0, *site.settings["dims"]] if "dims" in site.settings else site.settings["axes"]
    return [tuple(site.x[axis] for axis in order)]


def repeat_vector(site: Site) -> list[Axes]:
    return [(site.x[0], Fixed(site.settings["n"]), site.x[1])]


def reduce(site: Site) -> list[Axes]:
    named = axes_named(site, site.settings["axis"])
    site.mixes(*(site.x[axis] for axis in named))
    axes = [Fixed(1) if axis in named else layout for axis, layout in enumerate(site.x)]
    return [tuple(each for axis, each in enumerate(axes) if site.settings.get("keepdims") or axis not in named)]


def average(site: Site) -> list[Axes]:
    """The layer of this name is a merge, and the operation is a mean along an axis."""
    return reduce(site) if "axis" in site.settings else broadcast(site)


def reshape(site: Site) -> list[Axes]:
    """Splits the axes into runs that hold the same entries before and after."""
    factors = [factor for layout in site.x[1:] for factor in factors_of(layout) if factor != Fixed(1)]
    targets = [size or _UNKNOWN for size in site.shapes[0][1:]]
    if _count(factors) != math.prod(targets):
        raise NoFit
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
        axes += [grid(*taken)] if len(made) == 1 else _split(site, grid(*taken), made, len(axes))
    key, skipped = ("target_shape", 0) if "target_shape" in site.settings else ("newshape", 1)
    for index, size in enumerate(site.settings.get(key) or ()):
        if size != -1 and index >= skipped:
            site.setting((key, index), axes[index - skipped])
    return [(site.x[0], *axes)]


def _count(factors: list[Layout]) -> int:
    return math.prod(size_of(factor) or _UNKNOWN for factor in factors)


def _split(site: Site, whole: Layout, sizes: list[int], first: int) -> list[Layout]:
    if not size_of(whole):
        raise NoFit
    parts: list[Layout] = [site.units(f"axis {first + index}", size) for index, size in enumerate(sizes)]
    return parts if site.tie(whole, grid(*parts)) else [Fixed(size) for size in sizes]


def get_item(site: Site) -> list[Axes]:
    key = site.step.args[1] if len(site.step.args) > 1 else site.settings["key"]
    key = key["config"]["value"] if _is(key, "__tuple__") else key
    items = list(key) if isinstance(key, list) else [key]
    rest = len(site.x) - sum(item is not None and not _is(item, "__ellipsis__") for item in items)
    if not any(_is(item, "__ellipsis__") for item in items):
        items.append({"class_name": "__ellipsis__"})
    given, axes = list(site.x), list[Layout]()
    for item in items:
        if item is None:
            axes.append(Fixed(1))
        elif _is(item, "__ellipsis__"):
            axes, given = axes + given[:rest], given[rest:]
        elif _is(item, "__slice__") and all(value is None for value in item["config"].values()):
            axes.append(given.pop(0))
        elif _is(item, "__slice__") or isinstance(item, int):
            site.keeps_order(given[0])
            site.mixes(given.pop(0))
            axes += [] if isinstance(item, int) else [site.opaque(0, len(axes))]
        else:
            raise NoFit
    return [tuple(axes)]


def _is(item: Any, class_name: str) -> bool:
    return isinstance(item, dict) and item.get("class_name") == class_name


_SPATIAL = "MaxPooling AveragePooling GlobalMaxPooling GlobalAveragePooling AdaptiveMaxPooling AdaptiveAveragePooling"
_SPATIAL += " ZeroPadding Cropping UpSampling"

RULES = {
    " ".join(f"{name}{rank}D" for name in _SPATIAL.split() for rank in (1, 2, 3)): spatial,
    "Resizing CenterCrop RandomCrop RandomFlip RandomRotation RandomTranslation RandomZoom": spatial,
    "Flatten": flatten,
    "Concatenate": concatenate,
    "Stack": stack,
    "Permute Transpose": permute,
    "RepeatVector": repeat_vector,
    "Mean Sum Max Min Amax Amin Std Var Any All": reduce,
    "Average": average,
    "Reshape ExpandDims Squeeze": reshape,
    "GetItem": get_item,
}
