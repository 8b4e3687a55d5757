"""What each layer costs and what it is worth, as a table."""

import itertools
import string
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from typing import Literal, TypedDict

from regraft.channels.axes import Units
from regraft.channels.channel_layout import ChannelLayout
from regraft.errors import counted
from regraft.graph.flops import flops_of, flops_remark, total_flops
from regraft.insight.profile_measures import Importance, measure
from regraft.state.editor_state import EditorState

_HEADINGS = ("layer", "type", "params", "FLOPs", "ms", "importance", "tied")
_NUMBERS = range(2, 6)
_MEASURES: tuple[Literal["params", "flops", "milliseconds", "importance"], ...]
_MEASURES = ("params", "flops", "milliseconds", "importance")


class ProfileRow(TypedDict):
    type: str
    params: int
    flops: int | None
    milliseconds: float | None
    importance: float | None
    note: str
    tied: tuple[str, ...]


@dataclass(frozen=True, repr=False, eq=False)
class Profile:
    """What `editor.profile()` gives. It shows as text, and in a notebook as a table.

    Attributes:
        rows: By name, a dict for each layer, block and nested model. `type` is its class. `params`, `flops` and
            `milliseconds` are its costs, the last two for one row. `importance` is the rise in loss if it is bypassed,
            and `note` says why that is `None`, or what stood in for the layer. `tied` names the layers whose width
            changes with its own.
    """

    rows: dict[str, ProfileRow]
    _headline: str = ""
    _remarks: tuple[str, ...] = ()
    _ties: list[list[str]] = field(default_factory=list)

    def _table(self) -> tuple[list[list[str]], list[str]]:
        """The cells, and the lines below them."""
        letters = (
            "".join(each)
            for length in itertools.count(1)
            for each in itertools.product(*[string.ascii_uppercase] * length)
        )
        ties = dict(zip(letters, self._ties, strict=False))
        notes = dict.fromkeys(row["note"] for row in self.rows.values() if row["note"])
        marks = {note: f"[{number}]" for number, note in enumerate(notes, 1)}
        cells = [
            [
                path,
                row["type"],
                f"{row['params']:,}",
                _shown(row["flops"], ","),
                _shown(row["milliseconds"], ".4f"),
                f"{marks.get(row['note'], '')} {_shown(row['importance'], '+z.4f')}".strip(),
                " ".join(letter for letter, paths in ties.items() if path in paths),
            ]
            for path, row in self.rows.items()
        ]
        remarks = [
            *self._remarks,
            *["Layers with the same letter are tied: their widths change together."] * bool(ties),
        ]
        return cells, [*remarks, *(f"{mark} {note}" for note, mark in marks.items())]

    def __repr__(self) -> str:
        cells, remarks = self._table()
        widths = [max(map(len, column)) for column in zip(_HEADINGS, *cells, strict=True)]

        def line(row: Iterator[tuple[int, str]]) -> str:
            return "  ".join(
                (str.rjust if at in _NUMBERS else str.ljust)(text, widths[at]) for at, text in row
            ).rstrip()

        return "\n".join([self._headline, *(line(enumerate(row)) for row in (_HEADINGS, *cells)), *remarks])

    def _repr_html_(self) -> str:
        cells, remarks = self._table()
        measures = [[max(row[key] or 0, 0) for row in self.rows.values()] for key in _MEASURES]
        shares = [[value / (max(column) or 1) for value in column] for column in measures]

        def cell(tag: str, at: int, text: str, share: float = 0) -> str:
            bar = f";background:linear-gradient(to left,#2196f340 {share:.0%},transparent 0)" if share else ""
            return f'<{tag} style="text-align:{"right" if at in _NUMBERS else "left"}{bar}">{escape(text)}</{tag}>'

        lines = ["".join(cell("th", *each) for each in enumerate(_HEADINGS))]
        for row, own in zip(cells, zip(*shares, strict=True), strict=True):
            lines.append("".join(map(cell, itertools.repeat("td"), itertools.count(), row, (0, 0, *own, 0))))
        table = "".join(f"<tr>{line}</tr>" for line in lines)
        below = "<br>".join(map(escape, remarks))
        return f"<div><strong>{escape(self._headline)}</strong><table>{table}</table><p>{below}</p></div>"


def profile_of(state: EditorState) -> Profile:
    """It tells `repair.progress` how far it has got, and is given up if a listener there raises."""
    with state.outside_batch("profile"), state.context.local():
        state.check_has_layers()
        revision, checked = state.revision, state.revision.checked
        data, ties = state.data_shapes(checked), tied_layers(revision.channel_layout)
        flops, measures = flops_of(checked, data), measure(state)
    rows = {}
    for path, node in checked.graph.walk():
        if not node.is_input:
            importance = measures.importance.get(path, Importance(None, measures.why_no_importance))
            rows[path] = ProfileRow(
                type=node.class_name,
                params=checked.params_of(node),
                flops=flops[node.identity],
                milliseconds=measures.milliseconds.get(path),
                importance=importance.rise,
                note=importance.note,
                tied=tuple(dict.fromkeys(each for paths in ties if path in paths for each in paths if each != path)),
            )
    totals = [
        counted(revision.params, "parameter"),
        f"{total_flops(checked, data):,} FLOPs",
        flops_remark(checked, data),
    ]
    if measures.milliseconds:
        outermost = sum(time for path, time in measures.milliseconds.items() if "/" not in path)
        remarks = [
            f"Times are per row, layer by layer, in a batch of {measures.timed_rows}: {outermost:.4f} ms in all."
        ]
    else:
        remarks = [f"No times. {measures.why_no_times}"]
    if measures.importance:
        rest = f"from {measures.loss:.4g} on {counted(measures.rows, 'row')}"
        remarks.append(f"Importance is the rise in loss, {rest}, if the layer is bypassed.")
    return Profile(rows, f"Profile: {', '.join(filter(None, totals))}", tuple(remarks), ties)


def tied_layers(layout: ChannelLayout) -> list[list[str]]:
    """The paths of each set of layers whose widths can only change together. An input may be among them."""
    groups: dict[Units, dict[str, None]] = {}
    for key, found in layout.by_step.items():
        for setting in found.settings.values():
            for root in layout.ties.roots(setting.layout) if setting.chosen else ():
                if root not in layout.positions:
                    groups.setdefault(root, {})[layout.flat.steps[key].path] = None
    return [list(paths) for paths in dict.fromkeys(map(tuple, groups.values())) if len(paths) > 1]


def _shown(number: float | None, form: str) -> str:
    return "-" if number is None else format(number, form)
