"""A `.keras` file, or the folder that it unzips to."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from regraft.errors import FormatError
from regraft.files.archives import opened_zip
from regraft.files.read.topology import beside, decoded, json_in, settings_of
from regraft.graph.names import stem_of
from regraft.graph.structure import Json

CONFIG, METADATA, WEIGHTS, ASSETS = "config.json", "metadata.json", "model.weights.h5", "assets"


def json_part(path: Path, name: str) -> Any:
    """None if there is no such part. Nothing else is unpacked for it."""
    if path.is_dir():
        return json_in(part) if (part := beside(path, name)).is_file() else None
    with opened_zip(path) as archive:
        return decoded(archive.json(name)) if name == CONFIG or name in archive.namelist() else None


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """A folder of our own with the parts that Keras reads, so that it reads only what has been checked."""
    with tempfile.TemporaryDirectory(prefix="regraft-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        if path.is_dir():
            assets = [each.relative_to(path).as_posix() for each in beside(path, ASSETS).rglob("*")]
            for part in (CONFIG, METADATA, WEIGHTS, *assets):
                if (source := beside(path, part)).is_file():
                    (folder / part).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source, folder / part)
        else:
            with opened_zip(path) as archive:
                optional = [each for each in archive.namelist() if each == METADATA or each.startswith(f"{ASSETS}/")]
                archive.extractall(folder, [archive.getinfo(part) for part in (CONFIG, WEIGHTS, *optional)])
        yield folder


def add_vocabularies(model: Json, assets: Path) -> None:
    """Writes what the lookup layers had adapted into their configs. Keras numbers the folders of each class."""
    counts: Counter[str] = Counter()
    for entry in settings_of(model).get("layers", ()):
        stem, settings = stem_of(entry["class_name"]), settings_of(entry)
        folder = assets / "layers" / (f"{stem}_{counts[stem]}" if counts[stem] else stem)
        counts[stem] += 1
        add_vocabularies(entry, folder)
        if "vocabulary" not in settings or settings["vocabulary"] is not None:
            continue
        if (file := folder / "vocabulary.txt").is_file():
            words = file.read_bytes().decode().replace("\r\n", "\n").split("\n")
            settings["vocabulary"] = [int(word) for word in words] if stem == "integer_lookup" else words
        elif settings.get("vocabulary_size", 0) > 2:
            raise FormatError(
                f'the vocabulary of "{settings["name"]}" is not in the file. '
                "Give the layer vocabulary=layer.get_vocabulary(), and save the model again."
            )
