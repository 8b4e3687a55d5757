"""ipywidgets holds every open widget. One that no page has shown must not keep its editor alive."""

import weakref
from typing import Any

from ipywidgets.widgets import widget as widgets


def hold_weakly(widget: Any) -> None:
    """It still works, in a box too. When nothing else refers to it, it is closed."""
    if not hasattr(widgets, "_instances") or widget.comm is None:
        return
    handler = weakref.WeakMethod(widget._handle_msg)

    def handle(message: Any) -> None:
        if method := handler():
            method(message)

    widgets._instances[widget.model_id] = weakref.proxy(widget)
    widget.comm.on_msg(handle)


def hold(widget: Any) -> None:
    """Until it is closed."""
    if hasattr(widgets, "_instances") and widget.comm is not None:
        widgets._instances[widget.model_id] = widget
