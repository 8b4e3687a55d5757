"""Normalisation layers."""

from regraft.weights.channels.layouts import Axes, Fixed, grid, size_of
from regraft.weights.channels.rules.elementwise import axes_named, per_channel_constants
from regraft.weights.channels.site import Site


def per_channel(site: Site) -> list[Axes]:
    """Each weight has an entry for each channel of the setting `axis`."""
    named = axes_named(site, site.settings["axis"]) if site.settings["axis"] is not None else []
    axes = [site.x[axis] for axis in named]
    for path, spec in site.variables.items():
        if spec.is_weight and spec.shape:
            spread = [layout if axis in named else Fixed(1) for axis, layout in enumerate(site.x)]
            site.weight(path, *(axes if len(spec.shape) == len(axes) else spread))
    return [site.x]


def adapted(site: Site) -> list[Axes]:
    per_channel_constants(site, mean=0.0, variance=1.0)
    return per_channel(site)


def across_channels(site: Site) -> list[Axes]:
    site.mixes(*(site.x[axis] for axis in axes_named(site, site.settings["axis"])))
    return per_channel(site)


def in_groups(site: Site) -> list[Axes]:
    """Whole groups come and go if the width allows it, since that leaves the other groups as they are."""
    channels, count = site.x[site.settings["axis"]], site.settings["groups"]
    site.slides_over(*(layout for layout in site.x[1:] if layout is not channels))
    if count != -1:
        groups, each = (
            site.units("groups", count),
            site.units("in a group", size_of(channels) // count, minor=True, steady=True),
        )
        if site.tie(channels, grid(groups, each)):
            site.setting(("groups",), groups)
            site.mixes(each)
    return per_channel(site)


RULES = {
    "BatchNormalization": per_channel,
    "Normalization": adapted,
    "LayerNormalization RMSNormalization": across_channels,
    "GroupNormalization": in_groups,
}
