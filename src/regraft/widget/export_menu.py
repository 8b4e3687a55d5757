"""Saving and exporting for the page, which may name files only inside the notebook's folder."""

import dataclasses
import re
from pathlib import Path

from IPython.core.getipython import get_ipython

from regraft.errors import EditError, FormatError, cause_of
from regraft.files.export.export_formats import FORMATS, ExportFormat, Needs
from regraft.files.export.exporter import export
from regraft.files.workspace.workspace_file import save_workspace
from regraft.state.editor_state import EditorState
from regraft.widget.messages import ExportView, FormatsView, FormatView

_WORKSPACE = ExportFormat("workspace", "Workspace", ".regraft")
_FORMATS = {each.name: each for each in (_WORKSPACE, *FORMATS)}
_INT8 = dataclasses.replace(
    _FORMATS["litert"], name="litert_int8", label="LiteRT in int8", needs={"tensorflow": Needs()}
)
_FORMATS[_INT8.name] = _INT8
# What Windows forbids or takes for a drive or a device is refused everywhere, so that a name means the same on each.
_ODD = re.compile(r'[\x00-\x1f<>:"|?*]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE)


def offer(state: EditorState) -> FormatsView:
    name = str(state.revision.checked.graph.settings["name"])
    no_data = None if state.last_options.x or state.data else "It is calibrated on training data. Set editor.data."
    formats: list[FormatView] = [
        {
            "name": each.name,
            "label": f"{each.label} ({each.suffix or 'a folder'})",
            "suffix": each.suffix or f"_{each.name}",
            "folder": each.suffix is None,
            "obstacle": each.obstacle or (no_data if each is _INT8 else None),
        }
        for each in _FORMATS.values()
    ]
    formats.sort(key=lambda each: each["obstacle"] is not None)
    return {"folder": str(_home()), "stem": re.sub(r"\W+", "_", name).strip("_") or "model", "formats": formats}


def write(state: EditorState, format: str, name: str, replace: bool) -> ExportView:
    """The format's suffix is added if the name lacks it."""
    if (chosen := _FORMATS.get(format)) is None:
        raise EditError(f'Cannot export: there is no format "{format}".')
    if not (name := name.strip()):
        raise EditError("Cannot export without a name. Type one.")
    if chosen.suffix and not name.endswith(chosen.suffix):
        name += chosen.suffix
    state.catch_up()
    try:
        path = _inside(_home(), name)
        written, summary = replace or not path.exists(), ""
        if written and chosen is _WORKSPACE:
            save_workspace(state, path)
        elif written and chosen is _INT8:
            summary = export(state, path, "litert", {"quantize": "int8"}).summary
        elif written:
            summary = export(state, path, format, {}).summary
    except OSError as error:
        raise FormatError(f'Cannot write "{name}": {error.strerror or cause_of(error).rstrip(".")}.') from error
    return {"name": name, "path": str(path), "written": written, "summary": summary}


def _home() -> Path:
    """A kernel starts in its notebook's folder, and a cell may have left that since."""
    return Path(getattr(get_ipython(), "starting_dir", ".")).resolve()


def _inside(home: Path, name: str) -> Path:
    parts = re.split(r"[/\\]", name)
    if all(part and not part.startswith(".") and not _ODD.search(part) for part in parts):
        path = home.joinpath(*parts)
        if home in path.resolve().parents:  # A link may lead out.
            return path
    raise EditError(
        f'Cannot write "{name}": it must be a plain name inside the notebook\'s folder, and not a hidden one. '
        "To write elsewhere, call editor.save or editor.export."
    )
