"""Trying an execution again when the device's memory has run out in it.

A step that fails may have updated some of the weights, slots, statistics and metrics, and nothing tells which. A copy
before each step would cost too much. So training goes back to the copy that is kept against NaN, and repeats the
batches since.
"""

import math
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import keras
import numpy as np

from regraft.backend import backend
from regraft.data.sources import Batch
from regraft.model.out_of_memory import out_of_memory_in
from regraft.model.variables import checksums, is_weight, running_states, write
from regraft.state.editor_state import EditorState
from regraft.state.journal import Unwritten
from regraft.training.executions import StepCall
from regraft.training.rollback import Rollback

T = TypeVar("T")
Run = Callable[[Sequence[StepCall], int], T]
"""Trains an execution's calls, given how many batches came before them. It changes nothing but variables."""

_MOST_VALUES_KEPT = 2**23
_LEAST_VALUES_IN_A_BATCH = 2**12  # Its Python objects take memory too, and each collection walks through them.


class StepRetry:
    """For one model in a run. Callers hold the lock, within the editor's context."""

    def __init__(self, state: EditorState, model: Any, rollback: Rollback) -> None:
        self._state, self._model, self._rollback = state, model, rollback
        self._since_copy: list[tuple[list[Sequence[Batch]], int]] = []
        self._values_kept = self._batches_not_kept = 0
        self._changed_by_tests: list[Any] | None = None

    def keep_copy(self, epoch: int, batch: int) -> None:
        self._state.memory_retry.attempt(partial(self._rollback.keep, epoch, batch))
        self._since_copy, self._values_kept, self._batches_not_kept = [], 0, 0

    def train(self, run: Run[T], calls: Sequence[StepCall], number: int, warn: Callable[[str], None]) -> T:
        """If it runs out again, the backend's error is raised, with the model as it was before this execution."""
        if (result := self._or_free_memory(partial(run, calls, number))) is None:
            result = self._train_again(run, calls, number, warn)
        groups = [call.batches for call in calls]
        if self._values_kept < _MOST_VALUES_KEPT:
            self._since_copy.append((groups, number))
            self._values_kept += sum(len(group) * _values_in(group[0]) for group in groups)
        else:
            self._batches_not_kept += sum(map(len, groups))
        return result

    def test(self, run: Callable[[], T]) -> T:
        """A test step changes so little that it is all copied before each execution."""
        if not self._state.memory_retry.may_retry:
            return run()
        variables = self._changed_by_tests or self._metrics_and_states()
        values = self._state.memory_retry.attempt(lambda: list(map(backend.read, variables)))
        if (result := self._or_free_memory(run)) is None:
            self._model.reset_metrics()
            write(variables, values)
            result = run()
        self._changed_by_tests = self._changed_by_tests or self._metrics_and_states()  # A first step builds metrics.
        return result

    def _metrics_and_states(self) -> list[Any]:
        model = self._model
        random_states = [each for each in model.non_trainable_variables if not is_weight(each)]
        return [*model.metrics_variables, *random_states, *running_states(model)]

    def _or_free_memory(self, run: Callable[[], T]) -> T | None:
        try:
            return run()
        except Exception as error:
            if not self._state.memory_retry.may_retry or out_of_memory_in(error) is None:
                raise
        self._state.memory_retry.free_memory()
        return None

    def _train_again(self, run: Run[T], calls: Sequence[StepCall], number: int, warn: Callable[[str], None]) -> T:
        """The user's code may have written into a variable between two batches, which repeating them does not do.

        It has not, if the failure left each variable as it now is either before this execution or after it.
        """
        is_same = not self._since_copy
        sums = partial(_checksums, [] if is_same else list(self._rollback.latest.variables))
        try:
            failed = sums()
            self._repeat_batches(run)
            before = sums()
            result = run(calls, number)
            is_same = bool(np.all((failed == before) | (failed == sums())))
        except Exception as error:
            if out_of_memory_in(error) is not None:
                traceback.clear_frames(error.__traceback__)  # They hold what the step had allocated.
                self._take_back(run)
            raise
        finally:
            if self._batches_not_kept or not is_same:
                self._tell_of_difference(warn)
        return result

    def _repeat_batches(self, run: Run[Any]) -> None:
        self._rollback.restore_latest()
        for groups, number in self._since_copy:
            run(list(map(StepCall.of, groups)), number)
            self._rollback.step_was_finite()

    def _take_back(self, run: Run[Any]) -> None:
        """If even the earlier batches fail, the model stays as it is in the copy."""
        try:
            self._repeat_batches(run)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            self._rollback.restore_latest()
            self._batches_not_kept += sum(len(group) for groups, _ in self._since_copy for group in groups)

    def _tell_of_difference(self, warn: Callable[[str], None]) -> None:
        what = f"{self._state.context.device} ran out of memory, so training went back to the weights"
        what += f" {self._rollback.latest.when}"
        if lost := self._batches_not_kept:
            what += f". Of the batches since, the last {lost} could not be repeated, and were left out."
        else:
            what += " and repeated the batches since, without any change that was made between them."
        with self._state.journal.listening():
            self._state.journal.add(Unwritten(what))
        warn(what)


def _checksums(variables: Sequence[Any]) -> Any:
    """One number for each."""
    return np.frombuffer(checksums(variables), np.uint64)


def _values_in(batch: Batch) -> int:
    shapes = (getattr(part, "shape", ()) for part in keras.tree.flatten(tuple(batch)))
    return max(_LEAST_VALUES_IN_A_BATCH, sum(math.prod(size or 1 for size in shape) for shape in shapes))
