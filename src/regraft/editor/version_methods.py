"""Checkpoints, comparing and files, as methods of an editor."""

from __future__ import annotations

import os
from abc import abstractmethod

from regraft.editing.undo import rewind
from regraft.errors import refusing
from regraft.files.export.exporter import export
from regraft.files.workspace.workspace_file import save_workspace
from regraft.report import Report
from regraft.state.editor_state import EditorState
from regraft.state.settings import (
    forget_checkpoint,
    take_checkpoint,
)
from regraft.versions.comparison import ComparedModel, Comparison, compare


class Versions:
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

    def compare(self, a: str | Versions, b: str | Versions | None = None) -> Comparison:
        """Puts two checkpoints or editors side by side: graph, weights, parameters and metrics.

        Args:
            a (str | Editor): The name of one of this editor's checkpoints, or an editor.
            b (str | Editor | None): The same. By default this editor as it is now.

        Returns:
            What differs. It shows as a table.

        Raises:
            EditError: If there is no such checkpoint, or an editor is closed.
        """

        def side(which: str | Versions, editor_name: str) -> ComparedModel:
            if isinstance(which, Versions):
                return ComparedModel.present("now" if which is self else editor_name, which._state)
            return ComparedModel.checkpoint(which, self._state)

        both_others = all(isinstance(each, Versions) and each is not self for each in (a, b))
        names = ("first editor", "second editor") if both_others else ("other editor",) * 2
        with refusing("compare"):
            return compare(side(a, names[0]), side(self if b is None else b, names[1]))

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

    def export(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Writes a model that runs without regraft. Training may be running.

        Args:
            path: The file or folder. Its suffix chooses the format: `.keras`, `.weights.h5`, `.json`, `.py`, `.svg`,
                `.onnx`, `.xml`, `.tflite` or `.pt2`.
            format: Where the suffix does not say, as for the folders of `"tfjs"` and `"tf_saved_model"`.

        Raises:
            FormatError: If the format is unknown, needs a package that is missing or cannot hold this model, as when
                an object holds something that its `get_config` lacks, or the file cannot be written or would replace
                one of another kind.
        """
        export(self._caught_up(), path, format)
