"""Measuring how two checkpoints or editors differ, and showing that as text and as HTML."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple

from regraft.errors import EditError, counted
from regraft.graph.differences import changes, counterparts
from regraft.graph.structure import Node
from regraft.model.variables import SnapshotValue, distance
from regraft.state.checkpoints import Snapshot
from regraft.state.editor_state import EditorState
from regraft.training.evaluation import score_revision
from regraft.training.training_data import held_out_rows

_SHOWN_LAYERS = 12
_LONGEST_VALUE = 60


@dataclass(frozen=True, repr=False)
class Comparison:
    """Two models side by side, as `editor.compare` gives them. It shows as a table.

    Each pair has the first model's value, then the second's. Paths are the second's, where it has the layer.

    Attributes:
        names: What the two are called.
        added: Layers that only the second has.
        removed: Layers that only the first has.
        renamed: `{path in the first: path in the second}`.
        changed: `{path: {setting: pair}}`. `"type"`, `"inputs"` and `"output"` stand for what is no setting.
        moved: `{path: norm(second - first) / norm(first)}` over all of a layer's weights. `None` for other shapes.
        params: The number of parameters.
        epochs: The length of the history.
        metrics: `{name: pair}` for the loss and metrics, with `None` where one of the two has no value.
        notes: What the metrics were measured on.
    """

    names: tuple[str, str]
    added: tuple[str, ...]
    removed: tuple[str, ...]
    renamed: Mapping[str, str]
    changed: Mapping[str, Mapping[str, tuple[Any, Any]]]
    moved: Mapping[str, float | None]
    params: tuple[int, int]
    epochs: tuple[int, int]
    metrics: Mapping[str, tuple[float | None, float | None]]
    notes: tuple[str, ...]

    def _rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("", *self.names), ("parameters", *(f"{each:,}" for each in self.params))]
        rows.append(("epochs", *map(str, self.epochs)))
        for name, pair in self.metrics.items():
            rows.append((name, *("none" if each is None else f"{each:.4g}" for each in pair)))
        graph: list[tuple[str, ...]] = [(path, "present", "removed") for path in self.removed]
        graph += [(path, "absent", "added") for path in self.added]
        graph += [("name", old, new) for old, new in self.renamed.items()]
        for path, settings in self.changed.items():
            graph += [(f"{path}: {key}", *map(_short, pair)) for key, pair in settings.items()]
        moved = [(path, far) for path, far in self.moved.items() if far != 0]
        moved.sort(key=lambda item: -1 if item[1] is None else item[1], reverse=True)
        weights: list[tuple[str, ...]] = [
            (f"{path}: weights", "", "other shapes" if far is None else f"moved by {100 * far:.3g}%")
            for path, far in moved
        ]
        count = len(self.moved) - len(moved)
        same = [("weights", "", f"the same in {counted(count, 'layer')}")] * bool(count)
        return [*rows, *_first(graph, 2 * _SHOWN_LAYERS), *_first(weights, _SHOWN_LAYERS), *same]

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([*lines, *self.notes])

    def _repr_html_(self) -> str:
        def cells(tag: str, texts: tuple[str, ...]) -> str:
            return "".join(f'<{tag} style="text-align:left">{escape(text)}</{tag}>' for text in texts)

        head, *rows = self._rows()
        body = "".join(f"<tr>{cells('th', row[:1])}{cells('td', row[1:])}</tr>" for row in rows)
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes)
        return f"<div><table><thead><tr>{cells('th', head)}</tr></thead><tbody>{body}</tbody></table>{notes}</div>"


def _first(rows: list[tuple[str, ...]], count: int) -> list[tuple[str, ...]]:
    return rows if len(rows) <= count else [*rows[:count], (f"and {len(rows) - count} more", "", "")]


def _short(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"


_MOST_ROWS = 10_000


class ComparedModel(NamedTuple):
    """`state` has the data that it is scored on."""

    name: str
    snapshot: Snapshot
    state: EditorState

    @staticmethod
    def present(name: str, state: EditorState) -> "ComparedModel":
        with state.locked():
            return ComparedModel(name, state.snapshot(), state)

    @staticmethod
    def checkpoint(name: str, state: EditorState) -> "ComparedModel":
        return ComparedModel(name, state.checkpoints.find(name).snapshot, state)


def compare(first: ComparedModel, second: ComparedModel) -> Comparison:
    a, b = first.snapshot, second.snapshot
    pairs = counterparts(a.checked.graph, b.checked.graph)
    these, those = dict(a.checked.graph.walk()), dict(b.checked.graph.walk())
    weights = {twin: (_weights(a, these[path]), _weights(b, those[twin])) for path, twin in pairs.items()}
    (scores, note), (other_scores, other_note) = _scores(first), _scores(second)
    return Comparison(
        names=(first.name, second.name),
        added=tuple(path for path in those if path not in weights),
        removed=tuple(path for path in these if path not in pairs),
        renamed={path: twin for path, twin in pairs.items() if these[path].name != those[twin].name},
        changed=changes(a.checked.graph, b.checked.graph, pairs),
        moved={path: _moved(*both) for path, both in weights.items() if any(both)},
        params=(a.params, b.params),
        epochs=(a.training.history.epochs, b.training.history.epochs),
        metrics={name: (scores.get(name), other_scores.get(name)) for name in scores | other_scores},
        notes=(f"Metrics {note}",)
        if note == other_note
        else (f'Metrics of "{first.name}" {note}', f'Metrics of "{second.name}" {other_note}'),
    )


def _weights(snapshot: Snapshot, node: Node) -> list[SnapshotValue]:
    specs = snapshot.checked.variables_of(node).items()
    return [snapshot.weights[node.identity, name].value for name, spec in specs if spec.is_weight]


def _moved(these: list[SnapshotValue], those: list[SnapshotValue]) -> float | None:
    if [each.shape for each in these] != [each.shape for each in those]:
        return None
    return 0.0 if these == those else distance(list(zip(these, those, strict=True)))


def _scores(side: ComparedModel) -> tuple[dict[str, float], str]:
    state, training = side.state, side.snapshot.training
    try:
        with state.locked():
            if side.snapshot.checked.graph.is_bare:
                raise EditError("there are no layers.")
            logs = score_revision(
                state, side.snapshot.new_revision(state.context, slots=False), training.compile_settings, _MOST_ROWS
            )
            where = "training" if held_out_rows(state) is None else "validation"
    except EditError as error:
        last = {name: column[-1] for name, column in training.history.columns().items() if not math.isnan(column[-1])}
        return last, f"{'are those of the last epoch' if last else 'cannot be had'}: {error}"
    return {name: value for name, value in logs.items() if isinstance(value, float)}, f"are on the {where} data."
