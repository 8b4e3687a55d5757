"""Making a SavedModel's size independent of what its process has done before.

TensorFlow names each function and captured tensor after a counter that every operation in the process advances. So
the same model gets longer names, and a larger file, the later it is exported.
"""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

INDEX = "saved_model.pb"
_FINGERPRINT = "fingerprint.pb"
_COUNTED = re.compile(r"(.*[_-])([0-9]+)")
_ARGUMENT_NAME = "_user_specified_name"
_UNNAMED = ("tensor", "shape", "meta_info_def")


def files_in(folder: Path) -> list[Path]:
    """The files of the exported SavedModel in a folder. Of `assets`, only those that it names.

    None, if it is something else. What Keras 2 saved in this form is a model to train on, which an export is not.
    """
    from google.protobuf.message import DecodeError

    try:
        graphs = _read(folder).meta_graphs
    except DecodeError:
        return []
    if not graphs or (folder / "keras_metadata.pb").exists():
        return []
    assets = {each.filename for graph in graphs for each in graph.asset_file_def}
    named = [folder / name for name in (INDEX, _FINGERPRINT, "variables/variables.index")]
    named += [each for each in folder.glob("assets/*") if each.name in assets]
    return [each for each in [*named, *folder.glob("variables/variables.data-?????-of-?????")] if each.is_file()]


def renumber(folder: Path) -> None:
    """Counts from 0 again, in the same order."""
    saved = _read(folder)
    for graph in saved.meta_graphs:
        library = graph.graph_def.library
        names = [each.signature.name for each in library.function]
        names += [each.registered_op_type for each in library.registered_gradients]
        counted = sorted((int(found[2]), found[1], name) for name in names if (found := _COUNTED.fullmatch(name)))
        new = {name: f"{stem}{rank}" for rank, (_, stem, name) in enumerate(counted)}
        if new:
            _rename(graph, new, re.compile(f"(?:{'|'.join(map(re.escape, new))})(?![0-9])"))
        for function in library.function:
            for place, argument in function.arg_attr.items():
                if _ARGUMENT_NAME in argument.attr and argument.attr[_ARGUMENT_NAME].s.isdigit():
                    argument.attr[_ARGUMENT_NAME].s = b"%d" % place
    (folder / INDEX).write_bytes(saved.SerializeToString(deterministic=True))
    # It is optional, has a random length, and holds a checksum of the file as it was.
    (folder / _FINGERPRINT).unlink(missing_ok=True)


def _rename(message: Any, new: Mapping[str, str], old: re.Pattern[str]) -> None:
    """Replaces the names in all text of a protocol buffer, other than the values of tensors."""

    def renamed(text: str) -> str:
        return old.sub(lambda found: new[found[0]], text)

    for field, value in message.ListFields():
        if isinstance(value, str):
            setattr(message, field.name, renamed(value))
        elif field.name == "s" and isinstance(value, bytes) and value.isascii():
            message.s = renamed(value.decode("ascii")).encode("ascii")
        elif field.type == field.TYPE_STRING:
            value[:] = map(renamed, value)
        elif field.name == "concrete_functions":
            functions = {renamed(name): copy.deepcopy(function) for name, function in value.items()}
            value.clear()
            for name, function in functions.items():
                value[name].CopyFrom(function)
        elif field.type == field.TYPE_MESSAGE and field.name not in _UNNAMED:
            single = hasattr(value, "ListFields")
            for part in [value] if single else value.values() if isinstance(value, Mapping) else value:
                if hasattr(part, "ListFields"):
                    _rename(part, new, old)


def _read(folder: Path) -> Any:
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    return SavedModel.FromString((folder / INDEX).read_bytes())
