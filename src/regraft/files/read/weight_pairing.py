"""Which stored array belongs to which weight, by the order and the names that a file has for a model's layers."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras

from regraft.model.variables import parts_of


@dataclass
class StoredOrder:
    """A model's layers as its file lists them. Conversion renames some and adds others, which may change the order.

    Attributes:
        old_names: What the file calls each layer, by its new name.
        places: Where the file lists each layer, by the names of its model and itself.
        classes: The class that each layer stands for in the file, by the same names.
        held_frozen: The layers that were set to train within a frozen model, where Keras 2 did not train them.
    """

    old_names: dict[str, str] = field(default_factory=dict)
    places: dict[tuple[str, str], int] = field(default_factory=dict)
    classes: dict[tuple[str, str], str] = field(default_factory=dict)
    held_frozen: set[str] = field(default_factory=set)

    def name_of(self, layer: Any) -> str:
        return self.old_names.get(layer.name, layer.name)

    def class_of(self, model: Any, layer: Any) -> str:
        """A nested Sequential that is handed a mask becomes Functional."""
        was_sequential = self.classes.get((model.name, layer.name)) == "Sequential"
        return "Sequential" if was_sequential else type(layer).__name__

    def was_trainable(self, layer: Any) -> bool:
        """By its own flag, though the model around it may have been frozen."""
        return bool(layer.trainable) or layer.name in self.held_frozen

    def weighted(self, model: Any) -> list[Any]:
        layers = [layer for layer in model.layers if layer.weights]
        return sorted(layers, key=lambda layer: self.places.get((model.name, layer.name), 0))

    def leaves(self, layer: Any, above: tuple[str, ...] = ()) -> Iterator[tuple[Any, tuple[str, ...]]]:
        """The layers with weights that are not models, each with the names of the models that it is in."""
        if (model := model_in(layer)) is None:
            yield layer, above
            return
        for each in self.weighted(model):
            yield from self.leaves(each, (*above, self.name_of(layer)))

    def distinct_leaves(self, layer: Any) -> list[Any]:
        return distinct(leaf for leaf, _ in self.leaves(layer))


def model_in(layer: Any) -> Any | None:
    """The graph of layers that a layer is or wraps."""
    if isinstance(layer, keras.layers.TimeDistributed):
        return model_in(layer.layer)
    return layer if isinstance(layer, keras.Sequential | keras.Function) else None


def layers_within(layer: Any) -> list[Any]:
    return [part for part in parts_of(layer).values() if isinstance(part, keras.Layer)]


def distinct(things: Any) -> list[Any]:
    return list({id(each): each for each in things}.values())


class NamedShape(NamedTuple):
    """A weight or an array. `name` is a path such as `"block/dense_1/kernel:0"`."""

    name: str
    shape: tuple[int, ...]


class _ParsedName(NamedTuple):
    place: int
    shape: tuple[int, ...]
    role: str
    scopes: tuple[tuple[str, tuple[int, ...]], ...]
    """Each layer on its path, as the letters and the numbers of its name."""


class AmbiguousError(Exception):
    """Nothing tells the stored arrays in `args` apart."""


def pair_by_name(weights: Sequence[NamedShape], arrays: Sequence[NamedShape]) -> list[int]:
    """For each weight, the place of its array. There are equally many, within one layer or nested model.

    An `.h5` file lists what was trainable first, so its order depends on what was frozen. The names do not, though
    Keras numbers its own differently in each run: `dense_7, dense_8` there are `dense, dense_1` here.

    Raises:
        AmbiguousError: If arrays of one role and shape could go either way.
    """
    ours, theirs = ([_parsed_name(place, each) for place, each in enumerate(side)] for side in (weights, arrays))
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


def _parsed_name(place: int, named: NamedShape) -> _ParsedName:
    *scopes, last = re.sub(r":\d+$", "", named.name).split("/")
    # A Bidirectional names its halves after the layer that it wraps.
    stems = [re.sub(r"(?<=^forward)_.*|(?<=^backward)_.*|[\d_]+", "", each) for each in scopes]
    numbers = [tuple(map(int, re.findall(r"\d{1,9}", each))) for each in (*scopes, last)]
    # Where layers share one scope, it is their weights that are numbered.
    return _ParsedName(place, named.shape, role_of(named.name), tuple(zip((*stems, ""), numbers, strict=True)))


Sides = tuple[list[_ParsedName], list[_ParsedName]]


def _split(ours: list[_ParsedName], theirs: list[_ParsedName], key: Callable[[_ParsedName], Hashable]) -> list[Sides]:
    """Into groups of equal keys if both sides have equally many of each, and otherwise not at all."""
    groups: dict[Hashable, Sides] = defaultdict(lambda: ([], []))
    for side, entries in enumerate((ours, theirs)):
        for each in entries:
            groups[key(each)][side].append(each)
    return list(groups.values()) if all(len(one) == len(other) for one, other in groups.values()) else [(ours, theirs)]


def _pairs(ours: list[_ParsedName], theirs: list[_ParsedName]) -> dict[int, int] | None:
    # One side may name models and wrappers that the other leaves out.
    counts = [Counter(stem for each in side for stem in dict(each.scopes)) for side in (ours, theirs)]
    common = {stem for stem, count in counts[0].items() if counts[1][stem] == count}

    def stems(entry: _ParsedName) -> tuple[str, ...]:
        return tuple(stem for stem, _ in entry.scopes if stem in common)

    def numbers(entry: _ParsedName) -> list[tuple[int, ...]]:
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


def _is_as_made(arrays: list[_ParsedName]) -> bool:
    """Whether their names differ only in numbers that rise, so that freezing has not moved any."""
    paths = [each.scopes for each in arrays]
    return len({tuple(stem for stem, _ in path) for path in paths}) == 1 and paths == sorted(paths)
