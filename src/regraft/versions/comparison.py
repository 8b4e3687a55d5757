"""Measuring how checkpoints and editors differ, and showing that as text and as HTML."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple

from regraft.errors import EditError, counted, quoted
from regraft.graph.differences import changes, counterparts
from regraft.graph.flops import flops_remark, total_flops
from regraft.graph.structure import Node
from regraft.model.variables import SnapshotValue, distance
from regraft.state.checkpoints import Snapshot
from regraft.state.editor_state import EditorState
from regraft.training.evaluation import score_revision
from regraft.training.training_data import held_out_rows
from regraft.versions.quality_plot import quality_plot

_SHOWN_LAYERS = 12
_LONGEST_VALUE = 60


@dataclass(frozen=True, repr=False)
class Comparison:
    """Models side by side, as `editor.compare` gives them. It shows as a table and a plot of quality against size.

    `names`, `params`, `flops`, `epochs` and each of `metrics` have a value for each model. The attributes about layers
    compare the first model with the last, and paths are the last one's, where it has the layer.

    Iterating gives a dict for each model, so `pandas.DataFrame(comparison)` has a row for each, with the columns
    `name`, `params`, `flops`, `epochs` and the metrics.

    Attributes:
        names: What the models are called.
        added: Layers that only the last has.
        removed: Layers that only the first has.
        renamed: `{path in the first: path in the last}`.
        changed: `{path: {setting: (first, last)}}`. `"type"`, `"inputs"` and `"output"` stand for what is no setting.
        moved: `{path: norm(last - first) / norm(first)}` over all of a layer's weights. `None` for other shapes.
        params: The number of parameters.
        flops: The floating-point operations for one row of input.
        epochs: The length of the history.
        metrics: `{name: values}` for the loss and metrics, with `None` where a model has no value.
        notes: What the metrics were measured on, and what the FLOPs assume.
    """

    names: tuple[str, ...]
    added: tuple[str, ...]
    removed: tuple[str, ...]
    renamed: Mapping[str, str]
    changed: Mapping[str, Mapping[str, tuple[Any, Any]]]
    moved: Mapping[str, float | None]
    params: tuple[int, ...]
    flops: tuple[int, ...]
    epochs: tuple[int, ...]
    metrics: Mapping[str, tuple[float | None, ...]]
    notes: tuple[str, ...]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        columns: dict[str, Sequence[Any]] = {
            "name": self.names,
            "params": self.params,
            "flops": self.flops,
            "epochs": self.epochs,
        }
        columns |= {f"{name} (metric)" if name in columns else name: each for name, each in self.metrics.items()}
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))

    @property
    def _quality(self) -> str | None:
        """The metric to plot: one that most models have."""
        gaps = {name: sum(not _is_number(each) for each in values) for name, values in self.metrics.items()}
        known = [name for name in gaps if gaps[name] < len(self.names) and name != "learning_rate"]
        return min(known, key=lambda name: (gaps[name], metric_rank(name)), default=None)

    def _rows(self) -> list[tuple[str, ...]]:
        """Two models have a column each, with their layers below. Any other number has a row each."""
        counts = {"parameters": self.params, "FLOPs": self.flops, "epochs": self.epochs}
        rows = [("", *self.names), *((name, *(f"{each:,}" for each in values)) for name, values in counts.items())]
        for name, values in self.metrics.items():
            rows.append((name, *("none" if each is None else f"{each:.4g}" for each in values)))
        return [*rows, *self._layer_rows()] if len(self.names) == 2 else list(zip(*rows, strict=True))

    def _layer_rows(self) -> list[tuple[str, ...]]:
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
        return [*_first(graph, 2 * _SHOWN_LAYERS), *_first(weights, _SHOWN_LAYERS), *same]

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
        table = f"<table><thead><tr>{cells('th', head)}</tr></thead><tbody>{body}</tbody></table>"
        return f"<div>{table}{self._plot()}{notes}</div>"

    def _plot(self) -> str:
        if (metric := self._quality) is None:
            return ""
        rows = zip(self.names, self.metrics[metric], self.params, self.flops, strict=True)
        names, scores, params, flops = zip(*(row for row in rows if _is_number(row[1])), strict=True)
        return quality_plot(metric, names, scores, {"parameters": params, "FLOPs": flops})


def metric_rank(metric: str) -> tuple[bool, bool, bool]:
    """What says most of a model: validation before training, and a score before a loss."""
    return not metric.startswith("val_"), metric.endswith("loss"), metric.removeprefix("val_") != "loss"


def _is_number(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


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


def compare(*models: ComparedModel) -> Comparison:
    """Of one model or more."""
    a, b = models[0].snapshot, models[-1].snapshot
    pairs = counterparts(a.checked.graph, b.checked.graph)
    these, those = dict(a.checked.graph.walk()), dict(b.checked.graph.walk())
    weights = {twin: (_weights(a, these[path]), _weights(b, those[twin])) for path, twin in pairs.items()}
    names = tuple(each.name for each in models)
    scores, score_notes = zip(*map(_scores, models), strict=True)
    flops, flops_notes = zip(*map(_flops, models), strict=True)
    return Comparison(
        names=names,
        added=tuple(path for path in those if path not in weights),
        removed=tuple(path for path in these if path not in pairs),
        renamed={path: twin for path, twin in pairs.items() if these[path].name != those[twin].name},
        changed=changes(a.checked.graph, b.checked.graph, pairs),
        moved={path: _moved(*both) for path, both in weights.items() if any(both)},
        params=tuple(each.snapshot.params for each in models),
        flops=flops,
        epochs=tuple(each.snapshot.training.history.epochs for each in models),
        metrics={name: tuple(each.get(name) for each in scores) for known in scores for name in known},
        notes=(*_notes("Metrics", names, score_notes), *_notes("FLOPs", names, flops_notes)),
    )


def _notes(subject: str, names: Sequence[str], notes: Sequence[str]) -> Iterator[str]:
    """Each once, with the models of which it is true unless that is all."""
    for note in filter(None, dict.fromkeys(notes)):
        whose = [name for name, own in zip(names, notes, strict=True) if own == note]
        yield f"{subject} {note}" if len(whose) == len(names) else f"{subject} of {quoted(dict.fromkeys(whose))} {note}"


def _flops(side: ComparedModel) -> tuple[int, str]:
    checked = side.snapshot.checked
    with side.state.locked(), side.state.context.local():
        shapes = side.state.data_shapes(checked)
        total, remark = total_flops(checked, shapes), flops_remark(checked, shapes)
    return total, remark and f"are {remark}."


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
