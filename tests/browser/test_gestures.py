from pathlib import Path

import pytest
from jupyterlab._version import version_info
from lab import jupyterlab, open_notebook
from playwright.sync_api import expect

CHAIN = ["pixels", "hidden_1", "hidden_2", "hidden_3", "out"]
SETUP = f"""
import pathlib, sys, threading, time
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
import keras, numpy as np, regraft
from models import *
from sklearn.datasets import load_digits
x, y = load_digits(return_X_y=True)
data, editor = (x[:256] / 16, y[:256]), None
keras.utils.set_random_seed(0)
"""


def show(notebook, model="mlp()"):
    notebook.run("editor and editor.close()")
    notebook.command("notebook:clear-all-cell-outputs")
    expect(notebook.page.locator(".regraft")).to_have_count(0)
    notebook.run_cell(0, f"editor = regraft.Editor({model}, data, data)\neditor")
    expect(notebook.view().layer("pixels")).to_be_visible()
    return notebook.view()


@pytest.fixture(scope="module")
def notebook(lab, browser):
    with open_notebook(lab, browser, 2) as notebook:
        notebook.run(SETUP)
        yield notebook


@pytest.fixture
def view(notebook):
    yield show(notebook)
    assert notebook.problems == []


def test_add_a_layer_on_an_edge(notebook, view):
    view.button("Add a layer between hidden_1 and hidden_2").click()
    view.field("units").fill("24")
    view.button("Add").click()
    expect(view.layer("dense")).to_contain_text("(None, 24)")
    expect(view.layer("dense").locator("em")).to_have_text("new")
    expect(view.layer("hidden_2").locator("em")).to_have_text("resized")
    expect(view.root.get_by_label("Last edit")).to_contain_text('Starts as the identity: "dense"')
    assert notebook.value("editor.config['config']['layers'][2]['config']['units']") == 24

    view.button("Add a layer after out").click()
    view.root.get_by_role("combobox").select_option("Conv2D")
    view.button("Add").click()
    expect(view.root.get_by_role("alert")).to_contain_text("(Conv2D) cannot take input of shape (None, 10)")
    view.button("Cancel").click()
    view.button("Undo").click()
    view.expect_layers(*CHAIN)
    expect(view.button("Undo")).to_be_disabled()
    view.button("Redo").click()
    expect(view.layer("dense")).to_be_visible()


def test_change_a_layers_settings(notebook, view):
    view.layer("hidden_1").click()
    view.field("units").fill("-3")
    view.field("units").press("Enter")
    expect(view.root.get_by_role("alert")).to_contain_text('Cannot update "hidden_1" (units=-3)')
    expect(view.field("units")).to_have_value("16")
    assert notebook.value("editor.last_report") is None

    view.field("units").fill("400")
    view.field("units").press("Backspace")
    view.field("units").press("Enter")
    expect(view.layer("hidden_1")).to_contain_text("(None, 40)")
    view.field("trainable").click()
    expect(view.layer("hidden_1")).to_contain_text("frozen")
    view.field("name").fill("first")
    view.field("name").press("Enter")
    expect(view.layer("first")).to_have_attribute("aria-pressed", "true")
    assert notebook.value("(editor.model.get_layer('first').units, editor.model.get_layer('first').trainable)") == (
        40,
        False,
    )
    for _ in range(3):
        notebook.page.keyboard.press("Control+z")
    expect(view.button("Undo")).to_be_disabled()
    assert notebook.value("editor.model.get_layer('hidden_1').units") == 16


def test_the_keyboard_alone_selects_and_removes(notebook, view):
    view.layer("hidden_1").focus()
    for key in ("Tab", "Enter", "Delete"):
        notebook.page.keyboard.press(key)
    view.expect_layers("pixels", "hidden_1", "hidden_3", "out")


def test_a_late_answer_to_an_earlier_click_does_not_change_what_delete_removes(notebook, view, tmp_path):
    notebook.run_cell(1, "editor")
    other = notebook.view(1)
    notebook.run(f"""
perform = editor.widget._perform
def when_let_through(kind, fields):
    while kind == "select" and not pathlib.Path({str(tmp_path)!r}, *fields["names"]).exists():
        time.sleep(0.01)
    perform(kind, fields)
editor.widget._perform = when_let_through
""")
    try:
        view.layer("hidden_1").click()
        view.layer("hidden_3").click()
        (tmp_path / "hidden_1").touch()
        expect(other.layer("hidden_1")).to_have_attribute("aria-pressed", "true")
        notebook.page.keyboard.press("Delete")
    finally:
        for name in CHAIN:
            (tmp_path / name).touch()
    assert notebook.value("editor.layers") == ["pixels", "hidden_1", "hidden_2", "out"]
    notebook.run("editor.selected = 'hidden_2'")
    expect(view.layer("hidden_2")).to_have_attribute("aria-pressed", "true")


def test_cells_run_and_edits_land_while_the_train_button_trains(notebook, view):
    view.field("Epochs").fill("1000000")
    view.button("Train").click()
    notebook.until("editor.history")
    view.layer("hidden_2").click()
    view.button("Delete").click()
    expect(view.layer("hidden_2")).to_have_count(0)
    notebook.until(f"steps(editor) > {notebook.value('steps(editor)')} + 20")
    view.button("Pause").click()
    view.expect_state("paused")
    held = notebook.value("steps(editor)")
    notebook.page.wait_for_timeout(300)
    assert notebook.value("steps(editor)") == held
    view.button("Train").click()
    notebook.until(f"steps(editor) > {held}")
    view.button("Stop").click()
    view.expect_state("idle")
    epochs = notebook.value("len(editor.history['loss'])")
    expect(view.root.locator(".regraft-chart")).to_have_attribute("data-epochs", str(epochs))
    expect(view.root.locator(".regraft-mark")).to_have_text('Remove "hidden_2"')


def test_training_shows_where_a_background_threads_messages_are_lost(notebook, view):
    notebook.run(
        "send = editor.widget._send\n"
        "editor.widget._send = lambda *a, **k: threading.current_thread() is threading.main_thread() and send(*a, **k)"
    )
    view.train(3, total=3)


def test_a_nan_loss_says_why(notebook, view):
    notebook.run("editor.learning_rate = 1e38")
    view.button("Train").click()
    expect(view.root.get_by_role("alert")).to_contain_text("The weights are back as they were")
    view.expect_state("idle")
    assert notebook.value("bool(np.isfinite(editor.predict(data[0])).all())")


def test_an_interrupt_says_why_and_a_waiting_edit_follows(notebook, view):
    notebook.run_cell(1, "editor.fit(epochs=10**6, verbose=0)")
    expect(view.root.locator("figcaption")).to_contain_text("val_loss")
    view.layer("hidden_2").click()
    notebook.page.keyboard.press("Delete")
    expect(view.root.get_by_role("status")).to_contain_text("Waiting for the kernel")
    notebook.command("notebook:interrupt-kernel")
    expect(view.root.get_by_role("alert")).to_contain_text("Training was interrupted")
    expect(view.layer("hidden_2")).to_have_count(0)
    assert notebook.value("bool(np.isfinite(editor.evaluate()['loss']))")


@pytest.mark.parametrize("waiting", [False, True], ids=["in an idle kernel", "in wait"])
def test_an_interrupt_stops_what_the_train_button_started(notebook, view, waiting):
    view.field("Epochs").fill("1000000")
    view.button("Train").click()
    view.expect_state("training")
    # An interrupt does not queue behind the cell, so see that the cell has got there.
    notebook.run_cell(1, "print('begun', flush=True)" + "; editor.wait()" * waiting)
    expect(notebook.page.locator(".jp-OutputArea-output").last).to_have_text("begun")
    expect(view.root.locator("figcaption")).to_contain_text("val_loss")
    if not waiting:
        notebook.wait_for_kernel()
    notebook.command("notebook:interrupt-kernel")
    expect(view.root.get_by_role("alert")).to_contain_text("Training was interrupted")
    view.expect_state("idle")
    assert notebook.value("editor.wait()") is None


def test_two_views_agree_and_a_reload_brings_the_state_back(notebook, view):
    notebook.run_cell(1, "editor")
    other = notebook.view(1)
    other.layer("hidden_1").click()
    expect(view.layer("hidden_1")).to_have_attribute("aria-pressed", "true")
    notebook.page.keyboard.press("Delete")
    notebook.run("editor.rename('hidden_2', 'renamed')")
    other.train(2, total=2)
    notebook.page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")
    for reloaded in (False, True):
        if reloaded:
            notebook.page.reload()
        for each in (view, other):
            each.expect_layers("pixels", "renamed", "hidden_3", "out")
            expect(each.root.locator(".regraft-chart")).to_have_attribute("data-epochs", "2")
    view.button("Undo").click()
    other.expect_layers("pixels", "hidden_2", "hidden_3", "out")


def test_names_stay_text(notebook, view):
    name = "<img src=x onerror=oops()>"
    view = show(
        notebook, f"keras.Sequential([keras.Input((64,), name='pixels'), keras.layers.Dense(10, name={name!r})])"
    )
    view.layer(name).click()
    expect(view.field("name")).to_have_value(name)
    expect(view.root.locator("img")).to_have_count(0)


@pytest.mark.skipif(version_info < (4, 4), reason="subshells came with JupyterLab 4.4")
def test_with_subshells_the_page_steers_a_foreground_fit(browser, tmp_path):
    with jupyterlab(tmp_path, subshells="perCommTarget") as lab, open_notebook(lab, browser, 2) as notebook:
        notebook.run(SETUP)
        view = show(notebook)
        notebook.run_cell(1, "history = editor.fit(epochs=10**6, verbose=0)")
        expect(view.root.locator("figcaption")).to_contain_text("val_loss")
        view.button("Pause").click()
        view.expect_state("paused")
        view.layer("hidden_2").click()
        notebook.page.keyboard.press("Delete")
        expect(view.layer("hidden_2")).to_have_count(0)
        epochs = view.root.locator(".regraft-chart").get_attribute("data-epochs")
        view.button("Train").click()
        expect(view.root.locator(".regraft-chart")).not_to_have_attribute("data-epochs", epochs)
        view.button("Stop").click()
        assert notebook.value("len(history['loss'])") > int(epochs)
