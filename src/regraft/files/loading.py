"""From a file, a config or a model to a Keras model, or to an editor's first state."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from regraft.data.sources import Source
from regraft.errors import EditError, FormatError, cause_of, refusing, refusing_file
from regraft.files.file_kinds import FileKind, kind_of
from regraft.files.limits import check_length, check_values, check_within_limits, read_json
from regraft.files.read.file_contents import (
    ASSETS,
    FileContents,
    StoredWeights,
    add_vocabularies,
    config_in_keras,
    from_h5,
    from_tfjs,
    unpacked,
    weights_in_hdf5,
    weights_in_keras,
)
from regraft.files.read.model_assembly import assembled, load_keras_3
from regraft.files.read.reading_notes import why_uncompiled
from regraft.files.read.stored_configs import is_keras_2, json_in, model_config_in, unwrapped
from regraft.files.workspace.workspace_file import model_in_workspace, open_workspace
from regraft.graph.model_config import config_json
from regraft.graph.nests import as_json
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph
from regraft.model.check import check
from regraft.model.keras_context import KerasContext
from regraft.state.editor_state import EditorState
from regraft.state.opening import count_or_none, open_source

_CONFIG_LABEL = "config"


class Opened(NamedTuple):
    state: EditorState
    is_workspace: bool


def open_any(
    source: Any,
    data: Source | None,
    *,
    copy: bool,
    weights: Any,
    custom_objects: Mapping[str, Any] | None,
    cache_bytes: int | None,
    seed: int | None,
) -> Opened:
    with refusing("open the model"):
        cache_bytes, seed = count_or_none("cache_bytes", cache_bytes), count_or_none("seed", seed)
    path = Path(source).expanduser() if _is_path(source) else None
    if path and weights is None and kind_of(path) is FileKind.WORKSPACE:
        state = open_workspace(path, custom_objects, cache_bytes, seed)
        state.file_stem = _stem_of(path)
        return Opened(state, is_workspace=True)
    if path or weights is not None or needs_conversion(source):
        with KerasContext(None, None, seed).seeded():  # An architecture alone gets new weights.
            source, copy = model_from(source, weights, custom_objects), False
    checks: Callable[[Graph], CheckedGraph] = check
    if isinstance(source, dict | str):
        with refusing("open the model"), _limits_of_files():
            source, checks = config_json(source), _checked_within_limits
            check_length(source)
    state = open_source(
        source, data, checks, copy=copy, custom_objects=custom_objects, cache_bytes=cache_bytes, seed=seed
    )
    state.training.compile_settings = replace(state.compile_settings, lost_loss=why_uncompiled(source))
    state.file_stem = _stem_of(path) if path else ""
    return Opened(state, is_workspace=False)


def _stem_of(path: Path) -> str:
    """A model that is a folder has the folder's name."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 - a link keeps its own name
    if path.name == "model.json" and kind_of(path) is FileKind.TFJS:
        path = path.parent
    return path.name if path.is_dir() else path.stem


def model_from(source: Any, weights: Any, custom_objects: Mapping[str, Any] | None) -> Any:
    """`source` is a path or a config, as a dict or JSON text. `weights` takes the place of any that it has."""
    given = dict(custom_objects or {})
    if not (_is_config(source) or isinstance(source, str | os.PathLike)):
        raise FormatError(
            f"Cannot read a {type(source).__name__}: a path or a config is needed. "
            "To put a file's weights in a model that you have, use regraft.transfer(path, model)."
        )
    if _is_config(source):
        with _refusing_damage(_CONFIG_LABEL):
            config = _config_from(source)
            return assembled(
                FileContents(config, None if weights is None else weights_at(weights)), given, _CONFIG_LABEL
            )
    path = Path(source).expanduser()
    kind = kind_of(path)
    with _refusing_damage(path):
        if kind is FileKind.WORKSPACE and weights is None:
            return model_in_workspace(path, custom_objects)
        if kind is FileKind.KERAS:
            return _from_keras(path, weights, given)
        found = _contents_of(path, kind, with_weights=weights is None)
        return assembled(found if weights is None else replace(found, weights=weights_at(weights)), given, str(path))


def weights_at(source: Any) -> StoredWeights:
    if not isinstance(source, str | os.PathLike):
        raise FormatError(f"weights= takes the path of a weights file, not a {type(source).__name__}.")
    path = Path(source).expanduser()
    kind = kind_of(path)
    with _refusing_damage(path):
        if kind in (FileKind.WEIGHTS, FileKind.H5):
            return weights_in_hdf5(path)
        if kind is FileKind.KERAS:
            with unpacked(path) as folder:
                return weights_in_keras(folder)
        if kind is FileKind.TFJS and (found := from_tfjs(path).weights):
            return found
        raise FormatError(f"it is {kind.value}, and weights= needs a file such as model.save_weights writes.")


def check_is_workspace(path: Any) -> None:
    if not isinstance(path, str | os.PathLike):
        raise FormatError(f"Cannot load a {type(path).__name__}: the path of a .regraft file is needed.")
    if (kind := kind_of(Path(path).expanduser())) is not FileKind.WORKSPACE:
        raise FormatError(
            f'Cannot load "{path}": it is {kind.value}, and load opens only what editor.save wrote. '
            "Use regraft.Editor(path) or regraft.read_model(path)."
        )


def _is_config(source: Any) -> bool:
    """Whether it is a config and not a path, in which a brace may stand too."""
    if isinstance(source, str):
        return source.lstrip('\ufeff \t\r\n"[').startswith("{") and '"' in source
    return isinstance(source, dict | list)


def needs_conversion(source: Any) -> bool:
    """Whether it is a config that only `model_from` can open: from Keras 2 or TensorFlow.js, bare, or encoded twice."""
    if not _is_config(source):
        return False
    try:
        content = read_json(source) if isinstance(source, str) else source
        config = unwrapped(content)
        return is_keras_2(config) or not (isinstance(content, dict) and "class_name" in content)
    except (FormatError, RecursionError):
        return False


@contextmanager
def _refusing_damage(label: object) -> Iterator[None]:
    """A damaged file can put anything anywhere, and what then fails is its fault."""
    with refusing_file("read", label):
        try:
            yield
        except (FormatError, EditError):
            raise
        except OSError as error:
            raise FormatError(f"{cause_of(error)} Check the file's permissions and the free disk space.") from error
        except Exception as error:
            raise FormatError(
                f"it is damaged, or holds something that Keras cannot rebuild. {cause_of(error)} "
                "Save it again with the Keras that wrote it."
            ) from error


def _config_from(source: Any) -> dict[str, Any]:
    if isinstance(source, str):
        return model_config_in(read_json(source))
    model_config_in(source)  # Too long a one is refused before it is copied.
    check_values(content := as_json(source))
    return model_config_in(content)


def _contents_of(path: Path, kind: FileKind, *, with_weights: bool) -> FileContents:
    match kind:
        case FileKind.H5:
            return from_h5(path)
        case FileKind.TFJS:
            return from_tfjs(path, with_weights=with_weights)
        case FileKind.ARCHITECTURE:
            config = model_config_in(json_in(path))
            return FileContents(config, None, config.get("compile_config"))
        case FileKind.WORKSPACE:
            raise FormatError("a workspace has its own weights. Open it, then use regraft.transfer(weights, editor).")
    raise FormatError(
        "it holds only weights, and no architecture. Give that too: regraft.read_model(architecture, weights=…). "
        "Or put them in a model that you have: regraft.transfer(path, model)."
    )


def _from_keras(path: Path, weights: Any, given: dict[str, Any]) -> Any:
    config = config_in_keras(path)
    with unpacked(path) as folder:
        if weights is None and not is_keras_2(config):
            return load_keras_3(folder, config, given, str(path))
        add_vocabularies(config, folder / ASSETS)
        stored = weights_in_keras(folder) if weights is None else weights_at(weights)
        return assembled(FileContents(config, stored, config.get("compile_config")), given, str(path))


def _checked_within_limits(graph: Graph) -> CheckedGraph:
    with _limits_of_files():
        return check_within_limits(graph, None)


@contextmanager
def _limits_of_files() -> Iterator[None]:
    """A config that is given as a dict or as text may come from anyone's file, too."""
    try:
        yield
    except FormatError as error:
        raise EditError(str(error)) from None


def _is_path(source: Any) -> bool:
    """Text that opens with a brace and names no file is a config, though perhaps a damaged one."""
    if not isinstance(source, str):
        return isinstance(source, os.PathLike)
    return not _is_config(source) and (not source.lstrip("\ufeff \t\r\n").startswith("{") or os.path.lexists(source))
