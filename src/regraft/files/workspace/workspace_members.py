"""The members of a workspace's zip: their names, values from its JSON, which anyone may have written, and tensors."""

import hashlib
import math
import tokenize
import zipfile
from collections import defaultdict
from typing import IO, Any, TypeVar

import numpy as np

from regraft.errors import FormatError
from regraft.files.zip_archives import ZipArchive
from regraft.graph.structure import Json, new_identity
from regraft.model.variables import SnapshotValue

T = TypeVar("T")

VERSION = 2
INDEX = "workspace.json"

_STORED_AS_BITS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}
"""NumPy's format has no name for these, so their bits are stored as integers."""


def state_member(number: int) -> str:
    """State 0 is the editor's own, and the others are its checkpoints."""
    return f"states/{number}.json"


def damaged(what: str) -> FormatError:
    return FormatError(f"the workspace is damaged: {what}. Save it again, or go back to an earlier copy.")


def typed(value: Any, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        raise damaged(f'"{what}" is missing, or is not of type {kind.__name__}')
    return value


def json_field(holder: Any, key: str, kind: type[T]) -> T:
    return typed(holder.get(key), kind, key)


def json_count(holder: Any, key: str, least: int = 0) -> int:
    value = json_field(holder, key, int)
    if not least <= value < 2**128:
        raise damaged(f'"{key}" is out of range')
    return value


def optional_count(holder: Any, key: str) -> int | None:
    return None if holder.get(key) is None else json_count(holder, key)


def number_for_json(value: float) -> float | str:
    """JSON has no NaN or infinity, and `float` reads them back from text."""
    return value if math.isfinite(value) else str(value)


def finite(value: Any) -> float:
    if not math.isfinite(value):
        raise damaged(f"{value} is out of range")
    return float(value)


def zip_member(name: str) -> zipfile.ZipInfo:
    """It has no date, so that the same state gives the same bytes."""
    info = zipfile.ZipInfo(name)
    info.external_attr = 0o644 << 16
    return info


class FileIdentities:
    """Identities of layers and ports are of one process. A file counts its own from 0, the same in all its states."""

    def __init__(self) -> None:
        self._in_file: dict[int, int] = {}
        self._here: dict[int, int] = defaultdict(new_identity)

    def in_file(self, identity: int) -> int:
        return self._in_file.setdefault(identity, len(self._in_file))

    def here(self, number: Any) -> int:
        return self._here[typed(number, int, "id")]


class TensorWriter:
    """Numbers values as they are referred to. One that states share is written once."""

    def __init__(self) -> None:
        self._names: dict[SnapshotValue, str] = {}
        self._arrays: dict[tuple[object, ...], SnapshotValue] = {}

    def __len__(self) -> int:
        return len(self._names)

    def refer_to(self, value: SnapshotValue) -> Json:
        return {"member": self._names.setdefault(value, f"tensors/{len(self._names)}.npy"), "dtype": value.dtype}

    def refer_to_array(self, array: Any) -> Json:
        """For one that is no weight, such as a vocabulary. Equal ones are written once."""
        key = array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).digest()
        return self.refer_to(self._arrays.setdefault(key, SnapshotValue(array.copy(), array.dtype.name, {})))

    def write(self, archive: zipfile.ZipFile) -> None:
        for value, name in self._names.items():
            array = value.array()  # One at a time, so that the host never holds the whole model.
            if value.dtype == "string":
                array = array.astype(bytes)
            elif value.dtype in _STORED_AS_BITS:
                array = array.view(_STORED_AS_BITS[value.dtype])
            with archive.open(zip_member(name), "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, version=(1, 0), allow_pickle=False)


class TensorReader:
    def __init__(self, archive: ZipArchive) -> None:
        self._archive = archive
        self._read: dict[tuple[str, str], SnapshotValue] = {}
        self.stored_bytes = sum(each.file_size for each in archive.infolist())

    def value_of(self, reference: Any, arguments: Json, dtype: str | None = None) -> SnapshotValue:
        """`dtype` is what this backend needs, where backends differ."""
        name, stored = json_field(reference, "member", str), json_field(reference, "dtype", str)
        key = name, dtype or stored
        if key not in self._read:
            with self._archive.open(name) as file:
                array = _read_array(file, name, self._archive.getinfo(name).file_size)
            held = "string" if array.dtype.kind == "S" else array.dtype.name
            if held != _STORED_AS_BITS.get(stored, stored) or _family_of(stored) != _family_of(key[1]):
                raise damaged(f'"{name}" holds {held} and is listed as {stored[:40]}, where {key[1][:40]} is needed')
            if stored in _STORED_AS_BITS:
                array = array.view(stored)
            if key[1] != "string":
                array = array.astype(key[1], copy=False)
            self._read[key] = SnapshotValue(array, key[1], arguments)
        return self._read[key]


def _read_array(file: IO[bytes], name: str, size: int) -> Any:
    try:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    except (ValueError, TypeError, LookupError, SyntaxError, tokenize.TokenError) as error:
        raise damaged(f'"{name}" does not begin with the header of a NumPy array') from error
    if dtype.kind not in "biufcS" or math.prod(shape) * dtype.itemsize != size - file.tell():
        raise damaged(f'"{name}" does not hold the numbers that it declares')
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def _family_of(dtype: str) -> str:
    """Backends differ in the width of a number, and in whether random state has a sign."""
    return next((family for family in ("int", "float", "complex") if family in dtype), dtype)
