"""The script of an editor that was changed by mouse, for the page to keep where it outlives the kernel."""

import threading

from regraft.state.editor_state import EditorState
from regraft.state.journal import FitRecord, JournalEntry
from regraft.versions.script import JournalWriter
from regraft.widget.messages import KeptScriptView
from regraft.widget.watching import TimeShare

_SHARE_OF_TRAINING, _SECONDS_BETWEEN_UPDATES = 0.002, 5.0


class KeptScript:
    """Writing a new entry runs the user's constructors, so `update` must not run beside a cell's code.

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
            if self.is_wanted and list(map(id, entries)) != list(map(id, self._written)):
                self.view = KeptScriptView(
                    text=self._writer.script(entries),
                    model=self._state.revision.checked.graph.settings["name"],
                    edits=len(self._state.undoable),
                )
                self._written = entries
