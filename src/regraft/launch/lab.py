"""JupyterLab, with a kernel in this Python. Nothing is installed: what it needs is in a temporary data folder."""

import importlib.util
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

_EXTENSION = "regraft-first-cell"


def is_installed() -> bool:
    return importlib.util.find_spec("jupyterlab") is not None


def start(notebook: Path, options: Sequence[str], run: str | None = None) -> None:
    """Returns when JupyterLab ends. If the notebook's first cell is `run`, it is run once the page has opened."""
    print(f'Opening "{notebook}" in JupyterLab.', flush=True)
    # Windows does not delete a file that a kernel still has open.
    with tempfile.TemporaryDirectory(prefix="regraft-", ignore_cleanup_errors=True) as folder:
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        kernel = {"argv": command, "display_name": "Python 3", "language": "python", "metadata": {"debugger": True}}
        _write(Path(folder, "kernels", "python3", "kernel.json"), kernel)
        if run is not None:
            _add_extension(Path(folder, "labextensions", _EXTENSION), run)
        os.environ["JUPYTER_PATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("JUPYTER_PATH")]))
        os.chdir(notebook.parent)
        from jupyterlab.labapp import LabApp

        # The file is for the browser that JupyterLab starts, and the URL for the link that it prints.
        url = (
            []
            if any("default_url" in each for each in options)
            else [f"--LabApp.default_url=/lab/tree/{quote(notebook.name)}"]
        )
        LabApp.launch_instance([str(notebook), *url, *options])  # type: ignore[no-untyped-call]


def _add_extension(folder: Path, cell: str) -> None:
    build = {"load": "static/first_cell.js", "extension": "./extension"}
    _write(folder / "package.json", {"name": _EXTENSION, "version": "1.0.0", "jupyterlab": {"_build": build}})
    script = Path(__file__).with_name("first_cell.js").read_text(encoding="utf-8")
    (folder / "static").mkdir()
    (folder / build["load"]).write_text(script.replace("FIRST_CELL", json.dumps(cell)), encoding="utf-8")


def _write(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(content), encoding="utf-8")
