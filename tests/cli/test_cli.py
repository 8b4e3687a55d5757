import io
import json
import runpy
import subprocess
import sys
import warnings
from importlib.metadata import version
from pathlib import Path

import internals
import keras
import pytest
import zoo
from models import mlp, same, values
from project import ROOT

import regraft
from regraft.cli.commands import main


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)


@pytest.fixture
def model():
    model = zoo.scrambled(mlp(optimizer=None))
    model.save("m.keras")
    return model


@pytest.mark.parametrize(("option", "text"), [("--version", f"regraft {version('regraft')}"), ("--help", "convert")])
def test_help_and_version_do_not_wait_for_keras(option, text):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "regraft", option],
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    assert (done.returncode, text in done.stdout) == (0, True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "regraft.cli.commands" in imported
    assert not imported & {"keras", "tensorflow", "numpy", "jupyterlab"}


def test_weights_come_through_a_chain_of_conversions(model):
    assert main(["convert", "m.keras", "a.regraft"]) == 0
    assert main(["convert", "a.regraft", "web", "--format", "tfjs"]) == 0
    assert main(["convert", "web/model.json", "b.json"]) == 0
    assert main(["convert", "web", "b.weights.h5"]) == 0
    assert main(["convert", "b.json", "c.keras", "--weights", "b.weights.h5"]) == 0
    assert same(values(keras.saving.load_model("c.keras")), values(model))


def test_an_architecture_without_weights_is_converted_with_a_warning(model):
    Path("m.json").write_text(model.to_json(), encoding="utf-8")
    with pytest.warns(UserWarning, match="holds no weights"):
        assert main(["convert", "m.json", "new.keras"]) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.keras", "out.svg"], 'Cannot read "missing.keras"'),
        (["m.keras", "out.txt"], 'Cannot export "out.txt": its name gives no format'),
        (["m.keras", "out", "--format=nope"], 'no format "nope"'),
        (["m.keras", "m.keras/out.regraft"], "m.keras"),
    ],
)
def test_an_error_is_one_line_and_a_status(arguments, message, model, capsys):
    assert main(["convert", *arguments]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("regraft: ")
    assert message in line
    assert [each.name for each in Path().iterdir()] == ["m.keras"]


def test_open_refuses_a_bad_file_before_it_writes_or_starts_anything(monkeypatch, capfd):
    internals.instead_of_starting_jupyterlab(monkeypatch, lambda notebook: pytest.fail("JupyterLab was started."))
    Path("empty.keras").touch()
    assert main(["open", "empty.keras"]) == 1
    assert 'regraft: Cannot read "empty.keras": the file is empty' in (errors := capfd.readouterr().err)
    assert "Traceback" not in errors
    assert [each.name for each in Path().iterdir()] == ["empty.keras"]


def test_without_jupyterlab_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "jupyterlab", None)
    assert main(["demo"]) == 1
    assert "pip install jupyterlab" in capsys.readouterr().err


def first_cell_of(path):
    return json.loads(path.read_bytes())["cells"][0]["source"]


def test_a_file_name_stays_text(model):
    name = "it's {a} #1 é.keras" if sys.platform == "win32" else "it's {a}\")\n#\\ é.keras"
    notebook = internals.notebook_for(Path("m.keras").rename(name))
    exec(first_cell_of(notebook), scope := {})
    assert same(values(scope["editor"].model), values(model))


def test_a_workspace_comes_with_its_history(editor):
    editor.log(loss=0.5)
    editor.save("work.regraft")
    notebook = internals.notebook_for(Path("work.regraft"), is_workspace=True)
    exec(first_cell_of(notebook), scope := {})
    assert isinstance(scope["editor"], regraft.Editor)
    assert scope["editor"].history == {"loss": [0.5]}


def test_no_notebook_is_overwritten_and_one_for_the_same_file_is_used_again():
    Path("m.ipynb").write_text("mine", encoding="utf-8")
    first = internals.notebook_for(Path("m.keras"))
    worked_on = first.read_text(encoding="utf-8").replace("# To train", "# My notes")
    first.write_text(worked_on, encoding="utf-8")
    assert internals.notebook_for(Path("m.keras")) == first
    internals.notebook_for(Path("m.h5"))
    assert sorted(each.name for each in Path().iterdir()) == ["m-2.ipynb", "m-3.ipynb", "m.ipynb"]
    assert [Path(name).read_text(encoding="utf-8") for name in ("m.ipynb", "m-2.ipynb")] == ["mine", worked_on]


@pytest.fixture
def demo(monkeypatch):
    """Runs `regraft demo`, and gives the notebook that JupyterLab would open."""
    opened = []
    internals.instead_of_starting_jupyterlab(monkeypatch, opened.append)

    def demo():
        assert main(["demo"]) == 0
        return opened.pop()

    return demo


def test_the_demo_is_a_fresh_copy_once_the_last_was_changed(demo):
    first = demo()
    assert demo() == first
    first.write_text(first.read_text(encoding="utf-8").replace("import ", "import os, "), encoding="utf-8")
    assert demo().read_text("utf-8") == (ROOT / "notebooks/quickstart.ipynb").read_text("utf-8")
    assert "import os, " in first.read_text(encoding="utf-8")


def test_the_demo_of_a_clone_opens_its_own_quickstart(demo, monkeypatch):
    script, started = runpy.run_path(str(ROOT / "run.py"))["main"], []
    script.__globals__.update(install=lambda _: None, run=lambda *arguments: started.append(arguments))
    script(["demo"])
    [(command, folder)] = started
    monkeypatch.chdir(folder)
    assert command[1:] == ["-m", "regraft", "demo"] and demo() == ROOT / "notebooks/quickstart.ipynb"


def lessons_in(folder):
    return {each.name: each.read_bytes() for each in (folder / "lessons").glob("*.ipynb")}


def test_the_demo_brings_the_lessons_and_overwrites_none(demo):
    folder, shipped = demo().parent, lessons_in(ROOT / "notebooks")
    assert lessons_in(folder) == shipped and len(shipped) == 9
    changed, deleted = sorted(shipped)[:2]
    Path("lessons", changed).write_bytes(b"mine")
    Path("lessons", deleted).unlink()
    demo()
    assert lessons_in(folder) == {**shipped, changed: b"mine"}


def test_a_file_in_the_place_of_the_lessons_does_not_stop_the_demo(capsys, demo):
    Path("lessons").write_bytes(b"mine")
    assert demo().is_file()
    assert "the lessons cannot be put in" in capsys.readouterr().err
    assert Path("lessons").read_bytes() == b"mine"


@pytest.mark.parametrize(("file", "name"), [("con!.h5", "model_con"), ("(NUL).v2.h5", "NUL_.v2"), ("conv.h5", "conv")])
def test_a_notebook_is_not_named_after_a_device_of_windows(file, name):
    assert internals.notebook_for(Path(file)).stem == name


def test_a_console_that_lacks_a_letter_gets_an_escape(model, monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["convert", "m.keras", "é模.svg"]) == 0
    assert console.buffer.getvalue().startswith(b'Wrote "\xe9\\u6a21.svg": ')
