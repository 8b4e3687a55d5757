"""Saving an editor."""

import json
import os
import zipfile
from importlib.metadata import version
from pathlib import Path

import keras

from regraft.errors import FormatError, refusing_file
from regraft.files import limits
from regraft.files.atomic import replacing
from regraft.files.kinds import Kind, check_replaceable, is_of_kind
from regraft.files.workspace.fields import INDEX, VERSION, state_member
from regraft.files.workspace.graphs import Numbering
from regraft.files.workspace.records import write_script
from regraft.files.workspace.states import write_state
from regraft.files.workspace.tensors import TensorWriter, member
from regraft.keras_bridge.subclasses import check_configs
from regraft.training.editor_state import EditorState
from regraft.training.snapshot import Snapshot
from regraft.versions.script.writer import written

_OF_OTHER_TOOLS = (".keras", ".h5", ".hdf5", ".json", ".py", ".svg", ".onnx", ".tflite", ".ipynb")


def save(state: EditorState, where: str | os.PathLike[str]) -> None:
    """Training waits only while the state is taken, and not for the disk."""
    path = Path(where).expanduser()
    with refusing_file("save", where):
        if path.suffix.lower() in _OF_OTHER_TOOLS:
            raise FormatError(
                f"save writes a .regraft workspace, which only regraft opens. For a {path.suffix} file, use "
                "editor.export."
            )
        if path.is_dir():
            raise FormatError('it is a folder. Name a file, such as "model.regraft".')
        check_replaceable(path, Kind.WORKSPACE.value, lambda file: is_of_kind(file, Kind.WORKSPACE))
    context, numbering, tensors = state.context, Numbering(), TensorWriter()
    with state.outside_batch("save"), context.active():
        named = [each for each in state.checkpoints.listing() if not each.automatic]
        snapshots = [state.snapshot(), *(each.snapshot for each in named)]
        entries = state.journal.entries()
        settings = {
            "batch_size": state.batch_size,
            "repair": state.repair,
            "seed": context.seed,
            "cache_bytes": state.cache.chosen_budget,
            "dtype_policy": keras.config.dtype_policy().name,
            "edits": state.checkpoints.edits,
        }
    index = {
        "format": "regraft",
        "version": VERSION,
        "written_by": {"regraft": version("regraft"), "keras": keras.__version__},
        "settings": settings,
        "checkpoints": [each.name for each in named],
        "script": write_script(written(state.journal.prologue, entries, context)),
    }
    with refusing_file("save", where):
        with context.without_side_effects():
            checked = set[int]()
            for each in snapshots:
                check_configs(each.checked, strict=False, done=checked)
        with context.local():
            states = {state_member(at): write_state(each, numbering, tensors) for at, each in enumerate(snapshots)}
        texts = {name: json.dumps(content).encode() for name, content in {INDEX: index, **states}.items()}
        _check_it_would_open(snapshots, texts, len(tensors))
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, text in texts.items():
            archive.writestr(member(name), text)
        tensors.write(archive)


def _check_it_would_open(snapshots: list[Snapshot], texts: dict[str, bytes], tensors: int) -> None:
    for text in texts.values():
        limits.read_json(text)
    for snapshot in snapshots:
        limits.check_reopens(snapshot.checked)
    if len(texts) + tensors > limits.MAX_PARTS:
        raise FormatError(
            f"it would hold {tensors:,} tensors, and the limit is {limits.MAX_PARTS:,}. Forget some checkpoints."
        )
