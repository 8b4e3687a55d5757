"""Telling the user what was changed or left behind in reading."""

import inspect
import warnings
from pathlib import Path


def tell(note: str) -> None:
    """Warns from the user's own line, so that Python shows the note again for another file."""
    package, frame, level = str(Path(__file__).parents[2]), inspect.currentframe(), 1
    while frame and (frame.f_code.co_filename.startswith(package) or frame.f_globals.get("__name__") == "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(note, stacklevel=level)
