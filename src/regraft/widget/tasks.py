"""Shrinking and profiling for the page. A task has a thread of its own, so that the page can follow and cancel it."""

import atexit
import logging
import threading
from collections.abc import Callable
from typing import NamedTuple

from regraft.editing.shrinking import scale, shrink
from regraft.errors import EditError, cause_of
from regraft.insight.profile import profile_of
from regraft.model.cancelling import Cancelled, cancelled_when
from regraft.repair.progress import reporting_to
from regraft.report import Report
from regraft.state.editor_state import EditorState
from regraft.state.locking import hear_idle_interrupts
from regraft.widget.messages import ProfileView, ShrinkRequest, TaskRequest, TaskView
from regraft.widget.state_views import profile_view, report_of
from regraft.widget.watching import Watching


class _Measured(NamedTuple):
    """With the editor's `version` and the `stamp` of its weights and data at that time."""

    view: ProfileView
    version: int
    stamp: tuple[int, ...]


class Tasks:
    """One runs at a time, and holds the editor's lock. `listener` hears of each change, and whether it is the last."""

    def __init__(self, state: EditorState, watching: Watching, listener: Callable[[bool], None]) -> None:
        self._state, self._watching, self._listener = state, watching, listener
        self._latest: TaskView | None = None
        self._ended_at = 0
        self._profile: _Measured | None = None
        self._cancelled = threading.Event()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None

    @property
    def is_running(self) -> bool:
        return (task := self._latest) is not None and task["state"] != "ended"

    def view(self) -> TaskView | None:
        """An error or a preview stays until the next edit."""
        if (task := self._latest) is None:
            return None
        if task["state"] == "ended":
            return task if (task["error"] or task["preview"]) and self._ended_at == self._state.version else None
        return {**task, "state": "cancelling"} if self._cancelled.is_set() else task

    def profile(self) -> ProfileView | None:
        """The latest, if it is of the present model."""
        if (latest := self._profile) is None or latest.version != self._state.version:
            return None
        return {**latest.view, "outdated": latest.stamp != self._watching.stamp}

    def start(self, request: TaskRequest) -> None:
        with self._starting:
            self.make_way()
            self._cancelled.clear()
            self._latest = TaskView(request=request, state="running", done=0.0, what="", error=None, preview=None)
            self._watching.is_suspended = True
            self._thread = threading.Thread(target=self._run, args=(self._latest,), name="regraft task", daemon=True)
            hear_idle_interrupts(self)
            self._thread.start()

    def make_way(self) -> None:
        """For a request that takes the editor's lock. If it waited for that, Cancel would queue behind it."""
        if (task := self._latest) is not None and task["state"] != "ended":
            if task["request"]["type"] == "shrink" and not self._cancelled.is_set():
                raise EditError("Cannot do that while the model is being resized. Wait, or press Cancel.")
            self.stop()

    def cancel(self) -> None:
        """Of one that has ended, it takes the error or preview away."""
        if self.is_running:
            self.interrupt()
        else:
            self._latest = None

    def interrupt(self) -> None:
        self._cancelled.set()

    def stop(self) -> None:
        """Cancels, and waits until the task has ended, unless that waits for this thread."""
        self.interrupt()
        thread = self._thread
        if thread and thread.is_alive() and thread is not threading.current_thread() and not self._state.lock.is_mine:
            thread.join()

    def _run(self, task: TaskView) -> None:
        def advance(done: float, what: str) -> None:
            self._latest = {**task, "done": round(float(done), 3), "what": what}
            self._listener(False)

        ended: TaskView = {**task, "state": "ended"}
        atexit.register(self.stop)  # TensorFlow aborts if the interpreter ends in the middle of an operation.
        try:
            with cancelled_when(self._cancelled.is_set):
                if (request := task["request"])["type"] == "profile":
                    self._measure(advance)
                else:
                    report = self._shrink(request, advance)
                    ended["preview"] = report_of(report) if request["preview"] else None
        except Cancelled:
            pass
        except EditError as refusal:
            ended["error"] = str(refusal)
        except Exception as failure:
            logging.getLogger("regraft").exception("A task for the page failed")
            ended["error"] = f"{type(failure).__name__}: {cause_of(failure)}"
        finally:
            self._watching.is_suspended = False
            self._ended_at, self._latest = self._state.version, ended
            self._listener(True)
            atexit.unregister(self.stop)

    def _shrink(self, request: ShrinkRequest, advance: Callable[[float, str], None]) -> Report:
        fraction, only, preview = request["fraction"], request["only"], request["preview"]
        if request["of"] == "widths":
            return scale(self._state, fraction, only=only, preview=preview, progress=advance)
        params, flops = (fraction if request["of"] == each else None for each in ("params", "flops"))
        step = request["multiple_of"]
        return shrink(
            self._state, params=params, flops=flops, only=only, multiple_of=step, preview=preview, progress=advance
        )

    def _measure(self, advance: Callable[[float, str], None]) -> None:
        with self._state.locked(), reporting_to(lambda what, share: advance(share or 0.0, what)):
            self._profile = _Measured(profile_view(profile_of(self._state)), self._state.version, self._watching.stamp)
