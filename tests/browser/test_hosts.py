"""The widget in each program that shows widgets, with a kernel and without."""

import ast
import importlib.util
import itertools
import json
import re
import shutil
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import anywidget
import nbformat
import pytest
from editors import POINTS, POINTS_LAYERS, SETUP, WITHOUT_SECOND, prepared_notebook_in, show
from jupyterlab._version import version_info
from lab import (
    HAS_OLD_WIDGETS,
    SERVER_OPTIONS,
    NotebookAt,
    View,
    environment_in,
    jupyterlab,
    new_page,
    not_run,
    problems_in,
    serving,
    until,
    write_notebook,
)
from main_loop import TRUTH, edit_and_train, main_loop
from playwright.sync_api import expect

PACKAGES = Path(__file__).parents[2] / "js" / "node_modules"
FOLDED = """
body = keras.Sequential([keras.Input((8,)), layers.Dense(7, "tanh", name="inner"), layers.Dropout(0.25)], name="body")
model = keras.Sequential([keras.Input((2,)), layers.Dense(8, name="first"), body, layers.Dense(2)])
editor = regraft.Editor(model, (x, y))
editor
"""
in_a_box = pytest.mark.skipif(HAS_OLD_WIDGETS, reason="JupyterLab 4 cannot draw the boxes of ipywidgets 7")


def work_in(notebook, view, work=main_loop):
    # The notebook's own undo would take this cell away again.
    notebook.command("notebook:insert-cell-below")
    sources = notebook.sources()
    work(view, lambda: notebook.value(TRUTH))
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
    work_in(notebook, view)
    view.keep_picture("jupyterlab")


def test_firefox(firefox, lab, tmp_path):
    with new_page(firefox) as page:
        notebook = prepared_notebook_in(page, lab, "lab/workspaces/firefox/tree", "firefox.ipynb")
        view = show(notebook, POINTS)
        work_in(notebook, view, partial(main_loop, downloads=tmp_path))
        view.keep_picture("firefox")


@in_a_box
def test_in_a_vbox_a_slider_is_linked_both_ways(notebook):
    view = show(
        notebook,
        POINTS,
        "slider = ipywidgets.IntSlider(min=1, max=64)\n"
        "ipywidgets.link((editor, 'batch_size'), (slider, 'value'))\n"
        "ipywidgets.VBox([slider, editor.widget])",
    )
    work_in(notebook, view, edit_and_train)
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
    assert notebook.value(TRUTH) == (WITHOUT_SECOND, 15 + 12, 2)
    assert notebook.problems == []


@pytest.mark.skipif(version_info < (4, 4), reason="subshells came with JupyterLab 4.4")
def test_jupyterlab_with_subshells_also_steers_a_foreground_fit(browser, tmp_path):
    with jupyterlab(tmp_path, subshells="perCommTarget") as lab, new_page(browser) as page:
        notebook = prepared_notebook_in(page, lab, "lab/tree")
        view = show(notebook, POINTS)
        work_in(notebook, view, edit_and_train)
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
    with serving(tmp_path, "notebook", *SERVER_OPTIONS) as host, new_page(browser) as page:
        notebook = prepared_notebook_in(page, host, "notebooks")
        view = show(notebook, POINTS)
        work_in(notebook, view)
        view.keep_picture("notebook")


def asking(page, answer):
    """Gives what asks for the truth with the page's Ask button. `answer` shows the number of presses, and the truth."""
    asked = itertools.count(1)

    def truth():
        # Not a real click, which would take the keyboard from the widget.
        page.get_by_role("button", name="Ask", exact=True).dispatch_event("click")
        expect(answer).to_contain_text(f"({next(asked)}, ")
        return ast.literal_eval(answer.inner_text())[1]

    return truth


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
    options = ["app.ipynb", "--no-browser", "--Voila.ip=127.0.0.1", "--port={port}", "--token={token}"]
    with serving(tmp_path, "voila", *options) as host, new_page(browser) as page:
        problems = problems_in(page)
        page.goto(f"{host.url}/?token={host.token}", timeout=120_000)
        view = View(page.locator(".regraft"))
        main_loop(view, asking(page, page.locator(".widget-label")))
        view.keep_picture("voila")
        assert problems == []


MARIMO_CELLS = [
    "import gc, threading, marimo as mo, regraft\nfrom prepared import point_model, x, y",
    f"editor = regraft.Editor({POINTS})",
    "editor",
    "ask = mo.ui.button(value=0, on_click=lambda presses: presses + 1, label='Ask')\nask",
    f"mo.Html(f'<p id=answer>{{(ask.value, {TRUTH.replace(chr(39), chr(34))})}}</p>')",
    "pass",
]
MAKES, SHOWS, SPARE = 1, 2, 5
COUNT_EDITORS = """
_training = [each for each in threading.enumerate() if each.name == 'regraft' and (each.join(20) or each.is_alive())]
f'Editors: {sum(type(each) is regraft.Editor for each in gc.get_objects())}, training: {len(_training)}'
"""


@pytest.fixture(scope="module")
def marimo(browser, tmp_path_factory):
    """A page of `marimo edit`, whose cells have run."""
    if importlib.util.find_spec("marimo") is None:
        not_run("marimo is not installed")
    folder = tmp_path_factory.mktemp("marimo")
    (folder / "prepared.py").write_text(SETUP, encoding="utf-8")
    cells = "".join(f"\n@app.cell\ndef _():\n{textwrap.indent(cell, '    ')}\n    return\n" for cell in MARIMO_CELLS)
    (folder / "app.py").write_text(f"import marimo\napp = marimo.App(width='medium')\n{cells}", encoding="utf-8")
    options = ["edit", "app.py", "--headless", "--skip-update-check", "--port={port}", "--token-password={token}"]
    options += ["--config=runtime.auto_instantiate=true", "--config=display.theme=system"]
    with serving(folder, "marimo", *options) as host, new_page(browser) as page:
        page.goto(f"{host.url}/?access_token={host.token}")
        expect(page.locator("#answer")).to_be_attached(timeout=120_000)
        yield page


def test_in_marimo_it_fits_the_output_and_follows_the_theme(marimo):
    view = View(marimo.locator(".regraft"))
    expect(view.root).to_be_in_viewport(ratio=1)
    expect(view.root).to_have_css("background-color", "rgb(255, 255, 255)")
    marimo.emulate_media(color_scheme="dark")
    expect(view.root).not_to_have_css("background-color", "rgb(255, 255, 255)")
    expect(view.root).to_have_css("color-scheme", "dark")
    view.keep_picture("marimo-dark")
    marimo.emulate_media(color_scheme="light")


def test_marimo(marimo):
    problems, view = problems_in(marimo), View(marimo.locator(".regraft"))
    main_loop(view, asking(marimo, marimo.locator("#answer")))
    view.keep_picture("marimo")
    assert problems == []


def test_in_marimo_the_focus_is_found_inside_the_shadow_dom(marimo):
    view = View(marimo.locator(".regraft"))
    view.field("Ask first").check()
    view.delete("first")
    expect(view.button("Apply")).to_be_focused()
    marimo.keyboard.press("Escape")
    view.field("Ask first").uncheck()
    view.button("Full screen").click()
    view.button("Leave full screen").click()
    expect(view.button("Full screen")).to_be_visible()


def run_in_marimo(page, cell, source=None):
    page.locator(".cm-content").nth(cell).click()
    if source:
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.insert_text(source)
    page.keyboard.press("ControlOrMeta+Enter")


def test_in_marimo_an_editor_outlasts_the_cell_that_shows_it_but_not_the_one_that_made_it(marimo):
    view = View(marimo.locator(".regraft"))
    view.train_without_end()
    run_in_marimo(marimo, SHOWS, "mo.vstack(['Shown again', editor])")
    expect(marimo.locator(".output-area", has_text="Shown again")).to_be_visible()
    view.expect_more_epochs()
    view.button("Pause").click()
    view.expect_state("paused")
    view.button("Train").click()
    view.expect_state("training")

    run_in_marimo(marimo, MAKES)
    expect(view.root.locator(".regraft-chart")).to_have_attribute("data-epochs", "0")
    run_in_marimo(marimo, SPARE, COUNT_EDITORS)
    expect(marimo.locator(".output-area", has_text="Editors:")).to_contain_text("Editors: 1, training: 0")


def test_in_marimo_the_page_takes_up_what_a_cell_did_to_the_model(marimo):
    view = View(marimo.locator(".regraft"))
    run_in_marimo(marimo, SPARE, "editor.model.compile('sgd', 'sparse_categorical_crossentropy'); 'Compiled'")
    expect(marimo.locator(".output-area", has_text="Compiled")).to_be_visible()
    view.root.hover()
    expect(view.field("Optimizer")).to_have_value("SGD")


def test_the_styles_have_safaris_prefix():
    styles = (Path(__file__).parents[2] / "src/regraft/widget/static/widget.css").read_text(encoding="utf-8")
    assert styles.count("-webkit-user-select:") == len(re.findall(r"[{;]user-select:", styles)) > 0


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
