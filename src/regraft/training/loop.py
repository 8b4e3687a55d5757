"""The training loop: one call of `fit`, which follows the model through whatever edits come while it runs.

The lock is held for each execution and never while a callback runs, so a slow callback does not hold up an edit.
"""

import math
import threading
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from regraft.backend import backend
from regraft.backend.interface import StepKind
from regraft.data.data_checks import non_finite_in
from regraft.data.preprocessing import raw_batch
from regraft.data.sources import Arrays, Batch, EpochBatches, rows_in
from regraft.errors import EditError, cause_of
from regraft.model import out_of_memory
from regraft.model.distillation import TeacherUnused
from regraft.model.optimizers import averages_weights
from regraft.model.step_functions import StepInput, is_traced
from regraft.model.steps import Logs, Stepper, fetched
from regraft.state.checkpoints import Snapshot
from regraft.state.editor_state import EditorState
from regraft.state.fit_options import FitOptions
from regraft.state.history import LossesPerBatch
from regraft.state.journal import FitRecord, Moment, Unwritten
from regraft.state.learning_rate import has_run_down
from regraft.state.locking import SECONDS_BETWEEN_LOOKS, indivisible, interruptible
from regraft.state.plan import PROGRESS
from regraft.state.rollback_values import RollbackValues
from regraft.state.run_control import RunControl
from regraft.state.traces import Trace
from regraft.training.callbacks import Backups, CallbackRuns
from regraft.training.executions import StepCall
from regraft.training.prefetch import Prefetch, prefetching
from regraft.training.rollback import Rollback
from regraft.training.second_moments import size_second_moments
from regraft.training.step_retry import StepRetry
from regraft.training.teacher import Teacher
from regraft.training.time_left import TimeLeft
from regraft.training.tracing import unfinished_trace
from regraft.training.training_data import VALIDATION_DATA, RunData, finite_batches

T = TypeVar("T")
INTERRUPTED = "Training was interrupted. The weights are those of the last finished batch."


class _Stopped(Exception):
    pass


class _ModelInTraining:
    """The part of a run that is on one model, between two edits. Callers hold the lock."""

    def __init__(self, state: EditorState) -> None:
        self._state = state
        self.stepper = state.stepper()
        self.version = state.model_version
        self.rollback = Rollback(state, self.stepper.model)
        self.retry = StepRetry(state, self.stepper.model, self.rollback)
        self.steps_per_execution = state.compile_settings.steps_per_execution
        self.shapes_run: dict[StepKind, set[Hashable]] = defaultdict(set)

    def train(self, given: StepInput, stacked: bool) -> Logs:
        """`rollback` must have been given its first copy."""
        step = partial(self.stepper.train, given.batch, given.full_rows, given.targets, stacked=stacked)
        with self.rollback.during_step():
            try:
                if not self.rollback.has_snapshot:
                    size_second_moments(self._state, self.stepper, step)
                return step()
            except TeacherUnused:
                self.rollback.restore()
                raise


class TrainingLoop:
    """It is made under the lock, and runs without it. `arguments` are the options as the journal keeps them."""

    def __init__(
        self,
        state: EditorState,
        epochs: int,
        options: FitOptions,
        arguments: Mapping[str, Any],
        teacher: Snapshot | None,
    ) -> None:
        self._state, self._history, self._journal = state, state.history, state.journal
        self._options = options
        self._backups = Backups(options.own_callbacks, state)
        self._callbacks = CallbackRuns(options.own_callbacks, options.verbose, state.callback_notes, self._backups)
        self._data = RunData(state, options)
        self._current: _ModelInTraining | None = None
        self._within_epoch: int | None = None
        self._time_left = TimeLeft()
        self._last_length: int | None = None
        self._batch_losses = LossesPerBatch()
        self._latest: deque[Sequence[Batch]] = deque(maxlen=2)  # NaN may show only in the next execution's loss.
        self._scripted = options.scripted
        self._was_stopped = False
        state.stepper()  # A model that cannot train is refused before there is a run.
        state.optimizer()  # Now, so that an edit meets the same state whether or not it comes before the first step.
        self._teacher = None if teacher is None else Teacher(state, teacher)
        self._match_teacher()
        self.epochs = self._backups.epochs_to_run(epochs)
        self.record = FitRecord(self.epochs, arguments, Moment(self.epochs.start, 0))
        self.control = RunControl(state.lock, self.epochs)

    def run(self) -> None:
        control, reason = self.control, None
        control.looping_on = self._journal.looping_on = threading.current_thread()
        try:
            self._report()
            with interruptible():
                self._loop()
            reason = INTERRUPTED if control.interrupted else None
        except BaseException as error:
            reason, control.error = reason_for(error), error if control.worker else None
            with indivisible(), self._state.locked():
                self._end_record(type(error))
            raise
        finally:
            with indivisible(), self._state.locked():
                if self._teacher is not None:
                    self._teacher.close()
                self._state.traces.end_run()
                self._journal.looping_on = None
                self._history.end_pass()
                self._state.rollback_values = RollbackValues()
                control.end(reason)
            self._state.publish(PROGRESS)

    def _match_teacher(self) -> None:
        if self._teacher is not None:
            self._teacher.follow(self._data.batches.source)

    def _report(self, **progress: Any) -> None:
        self.control.report(**progress)
        self._state.publish(PROGRESS)

    def _warn(self, message: str) -> None:
        if message not in (known := self.control.progress.warnings):
            self._report(warnings=(*known, message))
            if self.control.worker is None or not self._state.has_page:
                warnings.warn(message, stacklevel=2)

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
        with self._state.locked(), self._state.context.active():
            architecture = self._state.architecture
            if (current := self._current) is not None:
                self._check_weights(current)
                if current.version == self._state.model_version and (
                    current.rollback.has_snapshot or not self._was_stopped
                ):
                    current.stepper.finish()
            self._end_record(None)
        self._callbacks.end(logs, architecture)
        self._backups.finish()

    def _end_record(self, error: type[BaseException] | None) -> None:
        step = self._journal.step
        with suppress(Exception):  # A step that was cut short may have taken the count's buffer with it.
            step = self._state.training.step_count
            self._state.read_rate()
        self._journal.end(step, stopped=self._was_stopped, error=error)

    def _call_script(self, hook: str, index: int) -> None:
        """A script's callback comes after the user's, at the very moments that the journal tells apart."""
        for callback in self._scripted:
            with self._journal.listening():
                getattr(callback, hook)(index)

    def _epoch(self, epoch: int) -> Logs | None:
        self._hold_after_single_step()
        self._wait_while_paused()
        with self._state.locked(after_others=True):
            if epoch > self.epochs.start:
                self._data.choose()
                self._state.optimizer()
            self._history.begin_epoch(self._data.batches.length)
            length, validates = self._data.batches.length, self._data.validates(epoch)
            self._journal.update_fit(moment=Moment(epoch, 0), length=length, validates=validates)
        current = self._follow_edits()
        with self._state.locked():
            self._reset_metrics(current.stepper)
        self._callbacks.current.on_epoch_begin(epoch)
        self._call_script("on_epoch_begin", epoch)
        self._within_epoch = epoch
        self._warn_of_zero_rate(steps_ago=0)
        self._report(epoch=epoch + 1, batch=0, batches=self._data.batches.length)
        logs, batches = None, self._data.epoch(self._history.batches_done)
        with prefetching(self._data.batches, batches, self._state.context.placement, self.control) as data:
            while data.has_more():
                logs = self._train(epoch, data)
                if self._callbacks.stop_requested:
                    break
        if logs is None:
            self._warn(f"The data has run out, so training ended before epoch {epoch + 1}.")
            return None
        self._last_length = data.taken
        logs = self._end_epoch(Moment(epoch, data.taken, ended=True), logs)
        self._within_epoch = None
        self._warn_of_zero_rate(steps_ago=1)
        self._callbacks.add_log_columns(logs)
        self._callbacks.current.on_epoch_end(epoch, logs)
        with self._state.locked():
            self._history.amend(self._callbacks.latest_logs())
        self._callbacks.note_scores()
        self._call_script("on_epoch_end", epoch)
        if self._options.callbacks:
            with self._state.locked():
                self._state.read_rate()
        self._report(logs=logs)
        return logs

    def _end_epoch(self, moment: Moment, logs: Logs) -> Logs:
        """The scores are those of the model as it is when the epoch ends."""
        with self._state.locked():
            assert self._current is not None
            self._check_weights(self._current)
            with self._state.context.active():
                logs = self._current.stepper.totals(logs)
        while True:
            version: int | None = None
            scores: Logs = {}
            if self._data.validates(moment.epoch):
                version, scores = self._validate()
            with self._state.locked():
                if version in (None, self._state.model_version):
                    logs = logs | {f"val_{name}": value for name, value in scores.items()}
                    # Recorded before the callbacks, one of which may edit, and again with what they add to the logs.
                    self._history.add(logs)
                    self._journal.update_fit(moment=moment)
                    return logs

    def _train(self, epoch: int, data: Prefetch) -> Logs:
        """One execution, with its callbacks."""
        first = data.taken
        self._hold_after_single_step()
        self._follow_edits()
        self._callbacks.current.on_train_batch_begin(first)
        logs = None
        while logs is None:
            current = self._follow_edits()
            steps = partial(self._train_steps, current, Moment(epoch, first))
            logs = self._execute(current, "train", data, steps, self._train_input)
        count, length = current.steps_per_execution, self._data.batches.length or self._last_length
        self._time_left.batch_ended(first_of_epoch=not first)
        seconds_left = self._time_left.seconds_left(
            math.ceil(data.taken / count), length and math.ceil(length / count), self.epochs.stop - epoch - 1
        )
        self._report(batch=data.taken, logs=logs, seconds_left=seconds_left)
        self._callbacks.current.on_train_batch_end(first + count - 1, logs)  # As in Keras, even after fewer.
        self._call_script("on_train_batch_end", data.taken - 1)
        return logs

    def _train_steps(self, current: _ModelInTraining, start: Moment, calls: Sequence[StepCall]) -> Logs:
        state, rollback, source = self._state, current.rollback, self._data.batches.source
        self._latest.append(batches := [batch for call in calls for batch in call.batches])
        for batch in () if isinstance(source, Arrays) else batches:
            state.compile_settings.check_inferred_loss(batch, state.sample)
        if not rollback.has_snapshot:
            state.memory_retry.attempt(self._take_automatic_checkpoints)
        if not rollback.has_snapshot or rollback.is_due(math.ceil(start.batch / current.steps_per_execution)):
            self._check_weights(current)
            current.retry.keep_copy(start.epoch, start.batch)
        rows = self._batch_losses.rows + sum(map(rows_in, batches))
        try:
            run = partial(self._train_calls, current, rows)
            logs, counts = current.retry.train(run, calls, self._history.batches_done, self._warn)
        except BaseException:
            if len(batches) > 1:
                with self._journal.listening():
                    self._journal.add(Unwritten("An execution failed here, and may have trained some of its batches."))
            raise
        losses = current.stepper.losses_in(logs)
        for name, loss in losses.items():
            if not math.isfinite(loss):
                what = "NaN" if math.isnan(loss) else "infinite"
                self._roll_back(current, f"The {name} became {what} in epoch {start.epoch + 1}")
        rollback.step_was_finite()
        self._batch_losses.rows = rows
        self._history.add_batch(self._batch_losses.of(losses, counts), len(batches))
        self.control.count_batch()
        self._journal.has_new_moments = False
        self._journal.update_fit(moment=Moment(start.epoch, start.batch + len(batches)))
        return logs

    def _train_input(self, call: StepCall) -> StepInput:
        packed, batch = self._state.compile_settings.for_step(call.data, self._data.batches.source), call.batches[0]
        targets = self._teacher.targets(batch, raw_batch(batch)) if self._teacher else None
        return StepInput("train", packed, self._data.batches.full_rows, targets)

    def _train_calls(
        self, current: _ModelInTraining, rows: int, calls: Sequence[StepCall], number: int
    ) -> tuple[Logs, dict[str, float]]:
        """A device that works ahead may fail only when the logs are read."""
        for call in calls:
            with self._state.context.training(number):
                logs = current.train(self._train_input(call), call.is_stacked)
            number += len(call.batches)
        return current.stepper.read(logs, rows)

    def _test_input(self, batches: EpochBatches, call: StepCall) -> StepInput:
        return StepInput("test", self._state.compile_settings.for_step(call.data, batches.source), batches.full_rows)

    def _test_steps(self, current: _ModelInTraining, batches: EpochBatches, calls: Sequence[StepCall]) -> Logs:
        def run() -> Logs:
            for call in calls:
                given = self._test_input(batches, call)
                logs = current.stepper.test(given.batch, given.full_rows, stacked=call.is_stacked)
            return fetched(logs)

        return current.retry.test(run)

    def _execute(
        self,
        current: _ModelInTraining,
        kind: StepKind,
        data: Prefetch,
        steps: Callable[[Sequence[StepCall]], Logs],
        input_of: Callable[[StepCall], StepInput],
    ) -> Logs | None:
        """Runs the next execution while the one after it is drawn, or returns None if an edit has come first."""
        stepper, shapes_run, execution = (
            current.stepper,
            current.shapes_run[kind],
            data.next(current.steps_per_execution),
        )
        if getattr(stepper.model, f"{kind}_function") is None:
            shapes_run.clear()
        for call in execution.with_other_shapes(shapes_run) if is_traced(stepper.model, kind) else ():
            if not self._trace(current, partial(input_of, call)):
                return None
        if is_first := getattr(stepper.model, f"{kind}_function") is None:  # No copy has been traced for it.
            out_of_memory.collect_if_due(before_trace=True)
        # A trace runs the user's code, as a teacher's preprocessor does.
        is_compiled = execution.shapes <= shapes_run and (kind == "test" or self._teacher is None)
        is_compiled = is_compiled and backend.compiles_steps(stepper.model) and self._state.context.strategy is None

        def step() -> Logs:
            logs = steps(data.take(stacks=is_compiled and len(execution.batches) > 1 and stepper.can_loop(kind)))
            shapes_run.update(execution.shapes)
            return logs

        return data.during(partial(self._locked_step, current, step, is_first), is_compiled)

    def _take_automatic_checkpoints(self) -> None:
        self._state.checkpoints.before_training(self._state.revision, self._state.snapshot)

    def _reset_metrics(self, stepper: Stepper) -> None:
        with self._state.context.active():
            stepper.model.reset_metrics()
        self._batch_losses = LossesPerBatch()

    def _validate(self) -> tuple[int | None, Logs]:
        """Validates one model from start to end: after an edit it begins again. Returns its version too."""
        while True:
            current = self._follow_edits()
            callbacks = self._callbacks.current
            current.stepper.model.stop_evaluating = False
            callbacks.on_test_begin()
            with self._state.locked(), self._state.context.active():
                current.stepper.model.reset_metrics()
            logs: Logs | None = {}
            batches = self._data.validation_batches()
            checked = finite_batches(batches, self._state, VALIDATION_DATA)
            with prefetching(batches, checked, self._state.context.placement, self.control) as data:
                while data.has_more():
                    callbacks.on_test_batch_begin(first := data.taken)
                    steps, input_of = partial(self._test_steps, current, batches), partial(self._test_input, batches)
                    if (logs := self._execute(current, "test", data, steps, input_of)) is None:
                        break
                    callbacks.on_test_batch_end(first + current.steps_per_execution - 1, logs)
                    if current.stepper.model.stop_evaluating:
                        break
            with self._state.locked(), self._state.context.active():
                logs = logs and current.stepper.totals(logs)
            callbacks.on_test_end(logs)
            if logs is not None:
                if not logs:
                    self._warn(
                        "The validation data has run out, so there is no score. A generator can be read only once."
                    )
                # A callback that edits in on_test_end would otherwise never let it end.
                return None if self._options.own_callbacks else current.version, logs

    def _trace(self, current: _ModelInTraining, input_of: Callable[[], StepInput]) -> bool:
        """Waits without the lock until the step is ready for such an input. False if an edit has come first."""
        if (given := self._locked_step(current, input_of, False)) is None:
            return False

        def ask() -> Trace | bool:
            return unfinished_trace(self._state, current.stepper, given) or True

        while isinstance(trace := self._locked_step(current, ask, False), Trace):
            with self._compiling():
                while not trace.ended.wait(SECONDS_BETWEEN_LOOKS) and current.version == self._state.model_version:
                    if self.control.stopping or self.control.is_paused:
                        break
        return trace is not None

    def _locked_step(self, current: _ModelInTraining, step: Callable[[], T], prepares: bool) -> T | None:
        """Takes a step once training is not paused, or returns None if an edit has come first."""
        while True:
            self._wait_while_paused()
            with self._compiling() if prepares else nullcontext(), self._state.locked(after_others=True):
                if current.version != self._state.model_version:
                    return None
                if not self.control.is_paused and not self.control.stopping:
                    with self._state.context.active():
                        return step()

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        self._report(compiling=True)
        yield
        self._report(compiling=False)

    def _hold_after_single_step(self) -> None:
        if self.control.reach_pause():
            self._report()
            self._wait_while_paused()

    def _wait_while_paused(self) -> None:
        while not self.control.stopping and self.control.is_paused:
            self._time_left.skip()
            self.control.sleep_in_pause()
        if self.control.stopping:
            raise _Stopped

    def _follow_edits(self) -> _ModelInTraining:
        self._wait_while_paused()
        state = self._state
        if self._current is not None and self._current.version == state.model_version:
            return self._current
        with self._state.locked(after_others=True):
            if self._current is not None:
                self._check_weights(self._current)
            self._data.check()
            self._match_teacher()
            state.optimizer()
            current, architecture = _ModelInTraining(state), state.architecture
            stepper = current.stepper
            self._reset_metrics(stepper)
            self._time_left.restart()
            if averages_weights(stepper.model.optimizer):
                self._journal.update_fit(averages=True)
            self._current = current
        self._callbacks.follow(
            stepper.model, architecture, self.epochs.stop, self._data.batches.length, self._within_epoch
        )
        return current

    def _check_weights(self, current: _ModelInTraining) -> None:
        """A step's loss comes before its update, so the last update has not been judged."""
        if current.rollback.has_snapshot and not current.rollback.weights_are_sound():
            self._roll_back(current, "The weights blew up")

    def _roll_back(self, current: _ModelInTraining, what: str) -> None:
        when = current.rollback.restore()
        self._end_record(FloatingPointError)
        source = self._data.batches.source
        if gap := non_finite_in(source, chain.from_iterable(self._latest)):
            remedy = f"The data has {gap}. Drop or fill such values."
        else:
            remedy = (
                f"Lower the learning rate, or {'scale' if isinstance(source, Arrays) else 'look for NaN in'} the data."
            )
        raise FloatingPointError(f"{what}, so training stopped. The weights are back as they were {when}. {remedy}")

    def _warn_of_zero_rate(self, steps_ago: int) -> None:
        with self._state.locked(), self._state.context.active():
            self._state.read_rate()
            run_down = all(has_run_down(each.optimizer, steps_ago=steps_ago) for each in self._state.optimizers.at_work)
        if run_down:
            self._warn(
                "The learning rate has run down to zero, so training changes nothing. "
                "Set editor.learning_rate to a number, or to a schedule, which starts from its step 0."
            )


def reason_for(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    if isinstance(error, FloatingPointError):
        return str(error)
    if isinstance(error, EditError):
        return f"Training stopped: {error}"
    return f"Training stopped with {type(error).__name__}: {cause_of(error)}"
