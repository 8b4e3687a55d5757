"""An epoch's executions, each of which is drawn and put on the device while the one before it runs.

The next one is always drawn between the start of a step and its callbacks, and never past the end of an epoch. The
clock decides only whether drawing and step overlap, so it has no say in what a run computes.
"""

import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

from regraft.data.preprocessing import PreprocessedSource, raw_of
from regraft.data.sources import Arrays, Batch, EpochBatches, OneShot
from regraft.model.keras_context import Placement
from regraft.state.locking import SECONDS_BETWEEN_LOOKS, indivisible, interruptible, uninterrupted
from regraft.state.run_control import RunControl
from regraft.training.executions import Execution, StepCall

T = TypeVar("T")
U = TypeVar("U")

_SECONDS_WORTH_A_THREAD = 0.001


@contextmanager
def prefetching(
    epoch: EpochBatches, batches: Generator[Batch, None, None], placement: Placement, control: RunControl
) -> Iterator["Prefetch"]:
    """`batches` are those of one epoch. Afterwards no thread is left, and a generator has back what no step took."""
    raw = raw_of(epoch.source)
    ahead = raw.drawing_ahead() if isinstance(raw, OneShot) else nullcontext(lambda count: None)
    with ahead as use_up, closing(batches), closing(_SecondThread()) as thread:
        yield Prefetch(epoch, batches, use_up, placement, control, thread)


class Prefetch:
    """The user's code stays on the thread that trains. A compiled step takes a second one, or else slicing arrays does.

    Where both the step and the data run the user's code they take turns, since they share the random generators.

    Attributes:
        taken: How many batches have gone to steps.
    """

    def __init__(
        self,
        epoch: EpochBatches,
        batches: Iterator[Batch],
        use_up: Callable[[int], None],
        placement: Placement,
        control: RunControl,
        thread: "_SecondThread",
    ) -> None:
        self.taken = 0
        self._source, self._length, self._batches, self._use_up = epoch.source, epoch.length, batches, use_up
        self._placement, self._control, self._thread = placement, control, thread
        self._drawn: list[Batch] = []
        self._error: Exception | None = None
        self._next: Execution | None = None
        self._count, self._stacks, self._seconds = 1, False, 0.0
        self._has_begun = threading.Event()

    def has_more(self) -> bool:
        """What the data has raised is raised here, once the batches before it have had their turn."""
        if not self._drawn:
            start = time.perf_counter()
            self._draw(1)
            self._seconds = time.perf_counter() - start
        if not self._drawn and self._error is not None:
            self._use_up(1)
            raise self._error
        return bool(self._drawn)

    def next(self, count: int) -> Execution:
        """It stays the next until a step takes it."""
        if self._next is None or count != self._count:
            self._count = count
            self._draw(self._within_epoch(count))
            self._next = Execution(self._drawn[:count], self._source.sample, self._placement)
        return self._next

    def take(self, stacks: bool) -> list[StepCall]:
        """For a step that holds the lock, and is about to run the next execution. From now on another may be drawn."""
        assert self._next is not None
        calls, count = self._next.calls(stacks), len(self._next.batches)
        self._use_up(count)
        self._drawn, self._next, self._stacks = self._drawn[count:], None, stacks
        self.taken += count
        self._has_begun.set()
        return calls

    def during(self, step: Callable[[], T], is_compiled: bool) -> T:
        """Runs `step`, and draws another execution if it takes one. One that `is_compiled` runs no user's code."""
        source, taken = self._source, self.taken
        self._has_begun.clear()
        if not (source.repeatable or isinstance(raw_of(source), OneShot)):  # It could not be given a batch back.
            return step()

        def stepping() -> T:
            try:
                return step()
            finally:
                self._has_begun.set()

        def drawing() -> None:
            while not self._has_begun.wait(SECONDS_BETWEEN_LOOKS):
                pass
            if self.taken != taken:
                self._prefetch()

        if self._seconds > _SECONDS_WORTH_A_THREAD:
            if isinstance(source, Arrays):
                return self._together(stepping, drawing)[0]
            if is_compiled and not (isinstance(source, PreprocessedSource) and source.preprocess.has_variables):
                return self._together(drawing, stepping)[1]
        try:
            result = stepping()
        except Exception:
            drawing()
            raise
        drawing()
        return result

    def _together(self, here: Callable[[], T], there: Callable[[], U]) -> tuple[T, U]:
        with uninterrupted():
            future = self._thread.submit(there)
            try:
                with interruptible():
                    result = here()
            except KeyboardInterrupt:
                self._control.interrupt()  # A step that still waits for its turn gives up.
                raise
            finally:
                with indivisible():
                    self._has_begun.set()
                    future.exception()
            return result, future.result()

    def _prefetch(self) -> None:
        start = time.perf_counter()
        self._draw(self._within_epoch(self._count))
        if self._drawn:
            with suppress(Exception):  # It comes again in its turn.
                self.next(self._count).calls(self._stacks)
        self._seconds = time.perf_counter() - start

    def _within_epoch(self, count: int) -> int:
        """Asking for one more would tell a data set of the epoch's end before the last callbacks."""
        return count if self._length is None else min(count, self._length - self.taken)

    def _draw(self, count: int) -> None:
        try:
            while len(self._drawn) < count and (batch := next(self._batches, None)) is not None:
                self._drawn.append(batch)
        except Exception as error:
            self._error = error


class _SecondThread:
    """It starts when it is first needed. Python's own pools refuse work at exit, before a background run is stopped."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="regraft prefetch", daemon=True)

    def submit(self, job: Callable[[], T]) -> Future[T]:
        if self._thread.ident is None:
            self._thread.start()
        future = Future[T]()
        self._jobs.put((job, future))
        return future

    def close(self) -> None:
        if self._thread.ident is not None:
            with indivisible():
                self._jobs.put(None)
                self._thread.join()

    def _work(self) -> None:
        while item := self._jobs.get():
            try:
                item[1].set_result(item[0]())
            except BaseException as error:
                item[1].set_exception(error)
            del item
