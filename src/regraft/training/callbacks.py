"""Keras callbacks across edits. They see one run, from `on_train_begin` to `on_train_end`, per architecture."""

import csv
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from regraft.keras_bridge.internals import keras_files
from regraft.training.backups import Backups
from regraft.training.callback_notes import CallbackNotes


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

    def make_room_for(self, logs: Mapping[str, Any]) -> None:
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
