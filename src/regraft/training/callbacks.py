"""Keras callbacks across edits. They see one run, from `on_train_begin` to `on_train_end`, per architecture."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras


class BestScores:
    """For each ModelCheckpoint, the architecture that set its best score."""

    def __init__(self) -> None:
        self._seen: weakref.WeakKeyDictionary[Any, tuple[Any, int]] = weakref.WeakKeyDictionary()

    def note(self, callback: Any, architecture: int) -> None:
        best = callback.best
        if best is not None and math.isfinite(best) and self._seen.get(callback, (None,))[0] != best:
            self._seen[callback] = (best, architecture)

    def predates(self, callback: Any, architecture: int) -> bool:
        if callback.params is not None:
            self.note(callback, 0)  # It has run before, and if not here, then on the model that the editor opened.
        best, seen_at = self._seen.get(callback, (None, architecture))
        return bool(seen_at != architecture and callback.best == best)


class CallbackRuns:
    """`current` is the `CallbackList` to call."""

    def __init__(self, callbacks: Sequence[Any], verbose: Any, scores: BestScores, warn: Callable[[str], None]) -> None:
        self.current: Any = None
        self._callbacks = list(callbacks)
        self._verbose = verbose
        self._scores = scores
        self._warn = warn
        self._architecture = 0
        self._last = _Last()

    def follow(self, model: Any, architecture: int, epochs: int, steps: int | None, within_epoch: int | None) -> None:
        """Hands the callbacks a model. If its architecture is new, their run starts again."""
        model.stop_training = self.current is not None and self.stop_requested
        if self.current is not None and architecture == self._architecture:
            self.current.set_model(model)
            return
        # A CSVLogger would start its file again.
        rewriting = [logger for logger in self._of(keras.callbacks.CSVLogger) if self.current and not logger.append]
        self.end(None, architecture)
        for stopping in self._of(keras.callbacks.EarlyStopping):
            if stopping.monitor_op is not None:  # Older Keras keeps the best score from one run to the next.
                stopping.best = math.inf if stopping.monitor_op(0, 1) else -math.inf
        for checkpoint in self._checkpoints():
            if self._scores.predates(checkpoint, architecture):
                self._warn(
                    f"ModelCheckpoint's best {checkpoint.monitor}, {checkpoint.best:.4g}, predates the edit. Its file "
                    "keeps the earlier architecture until the edited model beats that. Use a new ModelCheckpoint."
                )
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

    def note_scores(self) -> None:
        for checkpoint in self._checkpoints():
            self._scores.note(checkpoint, self._architecture)

    def _checkpoints(self) -> list[Any]:
        return [each for each in self._of(keras.callbacks.ModelCheckpoint) if each.save_best_only]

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
