"""The `AnyWidget`. It turns the page's requests into calls on the editor, and the editor's state into traits."""

import threading
import time
from dataclasses import replace
from importlib.resources import files
from typing import Any, Protocol

import anywidget
import traitlets

from regraft.errors import EditError, cause_of, refusing
from regraft.report import Report
from regraft.versions.surgery import Surgery
from regraft.widget import messages, snapshots
from regraft.widget.palette import PALETTE, make_layer

_SECONDS_BETWEEN_UPDATES = 0.1
_STATIC = files("regraft.widget") / "static"


class Controller(Protocol):
    @property
    def selected(self) -> tuple[str, ...]: ...

    @property
    def last_report(self) -> Report | None: ...

    def set_trait(self, name: str, value: Any) -> None: ...

    def insert(self, layer: Any, *, after: str | None = None, before: str | None = None) -> Report: ...

    def remove(self, *names: str) -> Report: ...

    def update(self, name: str, /, **settings: Any) -> Report: ...

    def undo(self) -> Report: ...

    def redo(self) -> Report: ...


class EditorWidget(anywidget.AnyWidget):
    """The graph, toolbar and chart of one editor. Assigning its `config` is an edit."""

    # Text and not paths: with a path, anywidget holds on to a widget after it is closed.
    _esm = (_STATIC / "widget.js").read_text(encoding="utf-8")
    _css = (_STATIC / "widget.css").read_text(encoding="utf-8")

    config = traitlets.Dict().tag(sync=True, echo_update=False)
    _details = traitlets.Dict().tag(sync=True, echo_update=False)
    _selected = traitlets.List[str]().tag(sync=True, echo_update=False)
    _progress = traitlets.Dict().tag(sync=True, echo_update=False)
    _curves = traitlets.Dict().tag(sync=True, echo_update=False)
    _palette = traitlets.Dict(PALETTE).tag(sync=True, echo_update=False)

    def __init__(self, editor: Controller, surgery: Surgery) -> None:
        self._target: tuple[Controller, Surgery] | None = (editor, surgery)
        self._sending = threading.RLock()  # `hold_sync` is not thread-safe.
        self._shown: dict[str, Any] = {}
        self._next_update = 0.0
        self._trailing: threading.Timer | None = None
        super().__init__()
        if hasattr(self.comm, "_reply_subshell_for"):
            # ipykernel 7.4 queues the page's messages behind whichever shell last sent one. In a foreground `fit`
            # that is the busy one, and Pause would never arrive. This keeps the subshell that the page chose.
            self.comm._reply_subshell_for = lambda _message, chosen: chosen
        self.refresh()
        self.on_msg(self._answer)
        surgery.trainer.listener = self._training_moved

    def refresh(self) -> None:
        """Sends whatever has changed, in one message. It never waits for a training step."""
        with self._sending, self.hold_sync():
            if self._target is None:
                return
            editor, surgery = self._target
            trainer, revision, report = surgery.trainer, surgery.revision, editor.last_report
            if self._is_news("config", revision):
                self._shown["sent"] = config = snapshots.config_of(revision)
                self.config = config
            if self._is_news("details", revision, report, trainer.live.version):
                self._details = snapshots.details_of(surgery, revision, report, trainer.live.describe())
            if self._is_news("curves", trainer.history.version):
                self._curves = snapshots.curves_of(trainer.history)
            self._selected = list(editor.selected)
            self._progress = snapshots.progress_of(trainer.progress)
            self._next_update = time.monotonic() + _SECONDS_BETWEEN_UPDATES

    def close(self) -> None:
        with self._sending:
            if self._target is not None:
                self._target[1].trainer.listener = None
                self.layout.close()
            self._target, self._shown, trailing = None, {}, self._trailing
        if trailing is not None and trailing is not threading.current_thread():
            trailing.cancel()
            trailing.join()
        super().close()

    def set_state(self, sync_data: Any) -> None:
        """The kernel is the truth: a `config` from the page is an edit, and any other trait is sent back as it was."""
        written = sync_data if isinstance(sync_data, dict) else {}
        if "config" in written:
            self._reply(None, lambda: setattr(self, "config", written["config"]))
        self.send_state([key for key in written if key in self.keys])

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "config" and value is not self._shown.get("sent") and self._target is not None:
            self._target[0].set_trait("config", value)
        else:
            super().__setattr__(name, value)

    def _is_news(self, topic: str, *parts: Any) -> bool:
        shown, self._shown[topic] = self._shown.get(topic), parts
        return bool(shown != parts)

    def _training_moved(self) -> None:
        """Sends at most ten updates a second, and always the last one."""
        with self._sending:
            wait = self._next_update - time.monotonic()
            if self._target is None:
                return
            if wait <= 0 or self._target[1].trainer.progress.state != self._progress["state"]:
                self.refresh()
            elif self._trailing is None:
                self._trailing = threading.Timer(wait, self._catch_up)
                self._trailing.start()

    def _catch_up(self) -> None:
        with self._sending:
            self._trailing = None
            self.refresh()

    def _answer(self, _widget: Any, message: Any, _buffers: Any) -> None:
        request = message.get("id") if isinstance(message, dict) else None
        self._reply(request if isinstance(request, str) else None, lambda: self._perform(*messages.parse(message)))

    def _reply(self, request: str | None, act: Any) -> None:
        error = None
        try:
            act()
        except EditError as refusal:
            error = str(refusal)
        except Exception as failure:
            self.log.exception("A request from the page failed")
            error = f"{type(failure).__name__}: {cause_of(failure)}"
        self.send({"request": request, "error": error})

    def _perform(self, kind: str, fields: dict[str, Any]) -> None:
        if self._target is None:
            raise EditError("This editor is closed.")
        editor, surgery = self._target
        trainer = surgery.trainer
        match kind:
            case "sync":
                # Some hosts lose what a background thread sends. An answer comes from the kernel's own thread.
                self.refresh()
                self.send_state(["_progress", "_curves"])
            case "select":
                editor.set_trait("selected", fields["names"])
            case "insert":
                with refusing(f"insert {fields['class_name']}"), trainer.live.context.active():
                    layer = make_layer(fields["class_name"], fields["settings"], surgery.graph())
                editor.insert(layer, after=fields["after"], before=fields["before"])
                editor.set_trait("selected", layer.name if layer.name in surgery.graph().nodes else None)
            case "remove":
                editor.remove(*fields["names"])
            case "update":
                editor.update(fields["name"], **fields["settings"])
            case "undo":
                editor.undo()
            case "redo":
                editor.redo()
            case "train":
                trainer.fit(fields["epochs"], replace(trainer.last_options, verbose="auto"), background=True)
            case "pause":
                trainer.pause()
            case "resume":
                trainer.resume()
            case "stop":
                trainer.stop(waits=False)
