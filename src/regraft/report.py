"""What an edit did to the weights."""

from dataclasses import dataclass, field
from html import escape
from typing import Any, TypedDict

_SHOWN_PATHS = 12
_SHOWN_OF_MANY = 4
_GROUPS = ("kept", "resized", "refitted", "new", "dropped")


class ReportedFlops(TypedDict):
    """The fields of a `Report` that are about FLOPs."""

    flops_before: int
    flops_after: int
    _flops_remark: str


@dataclass(frozen=True, repr=False)
class Report:
    """What an edit did to the weights. It shows as text, and in a notebook as a table.

    Each weight's path, such as `"hidden_1/kernel"`, is in exactly one of the five groups.

    Attributes:
        kept: Weights that are the same variable as before, or are back from the cache.
        resized: Weights carried over into another shape or order.
        refitted: Weights solved anew from the data, and those that a removed layer was folded into.
        new: Weights of a new layer, however it starts, and those drawn from their initializers.
        dropped: Weights that the model no longer has.
        params_before: The number of parameters before the edit.
        params_after: The number of parameters after it.
        flops_before: The floating-point operations of a forward pass on one row, before the edit.
        flops_after: The same after it.
        notes: What else is worth knowing: tied layers, a changed function, a lost mask, a dropped loss, or logits for a
            loss that takes probabilities.
        before: In a preview, the loss and metrics on a sample. If they cannot be had it is empty, and a note says why.
            `None` for a real edit.
        after: The same, with the edit made.
    """

    kept: tuple[str, ...] = ()
    resized: tuple[str, ...] = ()
    refitted: tuple[str, ...] = ()
    new: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    params_before: int = 0
    params_after: int = 0
    notes: tuple[str, ...] = ()
    before: dict[str, Any] | None = field(default=None, hash=False)
    after: dict[str, Any] | None = field(default=None, hash=False)
    flops_before: int = 0
    flops_after: int = 0
    _title: str = field(default="Edit", compare=False)
    _flops_remark: str = field(default="", compare=False)

    def _headline(self) -> str:
        return f"{self._title}: {self.params_before:,} → {self.params_after:,} parameters"

    def _params_row(self) -> tuple[str, str]:
        return "parameters", " → ".join(f"{each:,}" for each in dict.fromkeys([self.params_before, self.params_after]))

    def _flops_row(self) -> tuple[str, str]:
        text = f"{self.flops_after:,}"
        if self.flops_before != self.flops_after:
            change = f" ({self.flops_after / self.flops_before - 1:+.1%})" if self.flops_before else ""
            text = f"{self.flops_before:,} → {text}{change}"
        return "FLOPs", ", ".join(filter(None, (text, self._flops_remark)))

    def _rows(self) -> list[tuple[str, str]]:
        rows = [self._flops_row()]
        for group in _GROUPS:
            if len(paths := getattr(self, group)) > _SHOWN_PATHS:
                first, more = ", ".join(paths[:_SHOWN_OF_MANY]), len(paths) - _SHOWN_OF_MANY
                rows.append((group, f"{len(paths):,} weights: {first} and {more:,} more"))
            elif paths:
                rows.append((group, ", ".join(paths)))
        for moment in ("before", "after"):
            numbers = [
                (name, value) for name, value in (getattr(self, moment) or {}).items() if isinstance(value, float)
            ]
            if numbers:
                rows.append((moment, ", ".join(f"{name} {value:.4g}" for name, value in numbers)))
        return rows + [("note", note) for note in self.notes]

    def __repr__(self) -> str:
        return "\n".join([self._headline(), *(f"  {label:<9}{text}" for label, text in self._rows())])

    def _cell_html(self, label: str, text: str) -> str:
        """A long group unfolds to all of its paths."""
        if label not in _GROUPS or len(paths := getattr(self, label)) <= _SHOWN_PATHS:
            return escape(text)
        return f"<details><summary>{len(paths):,} weights</summary>{escape(', '.join(paths))}</details>"

    def _repr_html_(self) -> str:
        cell = 'style="text-align:left"'
        rows = "".join(
            f"<tr><th {cell}>{label}</th><td {cell}>{self._cell_html(label, text)}</td></tr>"
            for label, text in self._rows()
        )
        return f"<div><strong>{escape(self._headline())}</strong><table>{rows}</table></div>"
