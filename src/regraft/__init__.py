"""Edit a live Keras model as a graph, and go on training with what it has learned.

Start with `Editor`. Only the names in `__all__` are public. The submodules are not, and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from regraft.errors import EditError, FormatError
from regraft.report import Report

__all__ = ["EditError", "Editor", "FormatError", "Report", "load", "read_model", "sync", "transfer"]

if TYPE_CHECKING:
    from regraft.editor.editor import Editor
    from regraft.editor.functions import load, read_model, sync, transfer
else:
    # Keras takes seconds to import, so it waits until someone asks for what needs it.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'regraft' has no attribute {name!r}")
        return getattr(import_module("regraft.editor.editor" if name == "Editor" else "regraft.editor.functions"), name)

    def __dir__() -> list[str]:
        return list(__all__)
