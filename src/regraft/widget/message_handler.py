"""Carrying out the page's requests."""

import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, cast

from regraft.catalog.catalog import Catalog
from regraft.editing.undo import rewind, undo_or_redo
from regraft.errors import EditError, quoted, refusing
from regraft.graph.layer_paths import find, located
from regraft.insight.widths import ranked_widths
from regraft.model.internals import inner_optimizer, no_decay_pattern, skips_weight_decay
from regraft.model.optimizer_attributes import MAIN
from regraft.state.editor_state import EditorState
from regraft.state.plan import Event
from regraft.state.settings import (
    compile_model,
    forget_checkpoint,
    set_batch_size,
    set_learning_rate,
    set_repair,
    take_checkpoint,
)
from regraft.training import runs
from regraft.versions.comparison import ComparedModel, compare
from regraft.versions.script import script_of
from regraft.widget import export_menu, messages, state_views
from regraft.widget.control_run import ControlRun
from regraft.widget.downloads import Downloads
from regraft.widget.drafts import Drafts
from regraft.widget.gestures import Gestures
from regraft.widget.graph_view import GraphViewer, fields_for_page, settings_for_page
from regraft.widget.loss_menus import choose_labels, choose_loss, made
from regraft.widget.request_threads import RequestThreads
from regraft.widget.sublayer_views import BlockViewer
from regraft.widget.tasks import Tasks
from regraft.widget.watching import Watching

AT_ONCE = (
    *("sync", "watch", "select", "unfold", "fields", "inherited", "fitting", "script", "formats", "overlay", "teacher"),
    *("cancel", "stop", "stop_control", "download", "piece", "end_download"),
)
"""The requests that need no lock, and overtake the changes that wait for it."""
QUESTIONS = ("preview", "units", "compare")
"""Those that run the model and change nothing. Any other request is a change."""
_WITHOUT_THE_LOCK = (*AT_ONCE, "discard", "resume")
"""The requests that can be carried out while a task runs."""


class MessageHandler:
    """All that the widget holds of an editor. The listeners hear of the control run and of the tasks."""

    def __init__(
        self, state: EditorState, control_listener: Callable[[Event], None], task_listener: Callable[[bool], None]
    ) -> None:
        self.state = state
        self.catalog = Catalog(state)
        self.watching = Watching(state)
        self.tasks = Tasks(state, self.watching, task_listener)
        self.threads = RequestThreads(state)
        self.downloads = Downloads(self.threads.exports.add)
        self.blocks = BlockViewer(state.context)
        self.viewer = GraphViewer(self.blocks)
        self._gestures = Gestures(state, self.catalog)
        self.drafts = Drafts(state, self._gestures)
        self._drafted: list[str] = []
        self.clicks = 0
        self.overlays = state_views.Overlays()
        self.control: ControlRun | None = None
        self._control_listener = control_listener
        self._teacher: str | None = None

    @property
    def teacher(self) -> str | None:
        """The checkpoint that the page's runs learn from, until it is forgotten."""
        if self._teacher is not None and all(each.name != self._teacher for each in self.state.checkpoints.listing()):
            self._teacher = None
        return self._teacher

    @property
    def selected(self) -> list[str]:
        """The editor's selection, and the selected layers that only the draft has."""
        return [*self.state.selected, *(self._drafted if self.drafts.draft else ())]

    def perform(self, kind: str, fields: dict[str, Any], clicks: int) -> Any:
        """Requests may come on several threads at once. `clicks` is how many selections had come before this one."""
        state, drafts = self.state, self.drafts
        if kind not in _WITHOUT_THE_LOCK:
            self.tasks.make_way()
        if kind in messages.GESTURES:
            with self._on_the_graph():
                gesture, selected = self._gestures.read(kind, fields, before := drafts.graph()), self.selected
                drafts.make(gesture)
                if (made := gesture.selects) is None:
                    made = tuple(path for path, _ in drafts.graph().walk() if not located(before, path))
            self._select(list(made or selected) if clicks == self.clicks else [*state.selected, *self._drafted])
            return None
        if kind in ("train", "step") and state.run.stopping:
            state.run.stop()  # It was pressed after Stop, so it means a new run.
        match kind:
            case "preview":
                return self._preview(*messages.parse(fields["gesture"], messages.GESTURES))
            case "apply":
                with self._on_the_graph():
                    drafts.apply()
            case "discard":
                drafts.discard()
            case "undo":
                self._undo_or_redo("undo")
            case "redo":
                self._undo_or_redo("redo")
            case "travel":
                self._travel(fields["to"])
            case "select":
                self.clicks += 1
                self._select(fields["names"])
            case "unfold":
                self.blocks.unfolded = frozenset(fields["names"])
            case "train" if not state.run.is_running:  # A double click starts one run.
                self._fit(fields["epochs"])
            case "step" if self.teacher is not None and not state.run.is_running:
                self._fit(fields["epochs"], batches=1)
            case "step":
                runs.step(state, fields["epochs"], replace(state.last_options, verbose="auto"))
            case "pause":
                runs.pause(state, waits=not state.run.progress.compiling)
            case "resume":
                runs.resume(state)
            case "stop":
                state.run.stop(waits=False)
            case "set":
                tune(state, self.catalog, **fields)
            case "loss":
                choose_loss(state, self.catalog, **fields)
            case "labels":
                choose_labels(state, **fields)
            case "watch":
                self.watching.watch(fields["view"], fields["watch"])
            case "fields":
                return fields_for_page(self.catalog.fields(**fields))
            case "inherited":
                return settings_for_page(self._gestures.inherited(drafts.graph(), **fields))
            case "fitting":
                return self._fitting(fields["sources"])
            case "units":
                return ranked_widths(state, fields["name"])
            case "shrink" if drafts.draft:
                raise EditError("Cannot shrink while a draft is open. Finish or discard it.")
            case "shrink" | "profile":
                self.tasks.start(cast(messages.TaskRequest, {"type": kind, **fields}))
            case "cancel":
                self.tasks.cancel()
            case "script":
                return script_of(state)
            case "checkpoint":
                take_checkpoint(state, fields["name"])
            case "rewind":
                rewind(state, fields["name"])
            case "forget":
                forget_checkpoint(state, fields["name"])
            case "teacher":
                with refusing("choose the teacher"):
                    self._teacher = None if fields["name"] is None else state.checkpoints.find(fields["name"]).name
            case "overlay":
                self.overlays.choose(fields["name"], fields["shown"], self.state.checkpoints.listing())
            case "compare":
                return self._compare(fields["names"])
            case "control" if self.control is None:
                self._start_control(fields["epochs"])
            case "stop_control" if self.control is not None:
                self.control.fork.run.stop(waits=False)
            case "remove_control":
                self.remove_control()
            case "formats":
                return export_menu.offer(self.state)
            case "export" if drafts.draft:
                raise EditError("Cannot export while a draft is open, which the file would lack. Finish or discard it.")
            case "export":
                return export_menu.start(state, self.downloads, **fields)
            case "download":
                return self.downloads.view(**fields)
            case "piece":
                return self.downloads.piece(**fields)
            case "end_download":
                self.downloads.end(**fields)
        return None

    def remove_control(self) -> None:
        control, self.control = self.control, None
        if control is not None:
            control.close()
            del control
            gc.collect()  # Keras' models are cycles, which hold their variables until a collection.

    @contextmanager
    def _on_the_graph(self) -> Iterator[None]:
        with self.state.locked():
            if self.state.pending is not None:
                raise EditError("Cannot edit the graph while a batch is open.")
            self.state.catch_up()
            yield

    def _undo_or_redo(self, verb: Literal["undo", "redo"]) -> None:
        """The draft's own come first. The editor's may have to stop training, which cannot be done under the lock."""
        drafts = self.drafts
        if drafts.draft or drafts.can_redo:
            with self._on_the_graph():
                if drafts.draft or (verb == "redo" and drafts.can_redo):
                    (drafts.undo if verb == "undo" else drafts.redo)()
                    return
        undo_or_redo(self.state, verb)

    def _fit(self, epochs: int, batches: int | None = None) -> None:
        options = replace(self.state.last_options, verbose="auto")
        runs.fit(self.state, epochs, options, background=True, batches=batches, teacher=self.teacher)

    def _start_control(self, epochs: int) -> None:
        self.control = ControlRun(self.state, epochs)
        try:
            self.control.start(self._control_listener)
        except BaseException:
            self.remove_control()
            raise

    def _compare(self, names: list[str | None]) -> messages.ComparisonView:
        with refusing("compare"):
            if not names:
                raise EditError("no version is named.")
            others = [self._version(name) for name in names]
            return state_views.comparison_of(compare(*others, ComparedModel.present("now", self.state)))

    def _version(self, name: str | None) -> ComparedModel:
        """With no name, the control run."""
        if name is not None:
            return ComparedModel.checkpoint(name, self.state)
        if self.control is None:
            raise EditError("there is no control run.")
        return ComparedModel.present("control", self.control.fork)

    def _select(self, paths: list[str]) -> None:
        """A layer that has gone since the click is left out."""
        graph = self.state.revision.checked.graph
        shown = [path for path in paths if located(self.drafts.graph(), path)]
        self._drafted = [path for path in shown if not located(graph, path)]
        try:
            self.state.select(tuple(path for path in shown if located(graph, path)))
        except EditError:
            if graph is self.state.revision.checked.graph:
                raise
            self._select(paths)  # Another thread has edited meanwhile.

    def _preview(self, kind: str, fields: dict[str, Any]) -> messages.ReportView | None:
        with self._on_the_graph():
            return state_views.report_of(self.drafts.preview(self._gestures.read(kind, fields, self.drafts.graph())))

    def _travel(self, to: int) -> None:
        """Undoes or redoes until that many edits are in force."""
        done = len(self.state.undoable)
        if not 0 <= to <= done + len(self.state.redoable):
            raise EditError(f"Cannot go to edit {to}: there is none.")
        for _ in range(abs(to - done)):
            undo_or_redo(self.state, "undo" if to < done else "redo")

    def _fitting(self, sources: list[str]) -> dict[str, messages.ShapeView] | None:
        draft = self.drafts.draft
        checked = draft.checked if draft else self.state.revision.checked
        tensors = [checked.tensors.get(find(self.drafts.graph(), path).identity) for path in sources]
        return self.catalog.fitting([each[0][0] for each in tensors if each]) if tensors and all(tensors) else None


_SHARED = (
    *("weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "gradient_accumulation_steps"),
    *("use_ema", "ema_momentum", "ema_overwrite_frequency", "loss_scale_factor"),
)


def tune(state: EditorState, catalog: Catalog, name: str, value: Any) -> None:
    if name == "optimizer":
        with state.locked(), refusing(f"use {value}"):
            state.catch_up()
            optimizer = _next_optimizer(state, catalog.class_of("optimizers", value))
        compile_model(state, optimizer=optimizer)
    elif name == "learning_rate":
        set_learning_rate(state, value)
    elif name == "batch_size":
        set_batch_size(state, value)
    elif name == "repair" and isinstance(value, bool):
        set_repair(state, value)
    else:
        raise EditError(f'Cannot set "{name}" to {value!r}.')


def _next_optimizer(state: EditorState, kind: type) -> Any:
    """It has no moments. It keeps the rate, and what was set of that which all optimizers take, such as clipping."""
    if (names := [each.name for each in state.optimizers.at_work]) not in ([], [MAIN]):
        raise EditError(f"the model trains with {quoted(names)}. Give other optimizers to editor.compile.")
    if state.training.has_schedule:
        raise EditError(
            "a new optimizer would start the learning rate's schedule again. "
            "Type a rate first, or give optimizer and schedule to editor.compile."
        )
    old = inner_optimizer(state.optimizer())
    defaults = {name: each.default for name, each in inspect.signature(type(old)).parameters.items()}
    kept = {
        name: value for name in _SHARED if (value := getattr(old, name)) != defaults.get(name) and value is not None
    }
    optimizer = made(kind, learning_rate=float(f"{state.read_rate():.7g}"), **kept)
    spared, pattern = [each for each in state.model().weights if skips_weight_decay(old, each)], no_decay_pattern(old)
    if spared or pattern:
        optimizer.exclude_from_weight_decay(spared, pattern and [pattern])
    return optimizer
