"""An install gives a working widget, with no Node within its reach."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from lab import open_notebook

ROOT = Path(__file__).parents[2]
SHOW = """
import sys
sys.path.insert(0, {target!r})
import keras, regraft
layers = [keras.Input((2,), name="in"), keras.layers.Dense(2, name="a"), keras.layers.Dense(2, name="b")]
editor = regraft.Editor(keras.Sequential(layers))
editor
"""


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_works_without_node(origin, lab, browser, tmp_path):
    programs, target = tmp_path / "programs", tmp_path / "site"
    programs.mkdir()

    def pip(*arguments):
        command = [
            sys.executable,
            "-m",
            "pip",
            *arguments,
            "--quiet",
            "--no-deps",
            "--no-build-isolation",
            "--no-index",
        ]
        subprocess.run(command, check=True, env={**os.environ, "PATH": str(programs)})

    if origin == "wheel":
        pip("wheel", str(ROOT), "--wheel-dir", str(tmp_path))
        requirement = str(next(tmp_path.glob("regraft-*.whl")))
    else:
        git = shutil.which("git")
        if git is None or not (ROOT / ".git").exists():
            pytest.skip("this is not a git checkout")
        if os.name == "nt":
            programs = Path(git).parent
        else:
            (programs / "git").symlink_to(git)
        requirement = f"git+{ROOT.as_uri()}"
    assert shutil.which("node", path=programs) is None
    pip("install", requirement, "--target", str(target))
    assert (target / "regraft" / "py.typed").exists()

    with open_notebook(lab, browser, 1) as notebook:
        notebook.run_cell(0, SHOW.format(target=str(target)))
        notebook.view().layer("a").click(timeout=120_000)
        notebook.page.keyboard.press("Delete")
        notebook.view().expect_layers("in", "b")
        assert Path(notebook.value("regraft.__file__")).is_relative_to(target)
