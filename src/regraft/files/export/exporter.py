"""`editor.export`: choosing the format, running Keras' writers, and turning whatever fails into one kind of error."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras

from regraft.errors import EditError, FormatError, cause_of, refusing_file
from regraft.files.atomic_writing import check_not_protected, replacing, replacing_in, with_final_paths
from regraft.files.export.export_copy import private_copy
from regraft.files.export.export_formats import REPLACEABLE, ExportFormat, format_for
from regraft.files.export.export_result import ExportResult, bytes_in
from regraft.files.export.html_page import page_of
from regraft.files.export.keras_exporters import KerasExporter
from regraft.files.export.python_code import write_code
from regraft.files.export.svg_picture import svg_of
from regraft.files.export.tfjs_writer import write_tfjs
from regraft.files.file_kinds import check_replaceable
from regraft.graph.model_config import config_text
from regraft.graph.structure import Graph
from regraft.model.build import check_configs
from regraft.model.compilation import check_comes_back
from regraft.model.forward_passes import quiet_about_masks
from regraft.model.internals import inner_optimizer
from regraft.model.optimizers import schedule_of
from regraft.model.parts import a_part_in, has_call
from regraft.model.plain_models import refuse_shared_layers, warn_of_what_is_left_out
from regraft.state.editor_state import EditorState
from regraft.state.learning_rate import Restarted

_SAVED_MODEL = "saved_model.pb"


def export(
    state: EditorState, path: str | os.PathLike[str], format: str | None, options: Mapping[str, Any]
) -> ExportResult:
    """Writes the model as it is between two batches, whole or not at all.

    Raises:
        FormatError: If the format is unknown, cannot hold this model, or the file cannot be written or fails its check.
    """
    with refusing_file("export", path):
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
            raise FormatError('that is no path. Give one such as "model.keras".')
        target = Path(os.path.expanduser(path))  # noqa: PTH111 - Path's own raises for "~model.keras"
        chosen = format_for(target.name, format)
        chosen.check_options(options)
        if obstacle := chosen.obstacle:
            raise FormatError(obstacle)
        state.check_has_layers()
        with _pointing_to_parts(state.revision.checked.graph):
            _check_comes_back(state, chosen)
        try:
            target = _checked_target(target, chosen)
            with quiet_about_masks(), _pointing_to_parts(state.revision.checked.graph):
                result, written = _write(state, target, chosen, options)
        except OSError as error:
            cause = error.strerror or cause_of(error).removesuffix(".")
            raise FormatError(f"it cannot be written ({cause}). Whatever was there is unchanged.") from error
    if written:
        warn_of_what_is_left_out(written, state.revision.checked.graph)
    return result


@contextmanager
def _pointing_to_parts(graph: Graph) -> Iterator[None]:
    try:
        yield
    except (EditError, FormatError) as error:
        if not graph.has_parts:
            raise
        way = f"Editor({a_part_in(graph)}).export(…) writes one part, and editor.save the whole."
        raise FormatError(f"{error} {way}") from error.__cause__


def _check_comes_back(state: EditorState, chosen: ExportFormat) -> None:
    """For the formats from which layers are made again by their configs."""
    graph, is_architecture = state.revision.checked.graph, chosen.name in ("json", "py", "tfjs")
    runs_call = chosen.name not in ("keras", "weights", "svg", "html")
    if graph.has_parts and (is_architecture or (runs_call and not has_call(graph.model_class))):
        raise FormatError(f'the format "{chosen.name}" cannot hold the code that puts the parts together.')
    with state.context.without_side_effects():
        if is_architecture:
            check_configs(state.revision.checked)
        for key, given in state.compile_settings.given.items() if chosen.name == "keras" else ():
            for each in keras.tree.flatten(given):
                check_comes_back(each, key)
        for optimizer in (each.optimizer for each in state.optimizers.at_work if chosen.name == "keras"):
            schedule = schedule_of(optimizer)
            check_comes_back(schedule.schedule if isinstance(schedule, Restarted) else schedule, "learning_rate")
            check_comes_back(inner_optimizer(optimizer), "optimizer")


def _checked_target(target: Path, chosen: ExportFormat) -> Path:
    if chosen.name == "tfjs" and target.name == "model.json":
        target = target.parent
    if chosen.suffix and target.is_dir():
        raise FormatError(f'it is a folder. Name a file, such as "{target / f"model{chosen.suffix}"}".')
    if not chosen.suffix and target.exists() and not target.is_dir():
        raise FormatError(f'it is a file, and the format "{chosen.name}" is a folder. Choose another name.')
    if chosen.suffix:
        check_replaceable(target, *REPLACEABLE[chosen.name])
    return target


def _write(
    state: EditorState, path: Path, chosen: ExportFormat, options: Mapping[str, Any]
) -> tuple[ExportResult, Graph | None]:
    """Also returns the graph that Keras has written, if it has."""
    revision, graph = state.revision, None
    match chosen.name:
        case "json":
            refuse_shared_layers(revision.checked, revision.variables(), "which an architecture cannot say")
            size = _write_text(path, json.dumps(json.loads(config_text(revision.checked)), indent=2) + "\n")
        case "py":
            size = write_code(state, path)
        case "svg":
            size = _write_text(path, svg_of(revision.checked, revision.params))
        case "html":
            size = _write_text(path, page_of(state))
        case "tfjs":
            size = write_tfjs(state, path)
        case "keras" | "weights":
            with _explained(chosen), state.context.local():
                copy = private_copy(state, compiled=chosen.name == "keras")
                with _draft_of(path, chosen) as draft:
                    (copy.model.save if chosen.name == "keras" else copy.model.save_weights)(draft)
                    size, graph = bytes_in(draft), copy.checked.graph
        case _:
            with _explained(chosen), state.context.local():
                exporter = KerasExporter(state, chosen, options)
                with _draft_of(path, chosen) as draft:
                    exporter.write(draft)
                    size = bytes_in(draft.parent if chosen.suffix else draft)
                    return exporter.check(draft, ExportResult(path, size)), exporter.graph
    return ExportResult(path, size), graph


def _write_text(path: Path, text: str) -> int:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")
        return bytes_in(draft)


@contextmanager
def _draft_of(path: Path, chosen: ExportFormat) -> Iterator[Path]:
    """Where Keras is to write. Unless something fails, that then takes the place of `path`."""
    if not chosen.suffix:
        with replacing_in(path, _SAVED_MODEL, _saved_model_files) as draft:
            yield draft
        return
    path = Path(os.path.realpath(path))
    with replacing(path) as draft:
        # Keras insists on its own suffix.
        named = draft if draft.name.endswith(chosen.suffix) else draft.with_name(draft.stem + chosen.suffix)
        yield named
        named.replace(draft)
        companions = [each for each in draft.parent.iterdir() if each != draft]  # Such as OpenVINO's weights.
        for each in companions:
            if os.path.lexists(path.with_name(each.name)) and not (path.exists() and path.stat().st_size):
                raise FormatError(f'its weights would overwrite "{each.name}". Move that, or choose another name.')
            check_not_protected(path.with_name(each.name))
        for each in companions:
            each.replace(path.with_name(each.name))


def _saved_model_files(folder: Path) -> list[Path]:
    """The files of the exported SavedModel in a folder. Of `assets`, only those that it names.

    None, if it is something else. What Keras 2 saved in this form is a model to train on, which an export is not.
    """
    from google.protobuf.message import DecodeError
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    try:
        graphs = SavedModel.FromString((folder / _SAVED_MODEL).read_bytes()).meta_graphs
    except DecodeError:
        return []
    if not graphs or (folder / "keras_metadata.pb").exists():
        return []
    assets = {each.filename for graph in graphs for each in graph.asset_file_def}
    named = [folder / name for name in (_SAVED_MODEL, "fingerprint.pb", "variables/variables.index")]
    named += [each for each in folder.glob("assets/*") if each.name in assets]
    return [each for each in [*named, *folder.glob("variables/variables.data-?????-of-?????")] if each.is_file()]


@contextmanager
def _explained(chosen: ExportFormat) -> Iterator[None]:
    try:
        yield
    except (FormatError, EditError, OSError):
        raise
    except ImportError as error:
        raise FormatError(f'the format "{chosen.name}" needs a package that is missing. {cause_of(error)}') from error
    except Exception as error:
        way = "Each of your own classes needs a get_config()." if chosen.name == "keras" else "Try a .keras file."
        cause = with_final_paths(cause_of(error))
        raise FormatError(f'Keras cannot write this model as "{chosen.name}". {cause} {way}') from error
