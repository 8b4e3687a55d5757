"""Exported files that wait for the page, which asks for them piece by piece.

Each piece answers a request, so that no host loses it, and none is sent faster than the page takes it.
"""

import logging
import secrets
import shutil
import tempfile
import threading
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from regraft.errors import EditError, FormatError, cause_of
from regraft.model.cancelling import Cancelled, cancelled_when, raise_if_cancelled
from regraft.widget.messages import DownloadView

_PIECE_BYTES = 2**20  # A tenth of the largest message that Jupyter's websockets take.
_SECONDS_KEPT = 600  # For a page that has gone without a word. One whose kernel runs a cell cannot ask meanwhile.

Write = Callable[[Path], str]
"""Writes the file or folder at that path, with any others beside it, and returns what there is to say of them."""


class _Download:
    """Its file has no name on the disk, so it goes when it is closed, and when the kernel dies."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115 - it outlives the request
        self.view: DownloadView | None = None
        self.error: str | None = None
        self.timer: threading.Timer | None = None
        self.has_ended = False


class Downloads:
    """The page knows each by a random key, and by no path. `run` has a job done on another thread."""

    def __init__(self, run: Callable[[Callable[[], None]], None]) -> None:
        self._run = run
        self._waiting: dict[str, _Download] = {}
        self._lock = threading.RLock()

    def start(self, name: str, write: Write) -> str:
        """Returns the key."""
        self._waiting[key := secrets.token_hex(16)] = _Download()
        download = self._find(key)
        self._run(lambda: self._prepare(download, name, write))
        return key

    def view(self, key: str) -> DownloadView | None:
        """None while the file is being written."""
        if (download := self._find(key)).error is not None:
            self.end(key)
            raise EditError(download.error)
        return download.view

    def piece(self, key: str, index: int) -> bytes:
        with self._lock:
            download = self._find(key)
            if download.view is None or not 0 <= index < download.view["pieces"]:
                raise EditError(f"Cannot download piece {index}: there is none.")
            download.file.seek(index * _PIECE_BYTES)
            return download.file.read(_PIECE_BYTES)

    def end(self, key: str) -> None:
        """Whether it is complete, or still being written."""
        with self._lock:
            if (download := self._waiting.pop(key, None)) is not None:
                download.has_ended = True
                if download.timer is not None:
                    download.timer.cancel()
                if download.view is not None:  # Otherwise its writer closes it.
                    download.file.close()

    def close(self) -> None:
        for key in list(self._waiting):
            self.end(key)

    def _find(self, key: str) -> _Download:
        """Also starts its time again."""
        with self._lock:
            if (download := self._waiting.get(key)) is None:
                raise EditError("Cannot download: the kernel no longer has the file. Export it again.")
            if download.timer is not None:
                download.timer.cancel()
            download.timer = threading.Timer(_SECONDS_KEPT, self.end, [key])
            download.timer.daemon = True
            download.timer.start()
            return download

    def _prepare(self, download: _Download, name: str, write: Write) -> None:
        view = problem = None
        try:
            with cancelled_when(lambda: download.has_ended):
                raise_if_cancelled()
                view = _written(download.file, name, write)
        except (EditError, FormatError) as refusal:
            problem = str(refusal)
        except Cancelled:
            problem = "The kernel was interrupted before the file was written."
        except OSError as error:
            problem = f'Cannot write "{name}": {error.strerror or cause_of(error).rstrip(".")}.'
        except Exception as failure:
            logging.getLogger("regraft").exception("An export for the page failed")
            problem = f"{type(failure).__name__}: {cause_of(failure)}"
        with self._lock:
            if view is None or download.has_ended:
                download.file.close()
                download.error = problem
            else:
                download.view = view


def _written(file: IO[bytes], name: str, write: Write) -> DownloadView:
    """A folder, or a file with others beside it, becomes one zip."""
    with tempfile.TemporaryDirectory(prefix="regraft-") as made:
        folder = Path(made).resolve()
        try:
            summary = write(path := folder / name)
        except (EditError, FormatError) as refusal:
            raise FormatError(str(refusal).replace(str(path), name)) from refusal
        raise_if_cancelled()
        if (files := sorted(each for each in folder.rglob("*") if each.is_file())) == [path]:
            with path.open("rb") as written:
                shutil.copyfileobj(written, file)
        else:
            name = f"{name if path.is_dir() else f'{path.stem}_{path.suffix[1:]}'}.zip"
            with zipfile.ZipFile(file, "w") as archive:  # Weights hardly compress.
                for each in files:
                    archive.write(each, each.relative_to(folder))
    file.flush()
    size = file.tell()
    return {"name": name, "size": size, "pieces": -(-size // _PIECE_BYTES), "summary": summary}
