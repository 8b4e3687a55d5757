"""Normalisation layers."""

from regraft.weights.channels.layouts import Axes, Fixed, grid, size_of
from regraft.weights.channels.rules.elementwise import axes_named, per_channel_constants
from regraft.weights.channels.site import Site


def per_channel(layer: Site) -> list[Axes]:
    """Each weight has an entry for each channel of the setting `axis`."""
    named = axes_named(layer, layer.settings["axis"]) if layer.settings["axis"] is not None else []
    axes = [layer.x[axis] for axis in named]
    for path, spec in layer.variables.items():
        if spec.is_weight and spec.shape:
            spread = [layout if axis in named else Fixed(1) for axis, layout in enumerate(layer.x)]
            layer.weight(path, *(axes if len(spec.shape) == len(axes) else spread))
    return [layer.x]


def adapted(layer: Site) -> list[Axes]:
    per_channel_constants(layer, mean=0.0, variance=1.0)
    return per_channel(layer)


def across_channels(layer: Site) -> list[Axes]:
    layer.mixes(*(layer.x[axis] for axis in axes_named(layer, layer.settings["axis"])))
    return per_channel(layer)


def in_groups(layer: Site) -> list[Axes]:
    """Whole groups come and go if the width allows it, since that leaves the other groups as they are."""
    channels, count = layer.x[layer.settings["axis"]], layer.settings["groups"]
    layer.slides_over(*(layout for layout in layer.x[1:] if layout is not channels))
    if count != -1:
        groups, each = (
            layer.units("groups", count),
            layer.units("in a group", size_of(channels) // count, minor=True, steady=True),
        )
        if layer.tie(channels, grid(groups, each)):
            layer.setting(("groups",), groups)
            layer.mixes(each)
    return per_channel(layer)


RULES = {
    "BatchNormalization": per_channel,
    "Normalization": adapted,
    "LayerNormalization RMSNormalization": across_channels,
    "GroupNormalization": in_groups,
}
