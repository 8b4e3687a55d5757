"""Names whose callers are still to be converted."""

from regraft.keras_bridge.internals import count_as_called as count_as_called  # TEMPORARY
