"""Files that people published. They are not part of the project, so tests skip where they are absent."""

from pathlib import Path

import pytest

FOLDER = Path(__file__).resolve().parents[2] / "shared/models"


def sample(name):
    if not (FOLDER / name).exists():
        pytest.skip(f"{FOLDER} is absent.")
    return FOLDER / name
