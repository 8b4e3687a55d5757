"""The `AnyWidget`. It passes the page's requests on, and turns the editor's state into traits."""

import threading
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.resources import files
from typing import Any, cast

import anywidget
import traitlets
from IPython.core.getipython import get_ipython

from regraft.editing.batches import assign_config
from regraft.errors import EditError, FormatError, cause_of
from regraft.model.cancelling import Cancelled, cancelled_when
from regraft.state.editor_state import EditorState
from regraft.state.locking import indivisible, interrupt_runs, uninterrupted
from regraft.state.plan import Event
from regraft.widget import messages, state_views
from regraft.widget.jupyter_internals import (
    hold,
    hold_weakly,
    is_cell_running,
    keep_to_the_pages_subshell,
    request_for_state,
    widgets_of,
)
from regraft.widget.kept_script import KeptScript
from regraft.widget.lifetime import Lifetime, successors
from regraft.widget.marimo_comm import is_in_marimo, outlast_the_cell
from regraft.widget.message_handler import AT_ONCE, QUESTIONS, MessageHandler
from regraft.widget.messages import Pushed, Reply, RowInsights, Traits
from regraft.widget.summary import summary_of
from regraft.widget.watching import TimeShare

_STATIC = files("regraft.widget") / "static"
_SHARE_OF_TRAINING, _SECONDS_BETWEEN_UPDATES = 0.01, 0.2
_OF_ROWS = tuple(RowInsights.__annotations__)
_REPLIES_KEPT = 200
_KERNEL = uuid.uuid4().hex


_SyncedTraits: Any = type(
    "_SyncedTraits",
    (anywidget.AnyWidget,),
    {name: traitlets.Any().tag(sync=True, echo_update=False) for name in Traits.__annotations__},
)


class EditorWidget(_SyncedTraits):
    """The graph, toolbar and chart of one editor. Assigning its `config` is an edit."""

    # Text and not paths: with a path, anywidget holds on to a widget after it is closed.
    _esm = (_STATIC / "widget.js").read_text(encoding="utf-8")
    _css = (_STATIC / "widget.css").read_text(encoding="utf-8")

    # It travels as text. ipywidgets walks a dict on both sides, which on ResNet50 takes longer than the edit.
    config = traitlets.Dict().tag(sync=True, echo_update=False, to_json=lambda _, widget: widget._to_sync["config"])

    def __init__(self, state: EditorState, editor: object) -> None:
        self._handler: MessageHandler | None = MessageHandler(state, self._control_moved, self._task_moved)
        self._lifetime = Lifetime(editor)
        self._kept: KeptScript | None = KeptScript(state)
        self._sending = threading.RLock()  # `hold_sync` is not thread-safe.
        self._shown: dict[str, Any] = {}
        self._to_sync = cast(Traits, {"config": "{}"})
        self._share = TimeShare(_SHARE_OF_TRAINING, _SECONDS_BETWEEN_UPDATES)
        self._events: Any = None
        self._behind = self._is_restoring = False
        self._state_sent_for: str | None = None
        self._late_update: threading.Timer | None = None
        self._answering: set[int] = set()
        self._unanswered: set[str] = set()
        self._replies: dict[str, Reply] = {}
        self._maybe_lost: set[str] = set()
        self._unsent: set[str] = set()
        super().__init__()
        for each in (self, self.layout):
            keep_to_the_pages_subshell(each)
        if is_in_marimo(self):
            outlast_the_cell(self)
        self._to_sync["_id"], self._to_sync["_kernel"] = self.model_id, _KERNEL
        self._refresh()
        self.on_msg(self._answer)
        state.listeners.insert(0, self._follow)  # Before the observers of traits, which may be slow or fail.
        state.has_page = True
        hold_weakly(self)

    @property
    def model_id(self) -> str:
        """Also once it is closed. A box that still holds it would otherwise keep every widget from being restored."""
        return str(self._model_id if self.comm is None else self.comm.comm_id)

    def _follow(self, event: Event) -> None:
        if event.is_progress:
            self._training_moved()
            return
        if event.revisions and (handler := self._handler) is not None:
            with indivisible():
                handler.drafts.follow()
        self._refresh()

    def _refresh(self) -> None:
        """Sends whatever has changed, in one message. It only reads, and waits for no training step."""
        with uninterrupted(), self._sending:
            if self._handler is not None:
                with self.hold_sync():
                    self._show(self._handler)
                self._push(self._handler.watching.insights)

    def _follow_model(self, *, at_once: bool = False) -> None:
        """For when the user's code may have done something to the model directly."""
        if (handler := self._handler) is not None:
            handler.watching.weights_may_have_moved = self._behind = True
            self._update(at_once)

    def _on_show(self) -> None:
        hold(self)
        if self._events is None and self._handler is not None and (shell := get_ipython()) is not None:
            self._events = shell.events
            self._events.register("pre_run_cell", self._before_cell)
            self._events.register("post_run_cell", self._after_cell)

    def _before_cell(self, _cell: Any = None) -> None:
        """A cell sees the edits that were clicked before it. Nor does it share the random generators with a preview."""
        if (handler := self._handler) is not None:
            handler.threads.wait(lambda: handler.tasks.is_running)

    def _after_cell(self, _result: Any = None) -> None:
        self._follow_names()
        if (handler := self._handler) is not None and not (handler.state.run.is_running or handler.tasks.is_running):
            with suppress(EditError):  # The next edit or prediction says what cannot be taken up.
                handler.state.catch_up()
            self._follow_model(at_once=True)
        self._keep_script()

    def _follow_names(self) -> None:
        """Tells the views if the editor has been replaced, and closes it if there is none."""
        if self._handler is None or (shell := get_ipython()) is None:
            return
        self._lifetime.follow_cell(shell)
        if self._lifetime.close_if_unreached(shell, self):
            for other in widgets_of(EditorWidget):
                other._refresh()
        elif self._lost_name != self._lifetime.lost_name:
            self._refresh()

    def _close_with_the_editor(self) -> None:
        """From now on, only the user's code keeps the editor alive."""
        if (editor := self._lifetime.editor) is not None:
            self._lifetime.editor = None
            weakref.finalize(editor, self.close).atexit = False

    def _keep_script(self) -> None:
        """It would wait for a task, so the task's end calls it instead."""
        kept, handler = self._kept, self._handler
        if kept is not None and kept.is_wanted and handler is not None and not handler.tasks.is_running:
            kept.update()
            if kept.view != self._script:
                self._refresh()

    def _keep_script_soon(self, handler: MessageHandler) -> None:
        """On the thread that the next cell waits for. The end of a cell makes up for what is left out during it."""
        if (kept := self._kept) is not None and kept.is_wanted and not is_cell_running():
            handler.threads.questions.add(self._keep_script)

    def close(self) -> None:
        if (handler := self._handler) is not None:
            if self._events is not None:
                self._events.unregister("pre_run_cell", self._before_cell)
                self._events.unregister("post_run_cell", self._after_cell)
            handler.threads.close()  # Outside the lock, which these threads may want before they end.
            handler.downloads.close()
            handler.remove_control()
            handler.tasks.stop()
        with self._sending:
            if self._handler is not None:
                self._handler.state.listeners.remove(self._follow)
                self._handler.state.has_page = False
                self.layout.close()
            self._handler, self._shown = None, {}
            self._lifetime.editor = self._kept = None
        self._cancel_late_update()
        super().close()

    def set_state(self, sync_data: Any) -> None:
        """The kernel is the truth: a `config` from the page is an edit, and any other trait is sent back as it was."""
        written = sync_data if isinstance(sync_data, dict) else {}
        if "config" in written:
            self._reply(None, lambda: setattr(self, "config", written["config"]))
        self.send_state([key for key in written if key in self.keys])

    def get_state(self, key: Any = None, drop_defaults: bool = False) -> Any:
        """A page that asks for all of it has been reloaded, and hears no update until it has made the widget."""
        self._is_restoring |= key is None and self.comm is not None
        return super().get_state(key, drop_defaults)

    def send_state(self, key: Any = None) -> None:
        self._note_sent([key] if isinstance(key, str) else key or ())
        super().send_state(key)

    def _send(self, msg: dict[str, Any], buffers: Any = None) -> None:
        """A page takes the first update after its `request_state` for the whole state, even one from training."""
        if msg["method"] == "update" and (request := request_for_state(self)) not in (None, self._state_sent_for):
            if "_model_name" not in msg["state"]:
                self.send_state()
                return
            super()._send(msg, buffers)
            self._state_sent_for = request
        else:
            super()._send(msg, buffers)

    def _note_sent(self, names: Iterable[str]) -> None:
        """Colab loses what a background thread sends, so that is sent again when the page next asks."""
        is_heard = threading.current_thread() is threading.main_thread() or threading.get_ident() in self._answering
        if self._is_restoring or not is_heard:
            self._maybe_lost.update(names)

    def _push(self, insights: dict[str, Any]) -> None:
        """Sends those that show the user's rows, if they have changed or a page may lack them."""
        changed = {topic for topic in _OF_ROWS if self._has_changed(topic, insights[topic])}
        topics, self._unsent = changed | self._unsent, set()
        if found := {topic: insights[topic] for topic in topics if insights[topic]}:
            self._note_sent(found)
            self.send(Pushed(insights=cast(RowInsights, found)))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "config" and value is not self._shown.get("sent") and self._handler is not None:
            assign_config(self._handler.state, value)
        else:
            super().__setattr__(name, value)

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        bundle, metadata = super()._repr_mimebundle_(**kwargs)
        if self._handler is None:
            return bundle, metadata
        self._on_show()
        self._handler.watching.expect_view()
        revision = self._handler.state.revision
        self._lifetime.displayed(self.model_id)
        if threading.current_thread() is threading.main_thread():
            for each in widgets_of(EditorWidget):  # The rest of the cell may take long, as a `fit` does.
                each._follow_names()
        return bundle | summary_of(revision.checked, revision.params), metadata

    def _show(self, handler: MessageHandler) -> None:
        """An edit may be half made on another thread. What goes by `edits` is worked out again when that has ended."""
        state, drafts, traits = handler.state, handler.drafts, self._to_sync
        edits, history, revision = state.version, state.history, state.revision
        data = state.data_shapes(revision.checked)
        if self._has_changed("config", revision):
            handler.watching.forget()
            traits["config"], self._shown["sent"] = state_views.config_of(revision.checked)
            traits["_catalog"] = state_views.catalog_of(handler.catalog)
        if self._has_changed("model", revision, unfolded := handler.blocks.unfolded, data):
            traits["_model"] = handler.viewer.view(revision.checked.graph, revision.checked, data, revision)
        if self._has_changed("edits", edits, data):
            traits["_edits"] = state_views.edits_of(state)
        if self._has_changed("draft", draft := drafts.draft, unfolded):
            traits["_draft"] = state_views.draft_of(draft, handler.blocks, data)
        if self._has_changed("graph", revision, draft):
            kinds = state_views.kinds_in(drafts.graph())
            if self._has_changed("kinds", kinds):
                traits["_fields"] = state_views.fields_of(handler.catalog, kinds)
        if self._has_changed("setup", edits, handler.watching.version, id(state.sample), id(state.validation_data)):
            traits["_setup"] = state_views.setup_of(state, handler.watching.version)
        if self._has_changed("curves", history.version):
            traits["_curves"] = state_views.curves_of(history)
        if self._has_changed("batches", history.batch_version):
            traits["_batches"] = state_views.batches_of(history)
        self._show_versions(handler, traits)
        traits["_pictures"], traits["_memory"] = (handler.watching.insights[topic] for topic in ("pictures", "memory"))
        traits["_task"], traits["_profile"] = handler.tasks.view(), handler.tasks.profile()
        traits["_drafting"] = {"can_redo": drafts.can_redo, "notice": drafts.notice}
        traits["_selected"] = handler.selected
        traits["_script"] = self._kept.view if self._kept else None
        traits["_lost_name"], traits["_successors"] = self._lifetime.lost_name, successors()
        traits["_progress"] = state_views.progress_of(state)
        for name, value in traits.items():
            setattr(self, name, self._shown["sent"] if name == "config" else value)

    def _show_versions(self, handler: MessageHandler, traits: Traits) -> None:
        checkpoints, overlays, control = handler.state.checkpoints, handler.overlays, handler.control
        if self._has_changed("checkpoints", version := checkpoints.version):
            overlays.keep_to(listing := checkpoints.listing())
            traits["_checkpoints"] = [state_views.checkpoint_of(handler.state, each) for each in listing]
        if self._has_changed("overlays", version, slots := overlays.slots):
            traits["_overlaid"], traits["_overlays"] = list(slots), overlays.curves(checkpoints.listing())
        traits["_teacher"] = handler.teacher
        traits["_control"] = control.view() if control else None
        if self._has_changed("control", control and control.fork.history.version):
            traits["_control_curves"] = state_views.columns_of(control.fork.history) if control else None

    def _has_changed(self, topic: str, *parts: Any) -> bool:
        shown, self._shown[topic] = self._shown.get(topic), parts
        return bool(shown != parts)

    def _training_moved(self) -> None:
        """Sends at most five updates a second, and always the last one."""
        if (handler := self._handler) is None:
            return
        if (control := handler.control) is not None:
            control.pause_for_editor()
        run, shown = handler.state.run, self._progress
        progress, is_in_loop = handler.state.progress, threading.current_thread() is run.looping_on
        has_new_state, is_news = progress.state != shown["state"], progress.compiling != shown["compiling"]
        if has_new_state and run.stopping:
            self._refresh()  # Stop is not kept waiting for the last pictures.
        # A compilation's news comes on the thread of an edit or of the trace, and neither is to wait for pictures.
        if has_new_state or not (self._share.wait or is_news or (progress.compiling and not is_in_loop)):
            self._look(handler, paced=not has_new_state or progress.state == "training")
        self._behind = True
        self._update(at_once=has_new_state or is_news)
        if (kept := self._kept) is not None and (
            has_new_state or not (kept.share.wait or handler.threads.questions.is_busy)
        ):
            self._keep_script_soon(handler)
        if has_new_state and progress.state == "idle":
            self._cancel_late_update()
            self._update_if_behind()

    def _look(self, handler: MessageHandler, paced: bool) -> None:
        """On this thread, if that holds up no request and no edit. Otherwise later, unless it is only `paced`."""
        run, threads = handler.state.run, handler.threads

        def is_in_the_way() -> bool:
            return threads.is_in_the_way() or (run.is_running and run.stopping)

        if not (threads.is_on_one or threading.get_ident() in self._answering or is_in_the_way()):
            with suppress(Cancelled), cancelled_when(is_in_the_way):
                handler.watching.look(paced)
                return
        if not paced:
            threads.questions.add(self._look_and_send)

    def _look_and_send(self) -> None:
        if (handler := self._handler) is not None and not handler.watching.is_suspended:
            handler.threads.giving_way(partial(handler.watching.look, paced=False))
            self._refresh()

    def _control_moved(self, _event: Event) -> None:
        """While the editor itself trains, its updates bring the control's news too."""
        if (handler := self._handler) is None or (control := handler.control) is None:
            return
        has_new_state = control.fork.run.progress.state != (self._control or {}).get("state")
        if has_new_state or handler.state.run.progress.state != "training":
            self._behind = True
            self._update(at_once=has_new_state)

    def _task_moved(self, has_ended: bool) -> None:
        """Until it has ended, its thread holds the editor's lock, so the update is left to a timer."""
        self._behind = True
        if not has_ended:
            self._update_later()
        elif (handler := self._handler) is not None:
            self._look(handler, paced=False)
            self._update(at_once=True)
            self._keep_script_soon(handler)

    def _update(self, at_once: bool = False) -> None:
        if at_once or not self._share.wait:
            self._behind = False
            with self._share.spending():
                if (handler := self._handler) is not None:
                    handler.watching.follow_weights()
                self._refresh()
        else:
            self._update_later()

    def _update_later(self) -> None:
        if self._late_update is None:
            with self._sending:
                if self._late_update is None and self._handler is not None:
                    # A little late: while batches go on, the next one brings the update.
                    self._late_update = threading.Timer(self._share.wait + 0.1, self._update_if_behind)
                    self._late_update.start()

    def _cancel_late_update(self) -> None:
        with self._sending:
            timer = self._late_update
        if timer is not None and timer is not threading.current_thread():
            timer.cancel()
            timer.join(timeout=5)  # An observer of a trait may have come here with the lock that it waits for.

    def _update_if_behind(self) -> None:
        with self._sending:
            self._late_update = None
        if self._behind:
            self._update()

    def _answer(self, _widget: Any, message: Any, _buffers: Any) -> None:
        self._on_show()  # In a box, this is the first sign of a page.
        request = message.get("id") if isinstance(message, dict) else None
        if (request := request if isinstance(request, str) else None) is not None:
            self._unanswered.add(request)
        try:
            with uninterrupted(), self._in_answer():
                self._route(request, message)
        except KeyboardInterrupt:  # No cell is running, so it is meant for training, as when the kernel is idle.
            interrupt_runs()

    @contextmanager
    def _in_answer(self) -> Iterator[None]:
        self._answering.add(me := threading.get_ident())
        try:
            yield
        finally:
            self._answering.discard(me)

    def _route(self, request: str | None, message: Any) -> None:
        """Answers at once what needs no lock, and leaves the rest to the thread for its kind."""
        try:
            if (handler := self._handler) is None:
                raise EditError("This editor is closed.")
            kind, fields = messages.parse(message)
        except EditError as refusal:
            self._send_reply(Reply(request=request, error=str(refusal), result=None))
            return
        threads, reply = handler.threads, partial(self._reply, request)
        perform = partial(handler.perform, kind, fields, handler.clicks)
        self._lifetime.heard_from_a_view()
        if kind == "left":
            reply(self._leave_page)
        elif kind == "sync":
            reply(partial(self._sync, handler, fields["awaited"]))
        elif kind == "watch":
            if fields["watch"] and not handler.watching.knows(fields["view"]):
                with self._sending:
                    self._unsent.update(_OF_ROWS)
            perform()
            threads.questions.add(partial(reply, self._look_and_send))
        elif kind in QUESTIONS:
            threads.questions.add(lambda: reply(partial(threads.giving_way, perform, outlasts_edits=kind == "compare")))
        elif kind in AT_ONCE:
            if kind == "stop" and threads.changes.is_busy:
                threads.changes.add(perform)  # One of them may start a run.
            reply(perform)
        else:
            threads.change(partial(self._change, handler, partial(reply, perform)))

    def _change(self, handler: MessageHandler, make: Callable[[], None]) -> None:
        make()
        if (kept := self._kept) is not None:
            kept.is_wanted = True
            handler.threads.questions.add(self._keep_script)

    def _leave_page(self) -> None:
        """One that never had a name waits for the next cell's end, since its own may have been cut to be pasted."""
        self._lifetime.left_the_page()
        if self._lifetime.lost_name is not None and not is_cell_running():
            self._follow_names()

    def _reply(self, request: str | None, act: Callable[[], Any]) -> None:
        error = result = None
        try:
            result = act()
        except (EditError, FormatError) as refusal:
            error = str(refusal)
        except Exception as failure:
            self.log.exception("A request from the page failed")
            error = f"{type(failure).__name__}: {cause_of(failure)}"
        except (KeyboardInterrupt, Cancelled):
            error = "The kernel was interrupted before this was done."
            raise
        finally:
            self._send_reply(Reply(request=request, error=error, result=result))

    def _send_reply(self, reply: Reply) -> None:
        """After the state that it has led to. It is kept, for a page that says that it still waits."""
        self._refresh()
        with self._sending:
            if isinstance(piece := reply["result"], bytes):  # Too large to keep. The page asks again for a lost one.
                self._unanswered.discard(reply["request"] or "")
                self.send({**reply, "result": None}, [piece])
                return
            if (request := reply["request"]) is not None:
                self._replies[request] = reply
                self._unanswered.discard(request)
                if len(self._replies) > _REPLIES_KEPT:
                    del self._replies[next(iter(self._replies))]
            self.send(reply)

    def _sync(self, handler: MessageHandler, awaited: list[str]) -> list[str]:
        """Sends again what may have been lost, and returns the requests that never arrived."""
        if handler.state.run.progress.state != "training" and not handler.threads.questions.is_busy:
            if is_in_marimo(self):  # It tells of no cell's end, but passes requests on only between cells.
                self._after_cell()
            self._look(handler, paced=False)
        with self._sending:
            lost, self._maybe_lost, self._is_restoring = self._maybe_lost, set(), False
            self._unsent.update(lost.intersection(_OF_ROWS))
            self._refresh()
            if lost := lost.difference(_OF_ROWS):
                self.send_state(lost)
            for request in filter(self._replies.__contains__, awaited):
                self.send(self._replies[request])
            return [request for request in awaited if request not in self._replies and request not in self._unanswered]
