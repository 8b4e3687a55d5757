"""Gestures that leave the graph half wired. They wait, with the last valid model in force, until it is whole again."""

import weakref
from contextlib import suppress
from dataclasses import dataclass

from regraft.editing.batches import apply, preview_of
from regraft.editing.edit_methods import EditRecorder
from regraft.errors import EditError, refusing
from regraft.graph.layer_paths import find
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph
from regraft.graph.wiring import NO_INPUT, UNUSED, Problem, call_order, loose_ends
from regraft.model.check import check_partly
from regraft.report import Report
from regraft.state.editor_state import EditorState
from regraft.state.plan import PendingEdits
from regraft.widget.gestures import Gesture, Gestures


@dataclass(frozen=True, eq=False)
class Draft:
    """A graph that is not in force, and why.

    Attributes:
        base: The model that the gestures were made on.
        checked: The part of `graph` whose shapes can be worked out.
        problems: By layer path. One that belongs to no layer is at "".
    """

    gestures: tuple[Gesture, ...]
    base: CheckedGraph
    graph: Graph
    checked: CheckedGraph
    problems: dict[str, Problem]


class Drafts:
    """The page's `draft`, with its own undo. `notice` says why a gesture had to go.

    Callers hold the editor's lock, except for reading, `discard` and `follow`.
    """

    def __init__(self, state: EditorState, gestures: Gestures) -> None:
        self._state, self._gestures = state, gestures
        self.draft: Draft | None = None
        self.notice: str | None = None
        self._undone: list[Gesture] = []
        self._undone_at: list[object] = []

    def graph(self) -> Graph:
        """The one that the page shows."""
        return draft.graph if (draft := self.draft) else self._state.revision.checked.graph

    def make(self, gesture: Gesture) -> None:
        """Applies the gesture with those that wait, or adds it to them. A gesture that is no wiring is just an edit."""
        if self.draft or gesture.wires:
            self._apply_or_keep(self._followed_by(gesture))
        else:
            apply(self._state, self._recorded((gesture,)).pending)
        self._undone, self.notice = [], None

    def preview(self, gesture: Gesture) -> Report | None:
        """What `make` would do to the model. None if that is nothing, since the gesture would only change the draft."""
        if not (self.draft or gesture.wires):
            return preview_of(self._state, self._recorded((gesture,)).pending)
        gestures = self._followed_by(gesture)
        if gestures and not loose_ends((pending := self._wired(gestures)).graph):
            with suppress(EditError):
                return preview_of(self._state, pending)
        return None

    def apply(self) -> None:
        if self.draft:
            self._apply_or_keep(self.draft.gestures)

    def undo(self) -> None:
        assert self.draft is not None
        *rest, last = self.draft.gestures
        self.draft = self._draft_of(tuple(rest), self._wired(tuple(rest)))
        self._undone, self._undone_at = [*self._undone, last], self._position()

    @property
    def can_redo(self) -> bool:
        """Whether a gesture is the last thing that was undone. It may be the one that began the draft."""
        return bool(self._undone) and (self.draft is not None or self._undone_at == self._position())

    def redo(self) -> None:
        if not self.can_redo:
            raise EditError("Cannot redo: nothing in the draft has been undone.")
        *rest, last = self._undone
        self.make(last)
        self._undone = rest

    def discard(self) -> None:
        self.draft, self._undone, self.notice = None, [], None

    def follow(self) -> None:
        """Moves the draft on to a model that was edited in another way, with each gesture that can still be made."""
        if self.draft is None:
            return
        with self._state.locked():
            if (old := self.draft) is None or old.base is self._state.revision.checked:
                return
            kept, pending, refusal = self._possible(old.gestures)
            new = self._draft_of(kept, pending)
            if self.draft is old:  # It may have been discarded meanwhile.
                self.draft = new
                if refusal:
                    self._undone = []
                    self.notice = f"The model was edited, so a change in the draft had to go. {refusal}"

    def _possible(self, gestures: tuple[Gesture, ...]) -> tuple[tuple[Gesture, ...], PendingEdits, str]:
        """Those that can be made, their edits, and why the first of the others cannot."""
        with suppress(EditError):
            return gestures, self._wired(gestures), ""
        kept: tuple[Gesture, ...] = ()
        pending, refusal = self._wired(kept), ""
        for gesture in gestures:
            try:
                pending, kept = self._wired((*kept, gesture)), (*kept, gesture)
            except EditError as error:
                refusal = refusal or str(error)
        return kept, pending, refusal

    def _followed_by(self, gesture: Gesture) -> tuple[Gesture, ...]:
        """A wire that mends the last cut cancels it, so the call comes back with all its arguments."""
        waiting = draft.gestures if (draft := self.draft) else ()
        return waiting[:-1] if gesture.mends and waiting and waiting[-1].cuts == gesture.mends else (*waiting, gesture)

    def _position(self) -> list[object]:
        """Where the editor stands among its edits. It is the same again after an undo and its redo, and only then."""
        revisions = [self._state.revision, *(step.revision for step in self._state.redoable[-1:])]
        return [weakref.ref(revision) for revision in revisions]

    def _recorded(self, gestures: tuple[Gesture, ...]) -> EditRecorder:
        recorder = EditRecorder(self._state)
        for gesture in gestures:
            gesture.perform(recorder)
        return recorder

    def _wired(self, gestures: tuple[Gesture, ...]) -> PendingEdits:
        """Refuses gestures that give no graph at all. On an empty canvas, the one unused layer becomes the output."""
        recorder = self._recorded(gestures)
        graph = recorder.pending.graph
        with refusing("connect these layers"):
            for *_, each in graph.models():
                call_order(each)
        ends = loose_ends(graph)
        has_no_output = all(graph.nodes[ref.layer].is_input for ref in graph.output_refs)
        if has_no_output and list(ends.values()) == [UNUSED] and not find(graph, *ends).is_input:
            recorder.set_outputs(list(ends))
        return recorder.pending

    def _apply_or_keep(self, gestures: tuple[Gesture, ...]) -> None:
        pending = self._wired(gestures)
        if loose_ends(pending.graph):
            self.draft = self._draft_of(gestures, pending)
            return
        try:
            apply(self._state, pending)
            self.draft = None
        except EditError as refusal:  # Only a plan can tell, since it may carry a width to layers that do not fit yet.
            self.draft = self._draft_of(gestures, pending, refusal)

    def _draft_of(
        self, gestures: tuple[Gesture, ...], pending: PendingEdits, refusal: EditError | None = None
    ) -> Draft | None:
        if not gestures:
            return None
        graph, base = pending.graph, self._state.revision.checked
        problems, paths = loose_ends(graph), dict(graph.walk())
        broken = [path for path, problem in problems.items() if problem == NO_INPUT]
        with self._state.context.active():
            checked, failures = check_partly(graph, base, broken)
        for path, node in paths.items():
            if path in failures:
                alone = len(node.calls[0].refs) == 1 and self._gestures.merges(node.class_name)
                problems[path] = Problem("invalid", "Needs a second input" if alone else failures[path])
        if refusal and not problems:
            problems[refusal.layer if refusal.layer in paths else ""] = Problem("invalid", refusal.cause)
        return Draft(gestures, base, graph, checked, problems)
