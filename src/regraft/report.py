"""What an edit did to the weights."""

from dataclasses import dataclass, field
from html import escape

_SHOWN_PATHS = 12


@dataclass(frozen=True, repr=False)
class Report:
    """What an edit did to the weights. Each path, such as `"hidden_1/kernel"`, is in exactly one group.

    Attributes:
        kept: Weights whose values are unchanged, those brought back from the cache included.
        resized: Weights carried over into another shape.
        refitted: Weights solved anew from data.
        new: Weights that the edit drew from their initializers, or copied from an inserted layer.
        dropped: Weights that the model no longer has.
        params_before: The number of parameters before the edit.
        params_after: The number of parameters after it.
        notes: Whatever else is worth knowing.
    """

    kept: tuple[str, ...] = ()
    resized: tuple[str, ...] = ()
    refitted: tuple[str, ...] = ()
    new: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    params_before: int = 0
    params_after: int = 0
    notes: tuple[str, ...] = ()
    _title: str = field(default="Edit", compare=False)

    def _headline(self) -> str:
        return f"{self._title}: {self.params_before:,} → {self.params_after:,} parameters"

    def _rows(self) -> list[tuple[str, str]]:
        rows = []
        for group in ("kept", "resized", "refitted", "new", "dropped"):
            if paths := getattr(self, group):
                more = f" and {len(paths) - _SHOWN_PATHS} more" if len(paths) > _SHOWN_PATHS else ""
                rows.append((group, ", ".join(paths[:_SHOWN_PATHS]) + more))
        return rows + [("note", note) for note in self.notes]

    def __repr__(self) -> str:
        return "\n".join([self._headline(), *(f"  {label:<9}{text}" for label, text in self._rows())])

    def _repr_html_(self) -> str:
        cell = 'style="text-align:left"'
        rows = "".join(
            f"<tr><th {cell}>{label}</th><td {cell}>{escape(text)}</td></tr>" for label, text in self._rows()
        )
        return f"<div><strong>{escape(self._headline())}</strong><table>{rows}</table></div>"
