"""The palette's entries, in their groups and their order."""

import inspect
import re
from collections import Counter
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypedDict

import keras

from regraft.catalog.classes import module_of, stock_classes
from regraft.catalog.docstrings import summary_of
from regraft.keras_bridge.stock import is_stock

_TITLES = {"rnn": "Recurrent", "utils": "Other frameworks", "export": "Other frameworks"}
_FIRST_GROUPS = (
    *("Core", "Convolutional", "Pooling", "Activations", "Normalization", "Regularization", "Reshaping", "Merging"),
    *("Recurrent", "Attention", "Preprocessing", "Image preprocessing"),
)
_USE = re.compile(r"([A-Z]\w+)\(")


class Entry(TypedDict):
    name: str
    group: str
    summary: str
    merges: bool


def entry_of(name: str, cls: type) -> Entry:
    module = module_of(cls)
    group = _TITLES.get(module, module.replace("_", " ").capitalize()) if is_stock(cls) else "Yours"
    return Entry(name=name, group=group, summary=summary_of(cls), merges=merges(cls))


@cache
def stock_entries() -> tuple[Entry, ...]:
    uses = _uses()

    def place(entry: Entry) -> tuple[Any, ...]:
        name, group = entry["name"], entry["group"]
        kind = re.sub(r"\dD", "2D", name)
        rank = _FIRST_GROUPS.index(group) if group in _FIRST_GROUPS else len(_FIRST_GROUPS)
        return rank, group, "Cell" in name, -uses[kind], len(kind), kind, name != kind, name

    return tuple(sorted((entry_of(name, cls) for name, cls in stock_classes("layers").items()), key=place))


@lru_cache(maxsize=512)
def merges(cls: Any) -> bool:
    """Whether it takes several inputs. A user's `call` shows that by taking its first argument apart."""
    if module_of(cls) in ("merging", "attention"):
        return True
    if is_stock(cls):
        return "crossing" in cls.__module__
    with suppress(OSError, TypeError, IndexError):
        first = list(inspect.signature(cls.call).parameters)[1]
        return bool(re.search(rf"\w, \w+[)\]]? = {first}\s|\b{first}\[1\]", inspect.getsource(cls.call)))
    return False


def _uses() -> Counter[str]:
    """How often Keras itself uses each layer: in its ready-made models, and in the examples for other classes."""
    uses: Counter[str] = Counter()
    with suppress(OSError, TypeError):
        for path in Path(inspect.getfile(keras.applications.ResNet50)).parent.glob("*.py"):
            uses.update(_USE.findall(path.read_text(encoding="utf-8")))
    # A cell's example can only be an RNN, which says nothing of how often that is used.
    for cls in (cls for name, cls in stock_classes("layers").items() if "Cell" not in name):
        uses.update(name for name in _USE.findall(cls.__doc__ or "") if name not in cls.__name__)
    return uses
