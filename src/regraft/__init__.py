"""Edit a live Keras model as a graph, and go on training with what it has learned."""

from typing import TYPE_CHECKING

from regraft.errors import EditError
from regraft.report import Report

__all__ = ["EditError", "Editor", "Report"]

if TYPE_CHECKING:
    from regraft.editor import Editor
else:
    # Keras takes seconds to import, so it waits until someone asks for the editor.
    def __getattr__(name: str) -> type:
        if name != "Editor":
            raise AttributeError(f"module 'regraft' has no attribute {name!r}")
        from regraft.editor import Editor

        return Editor

    def __dir__() -> list[str]:
        return list(__all__)
