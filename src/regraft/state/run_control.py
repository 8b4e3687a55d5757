"""Where a run of training stands, and pausing, stopping and waiting for it from any thread."""

import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from regraft.errors import EditError
from regraft.state.locking import SECONDS_BETWEEN_LOOKS, StateLock, raise_held


@dataclass(frozen=True)
class Progress:
    """Epochs and batches count from one. `error` and `warnings` are those of the latest run.

    `seconds_left` is an estimate of the time to the end of the run, or None while there is none. `compiling` is set
    during a model's first steps, which may hold the lock for long, since Keras traces the model in them.
    """

    state: Literal["idle", "training", "paused"] = "idle"
    epoch: int = 0
    last_epoch: int = 0
    batch: int = 0
    batches: int | None = None
    logs: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None
    warnings: tuple[str, ...] = ()
    seconds_left: float | None = None
    compiling: bool = False
    stopping: bool = False


@dataclass
class _Pause:
    """A pause that begins after some more batches. Any thread may add one, and the loop takes them away."""

    batches: deque[None]
    is_reached: bool

    @property
    def holds(self) -> bool:
        return self.is_reached and not self.batches


class RunControl:
    """It needs no lock: others only set a flag or put another pause in place, and the loop alone writes the rest.

    Attributes:
        worker: The thread of a run in the background.
        looping_on: The thread that trains, while it does.
        error: What a run in the background raised, until `wait` raises it.
    """

    def __init__(self, lock: StateLock, epochs: range | None = None) -> None:
        """With no `epochs`, it stands for the time before the first run."""
        self.stopping = self.interrupted = False
        self.worker: threading.Thread | None = None
        self.looping_on: threading.Thread | None = None
        self.error: BaseException | None = None
        self._lock, self._ended, self._released = lock, threading.Event(), threading.Event()
        self._pause: _Pause | None = None
        self._reported = Progress() if epochs is None else Progress(epoch=epochs.start + 1, last_epoch=epochs.stop)
        if epochs is None:
            self._ended.set()

    @property
    def is_running(self) -> bool:
        return not self._ended.is_set()

    @property
    def is_paused(self) -> bool:
        return (pause := self._pause) is not None and pause.holds

    @property
    def progress(self) -> Progress:
        if not self.is_running:
            return self._reported
        return replace(self._reported, state="paused" if self.is_paused else "training", stopping=self.stopping)

    def pause(self, *, after_batches: int = 0) -> None:
        self._pause = _Pause(deque([None] * after_batches), is_reached=not after_batches)

    def resume(self) -> None:
        self._pause = None
        self._released.set()

    def allow_one_batch(self) -> bool:
        """False if the run is not paused, nor about to be."""
        if (pause := self._pause) is not None:
            pause.batches.append(None)
            self._released.set()
        return pause is not None

    def stop(self, *, waits: bool = True) -> None:
        self.stopping = True
        if waits and not self._would_block_itself():
            self._join()

    def interrupt(self) -> None:
        self.interrupted = self.stopping = True

    def wait(self) -> None:
        if self.is_running:
            if self._would_block_itself():
                raise EditError("Cannot wait for training from inside it, or from inside editor.batch().")
            while (pause := self._pause) is not None and not pause.holds and not self._ended.wait(0.01):
                pass
            if self.is_paused and self.is_running and not self.stopping:
                raise EditError("Cannot wait: training is paused. Call editor.resume() or editor.stop().")
        try:
            if not self._would_block_itself():
                self._join()
        except KeyboardInterrupt:
            self.interrupt()
            self._join()
            raise
        error, self.error = self.error, None
        if error is not None:
            raise error

    # For the loop

    def report(self, **progress: Any) -> None:
        self._reported = replace(self._reported, **progress)

    def count_batch(self) -> None:
        if (pause := self._pause) is not None and pause.batches:
            pause.is_reached = False  # After an epoch's last batch, the epoch still ends.
            pause.batches.pop()

    def reach_pause(self) -> bool:
        """Between two batches. Returns whether a pause begins here."""
        if (pause := self._pause) is None or pause.is_reached or pause.batches:
            return False
        pause.is_reached = True
        return True

    def sleep_in_pause(self) -> None:
        self._released.wait(SECONDS_BETWEEN_LOOKS)
        self._released.clear()

    def end(self, error: str | None) -> None:
        self.looping_on = None
        self.report(error=error, seconds_left=None, compiling=False)
        self._ended.set()

    def _would_block_itself(self) -> bool:
        return self._lock.is_mine or threading.current_thread() in (self.looping_on, self.worker)

    def _join(self) -> None:
        while not self._ended.wait(SECONDS_BETWEEN_LOOKS):
            raise_held()
        if self.worker is not None:
            self.worker.join()
