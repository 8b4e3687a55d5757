"""Two models side by side, as text and as HTML."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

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
        same = [("weights", "", f"the same in {count} layer{'s' * (count > 1)}")] * bool(count)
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
