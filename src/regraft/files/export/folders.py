"""Replacing an export that is several files, in a folder that may hold other things too."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from regraft.errors import FormatError
from regraft.files.atomic import check_not_protected, hidden_folder


@contextmanager
def replacing_in(folder: Path, index: str, earlier: Callable[[Path], Iterable[Path]]) -> Iterator[Path]:
    """Gives a hidden folder to write in. Its files then take the place of those that `earlier(folder)` lists.

    `index` is the file by which readers know a model. It goes first and comes back last, so that none sees a mixture.
    """
    folder = Path(os.path.realpath(folder))
    check_not_protected(folder)
    with hidden_folder(folder if folder.exists() else folder.parent, folder) as hidden:
        draft, aside = hidden / "new", hidden / "old"
        draft.mkdir()
        yield draft
        new = [each.relative_to(draft) for each in draft.rglob("*") if each.is_file()]
        for each in new:
            with (draft / each).open("rb+") as file:
                os.fsync(file.fileno())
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
