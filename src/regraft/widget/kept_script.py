"""The script of an editor that was changed by mouse, for the page to keep where it outlives the kernel."""

import threading
from contextlib import nullcontext

from regraft.state.editor_state import EditorState
from regraft.state.journal import FitRecord, JournalEntry
from regraft.versions.script import JournalWriter
from regraft.widget.messages import KeptScriptView
from regraft.widget.watching import TimeShare

_SHARE_OF_TRAINING, _SECONDS_BETWEEN_UPDATES = 0.002, 5.0


class KeptScript:
    """Writing a new entry runs the user's constructors, so `update` must not run beside a cell's code.

    Nor beside a step, which may draw from the same generators. `update` sees to that.

    Attributes:
        is_wanted: Whether the page has changed anything. What cells did is in the notebook already.
        share: Says when it is due again during training.
    """

    def __init__(self, state: EditorState) -> None:
        self.view: KeptScriptView | None = None
        self.is_wanted = False
        self.share = TimeShare(_SHARE_OF_TRAINING, _SECONDS_BETWEEN_UPDATES)
        self._state = state
        self._writer = JournalWriter(state.journal.prologue, state.context)
        self._written: list[JournalEntry | FitRecord] = []
        self._writing = threading.Lock()

    def update(self) -> None:
        with self._writing, self.share.spending():
            entries = self._state.journal.entries()
            if list(map(id, entries)) == list(map(id, self._written)):
                return
            has_news = not _changes_in(entries) <= _changes_in(self._written)
            with self._state.locked() if has_news and self._state.run.is_running else nullcontext():
                text = self._writer.script(entries)
            name = self._state.revision.checked.graph.settings["name"]
            self.view, self._written = KeptScriptView(text=text, model=name, edits=len(self._state.undoable)), entries


def _changes_in(entries: list[JournalEntry | FitRecord]) -> set[int]:
    """The ids of all but the runs themselves, whose records are new after each batch."""
    fits = [entry for entry in entries if isinstance(entry, FitRecord)]
    during = [change for fit in fits for changes in fit.changes.values() for change in changes]
    return {id(entry) for entry in (*entries, *during) if not isinstance(entry, FitRecord)}
