"""`BackupAndRestore` in an editor: which epoch a run goes on with, and when a backup is older than an edit."""

import json
import math
import zlib
from collections.abc import Sequence
from typing import Any

import keras

from regraft.errors import EditError
from regraft.graph.nests import substitute
from regraft.keras_bridge.internals import forget_initial_epoch, keras_files
from regraft.training.callback_notes import BackedUp
from regraft.training.editor_state import EditorState

_WEIGHTS, _PROGRESS = "latest.weights.h5", "training_metadata.json"
_NOTE = "regraft.json"


class Backups:
    """Beside Keras' files goes a note of the run's first epoch, and of the model that they are of."""

    def __init__(self, callbacks: Sequence[Any], state: EditorState) -> None:
        self._folders = [
            str(each.backup_dir) for each in callbacks if isinstance(each, keras.callbacks.BackupAndRestore)
        ]
        self._state, self._known = state, state.callback_notes.backups
        self._epochs = range(0)

    def epochs_to_run(self, count: int) -> range:
        """Those that are left of `count`. The history gets NaN for any that only the backup has trained."""
        history = self._state.course.history
        first = resumed = history.epochs
        for folder in self._folders:
            if found := self._resumed_in(folder, count):
                first, resumed = found
            else:
                _discard(folder)
        while history.epochs < resumed:
            history.add({"loss": math.nan})
        self._epochs = range(first, first + count)
        return range(history.epochs, max(first + count, history.epochs))

    def before_begin(self, is_restart: bool) -> None:
        """A run of the callbacks that begins again, after an edit, has nothing to restore."""
        for folder in self._folders if is_restart else ():
            _discard(folder)

    def after_begin(self, model: Any) -> None:
        if self._folders:
            forget_initial_epoch(model)
        for folder in self._folders:
            self._known[folder] = BackedUp(self._state.architecture, self._epochs)
            if not keras_files.exists(folder):
                keras_files.makedirs(folder)
            with keras_files.File(keras_files.join(folder, _NOTE), "w") as file:
                file.write(
                    json.dumps(
                        {"first_epoch": self._epochs.start, "edits": self._state.architecture, "model": self._mark()}
                    )
                )

    def finish(self) -> None:
        self._known.update({folder: BackedUp(self._state.architecture, None) for folder in self._folders})

    def _resumed_in(self, folder: str, count: int) -> tuple[int, int] | None:
        """The run's first epoch and the one to go on with, unless the editor is further on than the backup."""
        if not (progress := _read(folder, _PROGRESS)):
            return None
        epoch, done, edits = int(progress["epoch"]), self._state.course.history.epochs, self._state.architecture
        if (own := self._known.get(folder)) is not None:
            is_retry = (
                own.epochs is not None and len(own.epochs) == count and (own.architecture, epoch) == (edits, done)
            )
            return (own.epochs.start, epoch) if own.epochs and is_retry else None
        note = _read(folder, _NOTE)
        is_of_this_model = note.get("model", self._mark()) == self._mark()
        if edits and not (is_of_this_model and note.get("edits") == edits):
            return None
        if not is_of_this_model:
            raise EditError(f'the backup in "{folder}" is of another model. Make the same edits first, or delete it.')
        return (int(note.get("first_epoch", 0)), epoch) if epoch >= done else None

    def _mark(self) -> int:
        """The same for a model that is built again in another process, where Keras may number its layers otherwise."""

        def nameless(settings: dict[str, Any]) -> dict[str, Any]:
            kept = {key: each for key, each in settings.items() if key not in ("name", "trainable", "build_config")}
            return {key: substitute(each, lambda part: isinstance(part, dict), nameless) for key, each in kept.items()}

        layers = [(node.class_name, nameless(node.settings)) for _, node in self._state.revision.checked.graph.walk()]
        return zlib.crc32(json.dumps(layers, sort_keys=True).encode())


def _read(folder: str, name: str) -> dict[str, Any]:
    if not keras_files.exists(path := keras_files.join(folder, name)):
        return {}
    with keras_files.File(path, "r") as file:
        return dict(json.loads(file.read()))


def _discard(folder: str) -> None:
    for path in (keras_files.join(folder, name + end) for name in (_WEIGHTS, _PROGRESS) for end in ("", ".bkp")):
        if keras_files.exists(path):
            keras_files.remove(path)
