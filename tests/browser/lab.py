"""A real JupyterLab, and a notebook in a browser whose kernel can be asked questions."""

import ast
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import ipywidgets
import nbformat
import pytest
from playwright.sync_api import expect

expect.set_options(timeout=30_000)

NO_CHROMIUM = (
    "Chromium was not found. Put chromium or Chrome on PATH, set REGRAFT_CHROMIUM to it, "
    "or run `python -m playwright install chromium` in .venv"
)

NO_FIREFOX = "Firefox was not found. Put firefox or firefox-esr on PATH, or set REGRAFT_FIREFOX to it"

# JupyterLab 4 has none of the models of ipywidgets 7. It says so of each widget's Layout, and draws ours without it.
HAS_OLD_WIDGETS = ipywidgets.__version__.startswith("7.")
OLD_LAYOUT = "Module @jupyter-widgets/base, version ^1.2.0 is not registered"

# Everything that the page sends is late by this many milliseconds, as on a distant server. It brings races out.
LAG = int(os.environ.get("REGRAFT_LAG", "0"))
DELAY = f"""{{
    const send = WebSocket.prototype.send;
    WebSocket.prototype.send = function (data) {{
        setTimeout(() => this.readyState === WebSocket.OPEN && send.call(this, data), {LAG});
    }};
}}"""

SERVER_OPTIONS = ["--no-browser", "--allow-root", "--expose-app-in-browser", "--ip=127.0.0.1", "--port={port}"]
SERVER_OPTIONS += ["--IdentityProvider.token={token}"]

EXECUTE = """(request) => {
    const { kernel } = window.jupyterapp.shell.currentWidget.sessionContext.session;
    const silence = new Promise((_, fail) => setTimeout(() => fail(new Error("no answer in 120 s")), 120000));
    return Promise.race([kernel.requestExecute(request).done.then((reply) => reply.content), silence]);
}"""


def not_run(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Browser tests not run: {reason}")


def find_chromium(playwright):
    names = [
        os.environ.get("REGRAFT_CHROMIUM"),
        *("chromium", "chromium-browser", "google-chrome", playwright.chromium.executable_path),
        "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
        r"C:\Program Files\Google\Chrome\Application\chrome.exe",
    ]
    return first_program(names)


def find_firefox():
    names = [os.environ.get("REGRAFT_FIREFOX"), "firefox", "firefox-esr"]
    names += ["/Applications/Firefox.app/Contents/MacOS/firefox", r"C:\Program Files\Mozilla Firefox\firefox.exe"]
    return first_program(names)


def first_program(names):
    return next(filter(None, (shutil.which(name) for name in names if name)), None)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.1)
    return result


class Lab:
    def __init__(self, folder, url, token):
        self.folder, self.url, self.token = folder, url, token

    def is_up(self):
        try:
            with build_opener(ProxyHandler({})).open(f"{self.url}/api/status?token={self.token}", timeout=10) as reply:
                return json.load(reply)
        except OSError:
            return None


def write_notebook(path, *sources):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), path)


def environment_in(folder):
    """Keeps a notebook program away from the user's own settings."""
    names = ["JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "JUPYTERLAB_SETTINGS_DIR"]
    names += ["JUPYTERLAB_WORKSPACES_DIR", "IPYTHONDIR", "XDG_CONFIG_HOME", "XDG_STATE_HOME"]
    return {**os.environ, **{name: str(folder / name.lower()) for name in names}}


@contextmanager
def serving(folder, program, *options):
    """`{port}` and `{token}` in an option are filled in."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    host = Lab(folder, f"http://127.0.0.1:{port}", secrets.token_hex())
    filled = [option.format(port=port, token=host.token) for option in options]
    with (folder / "server.log").open("wb") as log:
        command = [sys.executable, "-m", program, *filled]
        server = subprocess.Popen(command, cwd=folder, env=environment_in(folder), stdout=log, stderr=log)

    def listens():
        assert server.poll() is None, (folder / "server.log").read_text(encoding="utf-8")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        until(listens)
        yield host
    finally:
        server.terminate()
        server.wait(60)


@contextmanager
def jupyterlab(folder: Path, subshells="disabled"):
    settings = {
        "apputils-extension/kernels-settings": {"commsOverSubshells": subshells},
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }
    for plugin, values in settings.items():
        file = Path(environment_in(folder)["JUPYTERLAB_SETTINGS_DIR"]) / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values), encoding="utf-8")
    with serving(folder, "jupyterlab", *SERVER_OPTIONS, "--LabApp.extension_manager=readonly") as lab:
        until(lab.is_up)
        yield lab


class Notebook:
    def __init__(self, lab, page, name):
        self.page = page
        self.problems, self.requests = [], []
        page.on("pageerror", lambda error: self.note(str(error)))
        page.on("request", lambda request: self.requests.append(request.url))
        if LAG:
            page.add_init_script(DELAY)
        page.goto(f"{lab.url}/lab/workspaces/{Path(name).stem}/tree/{name}?token={lab.token}")
        self.wait_for_kernel()

    def note(self, problem):
        if not (HAS_OLD_WIDGETS and OLD_LAYOUT in problem):
            self.problems.append(problem)

    def wait_for_kernel(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'", timeout=90_000
        )
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def command(self, name):
        self.page.evaluate("name => { window.jupyterapp.commands.execute(name) }", name)

    def run_cell(self, index, source=None):
        """Starts a cell from the page, with new source if there is any."""
        self.page.evaluate(
            """([index, source]) => {
                const notebook = window.jupyterapp.shell.currentWidget.content;
                notebook.activeCellIndex = index;
                if (source !== null) notebook.activeCell.model.sharedModel.setSource(source);
            }""",
            [index, source],
        )
        self.command("notebook:run-cell")

    def sources(self):
        return self.page.evaluate(
            "window.jupyterapp.shell.currentWidget.content.widgets.map(cell => cell.model.sharedModel.getSource())"
        )

    def run(self, code, value="None"):
        """Runs code in the kernel, and returns a literal that it works out afterwards.

        It goes over the page's own connection. On a second one it could overtake a gesture made before it. As a
        cell does, it waits for the page's requests that are still under way.
        """
        code = f"get_ipython().events.trigger('pre_run_cell', None)\n{code}"
        request = {"code": code, "silent": True, "user_expressions": {"value": f"repr({value})"}}

        def answer():
            reply = self.page.evaluate(EXECUTE, request)
            # When a cell fails, the kernel drops whatever is queued behind it.
            return reply["status"] != "aborted" and reply

        reply = until(answer)
        assert reply["status"] == "ok", "\n".join(reply.get("traceback", [str(reply)]))
        result = reply["user_expressions"]["value"]
        assert result["status"] == "ok", "\n".join(result["traceback"])
        return ast.literal_eval(ast.literal_eval(result["data"]["text/plain"]))

    def value(self, expression):
        return self.run("", expression)

    def until(self, expression):
        until(lambda: self.value(f"bool({expression})"))

    def view(self, index=0):
        return View(self.page.locator(".regraft").nth(index))


class NotebookAt(Notebook):
    """A notebook at any address, in any host that is built from JupyterLab's parts."""

    def __init__(self, page, url):
        self.page, self.problems = page, problems_in(page)
        page.goto(url)
        self.wait_for_kernel()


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


class View:
    def __init__(self, root):
        self.root = root

    def layer(self, name):
        return self.root.locator(f'[data-layer="{name}"]')

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True)

    def field(self, name):
        """A control, panel or picture, by the name that a screen reader gives it."""
        return self.root.get_by_label(name, exact=True)

    def open(self, tab):
        self.root.get_by_role("tab", name=tab).click()

    def fill(self, name, text):
        """Key by key. In Firefox, Playwright's own `fill` sets the value from a script, which React does not hear."""
        self.field(name).press("ControlOrMeta+a")
        self.root.page.keyboard.type(str(text))

    def type(self, name, text):
        self.field(name).fill(str(text))
        self.field(name).press("Enter")

    def add(self, spot, kind, **settings):
        """Presses + on a wire, or with no `spot` goes on in the open palette."""
        if spot:
            self.button(f"Add a layer {spot}").click()
        self.field("Search the palette").fill(kind)
        self.button(kind).click()
        form = self.field("New layer")
        for name, value in settings.items():
            field = form.get_by_label(name, exact=True)
            field.select_option(value) if field.evaluate("e => e.tagName") == "SELECT" else field.fill(str(value))
        form.locator("[type=submit]").click()

    def wire(self, source, target):
        """Drags from a layer's port to a layer's name, a locator, or a place in the pane."""
        pane = self.root.locator(".regraft-pane")
        to = pane if isinstance(target, dict) else self.layer(target) if isinstance(target, str) else target
        place = {"target_position": target} if isinstance(target, dict) else {}
        self.root.locator(f'[data-port="{source}"]').drag_to(to, **place)

    def expect_layers(self, *names):
        expect(self.root.locator("[data-layer] strong")).to_have_text(list(names))

    def expect_state(self, state):
        expect(self.root.locator(".regraft-toolbar")).to_have_attribute("data-state", state)

    def expect_kernel(self, state):
        expect(self.root.locator(".regraft-kernel")).to_have_attribute("data-kernel", state)

    def epochs(self):
        return int(self.root.locator(".regraft-chart").get_attribute("data-epochs"))

    def expect_more_epochs(self):
        expect(self.root.locator(".regraft-chart")).not_to_have_attribute("data-epochs", str(self.epochs()))

    def delete(self, name):
        self.layer(name).click()
        self.root.page.keyboard.press("Delete")

    def keep_picture(self, name):
        if folder := os.environ.get("REGRAFT_SCREENSHOTS"):
            self.root.page.screenshot(path=Path(folder) / f"{name}.png")

    def train_without_end(self):
        self.fill("Epochs", 1000000)
        self.button("Train").click()
        self.expect_more_epochs()

    def train(self, epochs, total):
        self.fill("Epochs", epochs)
        self.button("Train").click()
        expect(self.root.locator(".regraft-chart")).to_have_attribute("data-epochs", str(total))
        self.expect_state("idle")


@contextmanager
def new_page(browser, scale=1):
    with browser.new_context(viewport={"width": 1440, "height": 1500}, device_scale_factor=scale) as context:
        yield context.new_page()


@contextmanager
def open_notebook(lab, browser, content, scale=1):
    """`content` is a notebook file to copy, or the number of empty cells."""
    name = f"notebook-{secrets.token_hex(3)}.ipynb"
    if isinstance(content, Path):
        shutil.copy(content, lab.folder / name)
    else:
        write_notebook(lab.folder / name, *[""] * content)
    with new_page(browser, scale) as page:
        yield Notebook(lab, page, name)


def launch(playwright, path):
    return playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
