"""Names whose callers are still to be converted."""

from regraft.keras_bridge.internals import keras_files

file_utils = keras_files  # TEMPORARY
