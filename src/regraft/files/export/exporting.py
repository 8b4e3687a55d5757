"""`editor.export`: choosing the format, and turning whatever goes wrong into one kind of error."""

import json
import os
from collections.abc import Callable
from pathlib import Path

import keras

from regraft.errors import FormatError, cause_of, refusing_file
from regraft.files.atomic import replacing
from regraft.files.export import native
from regraft.files.export.code.writing import write_code
from regraft.files.export.formats import Format, format_for
from regraft.files.export.occupants import REPLACEABLE
from regraft.files.export.picture.drawing import svg_of
from regraft.files.export.tfjs.writing import write_tfjs
from regraft.files.export.twins import refuse_twins
from regraft.files.kinds import check_replaceable
from regraft.graph.write import config_text
from regraft.keras_bridge.compilation import check_comes_back
from regraft.keras_bridge.internals import core
from regraft.keras_bridge.optimizer_parts import schedule_of
from regraft.keras_bridge.running import quiet_about_masks
from regraft.keras_bridge.subclasses import check_configs
from regraft.training.editor_state import EditorState
from regraft.training.rates import Restarted


def export(state: EditorState, path: str | os.PathLike[str], format: str | None = None) -> None:
    """Writes the model as it is between two batches, whole or not at all.

    Raises:
        FormatError: If the format is unknown, cannot hold this model, or the file cannot be written.
    """
    with refusing_file("export", path):
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
            raise FormatError('that is no path. Give one such as "model.keras".')
        target = Path(os.path.expanduser(path))  # noqa: PTH111 - Path's own raises for "~model.keras"
        chosen = format_for(target.name, format)
        if obstacle := chosen.obstacle:
            raise FormatError(obstacle)
        state.catch_up()
        state.check_has_layers()
        _check_comes_back(state, chosen)
        try:
            target = _place(target, chosen)
            with quiet_about_masks():
                if chosen.name in _WRITERS:
                    _WRITERS[chosen.name](state, target)
                else:
                    native.write(state, target, chosen)
        except OSError as error:
            cause = error.strerror or cause_of(error).removesuffix(".")
            raise FormatError(f"it cannot be written ({cause}). Whatever was there is unchanged.") from error


def _check_comes_back(state: EditorState, chosen: Format) -> None:
    """For the formats from which layers are made again by their configs."""
    with state.context.without_side_effects():
        if chosen.name in ("keras", "json", "py", "tfjs"):
            check_configs(state.revision.checked, strict=True)
        for key, given in state.recipe.given.items() if chosen.name == "keras" else ():
            for each in keras.tree.flatten(given):
                check_comes_back(each, key)
        if chosen.name == "keras" and state.course.optimizer:
            schedule = schedule_of(optimizer := state.course.optimizer.optimizer)
            check_comes_back(schedule.schedule if isinstance(schedule, Restarted) else schedule, "learning_rate")
            check_comes_back(core(optimizer), "optimizer")


def _place(target: Path, chosen: Format) -> Path:
    if chosen.name == "tfjs" and target.name == "model.json":
        target = target.parent
    if chosen.suffix and target.is_dir():
        raise FormatError(f'it is a folder. Name a file, such as "{target / f"model{chosen.suffix}"}".')
    if not chosen.suffix and target.exists() and not target.is_dir():
        raise FormatError(f'it is a file, and the format "{chosen.name}" is a folder. Choose another name.')
    if chosen.suffix:
        check_replaceable(target, *REPLACEABLE[chosen.name])
    return target


def _write_architecture(state: EditorState, path: Path) -> None:
    revision = state.revision
    refuse_twins(revision, "which an architecture cannot say")
    _write_text(path, json.dumps(json.loads(config_text(revision.checked)), indent=2) + "\n")


def _write_picture(state: EditorState, path: Path) -> None:
    revision = state.revision
    _write_text(path, svg_of(revision.checked, revision.params))


def _write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


_WRITERS: dict[str, Callable[[EditorState, Path], None]] = {
    "json": _write_architecture,
    "py": write_code,
    "svg": _write_picture,
    "tfjs": write_tfjs,
}
