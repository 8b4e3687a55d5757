"""Closing an editor that has been shown, once no view and nothing in the user's code reaches it.

Python cannot see to that. ipywidgets holds whatever was shown, and IPython holds each cell's result and the last error.
"""

import gc
import sys
import threading
import traceback
from collections import deque
from contextlib import suppress
from types import FrameType, FunctionType, ModuleType
from typing import Any

import ipywidgets
import traitlets.config

from regraft.widget.jupyter_internals import (
    boxes_around,
    cell_id_in,
    output_history,
    parent_message,
    user_variables,
    widgets_of,
)

_CLOSED_KEPT = 50
_NO_CELL = ""
_closed: deque[tuple[str, str]] = deque(maxlen=_CLOSED_KEPT)
_latest_in: dict[str, str] = {}


def successors() -> dict[str, str | None]:
    """For the id of each widget that was closed here, that of the one which its cell shows now, if any."""
    closed = dict(_closed.copy())
    return {old: None if (new := _latest_in.get(cell)) in closed else new for old, cell in closed.items()}


class Lifetime:
    """Where one editor is shown, and what it is called. When in doubt, the editor lives.

    A view is a cell's output, so it outlasts a reload of the page, and ends when that cell runs again.

    Attributes:
        lost_name: The variable that used to hold the editor, if the user's variables no longer lead to it.
    """

    def __init__(self, editor: Any) -> None:
        self.editor = editor
        self.lost_name: str | None = None
        self._name: str | None = None
        self._shown_by: dict[str, str] = {}  # For each cell, the run of it.
        self._last_cell = _NO_CELL
        self._is_on_a_page = self._has_collected = False

    def displayed(self, widget_id: str) -> None:
        cell, run = _running_cell()
        if any(output.msg_id for output in widgets_of(ipywidgets.Output)):  # That may be anywhere.
            cell = _NO_CELL
        self._shown_by[cell], self._last_cell = run, cell
        if cell != _NO_CELL:
            _latest_in[cell] = widget_id

    def heard_from_a_view(self) -> None:
        if not self._is_on_a_page and not self._shown_by:  # It is in a box, or in an output that was pasted.
            self._shown_by[_NO_CELL] = ""
        self._is_on_a_page = True

    def left_the_page(self) -> None:
        self._shown_by, self._is_on_a_page = {}, False

    def follow_cell(self, shell: Any) -> None:
        """Takes up what the cell that is running, or has just run, did to the editor's name and its views."""
        variables = user_variables(shell)
        name = next((name for name, value in variables.items() if value is self.editor), None)
        has_lost_name = name is None and self._name is not None
        if name is not None:
            self.lost_name, self._has_collected = None, False
        elif has_lost_name and not self._is_among(variables, shell, self.editor):
            self.lost_name = self._name
        self._name = name
        cell, run = _running_cell()
        # Where cells go by their code, the same code may be another cell. It is not, if it has taken the name away.
        is_that_cell = cell != _NO_CELL and (has_lost_name or cell_id_in(parent_message()) is not None)
        if is_that_cell and self._shown_by.get(cell, run) != run:
            del self._shown_by[cell]

    def close_if_unreached(self, shell: Any, widget: Any) -> bool:
        if self._name is not None or self._shown_by or (self._is_on_a_page and boxes_around(widget)):
            return False
        if self._has_other_holders(shell) or self._is_among(user_variables(shell), shell, self.editor, widget):
            return False
        _closed.append((widget.model_id, self._last_cell))
        for box in boxes_around(widget):
            notice = ipywidgets.Label("This editor was replaced, and has been closed.")
            box.children = [notice if child is widget else child for child in box.children]
        self.editor.close()
        return True

    def _has_other_holders(self, shell: Any) -> bool:
        """By the count of references, so that none is missed: one in a module, a thread or a button's callback."""
        if self._count_others(shell):
            self._leave_last_error()
        if self._count_others(shell) and not self._has_collected:
            self._has_collected = True
            gc.collect()
        return self._count_others(shell) != 0

    def _count_others(self, shell: Any) -> int:
        kept = sum(each is self.editor for each in output_history(shell))
        observers = [
            each for kinds in self.editor._trait_notifiers.values() for some in kinds.values() for each in some
        ]
        owners = {id(owner): owner for each in observers if (owner := getattr(each, "__self__", None)) is not None}
        links = [each for each in owners.values() if isinstance(each, traitlets.link | traitlets.directional_link)]
        linked = sum(end[0] is self.editor for link in links for end in (link.source, link.target))
        return sys.getrefcount(self.editor) - kept - linked - 2  # The attribute, and the argument.

    def _leave_last_error(self) -> None:
        """The traceback that is kept for `%debug` holds the editor, if one of its methods raised."""
        frames = [frame for frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None))]
        ours = [frame for frame in frames if str(frame.f_globals.get("__name__")).startswith("regraft.")]
        if any(frame.f_locals.get("self") is self.editor for frame in ours):
            for frame in ours:
                with suppress(RuntimeError):  # It is still running.
                    frame.clear()
                    len(frame.f_locals)  # Before Python 3.13 this is a copy, which only a new look brings up to date.

    def _is_among(self, variables: dict[str, Any], shell: Any, *wanted: Any) -> bool:
        """Whether the variables lead to one of them, through lists, objects or closures, nearest first.

        It does not look into other editors, which are large.
        """
        targets = set(map(id, wanted))
        seen = {id(each) for each in (shell.events, shell.user_ns, shell.history_manager.output_hist)}
        level = list(variables.values())
        while level:
            if not targets.isdisjoint(map(id, level)):
                return True
            new = {id(each): each for each in filter(gc.is_tracked, level) if id(each) not in seen}
            seen.update(new)
            level = [part for each in new.values() if type(each) is not type(self.editor) for part in _parts_of(each)]
        return False


def _parts_of(thing: Any) -> list[Any]:
    """Modules, classes, frames and the kernel's own objects lead to everything, the registry of widgets included."""
    kind = type(thing)
    if kind is FunctionType:
        return [thing.__closure__, thing.__defaults__, thing.__kwdefaults__]
    if issubclass(kind, ModuleType | type | FrameType | threading.Thread | traitlets.config.Configurable):
        return []
    return gc.get_referents(thing)


def _running_cell() -> tuple[str, str]:
    """Its id, or else its code, and an id of this run of it."""
    message = parent_message()
    if message.get("msg_type") != "execute_request" or threading.current_thread() is not threading.main_thread():
        return _NO_CELL, ""
    return cell_id_in(message) or message["content"]["code"], message["msg_id"]
