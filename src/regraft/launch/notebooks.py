"""The notebooks that the command line opens. An existing file is never written to."""

import itertools
import json
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parent
# A wheel has it beside this file. A checkout has it with the other notebooks.
_QUICKSTARTS = (_PACKAGE / "quickstart.ipynb", _PACKAGE.parent.parent.parent / "notebooks" / "quickstart.ipynb")
_NEXT_STEPS = """\
# To train, give it data, and press Train:
# editor.data = (x, y)
#
# To keep your work:
# editor.save("work.regraft")"""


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
    stem = re.sub(r"[^\w.-]+", "_", file.resolve().stem).strip("._-")[:100] or "model"
    return _placed(folder, stem, json.dumps(notebook, indent=1), lambda cells: cells[:1] == [cell]), cell


def quickstart() -> Path:
    """A copy. One that has been changed is left alone."""
    text = next(path for path in _QUICKSTARTS if path.is_file()).read_text(encoding="utf-8")
    return _placed(_writable_folder(), "quickstart", text, lambda cells: cells == _sources(json.loads(text)))


def _writable_folder() -> Path:
    with suppress(OSError), tempfile.TemporaryFile(dir=Path.cwd()):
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
