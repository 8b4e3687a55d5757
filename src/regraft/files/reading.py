"""Any supported file as a Keras model."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from regraft.errors import EditError, FormatError, cause_of, refusing_file
from regraft.files.kinds import Kind, kind_of
from regraft.files.limits import check_values, read_json
from regraft.files.read.assembly import assembled, load_keras_3
from regraft.files.read.contents import (
    Contents,
    Weights,
    config_in_keras,
    from_h5,
    from_tfjs,
    weights_in_hdf5,
    weights_in_keras,
)
from regraft.files.read.topology import is_legacy, json_in, model_config_in, unwrapped
from regraft.files.read.zipped import ASSETS, add_vocabularies, unpacked
from regraft.files.workspace.reading import model_in
from regraft.graph.nests import as_json

_CONFIG = "config"


def model_from(source: Any, weights: Any, custom_objects: Mapping[str, Any] | None) -> Any:
    """`source` is a path or a config, as a dict or JSON text. `weights` takes the place of any that it has."""
    given = dict(custom_objects or {})
    if not (is_config(source) or isinstance(source, str | os.PathLike)):
        raise FormatError(
            f"Cannot read a {type(source).__name__}: a path or a config is needed. "
            "To put a file's weights in a model that you have, use regraft.transfer(path, model)."
        )
    if is_config(source):
        with _reading(_CONFIG):
            config = _config_from(source)
            return assembled(Contents(config, None if weights is None else weights_at(weights)), given, _CONFIG)
    path = Path(source).expanduser()
    kind = kind_of(path)
    with _reading(path):
        if kind is Kind.WORKSPACE and weights is None:
            return model_in(path, custom_objects)
        if kind is Kind.KERAS:
            return _from_keras(path, weights, given)
        found = _contents_of(path, kind, with_weights=weights is None)
        return assembled(found if weights is None else replace(found, weights=weights_at(weights)), given, str(path))


def is_config(source: Any) -> bool:
    """Whether it is a config and not a path, in which a brace may stand too."""
    if isinstance(source, str):
        return source.lstrip('\ufeff \t\r\n"[').startswith("{") and '"' in source
    return isinstance(source, dict | list)


def needs_conversion(source: Any) -> bool:
    """Whether it is a config that only `model_from` can open: from Keras 2 or TensorFlow.js, bare, or encoded twice."""
    if not is_config(source):
        return False
    try:
        content = read_json(source) if isinstance(source, str) else source
        config = unwrapped(content)
        return is_legacy(config) or not (isinstance(content, dict) and "class_name" in content)
    except (FormatError, RecursionError):
        return False


@contextmanager
def _reading(label: object) -> Iterator[None]:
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


def _contents_of(path: Path, kind: Kind, *, with_weights: bool) -> Contents:
    match kind:
        case Kind.H5:
            return from_h5(path)
        case Kind.TFJS:
            return from_tfjs(path, with_weights=with_weights)
        case Kind.ARCHITECTURE:
            config = model_config_in(json_in(path))
            return Contents(config, None, config.get("compile_config"))
        case Kind.WORKSPACE:
            raise FormatError("a workspace has its own weights. Open it, then use regraft.transfer(weights, editor).")
    raise FormatError(
        "it holds only weights, and no architecture. Give that too: regraft.read_model(architecture, weights=…). "
        "Or put them in a model that you have: regraft.transfer(path, model)."
    )


def _from_keras(path: Path, weights: Any, given: dict[str, Any]) -> Any:
    config = config_in_keras(path)
    with unpacked(path) as folder:
        if weights is None and not is_legacy(config):
            return load_keras_3(folder, config, given, str(path))
        add_vocabularies(config, folder / ASSETS)
        stored = weights_in_keras(folder) if weights is None else weights_at(weights)
        return assembled(Contents(config, stored, config.get("compile_config")), given, str(path))


def weights_at(source: Any) -> Weights:
    if not isinstance(source, str | os.PathLike):
        raise FormatError(f"weights= takes the path of a weights file, not a {type(source).__name__}.")
    path = Path(source).expanduser()
    kind = kind_of(path)
    with _reading(path):
        if kind in (Kind.WEIGHTS, Kind.H5):
            return weights_in_hdf5(path)
        if kind is Kind.KERAS:
            with unpacked(path) as folder:
                return weights_in_keras(folder)
        if kind is Kind.TFJS and (found := from_tfjs(path).weights):
            return found
        raise FormatError(f"it is {kind.value}, and weights= needs a file such as model.save_weights writes.")
