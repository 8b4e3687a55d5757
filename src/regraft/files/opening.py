"""From whatever `Editor` is given, a file or not, to its first state."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from regraft.data.sources import Source
from regraft.errors import EditError, FormatError, refusing
from regraft.files.kinds import Kind, kind_of
from regraft.files.limits import check_length, check_within_limits
from regraft.files.read.notes import why_uncompiled
from regraft.files.reading import is_config, model_from, needs_conversion
from regraft.files.workspace.reading import open_workspace
from regraft.graph.read import config_json
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph
from regraft.keras_bridge.check import check
from regraft.keras_bridge.context import Context
from regraft.training.editor_state import EditorState
from regraft.versions.opening import count_or_none, open_source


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
    if _is_path(source) and weights is None and kind_of(path := Path(source).expanduser()) is Kind.WORKSPACE:
        return Opened(open_workspace(path, custom_objects, cache_bytes, seed), is_workspace=True)
    if _is_path(source) or weights is not None or needs_conversion(source):
        with Context(None, None, seed).seeded():  # An architecture alone gets new weights.
            source, copy = model_from(source, weights, custom_objects), False
    checks: Callable[[Graph], CheckedGraph] = check
    if isinstance(source, dict | str):
        with refusing("open the model"), _limits_of_files():
            source, checks = config_json(source), _checked_within_limits
            check_length(source)
    state = open_source(
        source, data, checks, copy=copy, custom_objects=custom_objects, cache_bytes=cache_bytes, seed=seed
    )
    state.course.recipe = replace(state.recipe, lost_loss=why_uncompiled(source))
    return Opened(state, is_workspace=False)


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


def check_is_workspace(path: Any) -> None:
    if not isinstance(path, str | os.PathLike):
        raise FormatError(f"Cannot load a {type(path).__name__}: the path of a .regraft file is needed.")
    if (kind := kind_of(Path(path).expanduser())) is not Kind.WORKSPACE:
        raise FormatError(
            f'Cannot load "{path}": it is {kind.value}, and load opens only what editor.save wrote. '
            "Use regraft.Editor(path) or regraft.read_model(path)."
        )


def _is_path(source: Any) -> bool:
    """Text that opens with a brace and names no file is a config, though perhaps a damaged one."""
    if not isinstance(source, str):
        return isinstance(source, os.PathLike)
    return not is_config(source) and (not source.lstrip("\ufeff \t\r\n").startswith("{") or os.path.lexists(source))
