"""Opening a workspace."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras

from regraft.errors import EditError, FormatError, cause_of, refusing_file
from regraft.files.archives import Archive, opened_zip
from regraft.files.read.settings import drop_unknown_settings
from regraft.files.workspace.fields import INDEX, VERSION, count, damaged, field, optional_count, state_member, typed
from regraft.files.workspace.records import read_script
from regraft.files.workspace.states import StateReader
from regraft.files.workspace.tensors import TensorReader
from regraft.graph.structure import Json
from regraft.keras_bridge.context import Context
from regraft.training.checkpoints import Checkpoint
from regraft.training.editor_state import EditorState
from regraft.weights.cache import WeightCache

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError, SyntaxError)


def open_workspace(
    path: Path, objects: Mapping[str, Any] | None, cache_bytes: int | None = None, seed: int | None = None
) -> EditorState:
    """`cache_bytes` and `seed` are in place of the saved ones."""
    with _opened(path) as (archive, index):
        settings = field(index, "settings", dict)
        context = _context(settings, objects, seed)
        with context.active():
            reader = StateReader(TensorReader(archive), objects or {})
            present, checkpoints = reader.whole(_state(archive, 0)), []
            for place, name in enumerate(field(index, "checkpoints", list), 1):
                with _in_checkpoint(typed(name, str, "checkpoints")):
                    checkpoints.append(Checkpoint(name, name, reader.whole(_state(archive, place))))
        budget = optional_count(settings, "cache_bytes") if cache_bytes is None else cache_bytes
        drawn_so_far = context.draws
        state = EditorState.resumed(present, WeightCache(budget, context), context)
        if seed not in (None, settings["seed"]):
            context.draws = drawn_so_far
        state.journal.prologue = read_script(field(index, "script", dict))
        state.batch_size = count(settings, "batch_size", least=1)
        state.repair, state.checkpoints.edits = field(settings, "repair", bool), count(settings, "edits")
        state.checkpoints.freezer.remember(state.revision, present.weights)
        state.checkpoints.add(*checkpoints)
    return state


def model_in(path: Path, objects: Mapping[str, Any] | None) -> Any:
    """The editor's model. Checkpoints are not read, and it comes uncompiled if a loss or the like is not at hand."""
    with _opened(path) as (archive, index):
        context, state = _context(field(index, "settings", dict), objects, None), _state(archive, 0)
        with context.active():
            reader = StateReader(TensorReader(archive), objects or {})
            snapshot = reader.model(state)
            try:
                snapshot = reader.whole(state, snapshot)
            except EditError as error:
                warnings.warn(f'The model in "{path}" comes uncompiled: {error}', stacklevel=2)
        return EditorState.resumed(snapshot, WeightCache(0, context), context).model()


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Archive, Json]]:
    with refusing_file("read", path), opened_zip(path) as archive:
        try:
            index = archive.json(INDEX)
            if index["format"] != "regraft":
                raise damaged('its "format" is not "regraft"')
            if (version := count(index, "version", least=1)) > VERSION:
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


def _state(archive: Archive, place: int) -> Any:
    state = archive.json(state_member(place))
    drop_unknown_settings(state)
    return state


def _context(settings: Json, objects: Mapping[str, Any] | None, seed: int | None) -> Context:
    policy = keras.dtype_policies.get(field(settings, "dtype_policy", str))
    return Context(None, objects, optional_count(settings, "seed") if seed is None else seed, policy)
