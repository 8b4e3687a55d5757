"""Checkpoints, comparing and files, as methods of an editor."""

from __future__ import annotations

import os
from abc import abstractmethod

from regraft.errors import refusing
from regraft.files.export.exporting import export
from regraft.files.workspace.writing import save
from regraft.report import Report
from regraft.training.journal import Called
from regraft.versions.comparing import Side, compare
from regraft.versions.comparison import Comparison
from regraft.versions.surgery import Surgery


class Versions:
    @property
    @abstractmethod
    def _surgery(self) -> Surgery: ...

    @abstractmethod
    def _refresh_widget(self) -> None: ...

    @property
    def checkpoints(self) -> list[str]:
        """Their names, oldest first. Those such as `"before_edit_3"` were taken when training followed an edit."""
        return [checkpoint.name for checkpoint in self._surgery.checkpoints.listing()]

    def checkpoint(self, name: str | None = None) -> str:
        """Keeps architecture, weights, optimizer and history, and returns the name. A name used again is replaced."""
        surgery = self._surgery
        with surgery.outside_batch("take a checkpoint"):
            name = surgery.checkpoints.take(name)
            surgery.trainer.journal.add(Called("checkpoint", {}, (name,)))
        self._refresh_widget()
        return name

    def rewind(self, name: str) -> Report:
        """Stops training, and goes back to a checkpoint exactly. `undo` takes it back."""
        return self._surgery.rewind(name)

    def forget(self, name: str) -> None:
        """Frees a checkpoint."""
        surgery = self._surgery
        with surgery.outside_batch(f'forget "{name}"'):
            surgery.checkpoints.forget(name)
            surgery.trainer.journal.add(Called("forget", {}, (name,)))
        self._refresh_widget()

    def compare(self, a: str | Versions, b: str | Versions | None = None) -> Comparison:
        """Two checkpoints or editors side by side: graph, weights, parameters and metrics. No `b` means this one."""

        def side(which: str | Versions, editor_name: str) -> Side:
            if isinstance(which, Versions):
                return Side.present("now" if which is self else editor_name, which._surgery)
            return Side.checkpoint(which, self._surgery)

        both_others = all(isinstance(each, Versions) and each is not self for each in (a, b))
        names = ("first editor", "second editor") if both_others else ("other editor",) * 2
        with refusing("compare"):
            return compare(side(a, names[0]), side(self if b is None else b, names[1]))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.regraft` workspace for `regraft.load`: all but the data, undo and the automatic checkpoints.

        An earlier file stays whole until the new one is. Training may be running.
        """
        save(self._surgery, path)

    def export(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Writes the model for other tools: `.keras`, `.weights.h5`, `.json`, `.py` or `.svg`, or in a named `format`.

        Raises:
            FormatError: If the format is unknown, or cannot hold this model.
        """
        export(self._surgery, path, format)
