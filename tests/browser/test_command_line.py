"""`regraft open` and `regraft demo`, from the terminal to the graph."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from lab import Lab, Notebook, environment_in, until
from models import mlp
from playwright.sync_api import expect
from test_quickstart import STANDARD_ERROR


class Opened(Notebook):
    """The notebook at the link that JupyterLab prints."""

    def __init__(self, lab, page):
        self.page = page
        page.goto(f"{lab.url}/?token={lab.token}")
        self.wait_for_kernel()


@contextmanager
def running(folder, browser, *arguments):
    environment = {name: value for name, value in environment_in(folder).items() if not name.startswith("TF_")}
    elsewhere = Path(environment["JUPYTER_DATA_DIR"], "kernels", "python3", "kernel.json")
    elsewhere.parent.mkdir(parents=True)
    elsewhere.write_text(json.dumps({"argv": ["another-python"], "display_name": "x", "language": "python"}), "utf-8")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    lab = Lab(folder, f"http://127.0.0.1:{port}", "secret")
    options = ["--no-browser", "--allow-root", "--expose-app-in-browser", "--ip", "127.0.0.1", f"--port={port}"]
    options += [f"--IdentityProvider.token={lab.token}", "--LabApp.extension_manager=readonly", "--LabApp.news_url="]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    server = subprocess.Popen([sys.executable, "-m", "regraft", *arguments, *options], cwd=folder, env=environment)
    try:
        until(lambda: server.poll() is not None or lab.is_up(), 120)
        with browser.new_context(viewport={"width": 1440, "height": 1500}) as context:
            yield Opened(lab, context.new_page())
    finally:
        server.terminate()
        server.wait(60)


def test_open_shows_the_graph_with_no_click_and_a_reload_keeps_the_edits(browser, tmp_path):
    mlp().save(tmp_path / "my model.keras")
    with running(tmp_path, browser, "open", "my model.keras") as notebook:
        notebook.view().layer("hidden_2").click(timeout=120_000)
        notebook.page.keyboard.press("Delete")
        notebook.view().expect_layers("pixels", "hidden_1", "hidden_3", "out")
        expect(notebook.page.locator(STANDARD_ERROR)).to_have_count(0)
        assert notebook.value("__import__('sys').executable") == sys.executable

        notebook.page.on("dialog", lambda dialog: dialog.accept())
        notebook.page.reload()
        notebook.wait_for_kernel()
        notebook.run("import time; time.sleep(1)")  # Whatever the page meant to run is behind this.
        assert notebook.value("editor.layers") == ["pixels", "hidden_1", "hidden_3", "out"]


def test_demo_opens_a_copy_of_the_quickstart(browser, tmp_path):
    with running(tmp_path, browser, "demo") as notebook:
        cells = json.loads((Path(__file__).parents[2] / "notebooks/quickstart.ipynb").read_bytes())["cells"]
        assert notebook.sources() == ["".join(cell["source"]) for cell in cells]
    assert (tmp_path / "quickstart.ipynb").exists()
