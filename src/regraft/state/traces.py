"""The threads on which an editor's steps are traced and compiled, without its lock."""

import atexit
import gc
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from regraft.backend.interface import StepKind
from regraft.model.cancelling import Cancelled
from regraft.state.locking import StateLock

_SECONDS_BEFORE_AHEAD = 0.1
"""Edits often come several in a row."""

_SECONDS_ASLEEP = 0.01
_SECONDS_IN_A_TURN = 1.0
_RARE_COLLECTIONS = 100_000, 10, 2**31 - 1

_running: set["Trace"] = set()
_counting = threading.Lock()
_usual_thresholds: list[tuple[int, int, int]] = []


class Trace:
    """One piece of work on a thread. It stands still while anyone has or wants the lock, and ends once cancelled.

    Each operation of an edit lets go of Python's interpreter, and would wait 5 ms to have it back from a trace.

    Attributes:
        subject: What is being traced, for whoever takes it up.
        is_ahead: Whether it was begun for a run that had yet to start.
        failed: Whether the work has raised.
    """

    def __init__(self, subject: Any, lock: StateLock, is_ahead: bool) -> None:
        self.subject, self.is_ahead = subject, is_ahead
        self.failed = self._is_cancelled = self.is_at_work = False
        self.ended, self._needed = threading.Event(), threading.Event()
        if not is_ahead:
            self.need()
        self._lock = lock
        self._seconds_waited = self._turn_ends = 0.0

    def start(
        self, work: Callable[[Callable[[], None]], None], after: Sequence["Trace"], tell: Callable[[], None]
    ) -> None:
        """`work` calls what it is given as often as it can. `tell` is called when `is_at_work` changes."""
        self._thread = threading.Thread(target=self._run, args=(work, after, tell), name="regraft trace", daemon=True)
        _running.add(self)
        self._thread.start()

    def need(self) -> None:
        """Training waits for it. Until then, it waits for the traces that began before it."""
        self._needed.set()

    @property
    def _is_needed(self) -> bool:
        return self._needed.is_set()

    def cancel(self) -> None:
        self._is_cancelled = True

    def join(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(
        self, work: Callable[[Callable[[], None]], None], after: Sequence["Trace"], tell: Callable[[], None]
    ) -> None:
        start = time.monotonic() + _SECONDS_BEFORE_AHEAD
        try:
            self._sleep_while(
                lambda: (
                    not self._is_needed and (time.monotonic() < start or not all(each.ended.is_set() for each in after))
                )
            )
            self._give_way()
            self.is_at_work = True
            tell()
            with _rarely_collecting():
                work(self._give_way)
        except (Exception, Cancelled):  # A step that fails is traced again on the model itself, for the user to see.
            self.failed = True
        finally:
            was_at_work, self.is_at_work = self.is_at_work, False
            self.ended.set()
            try:
                if was_at_work:
                    tell()
            finally:
                _running.discard(self)  # Only now, since a listener may run the backend too.

    def _give_way(self) -> None:
        """One that training waits for has a turn of its own now and then, or a loop of `predict` would starve it."""
        if self._is_cancelled:
            raise Cancelled
        if self._lock.is_wanted and (start := time.monotonic()) > self._turn_ends:
            until = start + _SECONDS_IN_A_TURN - self._seconds_waited
            self._sleep_while(lambda: self._lock.is_wanted and not (self._is_needed and time.monotonic() > until))
            self._seconds_waited += time.monotonic() - start if self._is_needed else 0
            if self._seconds_waited > _SECONDS_IN_A_TURN:
                self._seconds_waited, self._turn_ends = 0.0, time.monotonic() + _SECONDS_IN_A_TURN

    def _sleep_while(self, condition: Callable[[], bool]) -> None:
        while not self._is_cancelled and condition():
            if self._needed.wait(_SECONDS_ASLEEP):
                time.sleep(_SECONDS_ASLEEP / 10)
        if self._is_cancelled:
            raise Cancelled


class Traces:
    """An editor's: at most one for each kind of step, and those that are cancelled and yet to end.

    Callers hold the lock, except to ask whether they `are_at_work`.
    """

    def __init__(self, lock: StateLock, listener: Callable[[], None]) -> None:
        """`listener` is a method, which hears when one begins its work or ends. No thread keeps its object alive."""
        self._lock, self._listener = lock, weakref.WeakMethod(listener)
        self._current: dict[StepKind, Trace] = {}
        self._started: list[Trace] = []

    def get(self, kind: StepKind) -> Trace | None:
        return self._current.get(kind)

    @property
    def are_at_work(self) -> bool:
        return any(each.is_at_work for each in list(self._current.values()))

    def start(self, kind: StepKind, subject: Any, work: Callable[[Callable[[], None]], None], *, ahead: bool) -> Trace:
        self.drop(kind)
        trace, earlier = Trace(subject, self._lock, ahead), [each for each in self._started if not each.ended.is_set()]
        self._current[kind], self._started = trace, [*earlier, trace]
        trace.start(work, earlier, self._tell)
        return trace

    def drop(self, kind: StepKind) -> None:
        if trace := self._current.pop(kind, None):
            trace.cancel()
            trace.subject = None

    def end_run(self) -> None:
        """The user's code may read anything, so only a trace of none of it is of use to a later run."""
        for kind, trace in list(self._current.items()):
            if not trace.is_ahead:
                self.drop(kind)

    def clear(self) -> None:
        for kind in list(self._current):
            self.drop(kind)

    def close(self) -> None:
        self.clear()
        for trace in self._started:
            trace.join()

    def _tell(self) -> None:
        if listener := self._listener():
            listener()


@contextmanager
def _rarely_collecting() -> Iterator[None]:
    """A trace makes so many objects that Python would look through all there are, and no thread runs meanwhile."""
    with _counting:
        _usual_thresholds.append(_usual_thresholds[0] if _usual_thresholds else gc.get_threshold())
        gc.set_threshold(*_RARE_COLLECTIONS)
    try:
        yield
    finally:
        with _counting:
            usual = _usual_thresholds.pop()
            if not _usual_thresholds:
                gc.set_threshold(*usual)


@atexit.register
def _end_all() -> None:
    """TensorFlow aborts if the interpreter ends while it compiles."""
    for trace in list(_running):
        trace.cancel()
        trace.join()
