"""`python run.py colab` installs the versions that Colab has. These tests are about that environment itself."""

import json
import runpy
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from project import ROOT

pytestmark = [
    pytest.mark.colab,
    pytest.mark.skipif(Path(sys.prefix).name != ".venv-colab", reason="it needs `python run.py colab`"),
]


def test_the_tests_run_on_those_versions():
    pinned = dict(each.split("==") for each in runpy.run_path(str(ROOT / "run.py"))["colab_versions"]())
    assert {name: version(name) for name in pinned} == pinned
    assert sys.version_info[:2] == (3, 13)


def test_installing_regraft_upgrades_nothing():
    """With no index, pip fails if it wants any other version of anything."""
    command = [sys.executable, "-m", "pip", "install", str(ROOT), "--dry-run", "--quiet", "--report=-"]
    report = subprocess.run([*command, "--no-index", "--no-build-isolation"], check=True, stdout=subprocess.PIPE).stdout
    assert [each["metadata"]["name"] for each in json.loads(report)["install"]] == ["regraft"]
