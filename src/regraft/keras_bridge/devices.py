"""Names whose callers are still to be converted."""

from regraft.backend import backend

beside = backend.beside  # TEMPORARY
default_device = backend.default_device  # TEMPORARY
on_device = backend.on_device  # TEMPORARY
