import re
from pathlib import Path

import pytest
from lab import open_notebook
from playwright.sync_api import expect

QUICKSTART = Path(__file__).parents[2] / "notebooks" / "quickstart.ipynb"
STANDARD_ERROR = '[data-mime-type="application/vnd.jupyter.stderr"]'

REMEMBER = """
import numpy as np, psutil

def state(name):
    optimizer, weights = editor.optimizer, editor.model.get_layer(name).weights
    slots = [optimizer._momentums[optimizer._get_variable_index(weight)].numpy().tobytes() for weight in weights]
    return [id(weight) for weight in weights], slots

def ports():
    process = psutil.Process()
    connections = process.net_connections() if psutil.version_info >= (6,) else process.connections()
    return {each.laddr for each in connections if each.status == "LISTEN"}

ports_before, start = ports(), model.get_weights()
"""


@pytest.mark.colab
def test_the_story_by_mouse_and_keyboard_and_then_by_running_every_cell(lab, browser):
    with open_notebook(lab, browser, QUICKSTART) as notebook:
        page, view = notebook.page, notebook.view()
        notebook.run_cell(1)
        notebook.until("'model' in globals()")
        notebook.run(REMEMBER)
        notebook.run_cell(3)
        expect(view.layer("hidden_2")).to_have_text("hidden_2Dense(None, 128)16,512 params")

        view.train(5, total=5)
        notebook.run("kept = [state(name) for name in ('hidden_1', 'digit')]; before = editor.predict(x_val)")

        # Gives the notebook something of its own that Ctrl+Z could undo.
        page.evaluate(
            "window.jupyterapp.shell.currentWidget.content.activeCell.model.sharedModel.updateSource(0, 0, '# mine\\n')"
        )
        notebook.command("notebook:insert-cell-below")
        sources = notebook.sources()

        view.layer("hidden_2").click()
        notebook.until("editor.selected == ('hidden_2',)")
        page.keyboard.press("Delete")
        view.expect_layers("pixels", "hidden_1", "hidden_3", "digit")
        assert notebook.value("editor.layers") == ["pixels", "hidden_1", "hidden_3", "digit"]
        assert notebook.value("kept == [state(name) for name in ('hidden_1', 'digit')]")
        expect(view.root.locator('[data-group="dropped"]')).to_contain_text("hidden_2/kernel, hidden_2/bias")
        expect(view.layer("hidden_3")).to_contain_text("refitted")
        assert (
            notebook.value("editor.evaluate()['accuracy']")
            > notebook.value("editor.history['val_accuracy'][-1]") - 0.02
        )

        page.keyboard.press("Control+z")
        expect(view.layer("hidden_2")).to_be_visible()
        assert notebook.value("np.array_equal(editor.predict(x_val), before)")
        for key in "bzdd":
            page.keyboard.press(key)
        page.keyboard.press("Control+Shift+z")
        expect(view.layer("hidden_2")).to_have_count(0)
        assert notebook.sources() == sources

        view.train(3, total=8)
        history = notebook.value("editor.history")
        assert history["loss"][5] < history["loss"][0]
        assert history["val_accuracy"][7] > 0.93
        assert notebook.value("int(editor.optimizer.iterations)") == 8 * 45
        assert notebook.value("all(np.array_equal(a, b) for a, b in zip(start, model.get_weights()))")
        expect(view.root.locator(".regraft-mark")).to_have_text("3 edits")
        assert notebook.value("ports() == ports_before")

        notebook.command("notebook:run-all-cells")
        notebook.until("'features' in globals()")
        expect(view.root.locator(".regraft-chart")).to_have_attribute("data-epochs", "10")
        expect(page.locator(".jp-OutputArea-output").last).to_have_text("(360, 128)")
        assert notebook.value("editor.history['val_accuracy'][-1]") > 0.93
        expect(page.locator(".jp-OutputArea-output", has_text="Preview of update")).to_contain_text("refitted")
        expect(view.layer("hidden_3")).to_contain_text("resized")
        contrast = page.locator(".jp-OutputArea-output", has_text="repair=True").inner_text()
        repaired, plain = map(float, re.findall(r"([\d.]+)%", contrast))
        assert repaired > 93 and plain < 40
        expect(page.locator(STANDARD_ERROR)).to_have_count(0)
        assert notebook.value("editor.evaluate()['accuracy'] == editor.history['val_accuracy'][-1]")

        assert notebook.problems == []
        assert [url for url in notebook.requests if not url.removeprefix("blob:").startswith((lab.url, "data:"))] == []
