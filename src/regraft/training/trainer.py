"""Starting, pausing and stopping runs."""

import atexit
import threading
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import keras

from regraft.errors import EditError, cause_of, refusing
from regraft.training.gate import Gate
from regraft.training.interrupts import (
    SECONDS_BETWEEN_LOOKS,
    hear_idle_interrupts,
    indivisible,
    raise_held,
    uninterrupted,
)
from regraft.training.journal import Called, Change, Fit
from regraft.training.live import LiveModel
from regraft.training.options import FitOptions, positive
from regraft.training.progress import Progress
from regraft.training.run import Run
from regraft.training.setup import Setup

_INTERRUPTED = "Training was interrupted. The weights are those of the last finished batch."


class Trainer(Setup):
    """`listener` is called, on whichever thread trains, whenever `progress` or `history` has changed."""

    def __init__(self, live: LiveModel) -> None:
        super().__init__(live)
        self.progress = Progress()
        self.listener: Callable[[], None] | None = None
        self._progress_lock = threading.Lock()
        self._step_lock = threading.RLock()
        self._run: Run | None = None
        self._worker: threading.Thread | None = None
        self._looping_on: threading.Thread | None = None
        self._error: BaseException | None = None
        hear_idle_interrupts(self)

    def read_journal(self) -> list[Change | Fit]:
        """It waits for no step."""
        if self._run is None:
            with self.turns.take():
                self.live.catch_up()
        return self.journal.entries()

    def step(self, epochs: int, options: FitOptions) -> None:
        """Trains one batch and pauses, in a new run if none is paused. It does not wait. Running training pauses."""
        with self._step_lock:
            if (run := self._run) is None:
                self.fit(epochs, options, background=True, batches=1)
                return
        if run.gate.allow_one_more():
            self.advance()
        else:
            self.pause()

    def fit(self, epochs: int, options: FitOptions, background: bool, batches: int | None = None) -> None:
        """With `batches`, it pauses after that many."""
        if self.turns.mine:
            raise EditError("Cannot train inside editor.batch(): its edits take effect when the block ends.")
        with uninterrupted():
            run, worker = self._begin(epochs, options, background, batches)
            if worker is None:
                self._loop(run)
                return
            try:
                self.advance()  # From this thread: some hosts lose what a background thread sends.
            finally:
                with indivisible():
                    worker.start()

    def _begin(
        self, epochs: int, options: FitOptions, background: bool, batches: int | None
    ) -> tuple[Run, threading.Thread | None]:
        with self.turns.take(), refusing("train"):
            if self._run is not None:
                raise EditError("training is already running. Call editor.wait() or editor.stop() first.")
            if background and self.live.context.has_several_workers:  # A pause would reach each at another batch.
                raise EditError("on several workers, training cannot run in the background. Call editor.fit on each.")
            self.live.check_has_layers()
            self.live.catch_up()
            self.adopt(options.x, options.validation_data)
            # In the background, its prints would land in whichever cell ran last.
            verbose = 0 if background and options.verbose == "auto" else options.verbose
            run = Run(self, self, positive("epochs", epochs), replace(options, verbose=verbose), Gate(self._note_state))
            run.gate.open(batches)
            if verbose and not self.history.epochs and self.live.recipe.infers_loss(self.live.sample):
                print(f"Training with {self.live.describe()}. Call editor.compile to choose.")
            run.record.arguments = options.for_journal()
            raise_held()
            # A script's callback must not act again when the page starts the next run.
            self.last_options = replace(options, callbacks=tuple(options.own_callbacks))
            self.journal.begin(run.record)
            thread = threading.Thread(target=self._in_background, args=(run,), name="regraft", daemon=True)
            worker = thread if background else None
            with self._progress_lock:
                self.progress = Progress("training", epoch=run.epochs.start + 1, last_epoch=run.epochs.stop)
                self._run, self._worker, self._error = run, worker, None
        return run, worker

    def pause(self, *, waits: bool = True) -> None:
        """If it waits, no step is under way when it returns."""
        with self.turns.take() if waits else nullcontext():
            if (run := self._run) is not None:
                run.gate.close()
        self.advance()

    def resume(self) -> None:
        if (run := self._run) is not None:
            run.gate.open()
        self.advance()

    def stop(self, *, waits: bool = True) -> None:
        with self._progress_lock:
            run, worker = self._run, self._worker
            if run is not None:
                run.stopping, self.progress = True, replace(self.progress, stopping=True)
        if waits and not self._would_block_itself():
            _join(run, worker)

    def interrupt(self) -> None:
        """For a handler of signals, so it takes no lock."""
        if (run := self._run) is not None:
            run.interrupted = run.stopping = True

    def wait(self) -> None:
        with self._progress_lock:
            run, worker = self._run, self._worker
        if run is not None:
            if self._would_block_itself():
                raise EditError("Cannot wait for training from inside it, or from inside editor.batch().")
            while run.gate.stepping and not run.ended.wait(0.01):
                pass
            if not run.gate.going.is_set() and not run.stopping:
                raise EditError("Cannot wait: training is paused. Call editor.resume() or editor.stop().")
        try:
            if not self._would_block_itself():
                _join(run, worker)
        except KeyboardInterrupt:
            self.interrupt()
            _join(run, worker)
            raise
        error, self._error = self._error, None
        if error is not None:
            raise error

    def log(self, metrics: Mapping[str, Any]) -> None:
        values = {}
        for name, value in metrics.items():
            number = keras.ops.convert_to_numpy(value) if hasattr(value, "shape") else value
            number = number.item() if getattr(number, "size", 0) == 1 else number
            if not isinstance(number, Real):
                raise EditError(f'Cannot log "{name}": it must be one number, not {value!r}.')
            values[name] = float(number)
        if not values:
            raise EditError("Cannot log nothing. Name the metrics, as in editor.log(loss=0.3).")
        self.history.add(values)
        self.journal.add(Called("log", values))
        self.journal.outside_training += 1
        self.advance()

    def advance(self, **progress: Any) -> None:
        """Not to be called in a turn: the listener has a lock of its own, under which user code may want a turn."""
        with uninterrupted():
            self._note(**progress)
            if listener := self.listener:
                listener()

    def warn(self, message: str) -> None:
        if message not in self.progress.warnings:
            self.advance(warnings=(*self.progress.warnings, message))
            if self._worker is None or self.listener is None:
                warnings.warn(message, stacklevel=2)

    def _note(self, **progress: Any) -> None:
        with self._progress_lock:
            self.progress = replace(self.progress, **progress)

    def _note_state(self, state: str) -> None:
        with self._progress_lock:
            if self._run is not None:
                self.progress = replace(self.progress, state="paused" if state == "paused" else "training")

    def _loop(self, run: Run) -> None:
        reason, self._looping_on = None, threading.current_thread()
        self.journal.looping_on = self._looping_on
        try:
            self.advance()
            run.loop()
            reason = _INTERRUPTED if run.interrupted else None
        except BaseException as error:
            reason = _reason(error)
            self._error = error if self._worker else None
            raise
        finally:
            with indivisible(), self.turns.take():
                self._run = self._looping_on = self.journal.looping_on = None
                self.journal.end(self.journal.step, stopped=True, error=None)  # If the loop never began.
                self.history.abandon_epoch()
                self._note(state="idle", error=reason, seconds_left=None, preparing=False, stopping=False)
                run.ended.set()
            self.advance()

    def _in_background(self, run: Run) -> None:
        # TensorFlow aborts if the interpreter ends in the middle of a step. Each run needs a function of its own.
        atexit.register(stop := partial(self.stop))
        try:
            self._loop(run)
        except BaseException as error:
            if self.listener is None:
                warnings.warn(f"{_reason(error)} editor.wait() raises the error.", stacklevel=1)
        finally:
            atexit.unregister(stop)

    def _would_block_itself(self) -> bool:
        return self.turns.mine or threading.current_thread() in (self._looping_on, self._worker)


def _join(run: Run | None, worker: threading.Thread | None) -> None:
    """It waits for that run only. Another thread may start the next at once."""
    while run is not None and not run.ended.wait(SECONDS_BETWEEN_LOOKS):
        raise_held()
    if worker is not None:
        worker.join()


def _reason(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return _INTERRUPTED
    if isinstance(error, FloatingPointError):
        return str(error)
    if isinstance(error, EditError):
        return f"Training stopped: {error}"
    return f"Training stopped with {type(error).__name__}: {cause_of(error)}"
