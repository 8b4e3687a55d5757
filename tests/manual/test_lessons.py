"""The lessons, in a real kernel. What they claim, and the reader's mouse steps, are in `lesson_steps.py`."""

import ast
import os
import re
import textwrap
import time
import uuid

import keras
import nbformat
import pytest
from jupyter_core.utils import run_sync
from lesson_steps import CLAIMS, MOUSE, SOLUTIONS, train
from nbclient import NotebookClient
from numpy.testing import assert_allclose
from project import ROOT

LESSONS = {path.stem: path for path in sorted((ROOT / "notebooks" / "lessons").glob("*.ipynb"))}
WITH_OWN_LOOP = "6_two_headed_agent"
SLOW_STEPS = {"cure", "write", "heads", "scratch"}  # Only the thorough form does these by mouse too.
WIDGET = "application/vnd.jupyter.widget-view+json"

# The first import of Matplotlib on a machine may say that it is looking for fonts.
NOTE_CONNECTIONS = """
import sys
import matplotlib.font_manager
sys.connections = []
sys.addaudithook(lambda event, _, note=sys.connections.append: event == "socket.connect" and note(event))
"""


class Kernel:
    """Runs cells, and speaks to the widget that was last displayed as its page would."""

    def __init__(self, client):
        self.client, self.widget, self.editor, self.printed = client, None, None, ""

    def run(self, source):
        cell = nbformat.v4.new_code_cell(source)
        self.client.nb.cells[:] = [cell]
        return self.client.execute_cell(cell, 0).outputs

    def value(self, expression):
        outputs = self.run(f"print(repr({expression}))")
        return ast.literal_eval("".join(each.text for each in outputs if each.get("name") == "stdout"))

    def play(self, cell):
        outputs = self.run(cell.source)
        self.printed = "".join(output.get("text", "") for output in outputs)
        assert [output.text for output in outputs if output.get("name") == "stderr"] == []
        if cell.id.endswith("-graph"):
            self.widget, self.editor = outputs[-1].data[WIDGET]["model_id"], cell.source.splitlines()[-1]

    def false_claims(self, claims):
        self.run(f"PRINTED = {self.printed!r}")
        return [words for words, check in claims.items() if not self.value(f"bool({check})")]

    def press(self, request):
        """Gives the error that the page would show, or None."""
        client, name = self.client.kc, uuid.uuid4().hex
        content = {"comm_id": self.widget, "data": {"method": "custom", "content": {"id": name, **request}}}
        client.shell_channel.send(client.session.msg("comm_msg", content))
        while True:
            message = run_sync(client.get_iopub_msg)(timeout=120)
            reply = message["content"]["data"].get("content", {}) if message["msg_type"] == "comm_msg" else {}
            if reply.get("request") == name:
                return reply["error"]

    def press_and_wait(self, request):
        assert self.press(request) is None
        while task := self.shown("_task"):
            assert task["error"] is None
            time.sleep(0.1)
        self.run(f"{self.editor}.wait()")
        if request["type"] == "control":
            while (control := self.shown("_control"))["state"] != "idle":
                time.sleep(0.2)
            assert control["error"] is None
        assert self.shown("_draft") is None

    def shown(self, trait):
        return self.value(f"{self.editor}.widget.get_state({trait!r})")[trait]

    def leave_training(self):
        refusal = self.press(train(100_000))
        assert (refusal is None) == self.value(f"{self.editor}.data is not None"), refusal

    def weights(self):
        return self.value(f"[float(abs(each).mean()) for each in {self.editor}.model.get_weights()]")


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lessons")
    client = NotebookClient(nbformat.v4.new_notebook(), kernel_name="python3", store_widget_state=False)
    # As a reader's kernel: under pytest, one does not pass on what TensorFlow's C++ writes.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("TF_", "PYTEST_"))}
    with client.setup_kernel(cwd=str(folder), env={**env, "IPYTHONDIR": str(folder / "ipython")}):
        kernel = Kernel(client)
        kernel.run(NOTE_CONNECTIONS)
        yield kernel


def cells_of(lesson, kind):
    return {cell.id: cell for cell in nbformat.read(LESSONS[lesson], 4).cells if cell.cell_type == kind}


@pytest.mark.parametrize("lesson", LESSONS)
def test_a_lesson_asks_has_steps_that_start_with_a_rewind_and_ends_with_exercises(lesson):
    notebook, code, text = nbformat.read(LESSONS[lesson], 4), cells_of(lesson, "code"), cells_of(lesson, "markdown")
    nbformat.validate(notebook)
    assert re.match(r"# .*\?\n", notebook.cells[0].source)
    assert text["exercises"].source.startswith("## Exercises")
    assert re.search(r'editor\.export\("\w+\.html"\)', notebook.cells[-1].source)
    assert 0 < code["data"].source.index('TF_CPP_MIN_LOG_LEVEL="3"') < code["data"].source.index("import keras")
    assert [cell.id for cell in code.values() if cell.outputs or cell.execution_count] == []

    words = "\n".join(cell.source for cell in text.values())
    steps = [name.removesuffix("-graph") for name in code if name.endswith("-graph")]
    assert len(re.findall(r"^## Step \d\. .*\?$", words, re.MULTILINE)) == len(steps)
    assert steps == list(MOUSE[lesson])
    for step in steps:
        rewind = code[step].source.splitlines()[0]
        assert re.fullmatch(r'\w+\.rewind\(".+"\)', rewind)
        assert code[f"{step}-graph"].source.startswith(rewind)

    assert {*steps} <= CLAIMS[lesson].keys() <= code.keys()
    assert [claim for claims in CLAIMS[lesson].values() for claim in claims if claim not in words] == []
    assert [
        cell.id for cell in code.values() if re.search(r"\._(?!_)|from regraft|import regraft\.", cell.source)
    ] == []


def test_the_quickstart_and_the_manual_name_every_lesson():
    last_cell = nbformat.read(ROOT / "notebooks" / "quickstart.ipynb", 4).cells[-1].source
    assert re.findall(r"\]\(lessons/(\w+)\.ipynb\)", last_cell) == list(LESSONS)
    manual = (ROOT / "docs" / "lessons.md").read_text(encoding="utf-8")
    assert re.findall(r"^\| `(\w+)\.ipynb`", manual, re.MULTILINE) == list(LESSONS)


@pytest.mark.parametrize("lesson", LESSONS)
def test_the_check_of_an_exercise_says_by_how_much_each_condition_is_missed(lesson, capsys):
    names = {}
    exec(cells_of(lesson, "code")["goal"].source.partition("\n\n\n")[0], names)
    names["check"](("A", 0.925, "at least", 0.95), ("B", 3466, "at most", 2000), ("C", 9, "at least", 9))
    names["check"](("A", float("nan"), "at least", 0.95))
    names["check"](("A", 0.95, "at least", 0.95), ("B", 2000, "at most", 2000))
    lines = capsys.readouterr().out.splitlines()
    assert lines[:4] == [
        "A: 92.5%, and the goal is at least 95.0%. Missed by 2.5 points.",
        "B: 3,466, and the goal is at most 2,000. Missed by 1,466.",
        "C: 9, and the goal is at least 9. Met.",
        "Not yet: 2 of 3 missed.",
    ]
    assert (lines[5], lines[-1]) == ("Not yet: 1 of 1 missed.", "Solved.")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("twice", [False, pytest.param(True, marks=pytest.mark.thorough)], ids=["once", "twice"])
@pytest.mark.parametrize("lesson", LESSONS)
def test_each_cell_shows_what_the_text_claims_and_does_as_the_mouse_and_the_exercise_can_be_solved(
    kernel, lesson, twice
):
    """With `twice`, each cell also runs before the mouse, which then leaves the editor training."""
    if lesson == WITH_OWN_LOOP and keras.backend.backend() != "tensorflow":
        pytest.skip("It chooses TensorFlow, which takes a kernel of its own.")
    kernel.run("%reset -f")
    cells = cells_of(lesson, "code")

    def play_and_check(name):
        kernel.play(cells[name])
        assert kernel.false_claims(CLAIMS[lesson].get(name, {})) == [], kernel.printed

    for name, cell in cells.items():
        weights = []
        if twice:
            play_and_check(name)
        if name not in MOUSE[lesson] or (name in SLOW_STEPS and not twice):
            play_and_check(name)
            continue
        if twice:
            weights.append(kernel.weights())
            kernel.play(cells[f"{name}-graph"])
        for request in MOUSE[lesson][name]:
            kernel.press_and_wait(request)
        if not (lesson == WITH_OWN_LOOP and "train(" in cell.source):  # No button runs that loop.
            weights.append(kernel.weights())
        if twice:
            kernel.leave_training()
        play_and_check(name)
        for each in weights:
            assert_allclose(each, kernel.weights(), rtol=1e-4, err_msg=name)

    assert kernel.printed.splitlines()[-1].startswith("Not yet"), kernel.printed
    kernel.run(textwrap.dedent(SOLUTIONS[lesson]))
    kernel.run("editor.data = editor.validation_data = None")  # The check has the lesson's own.
    kernel.play(cells["goal"])
    assert kernel.printed.splitlines()[-1] == "Solved.", kernel.printed
    assert kernel.value("__import__('sys').connections") == []
