"""The models that the browser tests edit, and putting a new editor of one on show."""

from contextlib import contextmanager
from pathlib import Path

from lab import NotebookAt, open_notebook, write_notebook
from playwright.sync_api import expect

# The arguments of two editors, and their layers.
DIGITS = "mlp(), data, data, seed=0"
DIGITS_LAYERS = ["pixels", "hidden_1", "hidden_2", "hidden_3", "out"]
POINTS = "point_model(), (x, y), (x, y)"
POINTS_LAYERS = ["point", "first", "second", "out"]
WITHOUT_SECOND = ["point", "first", "out"]

SETUP = f"""
import pathlib, sys, threading, time
sys.path.insert(0, {str(Path(__file__).parents[1] / "support")!r})
import ipywidgets, keras, numpy as np, regraft
from keras import layers
from models import *
from sklearn.datasets import load_digits, make_moons
images, digits = load_digits(return_X_y=True)
data, moons = (images[:256] / 16, digits[:256]), make_moons(256, noise=0.1, random_state=0)
x = np.random.default_rng(0).normal(size=(96, 2)).astype("float32")
y = (x[:, 0] * x[:, 1] > 0).astype("int32")
editor = None

def point_model():
    hidden = [layers.Dense(8, "tanh", name="first"), layers.Dense(6, "relu", name="second")]
    model = keras.Sequential([keras.Input((2,), name="point"), *hidden, layers.Dense(2, "softmax", name="out")])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    return model

def feeds(name):
    return [tensor._keras_history[0].name for tensor in keras.tree.flatten(editor.model.get_layer(name).input)]
"""
LIKE_COLAB = """
send = editor.widget.comm.send
def send_from_the_main_thread(*args, **kwargs):
    if threading.current_thread() is threading.main_thread():
        send(*args, **kwargs)
editor.widget.comm.send = send_from_the_main_thread
"""


@contextmanager
def prepared_notebook(lab, browser):
    with open_notebook(lab, browser, 2) as notebook:
        notebook.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        notebook.run(SETUP)
        notebook.page.on("console", lambda said: said.type == "error" and notebook.note(said.text))
        yield notebook


def prepared_notebook_in(page, host, route, name="live.ipynb"):
    """In any host that is built from JupyterLab's parts."""
    write_notebook(host.folder / name, "", "")
    notebook = NotebookAt(page, f"{host.url}/{route}/{name}?token={host.token}")
    notebook.run(SETUP)
    return notebook


def show(notebook, arguments=DIGITS, shown="editor"):
    """Shows a new editor in the first cell, in place of all that was shown before."""
    notebook.run("editor and editor.close(); keras.utils.set_random_seed(0)")
    notebook.command("notebook:clear-all-cell-outputs")
    expect(notebook.page.locator(".regraft")).to_have_count(0)
    notebook.page.mouse.move(0, 0)
    notebook.run_cell(0, f"editor = regraft.Editor({arguments})\n{shown}")
    view = notebook.view()
    expect(view.root).to_be_attached(timeout=120_000)
    if view.root.is_visible():  # It may be behind a tab.
        expect(view.root.locator("[data-layer]").first).to_be_visible()
    return view
