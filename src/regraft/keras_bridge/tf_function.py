"""Names whose callers are still to be converted."""

from regraft.backend import backend

is_tracing = backend.is_tracing  # TEMPORARY
outside_trace = backend.outside_trace  # TEMPORARY
unconverted = backend.unconverted  # TEMPORARY
