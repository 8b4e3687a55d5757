"""The commands. Keras takes seconds to import, so each one imports what it needs."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regraft.cli import jupyterlab
from regraft.errors import EditError, FormatError, refusing_file

if TYPE_CHECKING:
    from regraft.editor.editor import Editor


_FILES = "a .keras, .h5 or .regraft file, architecture JSON, or a TensorFlow.js model.json"
_PASSED_ON = "Other options go to JupyterLab, such as --no-browser or --port=8890."
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")  # Its encoding may lack a letter of a file's name.
    parser = _parser()
    given, others = parser.parse_known_args(arguments)
    if given.command == "convert" and others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    if given.command != "convert" and not jupyterlab.is_installed():
        return _fail(f'"{given.command}" needs JupyterLab. Run `pip install jupyterlab matplotlib scikit-learn`.')
    try:
        if given.command == "convert":
            _convert(given.source, given.target, given.weights, given.format)
        elif given.command == "open":
            _open(given.file, given.weights, others)
        else:
            jupyterlab.start(jupyterlab.quickstart(), others)
    except (FormatError, EditError, OSError) as error:
        return _fail(error)
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("regraft", description="Edit a Keras model as a graph, or convert it.")
    parser.add_argument("--version", action="version", version=f"regraft {version('regraft')}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, epilog: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, epilog=epilog, allow_abbrev=False)

    opening = command("open", "start JupyterLab on a model", f"{_PASSED_ON} Put them after FILE.")
    opening.add_argument("file", metavar="FILE", type=_path, help=_FILES)
    converting = command("convert", "write a model in another format", "No code in IN is run.")
    converting.add_argument("source", metavar="IN", type=_path, help=_FILES)
    suffixes = ".keras, .weights.h5, .json, .py, .svg, .html, .onnx, .tflite or .regraft"
    converting.add_argument("target", metavar="OUT", type=_path, help=f"a {suffixes} file, or a folder with --format")
    converting.add_argument("--format", help="where OUT's name does not say, such as tfjs or tf_saved_model")
    for each in (opening, converting):
        each.add_argument("--weights", metavar="FILE", type=_path, help="a weights file for an architecture")
    command("demo", "start JupyterLab on a copy of the quickstart notebook and the lessons", _PASSED_ON)
    return parser


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 - Path's own raises for "~model.keras"


def _fail(message: object) -> int:
    print(f"regraft: {message}", file=sys.stderr)
    return 1


def _convert(source: Path, target: Path, weights: Path | None, format: str | None) -> None:
    _quieten()
    from regraft.files.export.export_formats import format_for

    saves = format == "regraft" or (format is None and target.suffix.lower() == ".regraft")
    if not saves:
        with refusing_file("export", target):
            format_for(target.name, format)  # Before a long read.
    with _opened(source, weights)[0] as editor:
        if saves:
            editor.save(target)
            print(f'Wrote "{target}".')
        else:
            print(editor.export(target, format))


def _open(file: Path, weights: Path | None, options: list[str]) -> None:
    print(f'Reading "{file}"...', flush=True)
    # In a process that ends, since this one would hold the model and the GPU for as long as JupyterLab runs.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool, refusing_file("read", file):
        try:
            is_workspace = pool.submit(_try_out, file, weights).result()
        except BrokenExecutor:
            raise FormatError("the process that read it was killed. It may need more memory.") from None
    notebook, cell = jupyterlab.for_model(file, weights, is_workspace=is_workspace)
    jupyterlab.start(notebook, options, run=cell)


def _try_out(file: Path, weights: Path | None) -> bool:
    _quieten()
    return _opened(file, weights)[1]


def _opened(file: Path, weights: Path | None) -> tuple["Editor", bool]:
    """The editor, and whether it comes from a workspace."""
    from regraft.editor.editor import Editor
    from regraft.editor.functions import load
    from regraft.files.file_kinds import FileKind, kind_of

    kind = kind_of(file)
    if kind is FileKind.WORKSPACE and weights is None:
        return load(file), True
    with refusing_file("read", file):
        editor = Editor(file, weights=weights)
    if kind is FileKind.ARCHITECTURE and weights is None:
        warnings.warn(f'"{file}" holds no weights, so they are new. Give trained ones with --weights.', stacklevel=1)
    return editor, False


def _quieten() -> None:
    """Leaves the terminal to messages about the model."""

    def brief(message: object, *_: Any, **__: Any) -> str:
        return f"regraft: warning: {message}\n"

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    warnings.formatwarning = brief
