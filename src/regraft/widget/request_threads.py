"""Where the page's requests wait for the editor's lock, so that the thread which receives them never does.

Changes are made in the order in which they came. Questions that run the model have a thread of their own, and give
the lock up to whoever else wants it. Exports have a third, and hold the lock only while they copy the model.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from regraft.errors import EditError
from regraft.model.cancelling import Cancelled, cancelled_when
from regraft.state.editor_state import EditorState
from regraft.state.locking import SECONDS_BETWEEN_LOOKS, hear_idle_interrupts

T = TypeVar("T")


class _Queue:
    """Jobs that run one after another, on a thread that starts with the first."""

    def __init__(self, name: str) -> None:
        self._pool = ThreadPoolExecutor(1, name)
        self._unfinished: set[Future[None]] = set()
        self.is_cancelled = False
        self.thread: threading.Thread | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._unfinished)

    def add(self, job: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # It is closed, or the interpreter is ending.
            self._unfinished.add(future := self._pool.submit(self._run, job))
            future.add_done_callback(self._unfinished.discard)

    def close(self, waits: bool) -> None:
        self.is_cancelled = True
        self._pool.shutdown(waits, cancel_futures=True)

    def _run(self, job: Callable[[], None]) -> None:
        self.thread, self.is_cancelled = threading.current_thread(), False
        try:
            with suppress(Cancelled), cancelled_when(lambda: self.is_cancelled):
                job()
        except Exception:
            logging.getLogger("regraft").exception("A request from the page failed")


class RequestThreads:
    """An interrupt cancels the change, the question and the export that are under way."""

    def __init__(self, state: EditorState) -> None:
        self._state = state
        self.changes, self.questions = _Queue("regraft changes"), _Queue("regraft questions")
        self.exports = _Queue("regraft exports")
        hear_idle_interrupts(self)

    @property
    def is_on_one(self) -> bool:
        return threading.current_thread() in (self.changes.thread, self.questions.thread, self.exports.thread)

    def change(self, job: Callable[[], None]) -> None:
        """With no step to wait for, it is made on this thread, from which every host passes the answer on."""
        if self._state.run.is_running or self.changes.is_busy:
            self.changes.add(job)
        else:
            job()

    def giving_way(self, work: Callable[[], T], *, outlasts_edits: bool = True) -> T:
        """For a question. It comes after the changes that wait, and starts again after any that cuts it short."""
        version = None
        while True:
            while self.is_in_the_way() and not self.questions.is_cancelled:
                time.sleep(SECONDS_BETWEEN_LOOKS / 10)
            if self.questions.is_cancelled:
                raise Cancelled
            if version not in (None, self._state.version) and not outlasts_edits:
                raise EditError("The model was edited before this was worked out.")
            version = self._state.version
            with suppress(Cancelled), cancelled_when(self.is_in_the_way):
                return work()

    def is_in_the_way(self) -> bool:
        """Whether this thread would hold up another by taking the lock. Training is left to wait."""
        state = self._state
        return self.changes.is_busy or state.lock.is_wanted_by_others(apart_from=state.run.looping_on)

    def wait(self, is_task_running: Callable[[], bool]) -> None:
        """Until all is answered, but for a question or an export that waits for a task, which may take minutes."""
        while self.changes.is_busy or ((self.questions.is_busy or self.exports.is_busy) and not is_task_running()):
            time.sleep(SECONDS_BETWEEN_LOOKS / 10)

    def interrupt(self) -> None:
        self.changes.is_cancelled = self.questions.is_cancelled = self.exports.is_cancelled = True

    def close(self) -> None:
        for queue in (self.questions, self.changes, self.exports):
            queue.close(waits=not (self.is_on_one or self._state.lock.is_mine))
