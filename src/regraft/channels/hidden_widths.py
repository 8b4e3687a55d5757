"""The widths of a graph that can change with its inputs and outputs left as they are."""

from collections.abc import Iterator, Mapping
from typing import Any

from regraft.channels.axes import Grid, Joined, Layout, Units, size_of
from regraft.channels.channel_layout import ChannelLayout
from regraft.channels.tied_widths import Values
from regraft.graph.flat_graph import Step
from regraft.graph.structure import SettingPath

_WITHIN_A_HEAD = ("keys", "values")  # Attention gains and loses whole heads.


def hidden_units(channel_layout: ChannelLayout) -> dict[Units, list[Step]]:
    """One root for each set of tied units, with the layers that have a width setting for them."""
    ties = channel_layout.ties
    pinned = channel_layout.ordered | {root for layout in ties.rigid for root in ties.roots(layout)}
    pinned |= {root for layout in channel_layout.stretched for root in ties.roots(layout)}
    chosen = [
        (step, ties.resolve(setting.layout))
        for step, *_ in channel_layout.flat.calls.values()
        for setting in channel_layout.by_step[step.key].settings.values()
        if setting.chosen
    ]
    alone = {layout for _, layout in chosen if isinstance(layout, Units)}

    def free(layout: Layout) -> Iterator[Units]:
        if isinstance(layout, Units):
            is_part = layout.minor or layout.name.rpartition("/")[2] in _WITHIN_A_HEAD
            yield from () if is_part or layout in pinned else (layout,)
        elif isinstance(layout, Joined):
            yield from (units for part in layout.parts for units in free(part))
        elif isinstance(layout, Grid):  # Of a product, one factor changes.
            factors = [units for part in layout.parts for units in free(part)]
            yield from [units for units in factors if units in alone] or factors[-1:]

    found: dict[Units, list[Step]] = {}
    for step, layout in chosen:
        for units in dict.fromkeys(free(layout)):
            found.setdefault(units, []).append(step)
    return found


def directions(channel_layout: ChannelLayout) -> Iterator[tuple[Units, Units]]:
    """The forward and the backward root of each Bidirectional that has two, of one size."""
    for layer in channel_layout.by_step.values():
        roots = {path: channel_layout.ties.resolve(setting.layout) for path, setting in layer.settings.items()}
        for path, backward in roots.items():
            forward = roots.get(tuple("layer" if key == "backward_layer" else key for key in path))
            if not (isinstance(forward, Units) and isinstance(backward, Units)):
                continue
            if forward != backward and forward.size == backward.size:
                yield forward, backward


def mixers(channel_layout: ChannelLayout) -> dict[Units, list[Step]]:
    """By root, the layers in which each of those channels affects the others, or may."""
    found: dict[Units, list[Step]] = {}
    for key, layer in channel_layout.by_step.items():
        for root in {root for layout in layer.mixes for root in channel_layout.ties.roots(layout)}:
            found.setdefault(root, []).append(channel_layout.flat.steps[key])
    return found


def settings_for(channel_layout: ChannelLayout, sizes: Mapping[Units, int]) -> Values:
    """Each setting that counts channels, where these sizes for some roots change it."""
    values: dict[int, dict[SettingPath, Any]] = {}
    known = dict(sizes)
    for identity in channel_layout.flat.calls:
        for path, setting in channel_layout.layer(identity).settings.items():
            size = size_of(channel_layout.ties.resolve(setting.layout), known)
            if setting.filler is None and size != size_of(setting.layout):
                values.setdefault(identity, {})[path] = size
    return values
