"""What the widget needs of ipywidgets, ipykernel and IPython beyond their public names."""

import weakref
from typing import Any

import ipywidgets
from IPython.core.getipython import get_ipython
from ipywidgets.widgets import widget as widgets


def open_widgets() -> dict[str, Any]:
    """By their ids. ipywidgets 7 keeps them on the class. A release that has neither keeps them where it likes."""
    held: dict[str, Any] = (
        widgets._instances if hasattr(widgets, "_instances") else vars(widgets.Widget).get("widgets", {})
    )
    return held


def widgets_of(kind: type) -> list[Any]:
    return [each for each in list(open_widgets().values()) if issubclass(type(each), kind)]


def boxes_around(widget: Any) -> list[Any]:
    return [box for box in widgets_of(ipywidgets.Box) if widget in box.children]


def hold_weakly(widget: Any) -> None:
    """ipywidgets holds every open widget, but one that no page has shown must not keep its editor alive.

    It still works, in a box too. When nothing else refers to it, it is closed.
    """
    if widget.comm is None:
        return
    handler = weakref.WeakMethod(widget._handle_msg)

    def handle(message: Any) -> None:
        if method := handler():
            method(message)

    open_widgets()[widget.model_id] = weakref.proxy(widget)
    widget.comm.on_msg(handle)


def hold(widget: Any) -> None:
    """Until it is closed."""
    if widget.comm is not None:
        open_widgets()[widget.model_id] = widget


def keep_to_the_pages_subshell(widget: Any) -> None:
    """ipykernel 7.4 queues the page's messages behind whichever shell last sent one.

    In a foreground `fit` that is the busy one, and Pause would never arrive.
    """
    if hasattr(widget.comm, "_reply_subshell_for"):
        widget.comm._reply_subshell_for = lambda _message, chosen: chosen


def parent_message() -> dict[str, Any]:
    """What the kernel takes this thread to be answering. For a background thread, that is whatever came in last."""
    kernel = getattr(get_ipython(), "kernel", None)
    return {} if kernel is None else dict(kernel.get_parent())


def request_for_state(widget: Any) -> str | None:
    """The id of the parent message, if it asks for this widget's whole state."""
    asked = (message := parent_message()).get("content", {})
    is_for_it = widget.comm is not None and asked.get("comm_id") == widget.model_id
    return message["msg_id"] if is_for_it and asked.get("data", {}).get("method") == "request_state" else None


def is_cell_running() -> bool:
    return (shell := get_ipython()) is not None and shell.displayhook.exec_result is not None


def cell_id_in(message: dict[str, Any]) -> str | None:
    """Not every host says which cell it runs."""
    metadata = message.get("metadata", {})
    found: str | None = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
    return found


def output_history(shell: Any) -> list[Any]:
    """An item for each reference that IPython keeps to a cell's result: in `Out`, and as `_`, `_7` and the like."""
    hidden, hook = shell.user_ns_hidden, shell.displayhook
    named = [value for name, value in list(shell.user_ns.items()) if name in hidden and hidden[name] is value]
    latest = getattr(shell.last_execution_result, "result", None)
    return [*shell.history_manager.output_hist.values(), *hidden.values(), *named, hook._, hook.__, hook.___, latest]


def user_variables(shell: Any) -> dict[str, Any]:
    """Those that IPython did not make."""
    hidden = shell.user_ns_hidden
    return {name: value for name, value in list(shell.user_ns.items()) if hidden.get(name, hidden) is not value}
