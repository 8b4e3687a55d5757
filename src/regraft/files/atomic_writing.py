"""Writing a file, or an export of several files, whole or not at all."""

import errno
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from regraft.errors import FormatError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path of the same name, in a hidden folder beside `path`. What is written there then takes its place."""
    path = Path(os.path.realpath(path))  # A link goes on pointing to the file.
    check_not_protected(path)
    with _hidden_folder(path.parent, path) as folder:
        draft = folder / path.name
        yield draft
        _flush(draft)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


@contextmanager
def replacing_in(folder: Path, index: str, earlier: Callable[[Path], Iterable[Path]]) -> Iterator[Path]:
    """Gives a hidden folder to write in. Its files then take the place of those that `earlier(folder)` lists.

    `index` is the file by which readers know a model. It goes first and comes back last, so that none sees a mixture.
    """
    folder = Path(os.path.realpath(folder))
    check_not_protected(folder)
    with _hidden_folder(folder if folder.exists() else folder.parent, folder) as hidden:
        draft, aside = hidden / "new", hidden / "old"
        draft.mkdir()
        yield draft
        new = [each.relative_to(draft) for each in draft.rglob("*") if each.is_file()]
        for each in new:
            _flush(draft / each)
        if not folder.exists():
            draft.rename(folder)
            return
        old = {each.relative_to(folder) for each in earlier(folder)} if (folder / index).is_file() else set()
        if taken := next((each for each in new if each not in old and os.path.lexists(folder / each)), None):
            raise FormatError(
                f'its "{taken.as_posix()}" is no part of an earlier export, and would be overwritten. '
                "Move that, or choose another folder."
            )
        for each in old:
            check_not_protected(folder / each)
        outgoing = [(folder / each, aside / each) for each in sorted(old, key=lambda each: each != Path(index))]
        incoming = [(draft / each, folder / each) for each in sorted(new, key=lambda each: each == Path(index))]
        _move_all(outgoing + incoming)


def check_not_protected(path: Path) -> None:
    """A rename takes no notice of the protection, and to `os.access` an administrator may write anything."""
    if path.exists() and not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, f'"{path.name}" is write-protected', str(path))


def with_final_paths(message: str) -> str:
    """A library's message about a draft, with each path as it would have been once the draft was in place."""
    return re.sub(r"\.regraft-\w+[/\\]+(new[/\\]+)?", "", message)


@contextmanager
def _hidden_folder(parent: Path, target: Path) -> Iterator[Path]:
    """A temporary folder in `parent`, in which `target` is prepared. An `OSError` names `target` in its place."""
    # Not from `tempfile`, whose folders are private. On Windows, a file stays so when it is moved out of one.
    folder = parent / f".regraft-{uuid.uuid4().hex[:12]}"
    try:
        folder.mkdir(parents=True)
        yield folder
    except OSError as error:
        if error.filename is not None and folder.name not in f"{error.filename} {error.filename2}":
            raise
        cause = error.strerror or str(error)
        if folder.name in cause:  # HDF5 puts the path in its message.
            cause = os.strerror(error.errno or errno.EIO)
        raise OSError(error.errno, cause, str(target)).with_traceback(error.__traceback__) from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    done: list[tuple[Path, Path]] = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.replace(source)
        raise
