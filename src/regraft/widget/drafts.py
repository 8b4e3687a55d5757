"""Gestures that leave the graph half wired. They wait, with the last valid model in force, until it is whole again."""

import re
import threading
import weakref
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass

from regraft.errors import EditError, refusing
from regraft.graph.names import find
from regraft.graph.order import call_order
from regraft.graph.shapes import CheckedGraph
from regraft.graph.sketch import NO_INPUT, UNUSED, loose_ends, without_downstream
from regraft.graph.structure import Graph
from regraft.keras_bridge.check import check
from regraft.report import Report
from regraft.versions.surgery import BatchResult, Surgery
from regraft.widget.controller import Controller
from regraft.widget.gestures import Gesture, Gestures

_MOST_TROUBLES = 4


@dataclass(frozen=True, eq=False)
class Sketch:
    """A draft as the page shows it.

    Attributes:
        base: The model that the gestures were made on.
        checked: The part of `graph` whose shapes can be worked out.
        troubles: By layer path. One that belongs to no layer is at "".
    """

    gestures: tuple[Gesture, ...]
    base: CheckedGraph
    graph: Graph
    checked: CheckedGraph | None
    troubles: dict[str, str]


class _Unfinished(Exception):
    """Leaves a batch, so that none of it takes effect."""


class Drafts:
    """`notice` says why a gesture had to go. Whoever changes a draft holds `lock`, and takes it outside a turn."""

    def __init__(self, editor: Controller, surgery: Surgery, gestures: Gestures) -> None:
        self._editor, self._surgery, self._gestures = editor, surgery, gestures
        self.lock = threading.RLock()
        self._sketch: Sketch | None = None
        self._tried_on: CheckedGraph | None = None
        self._undone: list[Gesture] = []
        self._undone_at: list[object] = []
        self.notice: str | None = None

    @property
    def sketch(self) -> Sketch | None:
        """Any thread may ask while a gesture is tried. The draft stands until the very moment that it is applied."""
        applied = self._tried_on is not None and self._tried_on is not self._surgery.revision.checked
        return None if applied else self._sketch

    def graph(self) -> Graph:
        return self.sketch.graph if self.sketch else self._surgery.revision.checked.graph

    def make(self, gesture: Gesture) -> None:
        """Applies the gesture with those that wait, or adds it to them. A gesture that is no wiring is just an edit."""
        waiting = self.sketch.gestures if self.sketch else ()
        if waiting or gesture.wires:
            self._attempt(_joined(waiting, gesture))
        else:
            with self._editor.batch():
                gesture.perform()
        self._undone, self.notice = [], None

    def preview(self, gesture: Gesture) -> Report | None:
        """What `make` would do to the model. None if that is nothing, since the gesture would only change the draft."""
        waiting, graph = self.sketch.gestures if self.sketch else (), None
        if not (gestures := _joined(waiting, gesture)):
            return None
        try:
            with self._editor.batch(preview=True) as result:
                for each in gestures:
                    each.perform()
                if (waiting or gesture.wires) and loose_ends(graph := self._whole()):
                    raise _Unfinished
        except (_Unfinished, EditError):
            if graph is None:
                raise
        return result.report

    def apply(self) -> None:
        if self.sketch:
            self._attempt(self.sketch.gestures)

    def undo(self) -> None:
        assert self.sketch is not None
        *rest, last = self.sketch.gestures
        self._attempt(tuple(rest), commits=False)
        self._undone, self._undone_at = [*self._undone, last], self._position()

    @property
    def can_redo(self) -> bool:
        """Whether a gesture is the last thing that was undone. It may be the one that began the draft."""
        return bool(self._undone) and (self.sketch is not None or self._undone_at == self._position())

    def redo(self) -> None:
        if not self.can_redo:
            raise EditError("Cannot redo: nothing in the draft has been undone.")
        *rest, last = self._undone
        self.make(last)
        self._undone = rest

    def discard(self) -> None:
        self._sketch, self._undone, self.notice = None, [], None

    def follow(self) -> None:
        """Moves the draft on to a model that was edited in another way."""
        # It never waits for the lock, whose holder may be waiting for this thread, and follows when it is done.
        while self._is_behind and not self._surgery.trainer.turns.mine and self.lock.acquire(blocking=False):
            try:
                if self._is_behind and (sketch := self._sketch):
                    self._remake(sketch.gestures)
            finally:
                self.lock.release()

    def _remake(self, gestures: tuple[Gesture, ...]) -> None:
        """Keeps each gesture that can still be made."""
        with suppress(EditError):
            return self._attempt(gestures, commits=False)
        self.discard()
        kept: tuple[Gesture, ...] = ()
        for gesture in gestures:
            try:
                self._attempt((*kept, gesture), commits=False)
                kept = (*kept, gesture)
            except EditError as error:
                self.notice = self.notice or f"The model was edited, so a change in the draft had to go. {error}"

    def _position(self) -> list[object]:
        """Where the editor stands among its edits. It is the same again after an undo and its redo, and only then."""
        revisions = [self._surgery.revision, *(step.revision for step in self._surgery.redoable[-1:])]
        return [weakref.ref(revision) for revision in revisions]

    @property
    def _is_behind(self) -> bool:
        sketch = self._sketch
        return sketch is not None and self._tried_on is None and sketch.base is not self._surgery.revision.checked

    def _attempt(self, gestures: tuple[Gesture, ...], commits: bool = True) -> None:
        """Raises `EditError`, and leaves the draft as it was, if the gestures give no graph at all."""
        before, graph, result = None, None, BatchResult()
        try:
            with self._editor.batch() as result:
                before = self._tried_on = self._surgery.revision.checked
                for gesture in gestures:
                    gesture.perform()
                graph = self._whole()
                if loose_ends(graph) or not commits:
                    raise _Unfinished
        except (_Unfinished, EditError) as failure:
            # If there is a report, it was an observer that failed.
            if before is None or graph is None or result.report is not None:
                raise
            found = self._examine(graph, before, str(failure))
            self._sketch = Sketch(gestures, before, graph, *found) if gestures else None
        finally:
            self._sketch, self._tried_on = self._sketch if result.report is None else None, None

    def _whole(self) -> Graph:
        """The batch's graph. On an empty canvas, the one layer that nothing uses becomes the output."""
        graph = self._surgery.graph()
        with refusing("connect these layers"):
            for each in (graph, *(node.inner for _, node in graph.walk() if node.inner)):
                call_order(each)
        ends = loose_ends(graph)
        headless = all(graph.nodes[ref.layer].is_input for ref in graph.output_refs)
        if headless and list(ends.values()) == [UNUSED] and not find(graph, *ends).is_input:
            self._editor.set_outputs(list(ends))
        return self._surgery.graph()

    def _examine(self, graph: Graph, before: CheckedGraph, refusal: str) -> tuple[CheckedGraph | None, dict[str, str]]:
        troubles, paths = loose_ends(graph), dict(graph.walk())
        broken, checked = [path for path, trouble in troubles.items() if trouble == NO_INPUT], None
        for _ in range(_MOST_TROUBLES):
            try:
                with self._surgery.trainer.turns.take(), self._surgery.trainer.live.context.active():
                    checked = check(without_downstream(graph, broken), before)
                break
            except EditError as error:
                if not (path := _blamed(str(error), paths)):
                    break
                alone = len(paths[path].calls[0].refs) == 1 and self._gestures.merges(paths[path].class_name)
                troubles[path] = "Needs a second input" if alone else str(error)
                broken.append(path)
        if refusal and not troubles:
            # The action before the colon names layers too, which are not to blame.
            cause = re.sub(r'^Cannot ("[^"]*"|[^":])*: ', "", refusal)
            troubles[_blamed(cause, paths)] = cause
        return checked, troubles


def _joined(waiting: tuple[Gesture, ...], gesture: Gesture) -> tuple[Gesture, ...]:
    """A wire that mends the last cut cancels it, so the call comes back with all its arguments."""
    return waiting[:-1] if gesture.mends and waiting and waiting[-1].cuts == gesture.mends else (*waiting, gesture)


def _blamed(message: str, paths: Container[str]) -> str:
    return next((name for name in re.findall(r'"([^"]*)"', message) if name in paths), "")
