"""One kernel for a module's tests, and a new editor on show for each."""

from contextlib import contextmanager
from pathlib import Path

from lab import open_notebook
from playwright.sync_api import expect

CHAIN = ["pixels", "hidden_1", "hidden_2", "hidden_3", "out"]
SETUP = f"""
import pathlib, sys, threading, time
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
import keras, numpy as np, regraft
from keras import layers
from models import *
from sklearn.datasets import load_digits, make_moons
x, y = load_digits(return_X_y=True)
data, moons, editor = (x[:256] / 16, y[:256]), make_moons(256, noise=0.1, random_state=0), None

def feeds(name):
    return [tensor._keras_history[0].name for tensor in keras.tree.flatten(editor.model.get_layer(name).input)]
"""


@contextmanager
def prepared_notebook(lab, browser):
    with open_notebook(lab, browser, 2) as notebook:
        notebook.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        notebook.run(SETUP)
        notebook.page.on("console", lambda said: said.type == "error" and notebook.note(said.text))
        yield notebook


def show(notebook, arguments="mlp(), data, data, seed=0"):
    notebook.run("editor and editor.close(); keras.utils.set_random_seed(0)")
    notebook.command("notebook:clear-all-cell-outputs")
    expect(notebook.page.locator(".regraft")).to_have_count(0)
    notebook.page.mouse.move(0, 0)
    notebook.run_cell(0, f"editor = regraft.Editor({arguments})\neditor")
    expect(notebook.view().root.locator("[data-layer]").first).to_be_visible(timeout=120_000)
    return notebook.view()
