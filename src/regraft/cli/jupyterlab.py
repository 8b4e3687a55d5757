"""The notebooks that the commands open, and starting JupyterLab on them."""

import importlib.util
import itertools
import json
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

_PACKAGE = Path(__file__).parent
# A wheel has the quickstart and the lessons beside this file. A checkout has them in a folder of their own.
_HOMES = (_PACKAGE, _PACKAGE.parent.parent.parent / "notebooks")
_DEVICE = re.compile(r"(con|prn|aux|nul|(com|lpt)\d)(?=\.|$)", re.IGNORECASE)  # On Windows, whatever the suffix.
_NEXT_STEPS = """\
# To train, give it data, and press Train:
# editor.data = (x, y)
#
# To keep your work:
# editor.save("work.regraft")"""
_EXTENSION = "regraft-first-cell"


def is_installed() -> bool:
    return importlib.util.find_spec("jupyterlab") is not None


def start(notebook: Path, options: Sequence[str], run: str | None = None) -> None:
    """Returns when JupyterLab ends. If the notebook's first cell is `run`, it is run once the page has opened."""
    print(f'Opening "{notebook}" in JupyterLab.', flush=True)
    # Windows does not delete a file that a kernel still has open.
    with tempfile.TemporaryDirectory(prefix="regraft-", ignore_cleanup_errors=True) as folder:
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        # TensorFlow writes notices, and CUDA errors where there is no GPU. They go to the terminal, not under a cell.
        command.append("--IPKernelApp.capture_fd_output=False")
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


def for_model(file: Path, weights: Path | None, *, is_workspace: bool) -> tuple[Path, str]:
    """A notebook whose first cell shows the model, and that cell. One from an earlier time is used again."""
    folder = _writable_folder()
    arguments = _literal(file, folder) + (f", weights={_literal(weights, folder)}" if weights else "")
    opener = "load" if is_workspace else "Editor"
    cell = f"from pathlib import Path\n\nimport regraft\n\neditor = regraft.{opener}({arguments})\neditor"
    blank: dict[str, Any] = {"cell_type": "code", "execution_count": None, "metadata": {}, "outputs": []}
    notebook = {
        "cells": [{**blank, "id": "open", "source": cell}, {**blank, "id": "next", "source": _NEXT_STEPS}],
        "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}},
        "nbformat": 4,
        "nbformat_minor": 5,
    }
    stem = re.sub(r"[^\w.-]+", "_", Path(os.path.normpath(file.absolute())).stem).strip("._-")[:100] or "model"
    stem = f"model_{stem}" if _DEVICE.match(stem) else stem
    return _placed(folder, stem, json.dumps(notebook, indent=1), lambda cells: cells[:1] == [cell]), cell


def quickstart() -> Path:
    """A copy, with the lessons beside it. What has been changed is left alone."""
    home, folder = next(each for each in _HOMES if (each / "quickstart.ipynb").is_file()), _writable_folder()
    try:
        _copy_lessons(home / "lessons", folder / "lessons")
    except OSError as error:
        print(
            f'regraft: warning: the lessons cannot be put in "{folder / "lessons"}". {error.strerror}.', file=sys.stderr
        )
    text = (home / "quickstart.ipynb").read_text(encoding="utf-8")
    return _placed(folder, "quickstart", text, lambda cells: cells == _sources(json.loads(text)))


def _copy_lessons(source: Path, target: Path) -> None:
    """Each keeps its name, to which the quickstart links."""
    target.mkdir(exist_ok=True)
    for lesson in source.glob("*.ipynb"):
        if not os.path.lexists(target / lesson.name):
            shutil.copyfile(lesson, target / lesson.name)


def _writable_folder() -> Path:
    with suppress(OSError):  # On Windows, `tempfile` takes a refusal for a name that is taken, and tries for hours.
        (probe := Path.cwd() / f".regraft-{uuid.uuid4().hex}").touch(exist_ok=False)
        probe.unlink()
        return Path.cwd()
    return Path(tempfile.mkdtemp(prefix="regraft-"))


def _literal(file: Path, folder: Path) -> str:
    """A kernel starts in its notebook's folder."""
    path = file.absolute()
    text = (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()
    return f"Path({json.dumps(text, ensure_ascii=False) if text.isprintable() else ascii(text)})"


def _placed(folder: Path, stem: str, text: str, serves: Callable[[list[str]], bool]) -> Path:
    for number in itertools.count(1):
        path = folder / (f"{stem}.ipynb" if number == 1 else f"{stem}-{number}.ipynb")
        if not os.path.lexists(path):
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
            break
        with suppress(OSError, ValueError, LookupError, TypeError):
            if serves(_sources(json.loads(path.read_bytes()))):
                break
    return path


def _sources(notebook: Any) -> list[str]:
    return ["".join(cell["source"]) for cell in notebook["cells"]]


def _add_extension(folder: Path, cell: str) -> None:
    build = {"load": "static/first_cell.js", "extension": "./extension"}
    _write(folder / "package.json", {"name": _EXTENSION, "version": "1.0.0", "jupyterlab": {"_build": build}})
    script = Path(__file__).with_name("first_cell.js").read_text(encoding="utf-8")
    (folder / "static").mkdir()
    (folder / build["load"]).write_text(script.replace("FIRST_CELL", json.dumps(cell)), encoding="utf-8")


def _write(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(content), encoding="utf-8")
