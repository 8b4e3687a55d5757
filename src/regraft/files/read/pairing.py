"""Which stored array belongs to which weight, within one layer or nested model of an `.h5` file.

The file lists what was trainable first, so its order depends on what was frozen. The names do not, though Keras
numbers its own differently in each run: `dense_7, dense_8` there are `dense, dense_1` here.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from regraft.keras_bridge.variables import parts_of


class Named(NamedTuple):
    """A weight or an array. `name` is a path such as `"block/dense_1/kernel:0"`."""

    name: str
    shape: tuple[int, ...]


class _Entry(NamedTuple):
    place: int
    shape: tuple[int, ...]
    role: str
    scopes: tuple[tuple[str, tuple[int, ...]], ...]
    """Each layer on its path, as the letters and the numbers of its name."""


class AmbiguousError(Exception):
    """Nothing tells the stored arrays in `args` apart."""


def pair_by_name(weights: Sequence[Named], arrays: Sequence[Named]) -> list[int]:
    """For each weight, the place of its array. There are equally many.

    Raises:
        AmbiguousError: If arrays of one role and shape could go either way.
    """
    ours, theirs = ([_entry(place, each) for place, each in enumerate(side)] for side in (weights, arrays))
    roles = Counter(each.role for each in ours), Counter(each.role for each in theirs)
    found: dict[int, int] = {}
    for alike in _split(ours, theirs, lambda each: each.role if roles[0][each.role] == roles[1][each.role] else ""):
        for fitting in _split(*alike, lambda each: each.shape):
            if (pairs := _pairs(*fitting)) is None:
                raise AmbiguousError(*(arrays[each.place].name for each in fitting[1]))
            found |= pairs
    return [found[place] for place in range(len(weights))]


def names_within(layer: Any) -> dict[str, str]:
    """For the path of each part of a layer, the same path with the names that its sublayers really have."""
    names: dict[str, str] = {}
    for path, part in parts_of(layer).items():
        above = path.rpartition("/")[0]
        names[path] = f"{names[above]}/{part.name}" if above else part.name
    return names


def role_of(name: str) -> str:
    """`"kernel"` for `"dense_1/kernel_2:0"`. A depthwise kernel is the plain one of its layer in Keras 3."""
    return re.sub(r"(_\d+)?(:\d+)?$", "", name.rpartition("/")[2]).replace("depthwise_", "")


def _entry(place: int, named: Named) -> _Entry:
    *scopes, last = re.sub(r":\d+$", "", named.name).split("/")
    # A Bidirectional names its halves after the layer that it wraps.
    stems = [re.sub(r"(?<=^forward)_.*|(?<=^backward)_.*|[\d_]+", "", each) for each in scopes]
    numbers = [tuple(map(int, re.findall(r"\d{1,9}", each))) for each in (*scopes, last)]
    # Where layers share one scope, it is their weights that are numbered.
    return _Entry(place, named.shape, role_of(named.name), tuple(zip((*stems, ""), numbers, strict=True)))


Sides = tuple[list[_Entry], list[_Entry]]


def _split(ours: list[_Entry], theirs: list[_Entry], key: Callable[[_Entry], Hashable]) -> list[Sides]:
    """Into groups of equal keys if both sides have equally many of each, and otherwise not at all."""
    groups: dict[Hashable, Sides] = defaultdict(lambda: ([], []))
    for side, entries in enumerate((ours, theirs)):
        for each in entries:
            groups[key(each)][side].append(each)
    return list(groups.values()) if all(len(one) == len(other) for one, other in groups.values()) else [(ours, theirs)]


def _pairs(ours: list[_Entry], theirs: list[_Entry]) -> dict[int, int] | None:
    # One side may name models and wrappers that the other leaves out.
    counts = [Counter(stem for each in side for stem in dict(each.scopes)) for side in (ours, theirs)]
    common = {stem for stem, count in counts[0].items() if counts[1][stem] == count}

    def stems(entry: _Entry) -> tuple[str, ...]:
        return tuple(stem for stem, _ in entry.scopes if stem in common)

    def numbers(entry: _Entry) -> list[tuple[int, ...]]:
        return [each for stem, each in entry.scopes if stem in common]

    found: dict[int, int] = {}
    for one, other in _split(ours, theirs, stems):
        if all(len({tuple(numbers(each)) for each in side}) == len(side) for side in (one, other)) and (
            len({stems(each) for each in (*one, *other)}) == 1
        ):
            one, other = sorted(one, key=numbers), sorted(other, key=numbers)
        elif not _is_as_made(other):
            return None
        found |= {weight.place: array.place for weight, array in zip(one, other, strict=True)}
    return found


def _is_as_made(arrays: list[_Entry]) -> bool:
    """Whether their names differ only in numbers that rise, so that freezing has not moved any."""
    paths = [each.scopes for each in arrays]
    return len({tuple(stem for stem, _ in path) for path in paths}) == 1 and paths == sorted(paths)
