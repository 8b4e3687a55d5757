"""The palette's entries, in their groups and their order."""

import inspect
import re
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, TypedDict

from regraft.catalog.classes import module_of, stock_classes
from regraft.catalog.docstrings import summary_of
from regraft.keras_bridge.stock import is_stock

_TITLES = {"rnn": "Recurrent", "utils": "Other frameworks", "export": "Other frameworks"}
_FIRST_GROUPS = (
    *("Core", "Convolutional", "Pooling", "Activations", "Normalization", "Regularization", "Reshaping", "Merging"),
    *("Recurrent", "Attention", "Preprocessing", "Image preprocessing"),
)
# Within its group, each of these comes before the rest, with its 1D and 3D forms after it.
_MOST_USED = (
    *("Dense", "Lambda", "Masking", "Identity", "Conv2D", "SeparableConv2D", "DepthwiseConv2D"),
    *("GlobalAveragePooling2D", "MaxPooling2D", "AveragePooling2D", "Activation", "ReLU"),
    *("BatchNormalization", "LayerNormalization", "ZeroPadding2D", "Flatten", "Reshape", "Cropping2D"),
    *("Concatenate", "Add", "Multiply", "LSTM", "Rescaling", "Normalization"),
    *("RandomZoom", "AutoContrast", "RandomRotation"),
)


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
    def place(entry: Entry) -> tuple[Any, ...]:
        name, group = entry["name"], entry["group"]
        kind = re.sub(r"\dD", "2D", name)
        by_use = "Cell" in name, _rank(kind, _MOST_USED), len(kind), kind
        return _rank(group, _FIRST_GROUPS), group, by_use, name != kind, name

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


def _rank(name: str, first: tuple[str, ...]) -> int:
    return first.index(name) if name in first else len(first)
