"""The widget in each program that shows widgets, with a kernel and without."""

import ast
import itertools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import anywidget
import nbformat
import pytest
from editors import POINTS, POINTS_LAYERS, SETUP, WITHOUT_SECOND, prepared_notebook_in, show
from jupyterlab._version import version_info
from lab import (
    HAS_OLD_WIDGETS,
    NotebookAt,
    View,
    environment_in,
    jupyterlab,
    new_page,
    problems_in,
    serving,
    until,
    write_notebook,
)
from playwright.sync_api import expect

PACKAGES = Path(__file__).parents[2] / "js" / "node_modules"
TRUTH = "(editor.layers, len(editor.history.get('loss', ())))"
FOLDED = """
body = keras.Sequential([keras.Input((8,)), layers.Dense(7, "tanh", name="inner"), layers.Dropout(0.25)], name="body")
model = keras.Sequential([keras.Input((2,)), layers.Dense(8, name="first"), body, layers.Dense(2)])
editor = regraft.Editor(model, (x, y))
editor
"""
in_a_box = pytest.mark.skipif(HAS_OLD_WIDGETS, reason="JupyterLab 4 cannot draw the boxes of ipywidgets 7")


def edit_and_train(view, truth):
    """`truth` gives the kernel's layers and its number of epochs."""
    view.expect_layers(*POINTS_LAYERS)
    view.delete("second")
    view.expect_layers(*WITHOUT_SECOND)
    assert truth() == (WITHOUT_SECOND, 0)
    view.root.page.keyboard.press("Control+z")
    view.expect_layers(*POINTS_LAYERS)
    assert truth() == (POINTS_LAYERS, 0)
    view.train(2, total=2)
    assert truth() == (POINTS_LAYERS, 2)
    expect(view.root.get_by_label("Decision boundary")).to_be_visible()
    view.expect_kernel("live")


def edit_and_train_in(notebook, view):
    # The notebook's own undo would take this cell away again.
    notebook.command("notebook:insert-cell-below")
    sources = notebook.sources()
    edit_and_train(view, lambda: notebook.value(TRUTH))
    view.layer("first").click()
    for key in "bddx":
        notebook.page.keyboard.press(key)
    assert notebook.value("editor.selected") == ("first",)
    assert notebook.sources() == sources
    unsaved = "window.jupyterapp.shell.currentWidget.context.model.dirty"
    notebook.page.evaluate(f"{unsaved} = true")
    notebook.page.keyboard.press("Control+s")
    notebook.page.wait_for_function(f"!{unsaved}")
    assert notebook.problems == []


@pytest.fixture(scope="module")
def notebook(lab, browser):
    with new_page(browser) as page:
        yield prepared_notebook_in(page, lab, "lab/tree")


def test_jupyterlab(notebook):
    view = show(notebook, POINTS)
    edit_and_train_in(notebook, view)
    view.keep_picture("jupyterlab")


@in_a_box
def test_in_a_vbox_a_slider_is_linked_both_ways(notebook):
    view = show(
        notebook,
        POINTS,
        "slider = ipywidgets.IntSlider(min=1, max=64)\n"
        "ipywidgets.link((editor, 'batch_size'), (slider, 'value'))\n"
        "ipywidgets.VBox([slider, editor.widget])",
    )
    edit_and_train_in(notebook, view)
    notebook.page.locator(".widget-slider .noUi-handle").press("ArrowRight")
    expect(view.field("Batch size")).to_have_value("33")
    assert notebook.value("editor.batch_size") == 33
    view.field("Batch size").fill("12")
    view.field("Batch size").press("Enter")
    expect(notebook.page.locator(".widget-readout")).to_have_text("12")
    view.keep_picture("vbox")


def expect_graph_to_fill(view, container):
    assert view.root.bounding_box()["width"] > 0.7 * container.bounding_box()["width"]
    for name in POINTS_LAYERS:
        expect(view.layer(name)).to_be_in_viewport(ratio=0.99)


@in_a_box
def test_in_an_hbox_it_takes_the_room_that_is_left(notebook):
    view = show(notebook, POINTS, "ipywidgets.HBox([ipywidgets.Button(description='Beside'), editor.widget])")
    view.expect_layers(*POINTS_LAYERS)
    view.keep_picture("hbox")
    expect_graph_to_fill(view, notebook.page.locator(".widget-hbox"))
    beside = notebook.page.get_by_role("button", name="Beside")
    assert beside.evaluate("button => button.scrollWidth <= button.clientWidth")


@in_a_box
def test_in_a_hidden_tab_it_catches_up_when_shown(notebook):
    view = show(
        notebook, POINTS, "ipywidgets.Tab([ipywidgets.Label('Hello'), editor.widget], titles=['Words', 'Model'])"
    )
    notebook.run("editor.update('first', units=5)\neditor.fit(epochs=2, verbose=0)")
    expect(view.root).to_be_hidden()
    notebook.page.get_by_role("tab", name="Model").click()
    expect(view.layer("first")).to_contain_text("(None, 5)")
    expect(view.layer("first").locator("canvas")).to_be_visible()
    expect(view.root.locator(".regraft-chart canvas")).to_be_visible()
    view.keep_picture("tab")
    expect_graph_to_fill(view, notebook.page.locator(".widget-tab-contents"))
    view.delete("second")
    assert notebook.value(TRUTH) == (WITHOUT_SECOND, 2)
    assert notebook.problems == []


@pytest.mark.skipif(version_info < (4, 4), reason="subshells came with JupyterLab 4.4")
def test_jupyterlab_with_subshells_also_steers_a_foreground_fit(browser, tmp_path):
    with jupyterlab(tmp_path, subshells="perCommTarget") as lab, new_page(browser) as page:
        notebook = prepared_notebook_in(page, lab, "lab/tree")
        view = show(notebook, POINTS)
        edit_and_train_in(notebook, view)
        notebook.run_cell(1, "history = editor.fit(epochs=10**6, verbose=0)")
        view.expect_more_epochs()
        view.button("Pause").click()
        view.expect_state("paused")
        view.delete("second")
        view.expect_layers(*WITHOUT_SECOND)
        view.keep_picture("subshells")
        paused_at = view.epochs()
        view.button("Train").click()
        until(lambda: view.epochs() > paused_at)
        view.button("Stop").click()
        assert notebook.value("len(history['loss'])") > paused_at
        assert notebook.problems == []


def test_notebook_7(browser, tmp_path):
    options = ["--allow-root", "--expose-app-in-browser", "--ip=127.0.0.1", "--port={port}"]
    with serving(tmp_path, "notebook", *options, "--IdentityProvider.token={token}") as host, new_page(browser) as page:
        notebook = prepared_notebook_in(page, host, "notebooks")
        view = show(notebook, POINTS)
        edit_and_train_in(notebook, view)
        view.keep_picture("notebook")


def test_voila(browser, tmp_path):
    app = f"""
editor = regraft.Editor({POINTS})
label, button = ipywidgets.Label(), ipywidgets.Button(description="Ask")
asked = []
def answer(_):
    asked.append(True)
    label.value = repr((len(asked), {TRUTH}))
button.on_click(answer)
display(editor, button, label)
"""
    write_notebook(tmp_path / "app.ipynb", SETUP, app)
    options = ["app.ipynb", "--Voila.ip=127.0.0.1", "--port={port}", "--token={token}"]
    with serving(tmp_path, "voila", *options) as host, new_page(browser) as page:
        problems, asked = problems_in(page), itertools.count(1)
        page.goto(f"{host.url}/?token={host.token}", timeout=120_000)
        label = page.locator(".widget-label")

        def truth():
            # Not a real click, which would take the keyboard from the widget.
            page.get_by_role("button", name="Ask", exact=True).dispatch_event("click")
            expect(label).to_contain_text(f"({next(asked)}, ")
            return ast.literal_eval(label.inner_text())[1]

        view = View(page.locator(".regraft"))
        edit_and_train(view, truth)
        view.keep_picture("voila")
        assert problems == []


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder with a notebook as `nbconvert --execute` makes it into HTML."""
    folder = tmp_path_factory.mktemp("converted")
    write_notebook(folder / "saved.ipynb", SETUP, FOLDED, "editor.fit(epochs=2, verbose=0);")
    command = [sys.executable, "-m", "nbconvert", "--execute", "--to", "html", "saved.ipynb"]
    subprocess.run(command, cwd=folder, env=environment_in(folder), check=True, capture_output=True)
    return folder


def explore_read_only(view):
    expect(view.root.get_by_text("There is no kernel behind this widget")).to_be_visible()
    view.expect_kernel("none")
    expect(view.button("Train")).to_be_disabled()
    assert view.epochs() == 2
    expect(view.layer("body/inner")).to_be_visible()
    view.button("Fold body").click()
    expect(view.layer("body/inner")).to_have_count(0)
    view.field("Find a layer").fill("inner")
    view.field("Find a layer").press("Enter")
    expect(view.layer("body/inner")).to_have_attribute("aria-pressed", "true")
    expect(view.field("units")).to_have_value("7")
    expect(view.field("units")).to_be_disabled()
    view.delete("first")
    expect(view.field("units")).to_have_value("8")
    expect(view.root.get_by_role("alert")).to_have_text("Not done, since there is no kernel: remove first.")
    expect(view.layer("first")).to_be_visible()


@pytest.mark.skipif(not (PACKAGES / "@jupyter-widgets/html-manager").exists(), reason="needs `npm ci` in js/")
def test_nbconverts_html_is_read_only_and_says_so(browser, converted):
    scripts = {
        "**/require.min.js": PACKAGES / "requirejs/require.js",
        "**/dist/embed-amd.js": PACKAGES / "@jupyter-widgets/html-manager/dist/embed-amd.js",
        "https://*/npm/anywidget*/dist/index.js": Path(anywidget.__file__).parent / "nbextension/index.js",
    }
    with new_page(browser) as page:
        problems = problems_in(page)
        page.route("http*://**", lambda route: route.abort())
        for address, file in scripts.items():
            page.route(address, lambda route, _request, file=file: route.fulfill(path=file))
        page.goto((converted / "saved.html").as_uri())
        view = View(page.locator(".regraft"))
        explore_read_only(view)
        view.keep_picture("nbconvert")
        # The page looks for anywidget beside itself before it asks the CDN.
        assert [text for text in problems if not text.endswith("/anywidget.js")] == []


@pytest.fixture(scope="module")
def saved(notebook, lab):
    """A notebook that JupyterLab has saved with the state of its widgets."""
    notebook.run("editor and editor.close()")
    notebook.command("notebook:clear-all-cell-outputs")
    notebook.run_cell(0, FOLDED)
    expect(notebook.view().layer("body")).to_be_visible()
    view = notebook.view()
    view.train(2, total=2)
    view.field("Show on each layer").select_option("Activations")
    view.layer(notebook.value("editor.layers[0]")).click()
    view.open("Inside")
    expect(view.field("Inside the layer").locator("canvas")).to_be_visible()
    expect(view.field("Decision boundary")).to_be_visible()
    notebook.page.evaluate("window.jupyterapp.commands.execute('@jupyter-widgets/jupyterlab-manager:saveWidgetState')")

    def with_state():
        notebook.page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")
        return "widgets" in nbformat.read(lab.folder / "live.ipynb", 4).metadata

    until(with_state)
    return shutil.copy(lab.folder / "live.ipynb", lab.folder / "saved.ipynb")


def test_a_saved_notebook_with_a_new_kernel_is_read_only_and_says_so(browser, lab, saved):
    with new_page(browser) as page:
        notebook = NotebookAt(page, f"{lab.url}/lab/workspaces/saved/tree/{saved.name}?token={lab.token}")
        explore_read_only(notebook.view())
        notebook.view().keep_picture("saved")
        assert notebook.problems == []


def test_a_table_stands_in_where_widgets_do_not_render(browser, lab, saved):
    # JupyterLab renders no widgets in a notebook that someone else wrote, until it is trusted.
    foreign = nbformat.read(saved, 4)
    foreign.cells[0].source += "# From a friend"
    nbformat.write(foreign, lab.folder / "foreign.ipynb")
    with new_page(browser) as page:
        page.goto(f"{lab.url}/lab/workspaces/foreign/tree/foreign.ipynb?token={lab.token}")
        row = page.locator(".jp-OutputArea-output tr", has_text="first")
        expect(row.locator("td")).to_have_text(["first", "Dense", "(None, 8)", "24"])


def test_the_saved_notebook_has_the_table_as_text_too(saved):
    [output] = nbformat.read(saved, 4).cells[0].outputs
    assert re.search(r"first +Dense +\(None, 8\) +24", output.data["text/plain"])


def test_the_saved_notebook_holds_nothing_of_the_rows(notebook, saved):
    state = nbformat.read(saved, 4).metadata.widgets["application/vnd.jupyter.widget-state+json"]["state"]
    (ours,) = (each["state"] for each in state.values() if "_edits" in each["state"])
    text = json.dumps({name: value for name, value in ours.items() if name != "_esm"})
    assert [value for value in notebook.value("abs(x).ravel().tolist()") if str(value)[:9] in text] == []
    assert re.findall(r'"caption": "\d+ values"', text) == []
