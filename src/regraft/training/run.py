"""The loop: one call of `fit`, which follows the model through whatever edits come while it runs.

A turn is held for each step and never while a callback runs, so a slow callback does not hold up an edit.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Protocol

from regraft.data.gaps import gap_in
from regraft.data.sources import Arrays, Batch
from regraft.keras_bridge.optimizer_parts import core
from regraft.keras_bridge.steps import Logs, Stepper
from regraft.keras_bridge.streams import weights_by_class
from regraft.training.backups import Backups
from regraft.training.callbacks import CallbackRuns
from regraft.training.curve import OwnLoss
from regraft.training.gate import Gate
from regraft.training.interrupts import SECONDS_BETWEEN_LOOKS, indivisible, interruptible
from regraft.training.journal import Fit, Moment
from regraft.training.options import FitOptions
from regraft.training.pace import Pace
from regraft.training.rates import has_run_down
from regraft.training.setup import Setup
from regraft.training.stint import Stint
from regraft.training.supply import VALIDATION_DATA, Supply, finite_batches


class Host(Protocol):
    def advance(self, **progress: Any) -> None: ...

    def warn(self, message: str) -> None: ...


class _Stopped(Exception):
    pass


class Run:
    def __init__(self, setup: Setup, host: Host, epochs: int, options: FitOptions, gate: Gate) -> None:
        self.stopping = False
        self.interrupted = False
        self.ended = threading.Event()
        self.gate = gate
        self._host = host
        self._live, self._turns, self._history, self._journal = setup.live, setup.turns, setup.history, setup.journal
        self._options = options
        self._backups = Backups(options.own_callbacks, setup.live, setup.callback_notes.backups)
        self._callbacks = CallbackRuns(options.own_callbacks, options.verbose, setup.callback_notes, self._backups)
        self._supply = Supply(setup, options)
        self._before_step = setup.before_step
        self._stint: Stint | None = None
        self._within_epoch: int | None = None
        self._pace = Pace()
        self._last_length: int | None = None
        self._own_loss = OwnLoss()
        self._latest: deque[Batch] = deque(maxlen=2)  # NaN in one may show only in the next one's loss.
        self._scripted = options.scripted
        self._was_stopped = False
        # Now, so that an edit meets the same state whether or not it comes before the loop's first turn.
        setup.live.optimizer()
        self.epochs = self._backups.epochs_to_run(epochs)
        self.record = Fit(self.epochs, {}, Moment(self.epochs.start, 0))

    def loop(self) -> None:
        try:
            with interruptible():
                self._loop()
        except BaseException as error:
            with indivisible(), self._turns.take():
                self._end_record(type(error))
            raise

    def _loop(self) -> None:
        logs = None
        try:
            if not self.epochs:  # A backup has them all, and is still to be restored.
                self._follow_edits()
            for epoch in self.epochs:
                if (logs := self._epoch(epoch)) is None or self._callbacks.stop_requested:
                    break
        except _Stopped:
            self._was_stopped = True
        with self._turns.take(), self._live.context.active():
            architecture = self._live.architecture
            if (stint := self._stint) is not None:
                self._check_weights(stint)
                if stint.version == self._live.version and (stint.rollback.has_snapshot or not self._was_stopped):
                    stint.stepper.finish()
            self._end_record(None)
        self._callbacks.end(logs, architecture)
        self._backups.finish()

    def _end_record(self, error: type[BaseException] | None) -> None:
        step = self._journal.step
        with suppress(Exception):  # A step that was cut short may have taken the count's buffer with it.
            step = self._live.step_count
            self._live.read_rate()
        self._journal.end(step, stopped=self._was_stopped, error=error)

    def _call_script(self, hook: str, index: int) -> None:
        """A script's callback comes after the user's, at the very moments that the journal tells apart."""
        for callback in self._scripted:
            with self._journal.listening():
                getattr(callback, hook)(index)

    def _epoch(self, epoch: int) -> Logs | None:
        self._hold_after_single_step()
        self._wait_while_paused()
        with self._turns.take_last():
            if epoch > self.epochs.start:
                self._supply.choose()
                self._live.optimizer()
            self._history.begin_epoch(self._supply.feed.length)
            self._journal.reach(Moment(epoch, 0))
            self.record.length, self.record.validates = self._supply.feed.length, self._supply.validates(epoch)
        stint = self._follow_edits()
        with self._turns.take():
            self._reset_metrics(stint.stepper)
        self._callbacks.current.on_epoch_begin(epoch)
        self._call_script("on_epoch_begin", epoch)
        self._within_epoch = epoch
        self._warn_of_zero_rate(steps_ago=0)
        self._host.advance(epoch=epoch + 1, batch=0, batches=self._supply.feed.length)
        logs = None
        for index, batch in enumerate(self._supply.epoch(self._history.batches_done)):
            logs = self._train(epoch, index, batch)
            self._pace.batch_ended(first_of_epoch=index == 0)
            length = self._supply.feed.length or self._last_length
            seconds_left = self._pace.seconds_left(index + 1, length, self.epochs.stop - epoch - 1)
            self._host.advance(batch=index + 1, logs=logs, seconds_left=seconds_left)
            self._callbacks.current.on_train_batch_end(index, logs)
            self._call_script("on_train_batch_end", index)
            if self._callbacks.stop_requested:
                break
        if logs is None:
            self._host.warn(f"The data has run out, so training ended before epoch {epoch + 1}.")
            return None
        self._last_length = index + 1
        logs = self._end_epoch(Moment(epoch, index + 1, ended=True), logs)
        self._within_epoch = None
        self._warn_of_zero_rate(steps_ago=1)
        self._callbacks.make_room_for(logs)
        self._callbacks.current.on_epoch_end(epoch, logs)
        self._history.amend(self._callbacks.latest_logs())
        self._callbacks.note_scores()
        self._call_script("on_epoch_end", epoch)
        if self._options.callbacks:
            with self._turns.take():
                self._live.read_rate()
        self._host.advance(logs=logs)
        return logs

    def _end_epoch(self, moment: Moment, logs: Logs) -> Logs:
        """The scores are those of the model as it is when the epoch ends."""
        with self._turns.take():
            assert self._stint is not None
            self._check_weights(self._stint)
            with self._live.context.active():
                logs = self._stint.stepper.totals(logs)
        while True:
            version: int | None = None
            scores: Logs = {}
            if self._supply.validates(moment.epoch):
                version, scores = self._validate()
            with self._turns.take():
                if version in (None, self._live.version):
                    logs = logs | {f"val_{name}": value for name, value in scores.items()}
                    # Recorded before the callbacks, one of which may edit, and again with what they add to the logs.
                    self._history.add(logs)
                    self._journal.reach(moment)
                    return logs

    def _train(self, epoch: int, index: int, batch: Batch) -> Logs:
        self._latest.append(batch)
        if not isinstance(self._supply.feed.source, Arrays):
            self._live.recipe.check_inferred_loss(batch, self._live.sample)
        if self._options.class_weight is not None:
            batch = batch._replace(sample_weight=weights_by_class(batch.y, self._options.class_weight))

        def step(stint: Stint) -> Logs:
            packed = self._live.recipe.arranged(batch).packed()
            with self._live.context.training(self._history.batches_done):
                if not stint.rollback.has_snapshot:
                    self._live.room.attempt(self._before_step)
                if not stint.rollback.has_snapshot or stint.rollback.is_due(index):
                    self._check_weights(stint)
                    stint.rollback.keep(epoch, index)
                logs = stint.train(packed, self._supply.feed.rows_vary)
            if not math.isfinite(loss := logs.get("loss", 0.0)):
                self._roll_back(
                    stint, f"The loss became {'NaN' if math.isnan(loss) else 'infinite'} in epoch {epoch + 1}"
                )
            stint.rollback.step_was_finite()
            is_mean = "loss" in logs and stint.stepper.is_running_mean(loss)
            self._history.add_batch(self._own_loss.of(batch, loss) if is_mean else logs.get("loss"))
            self.gate.count_batch()
            self._journal.has_new_moments = False
            self._journal.reach(Moment(epoch, index + 1))
            return logs

        self._hold_after_single_step()
        self._follow_edits()
        self._callbacks.current.on_train_batch_begin(index)
        while True:
            stint = self._follow_edits()
            if (logs := self._in_turn(stint, step, stint.stepper.model.train_function is None)) is not None:
                return logs

    def _reset_metrics(self, stepper: Stepper) -> None:
        with self._live.context.active():
            stepper.model.reset_metrics()
        self._own_loss = OwnLoss()

    def _validate(self) -> tuple[int | None, Logs]:
        """Validates one model from start to end: after an edit it begins again. Returns its version too."""
        while True:
            stint = self._follow_edits()
            callbacks = self._callbacks.current
            stint.stepper.model.stop_evaluating = False
            callbacks.on_test_begin()
            with self._turns.take(), self._live.context.active():
                stint.stepper.model.reset_metrics()
            logs: Logs | None = {}
            feed = self._supply.validation_feed()
            for index, batch in enumerate(finite_batches(feed, self._live, VALIDATION_DATA)):
                callbacks.on_test_batch_begin(index)
                packed = self._live.recipe.arranged(batch).packed()
                is_first = stint.stepper.model.test_function is None
                logs = self._in_turn(stint, lambda stint: stint.stepper.test(packed, feed.rows_vary), is_first)  # noqa: B023
                if logs is None:
                    break
                callbacks.on_test_batch_end(index, logs)
                if stint.stepper.model.stop_evaluating:
                    break
            with self._turns.take(), self._live.context.active():
                logs = logs and stint.stepper.totals(logs)
            callbacks.on_test_end(logs)
            if logs is not None:
                if not logs:
                    self._host.warn(
                        "The validation data has run out, so there is no score. A generator can be read only once."
                    )
                # A callback that edits in on_test_end would otherwise never let it end.
                return None if self._options.own_callbacks else stint.version, logs

    def _in_turn(self, stint: Stint, step: Callable[[Stint], Logs], prepares: bool) -> Logs | None:
        """Takes a step once training is not paused, or returns None if an edit has come first."""
        while True:
            self._wait_while_paused()
            with self._preparing() if prepares else nullcontext(), self._turns.take_last():
                if stint.version != self._live.version:
                    return None
                if self.gate.going.is_set() and not self.stopping:
                    with self._live.context.active():
                        return step(stint)

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        self._host.advance(preparing=True)
        yield
        self._host.advance(preparing=False)

    def _hold_after_single_step(self) -> None:
        if self.gate.close_if_spent():
            self._host.advance()
            self._wait_while_paused()

    def _wait_while_paused(self) -> None:
        while not self.stopping and not self.gate.going.is_set():
            self._pace.skip()
            self.gate.going.wait(SECONDS_BETWEEN_LOOKS)
        if self.stopping:
            raise _Stopped

    def _follow_edits(self) -> Stint:
        self._wait_while_paused()
        live = self._live
        if self._stint is not None and self._stint.version == live.version:
            return self._stint
        with self._turns.take_last():
            if self._stint is not None:
                self._check_weights(self._stint)
            self._supply.check()
            live.optimizer()
            stint, architecture = Stint(live), live.architecture
            stepper = stint.stepper
            self._reset_metrics(stepper)
            self._pace.restart()
            self.record.averages |= bool(getattr(core(stepper.model.optimizer), "use_ema", False))
            self._stint = stint
        self._callbacks.follow(
            stepper.model, architecture, self.epochs.stop, self._supply.feed.length, self._within_epoch
        )
        return stint

    def _check_weights(self, stint: Stint) -> None:
        """A step's loss comes before its update, so the last update has not been judged."""
        if stint.rollback.has_snapshot and not stint.rollback.weights_are_sound():
            self._roll_back(stint, "The weights blew up")

    def _roll_back(self, stint: Stint, what: str) -> None:
        when = stint.rollback.restore()
        self._end_record(FloatingPointError)
        source = self._supply.feed.source
        if gap := gap_in(source, self._latest):
            remedy = f"The data has {gap}. Drop or fill such values."
        else:
            remedy = (
                f"Lower the learning rate, or {'scale' if isinstance(source, Arrays) else 'look for NaN in'} the data."
            )
        raise FloatingPointError(f"{what}, so training stopped. The weights are back as they were {when}. {remedy}")

    def _warn_of_zero_rate(self, steps_ago: int) -> None:
        with self._turns.take(), self._live.context.active():
            assert self._stint is not None
            self._live.read_rate()
            run_down = has_run_down(self._stint.stepper.model.optimizer, steps_ago=steps_ago)
        if run_down:
            self._host.warn(
                "The learning rate has run down to zero, so training changes nothing. "
                "Set editor.learning_rate to a number, or to a schedule, which starts from its step 0."
            )
