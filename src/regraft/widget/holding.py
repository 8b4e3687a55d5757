"""ipywidgets holds every open widget. One that no page has shown must not keep its editor alive."""

import weakref
from typing import Any

from ipywidgets.widgets import widget as widgets


def open_widgets() -> dict[str, Any]:
    """By their ids. ipywidgets 7 keeps them on the class. A release that has neither keeps them where it likes."""
    held: dict[str, Any] = (
        widgets._instances if hasattr(widgets, "_instances") else vars(widgets.Widget).get("widgets", {})
    )
    return held


def hold_weakly(widget: Any) -> None:
    """It still works, in a box too. When nothing else refers to it, it is closed."""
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
