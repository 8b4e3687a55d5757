"""Checkpoints, comparing and files, as methods of an editor."""

from __future__ import annotations

import os
from abc import abstractmethod
from typing import Any

from regraft.editing.undo import rewind
from regraft.errors import refusing
from regraft.files.export.export_result import ExportResult
from regraft.files.export.exporter import export
from regraft.files.workspace.workspace_file import save_workspace
from regraft.report import Report
from regraft.state.editor_state import EditorState
from regraft.state.settings import (
    forget_checkpoint,
    take_checkpoint,
)
from regraft.versions.comparison import ComparedModel, Comparison, compare

_NAMELESS = {1: ["other editor"], 2: ["first editor", "second editor"]}


class Versions:
    _fork_name: str | None = None  # What a comparison calls it.

    @property
    @abstractmethod
    def _state(self) -> EditorState: ...

    @abstractmethod
    def _caught_up(self) -> EditorState: ...

    @property
    def checkpoints(self) -> list[str]:
        """The names of the checkpoints, oldest first.

        Those such as `"before_edit_3"` are automatic: they were taken when training followed an edit.
        """
        return [checkpoint.name for checkpoint in self._state.checkpoints.listing()]

    def checkpoint(self, name: str | None = None) -> str:
        """Keeps the present architecture, weights, optimizer and history. Training may be running.

        Args:
            name: What to call it. A name that is used again is replaced. By default `checkpoint_1`, and so on.

        Returns:
            The name.

        Raises:
            EditError: If the name is blank or not text, or a batch is open.
        """
        return take_checkpoint(self._state, name)

    def rewind(self, name: str) -> Report:
        """Stops training, and goes back to a checkpoint bit for bit. It is one step of `undo`.

        Architecture, weights, frozen flags, optimizer, learning rate, losses and history come back. The data,
        `batch_size`, `repair` and the other checkpoints stay as they are. The variables are new, so read `model` and
        `optimizer` again.

        Args:
            name: The checkpoint.

        Returns:
            What it did to the weights.

        Raises:
            EditError: If there is no such checkpoint, or a batch is open.
        """
        return rewind(self._state, name)

    def forget(self, name: str) -> None:
        """Frees a checkpoint. This cannot be undone.

        Args:
            name: The checkpoint.

        Raises:
            EditError: If there is no such checkpoint, or a batch is open.
        """
        forget_checkpoint(self._state, name)

    def compare(
        self, a: str | Versions | None = None, b: str | Versions | None = None, *others: str | Versions
    ) -> Comparison:
        """Puts any number of checkpoints or editors side by side: parameters, FLOPs, metrics, graph and weights.

        One alone is compared with this editor as it is now. With none, all named checkpoints are.

        Args:
            a (str | Editor | None): The name of one of this editor's checkpoints, or an editor.
            b (str | Editor | None): The same.
            *others (str | Editor): More of the same.

        Returns:
            How they differ. It shows as a table and a plot, and `pandas.DataFrame` takes it.

        Raises:
            EditError: If there is no such checkpoint, or an editor is closed.
        """
        with refusing("compare"):
            given = [*(each for each in (a, b) if each is not None), *others]
            if len(given) < 2:
                named = (each.name for each in self._state.checkpoints.listing() if not each.automatic)
                given = [*(given or named), self]
            nameless = sum(isinstance(each, Versions) and each is not self and not each._fork_name for each in given)
            labels = iter(_NAMELESS.get(nameless) or (f"editor {number}" for number in range(1, nameless + 1)))

            def model(which: str | Versions) -> ComparedModel:
                if isinstance(which, Versions):
                    return ComparedModel.present(
                        which._fork_name or ("now" if which is self else next(labels)), which._state
                    )
                return ComparedModel.checkpoint(which, self._state)

            return compare(*map(model, given))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a workspace for `regraft.load`: all but the data, undo and the automatic checkpoints.

        An earlier file stays whole until the new one is. Training may be running.

        Args:
            path: The file, usually ending in `.regraft`.

        Raises:
            FormatError: If the path is a folder, a file of another kind or has another format's suffix, the file would
                be past a limit for reading it, or an object holds something that its `get_config` lacks.
            OSError: If it cannot be written, as on a full disk or over a write-protected file.
            EditError: If a batch is open.
        """
        save_workspace(self._caught_up(), path)

    def export(self, path: str | os.PathLike[str], format: str | None = None, **options: Any) -> ExportResult:
        """Writes a model that runs without regraft. Training may be running.

        Where the format's runtime is installed, the file is run on a sample before it is put in place.

        Args:
            path: The file or folder. Its suffix chooses the format: `.keras`, `.weights.h5`, `.json`, `.py`, `.svg`,
                `.html`, `.onnx`, `.xml`, `.tflite` or `.pt2`.
            format: Where the suffix does not say, as for the folders of `"tfjs"` and `"tf_saved_model"`.
            **options: `quantize="int8"` writes LiteRT in int8, calibrated on the training data. Any other goes to
                `keras.Model.export`, such as `input_signature` or `opset_version`.

        Returns:
            The file's size and, if it was run, its largest difference from the model and its time per row.

        Raises:
            FormatError: If the format is unknown, needs a package that is missing or cannot hold this model, as when
                an object holds something that its `get_config` lacks, or the file cannot be written or would replace
                one of another kind, or does not load or gives other outputs.
        """
        return export(self._caught_up(), path, format, options)
