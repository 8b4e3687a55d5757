"""Files that people published. They are not part of the project, so tests skip where they are absent."""

import pytest
from project import ROOT

FOLDER = ROOT.parent / "shared/models"


def sample(name):
    if not (FOLDER / name).exists():
        pytest.skip(f"{FOLDER} is absent.")
    return FOLDER / name
