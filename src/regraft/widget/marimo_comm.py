"""What the widget needs in marimo, which has a comm of its own, and no IPython to tell of cells and names."""

import weakref
from typing import Any


def is_in_marimo(widget: Any) -> bool:
    return bool(getattr(widget.comm, "kernel", None) == "marimo")


def outlast_the_cell(widget: Any) -> None:
    """marimo closes a comm when the cell that opened it runs again, and that may be one that only shows the editor.

    So the comm stays open, and the widget is told in its place.
    """
    reference, close = weakref.ref(widget), widget.comm.close

    def close_if_ours_is(**options: Any) -> None:
        if (ours := reference()) is None or ours._handler is None:
            close(**options)
        else:
            ours._close_with_the_editor()

    widget.comm.close = close_if_ours_is
