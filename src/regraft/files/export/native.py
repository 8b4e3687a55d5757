"""The formats that Keras writes by itself."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from regraft.errors import EditError, FormatError, cause_of
from regraft.files.atomic import check_not_protected, replacing, replacing_in, with_final_paths
from regraft.files.export.copies import private_copy
from regraft.files.export.formats import Format
from regraft.keras_bridge.internals import count_as_called
from regraft.training.editor_state import EditorState

_SAVED_MODEL = "saved_model.pb"


def write(state: EditorState, path: Path, chosen: Format) -> None:
    with _explained(chosen), state.context.local():
        model = private_copy(state, compiled=chosen.name == "keras").model
        if chosen.suffix is None:
            with replacing_in(path, _SAVED_MODEL, _saved_model_files) as draft:
                _run(model, draft, chosen)
        else:
            _write_file(model, Path(os.path.realpath(path)), chosen)


def _write_file(model: Any, path: Path, chosen: Format) -> None:
    assert chosen.suffix is not None
    with replacing(path) as draft:
        # Keras insists on its own suffix.
        named = draft if draft.name.endswith(chosen.suffix) else draft.with_name(draft.stem + chosen.suffix)
        _run(model, named, chosen)
        named.replace(draft)
        companions = [each for each in draft.parent.iterdir() if each != draft]  # Such as OpenVINO's weights.
        for each in companions:
            if os.path.lexists(path.with_name(each.name)) and not (path.exists() and path.stat().st_size):
                raise FormatError(f'its weights would overwrite "{each.name}". Move that, or choose another name.')
            check_not_protected(path.with_name(each.name))
        for each in companions:
            each.replace(path.with_name(each.name))


def _run(model: Any, path: Path, chosen: Format) -> None:
    if chosen.name == "keras":
        model.save(path)
    elif chosen.name == "weights":
        model.save_weights(path)
    else:
        count_as_called(model)
        model.export(str(path), format=chosen.name, verbose=False)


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
def _explained(chosen: Format) -> Iterator[None]:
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
