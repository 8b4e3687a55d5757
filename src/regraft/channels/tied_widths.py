"""Carrying a change of width to the settings that must change with it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from regraft.channels.axes import Fixed, Grid, Layout, Units, size_of
from regraft.channels.channel_layout import ChannelLayout
from regraft.channels.rule_context import IN_CALL, WidthSetting
from regraft.errors import EditError, some, some_layers
from regraft.graph.flat_graph import flatten
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph, Node, SettingPath, setting_at, with_setting

_WIDTHS = (("units",), ("filters",), ("output_dim",))

Values = Mapping[int, Mapping[SettingPath, Any]]
"""Settings by node identity."""


def check_with_tied_widths(
    old: ChannelLayout, graph: Graph, check: Callable[[Graph], CheckedGraph]
) -> tuple[CheckedGraph, list[str]]:
    """Checks `graph` with its tied layers and repeated widths brought into line, and says which those were.

    The ties are those of the edited graph at its earlier widths: the edit may have made or undone some.
    """
    nodes, steps = {node.identity: node for _, node in graph.walk()}, old.flat.steps
    edited = (node for identity, node in nodes.items() if not (was := steps.get((identity, 0))) or was.node is not node)
    earlier = {node.identity: widths for node in edited if (widths := _earlier_widths(old, node))}
    if not earlier:
        return check(graph), []
    try:
        unwidened = with_values(graph, earlier)
        channel_layout = (
            old if unwidened == old.checked.graph else ChannelLayout(flatten(check(unwidened), old.flat), old)
        )
    except EditError:
        return check(graph), []
    sizes = _WidthSolver(channel_layout, earlier).solve(nodes)
    values: dict[int, dict[SettingPath, Any]] = {}
    tied, repeating = list[str](), list[str]()
    for (identity, call), found in channel_layout.by_step.items():
        for path, setting in () if call else found.settings.items():
            step = channel_layout.flat.steps[identity, 0]
            size = size_of(channel_layout.ties.resolve(setting.layout), sizes)
            if size != size_of(setting.layout) and path not in earlier.get(identity, ()):
                given = setting_at(step.node.settings, path)
                value = size if setting.filler is None else [*given, *[setting.filler] * size][:size]
                values.setdefault(identity, {})[path] = value
                (tied if setting.chosen and identity not in earlier else repeating).append(step.path)
    try:
        checked = check(with_values(graph, values))
    except EditError as refusal:
        try:
            return check(graph), []  # A layer with no rule may not pass on the width that it was taken to.
        except EditError:
            raise refusal from refusal.__cause__
    tied, repeating = list(dict.fromkeys(tied)), [path for path in dict.fromkeys(repeating) if path not in tied]
    notes = [f"Tied to the same channels, and so resized too: {some_layers(tied)}."] if tied else []
    return checked, notes + ([f"Their settings follow the new width: {some(repeating)}."] if repeating else [])


def _earlier_widths(old: ChannelLayout, node: Node) -> dict[SettingPath, Any]:
    """What the node's widths were, of those that the edit has changed."""
    identity = next((each for each in (node.identity, *node.replaces) if each in old.flat.calls), None)
    if identity is None or node.inner:
        return {}
    was, widths = old.flat.calls[identity][0].node, old.layer(identity).settings
    if was.spec is node.spec:
        return {}
    if was.class_name == node.class_name:
        pairs = [(path, path) for path in widths]
    else:
        pairs = [(path, then) for path in _WIDTHS for then in _WIDTHS if then in widths]
    values = {path: (setting_at(was.settings, then), setting_at(node.settings, path)) for path, then in pairs}
    return {path: then for path, (then, now) in values.items() if then != now and type(then) is type(now)}


def with_values(graph: Graph, values: Values) -> Graph:
    def changed(node: Node) -> Node:
        if node.inner:
            return node.with_inner(with_values(node.inner, values))
        for path, value in values.get(node.identity, {}).items():
            if path[0] == IN_CALL:
                (call,) = node.calls
                node = replace(node, calls=(replace(call, args=with_setting(call.args, path[1:], value)),))
                continue
            assigned = {key: live for key, live in node.assigned.items() if (key,) != path or live is not None}
            node = replace(node.with_settings(with_setting(node.settings, path, value)), assigned=assigned)
        return node

    return graph.with_nodes(
        changed(node) if node.inner or node.identity in values else node for node in graph.nodes.values()
    )


class _WidthSolver:
    """Finds new sizes for units. A width that cannot be met is left alone, and checking then says where it fails."""

    def __init__(self, channel_layout: ChannelLayout, asked: Values) -> None:
        self._channel_layout, self._asked = channel_layout, asked
        self._sizes: dict[Units, int] = {}
        given = [wire for wire in channel_layout.flat.inputs if wire.identity not in asked]
        rigid = [*channel_layout.ties.rigid, *(layout for wire in given for layout in channel_layout.axes[wire])]
        self._pinned = channel_layout.positions | {
            root for layout in rigid for root in channel_layout.ties.roots(layout)
        }

    def solve(self, nodes: Mapping[int, Node]) -> dict[Units, int]:
        requests: list[tuple[WidthSetting, Any]] = [
            (setting, setting_at(nodes[identity].settings, path))
            for identity, paths in self._asked.items()
            if identity in self._channel_layout.flat.calls
            for path, setting in self._channel_layout.layer(identity).settings.items()
            if path in paths and setting.filler is None
        ]
        # The user's own values for what repeats a width go first: they say how a product is to be split.
        if any(setting.chosen for setting, _ in requests):
            for setting, size in sorted(requests, key=lambda request: request[0].chosen):
                if isinstance(size, int) and size > 0:
                    pinned = self._pinned if setting.chosen else ()
                    self._sizes |= self._resize(self._channel_layout.ties.resolve(setting.layout), size, pinned) or {}
        return self._sizes

    def _resize(self, layout: Layout, size: int, pinned: Collection[Units]) -> dict[Units, int] | None:
        now = size_of(layout, self._sizes)
        if now == size:
            return {}
        if isinstance(layout, Fixed) or not now or size < 1:
            return None
        if isinstance(layout, Units):
            return None if layout in pinned or layout in self._sizes else {layout: size}
        # The last part is tried first, since that is where channels usually are.
        parts = sorted(layout.parts, key=lambda part: not (isinstance(part, Units) and part.steady))[::-1]
        for part in parts:
            own = size_of(part, self._sizes)
            wanted, rest = divmod(size * own, now) if isinstance(layout, Grid) else (own + size - now, 0)
            found = None if rest else self._resize(part, wanted, pinned)
            if found and size_of(layout, self._sizes | found) == size:
                return found
        if isinstance(layout, Grid):
            return None
        found, left = {}, now
        for part in parts:  # No one part can take all of the change.
            own = size_of(part, self._sizes)
            share = round(size * own / left)
            found |= self._resize(part, share, pinned) or {}
            size, left = size - size_of(part, self._sizes | found), left - own
        return found if size == 0 else None
