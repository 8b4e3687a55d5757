"""Takes the README's screenshot from the quickstart notebook: `python tests/browser/screenshot.py`."""

import tempfile
from pathlib import Path

from lab import NO_CHROMIUM, find_chromium, jupyterlab, launch, open_notebook
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[2]

if __name__ == "__main__":
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder, jupyterlab(Path(folder)) as lab:
        chromium = find_chromium(playwright)
        assert chromium, NO_CHROMIUM
        with open_notebook(
            lab, launch(playwright, chromium), ROOT / "notebooks/quickstart.ipynb", scale=1.5
        ) as notebook:
            notebook.run_cell(1)
            notebook.run_cell(3)
            view = notebook.view()
            expect(view.root).to_be_visible(timeout=120_000)
            notebook.run("editor.repair = True")
            view.train(5, total=5)
            view.layer("hidden_2").click()
            notebook.page.keyboard.press("Delete")
            view.train(5, total=10)
            view.layer("hidden_3").click()
            notebook.page.wait_for_timeout(1000)
            notebook.page.mouse.move(0, 0)
            view.root.screenshot(path=ROOT / "docs/widget.png")
