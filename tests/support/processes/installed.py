"""An installed regraft, under a locale that knows only ASCII. Whatever opens a file with no encoding is an error."""

import contextlib
import io
import json
import locale
import os
import runpy
import sys
import warnings
from pathlib import Path

import internals
import keras
import numpy as np
import pytest
from apart import run_cases

import regraft
from regraft.cli.commands import main

# As the command line would get it. Where file names are bytes, it is not text in this locale.
NAME = os.fsdecode("modèle 模型".encode()) if os.name == "posix" else "modèle 模型"
X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")


def case_it_is_the_installed_one_and_the_locale_is_not_utf_8():
    assert Path(regraft.__file__).is_relative_to(os.environ["SITE"])
    assert sys.platform == "darwin" or "utf" not in locale.getencoding().lower()


def case_the_quickstart_runs():
    opened, scope = [], {}
    with pytest.MonkeyPatch.context() as patch:
        internals.instead_of_starting_jupyterlab(patch, opened.append)
        assert main(["demo"]) == 0
    assert len(list(Path("lessons").iterdir())) == 9
    with contextlib.redirect_stdout(io.StringIO()):
        for cell in json.loads(opened[0].read_bytes())["cells"]:
            exec("".join(cell["source"]) if cell["cell_type"] == "code" else "", scope)
    with scope["editor"] as editor:
        assert editor.history["val_accuracy"][-1] > 0.85


def case_names_come_through_every_file():
    model = keras.Sequential([keras.Input((3,), name="entrée"), keras.layers.Dense(2, name="层")], name="réseau")
    expected, editor = keras.ops.convert_to_numpy(model(X)), regraft.Editor(model)
    editor.checkpoint("début\n二")
    editor.save(f"{NAME}.regraft")
    assert list(regraft.load(f"{NAME}.regraft").checkpoints) == ["début\n二"]
    for suffix in (".keras", ".json", ".weights.h5", ".py", ".svg"):
        assert main(["convert", f"{NAME}.regraft", NAME + suffix]) == 0
    assert main(["convert", f"{NAME}.regraft", NAME, "--format=tfjs"]) == 0
    assert "层" in Path(f"{NAME}.svg").read_text(encoding="utf-8")
    notebook = internals.notebook_for(Path(f"{NAME}.regraft"), is_workspace=True)
    exec(json.loads(notebook.read_bytes())["cells"][0]["source"], scope := {})
    models = [
        scope["editor"].model,
        regraft.read_model(f"{NAME}.keras"),
        regraft.read_model(f"{NAME}.json", weights=f"{NAME}.weights.h5"),
        runpy.run_path(f"{NAME}.py")["load_model"](),
    ]
    assert [each.layers[-1].name for each in models] == ["层"] * 4
    for each in (*models, regraft.read_model(NAME)):
        np.testing.assert_allclose(keras.ops.convert_to_numpy(each(X)), expected, atol=1e-6)


if __name__ == "__main__":
    os.chdir(os.environ["FOLDER"])
    warnings.filterwarnings("error", category=EncodingWarning, module="regraft")
    run_cases(globals())
