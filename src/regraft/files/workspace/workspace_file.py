"""Saving an editor as a workspace, and opening one."""

import json
import os
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import keras

from regraft.errors import EditError, FormatError, cause_of, refusing_file
from regraft.files import limits
from regraft.files.atomic_writing import replacing
from regraft.files.file_kinds import FileKind, check_replaceable, is_of_kind
from regraft.files.read.stored_configs import drop_unknown_settings
from regraft.files.workspace.stored_layers import LayerWriter
from regraft.files.workspace.stored_snapshot import SnapshotReader, read_script, write_script, write_snapshot
from regraft.files.workspace.workspace_members import (
    INDEX,
    VERSION,
    FileIdentities,
    TensorReader,
    TensorWriter,
    damaged,
    json_count,
    json_field,
    optional_count,
    state_member,
    typed,
    zip_member,
)
from regraft.files.zip_archives import ZipArchive, opened_zip
from regraft.graph.structure import Json
from regraft.model.keras_context import KerasContext
from regraft.state.checkpoints import Checkpoint, Snapshot
from regraft.state.editor_state import EditorState
from regraft.state.journal import SettingChanged
from regraft.versions.script import written
from regraft.weights.weight_cache import WeightCache

_OF_OTHER_TOOLS = (".keras", ".h5", ".hdf5", ".json", ".py", ".svg", ".html", ".onnx", ".tflite", ".ipynb")

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError, SyntaxError)


def save_workspace(state: EditorState, where: str | os.PathLike[str]) -> None:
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
        check_replaceable(path, FileKind.WORKSPACE.value, lambda file: is_of_kind(file, FileKind.WORKSPACE))
    context, tensors = state.context, TensorWriter()
    with state.outside_batch("save"), context.active():
        named = [each for each in state.checkpoints.listing() if not each.automatic]
        snapshots = [state.snapshot(), *(each.snapshot for each in named)]
        entries = state.journal.entries()
        if state.refit_origin and state.refit_origin.holds_for(state.revision):
            # The file does not hold the model before a run of edits, so its script ends the run too.
            entries += [SettingChanged("repair", each) for each in (not state.repair, state.repair)]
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
            layers = LayerWriter(FileIdentities(), tensors)
            states = {state_member(at): write_snapshot(each, layers) for at, each in enumerate(snapshots)}
        texts = {name: json.dumps(content).encode() for name, content in {INDEX: index, **states}.items()}
        _check_it_would_open(snapshots, texts, len(tensors))
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, text in texts.items():
            archive.writestr(zip_member(name), text)
        tensors.write(archive)


def open_workspace(
    path: Path, objects: Mapping[str, Any] | None, cache_bytes: int | None = None, seed: int | None = None
) -> EditorState:
    """`cache_bytes` and `seed` are in place of the saved ones."""
    with _opened(path) as (archive, index):
        settings = json_field(index, "settings", dict)
        context = _context(settings, objects, seed)
        with context.active():
            reader = SnapshotReader(TensorReader(archive))
            present, checkpoints = reader.whole(_state(archive, 0)), []
            for place, name in enumerate(json_field(index, "checkpoints", list), 1):
                with _in_checkpoint(typed(name, str, "checkpoints")):
                    checkpoints.append(Checkpoint(name, name, reader.whole(_state(archive, place))))
        budget = optional_count(settings, "cache_bytes") if cache_bytes is None else cache_bytes
        drawn_so_far = context.draws
        state = EditorState.resumed(present, WeightCache(budget, context), context)
        if seed not in (None, settings["seed"]):
            context.draws = drawn_so_far
        state.journal.prologue = read_script(json_field(index, "script", dict))
        state.batch_size = json_count(settings, "batch_size", least=1)
        state.repair, state.checkpoints.edits = json_field(settings, "repair", bool), json_count(settings, "edits")
        state.checkpoints.weight_snapshots.remember(state.revision, present.weights)
        state.checkpoints.add(*checkpoints)
    return state


def model_in_workspace(path: Path, objects: Mapping[str, Any] | None) -> Any:
    """The editor's model. Checkpoints are not read, and it comes uncompiled if a loss or the like is not at hand."""
    with _opened(path) as (archive, index):
        context, state = _context(json_field(index, "settings", dict), objects, None), _state(archive, 0)
        with context.active():
            reader = SnapshotReader(TensorReader(archive))
            snapshot = reader.model(state)
            try:
                snapshot = reader.whole(state, snapshot)
            except EditError as error:
                warnings.warn(f'The model in "{path}" comes uncompiled: {error}', stacklevel=2)
        return EditorState.resumed(snapshot, WeightCache(0, context), context).model()


def _check_it_would_open(snapshots: list[Snapshot], texts: dict[str, bytes], tensors: int) -> None:
    for text in texts.values():
        limits.read_json(text)
    for snapshot in snapshots:
        limits.check_reopens(snapshot.checked)
    if len(texts) + tensors > limits.MAX_PARTS:
        raise FormatError(
            f"it would hold {tensors:,} tensors, and the limit is {limits.MAX_PARTS:,}. Forget some checkpoints."
        )


@contextmanager
def _opened(path: Path) -> Iterator[tuple[ZipArchive, Json]]:
    with refusing_file("read", path), opened_zip(path) as archive:
        try:
            index = archive.json(INDEX)
            if index["format"] != "regraft":
                raise damaged('its "format" is not "regraft"')
            if (version := json_count(index, "version", least=1)) > VERSION:
                raise FormatError(
                    f"it is a workspace of format version {version}, and this regraft reads up to version {VERSION}. "
                    "Upgrade regraft, or have its author export a .keras file."
                )
            yield archive, index
        except (EditError, FormatError):
            raise
        except KeyError as error:
            raise damaged(f'"{error.args[0]!s:.40}" is missing, or is unknown') from error
        except _MALFORMED as error:
            raise damaged(f"a value is not as regraft writes it ({cause_of(error).rstrip('.')})") from error


@contextmanager
def _in_checkpoint(name: str) -> Iterator[None]:
    try:
        yield
    except (EditError, FormatError) as error:
        raise FormatError(
            f'in its checkpoint "{name}", {error} regraft.read_model gives the model without the checkpoints.'
        ) from error.__cause__


def _state(archive: ZipArchive, place: int) -> Any:
    state = archive.json(state_member(place))
    drop_unknown_settings(state)
    return state


def _context(settings: Json, objects: Mapping[str, Any] | None, seed: int | None) -> KerasContext:
    policy = keras.dtype_policies.get(json_field(settings, "dtype_policy", str))
    return KerasContext(None, objects, optional_count(settings, "seed") if seed is None else seed, policy)
