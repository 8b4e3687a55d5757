"""Opening a zip that anyone may have made."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from regraft.errors import FormatError
from regraft.files.limits import MAX_PARTS, check_expansion, check_json_size, read_json

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, struct.error)
_AGAIN = "Download or save it again."
_ZIP64_END_BYTES = 56 + 20 + 22  # That record, its locator, and the record that every zip ends with.


class ZipArchive(zipfile.ZipFile):
    def getinfo(self, name: str) -> zipfile.ZipInfo:
        try:
            return super().getinfo(name)
        except KeyError:
            raise FormatError(f'the archive has no "{name}", so it is incomplete. {_AGAIN}') from None

    def open(self, name: Any, *args: Any, **kwargs: Any) -> IO[bytes]:
        with _refusing_bad_headers():
            return super().open(name, *args, **kwargs)

    def json(self, name: str) -> Any:
        check_json_size(self.getinfo(name).file_size)
        return read_json(self.read(name))


@contextmanager
def opened_zip(path: Path) -> Iterator[ZipArchive]:
    """The archive, unless it is a bomb. Damage that is met inside the block becomes a `FormatError`."""
    with _refusing_bad_headers():
        _check_count(_declared_count(path))
        archive = ZipArchive(path)
    try:
        with archive:
            _check_members(archive.infolist(), path.stat().st_size)
            yield archive
    except _DAMAGE as error:
        raise _damaged(error) from error


def stays_inside(name: str) -> bool:
    """Whether a relative path stays in its folder, on every system."""
    path = PureWindowsPath(name)
    return not (path.drive or path.root or ".." in path.parts or ":" in name or "\0" in name)


def _declared_count(path: Path) -> int:
    """Opening a zip lists all its members. One with more than 65,535 says how many in a record near its end."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _ZIP64_END_BYTES))
        end = file.read()
    return int.from_bytes(end[32:40], "little") if end.startswith(b"PK\6\6") else 0


def _check_count(count: int) -> None:
    if count > MAX_PARTS:
        raise FormatError(f"the archive has {count} members, and the limit is {MAX_PARTS}.")


def _check_members(members: list[zipfile.ZipInfo], size: int) -> None:
    _check_count(len(members))
    for member in members:
        if not stays_inside(member.filename):
            raise FormatError(f'its member "{member.filename}" points outside the archive, as no saved model does.')
        if member.flag_bits & 1:
            raise FormatError("the archive is encrypted. Unpack it with its password, and open what is inside.")
        # The others unpack with no bound, whatever size a member declares.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError("the archive is damaged, or is compressed with something other than deflate. Unpack it.")
    check_expansion(sum(member.file_size for member in members), size)


@contextmanager
def _refusing_bad_headers() -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except (*_DAMAGE, OSError, ValueError, RuntimeError, OverflowError) as error:
        raise _damaged(error) from error


def _damaged(error: Exception) -> FormatError:
    return FormatError(f"the archive is truncated or damaged ({str(error) or 'it ends early'}). {_AGAIN}")
