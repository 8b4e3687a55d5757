"""The formats that the page offers, and writing one for it to download."""

import dataclasses
import re
from pathlib import Path

from regraft.errors import EditError
from regraft.files.export.export_formats import FORMATS, ExportFormat, Needs
from regraft.files.export.export_result import ExportResult, bytes_in
from regraft.files.export.exporter import export
from regraft.files.workspace.workspace_file import save_workspace
from regraft.state.editor_state import EditorState
from regraft.widget.downloads import Downloads
from regraft.widget.messages import FormatsView, FormatView

_WORKSPACE = ExportFormat("workspace", "Workspace", ".regraft")
_FORMATS = {each.name: each for each in (_WORKSPACE, *FORMATS)}
_INT8 = dataclasses.replace(
    _FORMATS["litert"], name="litert_int8", label="LiteRT in int8", needs={"tensorflow": Needs()}
)
_FORMATS[_INT8.name] = _INT8
# What Windows forbids or takes for a drive or a device is refused everywhere, so that a name means the same on each.
_ODD = re.compile(r'[\x00-\x1f<>:"|?*/\\]|^\.|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE)


def offer(state: EditorState) -> FormatsView:
    name = state.file_stem or str(state.revision.checked.graph.settings["name"])
    if not state.file_stem or _ODD.search(name):
        name = re.sub(r"\W+", "_", name).strip("_")
    no_data = None if state.last_options.x or state.data else "It is calibrated on training data. Set editor.data."
    formats: list[FormatView] = [
        {
            "name": each.name,
            "label": f"{each.label} ({each.suffix or 'a zipped folder'})",
            "suffix": each.suffix or f"_{each.name}",
            "obstacle": each.obstacle or (no_data if each is _INT8 else None),
        }
        for each in _FORMATS.values()
    ]
    formats.sort(key=lambda each: each["obstacle"] is not None)
    return {"stem": name or "model", "formats": formats}


def start(state: EditorState, downloads: Downloads, format: str, name: str) -> str:
    """Returns the key of the download. The format's suffix is added if the name lacks it."""
    if (chosen := _FORMATS.get(format)) is None:
        raise EditError(f'Cannot export: there is no format "{format}".')
    if not (name := name.strip()):
        raise EditError("Cannot export without a name. Type one.")
    if chosen.suffix and not name.endswith(chosen.suffix):
        name += chosen.suffix
    if _ODD.search(name):
        raise EditError(
            f'Cannot export as "{name}": type a plain file name, with no folder, no dot at its start, and none of '
            '< > : " | ? *. Your browser chooses the folder.'
        )
    state.catch_up()
    return downloads.start(name, lambda path: _write(state, chosen, path))


def _write(state: EditorState, chosen: ExportFormat, path: Path) -> str:
    if chosen is _WORKSPACE:
        save_workspace(state, path)
        return ExportResult(path, bytes_in(path)).summary
    if chosen is _INT8:
        return export(state, path, "litert", {"quantize": "int8"}).summary
    return export(state, path, chosen.name, {}).summary
