"""Names whose callers are still to be converted."""

from regraft.backend.strategies import agreed_arrays as agreed_arrays  # TEMPORARY
from regraft.backend.strategies import agreed_number as agreed_number  # TEMPORARY
