"""Carrying out the page's requests."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from regraft.catalog.catalog import Catalog
from regraft.errors import EditError
from regraft.graph.names import find
from regraft.versions.surgery import Surgery
from regraft.widget import exports, messages, snapshots, timeline, tuning
from regraft.widget.control_run import ControlRun
from regraft.widget.controller import Controller
from regraft.widget.drafts import Drafts
from regraft.widget.gestures import Gestures
from regraft.widget.graph_view import fields_for_page, settings_for_page
from regraft.widget.watching import Watching

_ON_THE_GRAPH = {*messages.GESTURES, "preview", "apply", "discard", "undo", "redo", "travel"}


class Desk:
    """All that the widget holds of an editor. `control_moved` is called as the control run trains."""

    def __init__(self, editor: Controller, surgery: Surgery, control_moved: Callable[[], None]) -> None:
        self.editor, self.surgery = editor, surgery
        self.catalog = Catalog(surgery)
        self.watching = Watching(editor, surgery)
        self._gestures = Gestures(editor, surgery, self.catalog)
        self.drafts = Drafts(editor, surgery, self._gestures)
        self._drafted: list[str] = []
        self.overlays = timeline.Overlays()
        self.control: ControlRun | None = None
        self._control_moved = control_moved

    @property
    def selected(self) -> list[str]:
        """The editor's selection, and the selected layers that only the draft has."""
        return [*self.editor.selected, *(self._drafted if self.drafts.sketch else ())]

    def perform(self, kind: str, fields: dict[str, Any]) -> Any:
        """Requests may come on several threads at once."""
        with self.drafts.lock if kind in _ON_THE_GRAPH else nullcontext():
            return self._perform(kind, fields)

    def _perform(self, kind: str, fields: dict[str, Any]) -> Any:
        editor, drafts, trainer = self.editor, self.drafts, self.surgery.trainer
        if kind in messages.GESTURES:
            gesture, selected = self._gestures.read(kind, fields, drafts.graph()), self.selected
            drafts.make(gesture)
            self._select(list(gesture.selects or selected))
            return None
        match kind:
            case "preview":
                return self._preview(*messages.parse(fields["gesture"], messages.GESTURES))
            case "apply":
                drafts.apply()
            case "discard":
                drafts.discard()
            case "undo":
                (drafts if drafts.sketch else editor).undo()
            case "redo":
                (drafts if drafts.sketch or drafts.can_redo else editor).redo()
            case "travel":
                self._travel(fields["to"])
            case "select":
                self._select(fields["names"])
            case "train" if trainer.progress.state == "idle":  # A double click starts one run.
                trainer.fit(fields["epochs"], replace(trainer.last_options, verbose="auto"), background=True)
            case "step":
                trainer.step(fields["epochs"], replace(trainer.last_options, verbose="auto"))
            case "pause":
                trainer.pause(waits=not trainer.progress.preparing)
            case "resume":
                trainer.resume()
            case "stop":
                trainer.stop(waits=False)
            case "set":
                tuning.tune(editor, trainer, self.catalog, **fields)
            case "loss":
                tuning.choose_loss(editor, trainer, self.catalog, **fields)
            case "sync":
                self.watching.look(paced=trainer.progress.state == "training")
            case "watch":
                self.watching.watch(fields["view"], fields["watch"])
                self.watching.look(paced=False)
            case "fields":
                return fields_for_page(self.catalog.fields(**fields))
            case "inherited":
                return settings_for_page(self._gestures.inherited(drafts.graph(), **fields))
            case "fitting":
                return self._fitting(fields["sources"])
            case "script":
                return editor.script()
            case "checkpoint" | "rewind" | "forget":
                getattr(editor, kind)(fields["name"])
            case "overlay":
                self.overlays.choose(fields["name"], fields["shown"], self.surgery.checkpoints.listing())
            case "compare":
                return self._compare(fields["name"])
            case "control" if self.control is None:
                self._start_control(fields["epochs"])
            case "stop_control" if self.control is not None:
                self.control.trainer.stop(waits=False)
            case "remove_control":
                self.remove_control()
            case "formats":
                return exports.offer(self.surgery)
            case "export" if drafts.sketch:
                raise EditError("Cannot export while a draft is open, which the file would lack. Finish or discard it.")
            case "export":
                return exports.write(editor, **fields)
        return None

    def remove_control(self) -> None:
        control, self.control = self.control, None
        if control is not None:
            control.close()

    def _start_control(self, epochs: int) -> None:
        self.control = ControlRun(self.editor, self.surgery, epochs)
        try:
            self.control.start(self._control_moved)
        except BaseException:
            self.remove_control()
            raise

    def _compare(self, name: str | None) -> Any:
        """With no name, the control run."""
        if name is not None:
            return timeline.comparison_of(self.editor.compare(name))
        if self.control is None:
            raise EditError("Cannot compare: there is no control run.")
        return timeline.comparison_of(replace(self.editor.compare(self.control.fork), names=("control", "now")))

    def _select(self, paths: list[str]) -> None:
        """A layer that has gone since the click is left out."""
        graph = self.surgery.revision.checked.graph
        real, shown = dict(graph.walk()), dict(self.drafts.graph().walk())
        self._drafted = [path for path in paths if path in shown and path not in real]
        try:
            self.editor.set_trait("selected", [path for path in paths if path in shown and path in real])
        except EditError:
            if graph is self.surgery.revision.checked.graph:
                raise
            self._select(paths)  # Another thread has edited meanwhile.

    def _preview(self, kind: str, fields: dict[str, Any]) -> Any:
        return snapshots.report_of(self.drafts.preview(self._gestures.read(kind, fields, self.drafts.graph())))

    def _travel(self, to: int) -> None:
        """Undoes or redoes until that many edits are in force."""
        done = len(self.surgery.undoable)
        if not 0 <= to <= done + len(self.surgery.redoable):
            raise EditError(f"Cannot go to edit {to}: there is none.")
        for _ in range(abs(to - done)):
            (self.editor.undo if to < done else self.editor.redo)()

    def _fitting(self, sources: list[str]) -> Any:
        sketch = self.drafts.sketch
        checked = sketch.checked if sketch else self.surgery.revision.checked
        known = checked.tensors if checked else {}
        tensors = [known.get(find(self.drafts.graph(), path).identity) for path in sources]
        return self.catalog.fitting([each[0][0] for each in tensors if each]) if tensors and all(tensors) else None
