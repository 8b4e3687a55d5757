"""What `export` returns."""

from dataclasses import dataclass
from pathlib import Path

from regraft.errors import counted
from regraft.files.limits import bytes_in_words


@dataclass(frozen=True, repr=False)
class ExportResult:
    """The file that `export` wrote, and what running it showed. What could not be measured is None.

    Attributes:
        path: The file or folder.
        size: Its bytes, with those of any weights file beside it.
        runtime: What ran it, such as `"LiteRT"`.
        rows: How many rows it was compared with the model on.
        largest_difference: Between any of its output values and the model's.
        milliseconds_per_row: The fastest of several calls on one row, or on the batch that the file is fixed at.
        note: Why it was not run, or what the check left out. It is empty if there is nothing to say.
    """

    path: Path
    size: int
    runtime: str | None = None
    rows: int = 0
    largest_difference: float | None = None
    milliseconds_per_row: float | None = None
    note: str = ""

    @property
    def summary(self) -> str:
        """All but the path, in a sentence or two."""
        facts = [bytes_in_words(self.size)]
        if self.milliseconds_per_row is not None:
            digits = ".3g" if self.milliseconds_per_row < 100 else ",.0f"
            facts.append(f"{self.milliseconds_per_row:{digits}} ms per row in {self.runtime}")
        if self.largest_difference is not None:
            facts.append(f"largest difference {self.largest_difference:.2g} on {counted(self.rows, 'row')}")
        return f"{', '.join(facts)}. {self.note}".strip()

    def __repr__(self) -> str:
        return f'Wrote "{self.path}": {self.summary}'


def bytes_in(path: Path) -> int:
    """Of a file, or of all those in a folder."""
    return sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())
