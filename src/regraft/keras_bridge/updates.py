"""Names whose callers are still to be converted."""

from regraft.backend import backend
from regraft.keras_bridge.internals import before_update as before_update  # TEMPORARY

dense = backend.dense  # TEMPORARY
