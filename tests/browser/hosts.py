"""The hosts other than JupyterLab, the model that is shown in each, and what must hold in all of them."""

import os
from contextlib import contextmanager
from pathlib import Path

from lab import Notebook, write_notebook
from playwright.sync_api import expect

CHAIN = ["point", "first", "second", "out"]
WITHOUT_SECOND = ["point", "first", "out"]
LIKE_COLAB = """
publish = editor.widget.comm.publish_msg
def publish_from_the_main_thread(*args, **kwargs):
    if threading.current_thread() is threading.main_thread():
        publish(*args, **kwargs)
editor.widget.comm.publish_msg = publish_from_the_main_thread
"""
SETUP = """
import pathlib, threading, time
import ipywidgets, keras, numpy as np, regraft
x = np.random.default_rng(0).normal(size=(96, 2)).astype("float32")
y = (x[:, 0] * x[:, 1] > 0).astype("int32")
editor = None

def new_editor():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8, "tanh", name="first"), keras.layers.Dense(6, "relu", name="second")]
    model = keras.Sequential([keras.Input((2,), name="point"), *layers, keras.layers.Dense(2, "softmax", name="out")])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    return regraft.Editor(model, (x, y), (x, y))
"""


@contextmanager
def new_page(browser):
    with browser.new_context(viewport={"width": 1440, "height": 1500}) as context:
        yield context.new_page()


class NotebookAt(Notebook):
    """A notebook at any address, in any host that is built from JupyterLab's parts."""

    def __init__(self, page, url):
        self.page, self.problems = page, problems_in(page)
        page.goto(url)
        self.wait_for_kernel()


def opened(page, host, route):
    write_notebook(host.folder / "live.ipynb", "", "")
    notebook = NotebookAt(page, f"{host.url}/{route}/live.ipynb?token={host.token}")
    notebook.run(SETUP)
    return notebook


def problems_in(page):
    """A list that gathers the widget's errors and warnings. Hosts have plenty of their own."""
    problems = []

    def note(*texts):
        # anywidget runs the bundle from a blob.
        if any(sign in text for text in texts for sign in ("blob:", "anywidget", "regraft")):
            problems.append("\n".join(texts))

    page.on("pageerror", lambda error: note(error.message, error.stack or ""))
    page.on("console", lambda line: line.type in ("error", "warning") and note(line.text, line.location["url"]))
    return problems


def show(notebook, shown="editor"):
    """Shows a new editor in the first cell, in place of all that was shown before."""
    notebook.run("editor and editor.close()\neditor = new_editor()")
    notebook.command("notebook:clear-all-cell-outputs")
    expect(notebook.page.locator(".regraft")).to_have_count(0)
    notebook.run_cell(0, shown)
    expect(notebook.view().root).to_be_attached()
    return notebook.view()


def expect_kernel(view, state):
    expect(view.root.locator(".regraft-kernel")).to_have_attribute("data-kernel", state)


def epochs_in(view):
    return int(view.root.locator(".regraft-chart").get_attribute("data-epochs"))


def expect_more_epochs(view):
    expect(view.root.locator(".regraft-chart")).not_to_have_attribute("data-epochs", str(epochs_in(view)))


def delete(view, name):
    view.layer(name).click()
    view.root.page.keyboard.press("Delete")


def train_without_end(view):
    view.field("Epochs").fill("1000000")
    view.button("Train").click()
    expect_more_epochs(view)


def keep_picture(view, name):
    if folder := os.environ.get("REGRAFT_SCREENSHOTS"):
        view.root.page.screenshot(path=Path(folder) / f"{name}.png")
