"""Writing a file whole or not at all."""

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path of the same name, in a hidden folder beside `path`. What is written there then takes its place."""
    path = Path(os.path.realpath(path))  # A link goes on pointing to the file.
    check_not_protected(path)
    with hidden_folder(path.parent, path) as folder:
        draft = folder / path.name
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


def check_not_protected(path: Path) -> None:
    """A rename takes no notice of the protection, and to `os.access` an administrator may write anything."""
    if path.exists() and not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, f'"{path.name}" is write-protected', str(path))


@contextmanager
def hidden_folder(parent: Path, target: Path) -> Iterator[Path]:
    """A temporary folder in `parent`, in which `target` is prepared. An `OSError` names `target` in its place."""
    # Not from `tempfile`, whose folders are private. On Windows, a file stays so when it is moved out of one.
    folder = parent / f".regraft-{uuid.uuid4().hex[:12]}"
    try:
        folder.mkdir(parents=True)
        yield folder
    except OSError as error:
        if error.filename is not None and folder.name not in str(error):
            raise
        # HDF5 puts the path in its message.
        cause = (
            os.strerror(error.errno or errno.EIO) if folder.name in (error.strerror or str(error)) else error.strerror
        )
        raise OSError(error.errno, cause or str(error), str(target)).with_traceback(error.__traceback__) from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
