"""Keras callbacks across edits. They see one run, from `on_train_begin` to `on_train_end`, per architecture."""

import csv
import json
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from regraft.errors import EditError
from regraft.graph.nests import substitute
from regraft.model.internals import forget_initial_epoch, keras_files
from regraft.state.editor_state import EditorState
from regraft.state.training_state import BackedUp, CallbackNotes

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
        history = self._state.training.history
        first = resumed = history.epochs
        for folder in self._folders:
            if found := self._resumed_in(folder, count):
                first, resumed = found
            else:
                _discard(folder)
        while history.epochs < resumed:
            history.add({})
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
        epoch, done, edits = int(progress["epoch"]), self._state.training.history.epochs, self._state.architecture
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


class CallbackRuns:
    """`current` is the `CallbackList` to call."""

    def __init__(self, callbacks: Sequence[Any], verbose: Any, notes: CallbackNotes, backups: Backups) -> None:
        self.current: Any = None
        self._callbacks = list(callbacks)
        self._verbose = verbose
        self._notes, self._backups = notes, backups
        self._architecture = 0
        self._last = _Last()

    def follow(self, model: Any, architecture: int, epochs: int, steps: int | None, within_epoch: int | None) -> None:
        """Hands the callbacks a model. If its architecture is new, their run starts again."""
        model.stop_training = self.current is not None and self.stop_requested
        if self.current is not None and architecture == self._architecture:
            self.current.set_model(model)
            return
        is_restart = self.current is not None
        self.end(None, architecture)
        self._backups.before_begin(is_restart)
        # Keras 3.13 keeps an EarlyStopping's best score from one run to the next.
        outdated = [each for each in self._with_best() if self._notes.best_predates(each, architecture)]
        for callback in (*self._of(keras.callbacks.EarlyStopping), *outdated):
            if callback.monitor_op is not None:
                callback.best = math.inf if callback.monitor_op(0.0, 1.0) else -math.inf
        # A CSVLogger would start its file again.
        rewriting = [
            each for each in self._of(keras.callbacks.CSVLogger) if each in self._notes.loggers and not each.append
        ]
        self._architecture = architecture
        self.current = keras.callbacks.CallbackList(
            [*self._callbacks, self._last],
            add_history=True,
            add_progbar=self._verbose != 0,
            model=model,
            verbose=self._verbose,
            epochs=epochs,
            steps=steps,
        )
        stop = model.stop_training
        for logger in rewriting:
            logger.append = True
        self.current.on_train_begin()
        for logger in rewriting:
            logger.append = False
        for logger in self._of(keras.callbacks.CSVLogger):
            logger.keys = self._notes.loggers.setdefault(logger, None)
        self._backups.after_begin(model)
        model.stop_training |= stop
        for callback in self.current.callbacks:
            # The others have had this epoch's call, and one that edits in it must not edit again.
            if within_epoch is not None and isinstance(callback, keras.callbacks.ProgbarLogger):
                callback.on_epoch_begin(within_epoch)

    @property
    def stop_requested(self) -> bool:
        return bool(self.current.model.stop_training)

    def latest_logs(self) -> dict[str, Any]:
        """The last epoch's logs, with what callbacks added to them."""
        return self._last.logs

    def end(self, logs: Any, architecture: int) -> None:
        """Ends the run. `architecture` is the editor's present one."""
        if self.current is None:
            return
        if architecture != self._architecture:
            for stopping in self._of(keras.callbacks.EarlyStopping):
                stopping.best_weights = None  # Restoring them now would wind back the weights that the edit kept.
        self.note_scores()
        current, self.current = self.current, None
        current.on_train_end(logs)

    def add_log_columns(self, logs: Mapping[str, Any]) -> None:
        """A CSVLogger writes only the columns that it began with, and an edit may bring others."""
        for logger in self._of(keras.callbacks.CSVLogger):
            if logger.keys and (new := sorted(logs.keys() - set(logger.keys))):
                logger.csv_file.close()
                with keras_files.File(logger.filename, "r") as file:
                    header, *rows = [row for row in csv.reader(file, delimiter=logger.sep) if row] or [
                        ["epoch", *logger.keys]
                    ]
                logger.csv_file = keras_files.File(logger.filename, "w")
                csv.writer(logger.csv_file, delimiter=logger.sep).writerows(
                    [header + new, *(row + ["NA"] * len(new) for row in rows)]
                )
                logger.keys, logger.writer, logger.append_header = [*logger.keys, *new], None, False

    def note_scores(self) -> None:
        for callback in self._with_best():
            self._notes.note_best(callback, self._architecture)
        self._notes.loggers.update({logger: logger.keys for logger in self._of(keras.callbacks.CSVLogger)})

    def _with_best(self) -> list[Any]:
        checkpoints = [each for each in self._of(keras.callbacks.ModelCheckpoint) if each.save_best_only]
        return checkpoints + self._of(keras.callbacks.ReduceLROnPlateau)

    def _of(self, kind: type) -> list[Any]:
        return [callback for callback in self._callbacks if isinstance(callback, kind)]


class _Last(keras.callbacks.Callback):
    """Comes after the user's callbacks."""

    logs: dict[str, Any]

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.logs = logs

    # Unless some callback has these methods, Keras calls them on a thread pool, which an error leaves running.
    def on_train_batch_end(self, batch: int, logs: Any = None) -> None: ...

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None: ...

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None: ...
