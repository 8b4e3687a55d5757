"""Which weight of the source goes into which of the target, and why the others get none."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import Any

import keras

from regraft.errors import EditError, suggest
from regraft.files.read.keras2.weight_conversion import in_new_layout
from regraft.files.read.weight_pairing import AmbiguousError, NamedShape, names_within, pair_by_name, role_of
from regraft.graph.layer_paths import stem_of
from regraft.model.variables import paths_by_class, stored_paths, variables_of
from regraft.weight_transfer.layer_tree import MODEL, STOCK_CLASSES, LayerTree, TreeWeight, is_numbered, without_number

_COUNTS = {"int32", "int64"}  # JAX has the one where the others have the other.

Pair = tuple[LayerTree, LayerTree]
"""A target and its source."""
_ByName = Mapping[str, TreeWeight]


class WeightMatching:
    """The mapping goes first, then names and structure model by model, then chosen names wherever they are.

    Attributes:
        sources: By the path of a target's weight.
        reasons: Why not, for each of the others.
        placed: The layers that were paired by structure, under different names.
    """

    def __init__(self, target: LayerTree, source: LayerTree, mapping: Mapping[str, str | None]) -> None:
        self.target, self.source = target, source
        self.sources: dict[str, TreeWeight] = {}
        self.reasons: dict[str, str] = {}
        self.placed: list[Pair] = []
        self._paired: set[str] = set()
        given = [(_find(target, key, "target"), value) for key, value in mapping.items()]
        for part, name in sorted(given, key=lambda each: -each[0].path.count("/") - bool(each[0].path)):
            self._follow(part, name)
        self._models(target, source)
        self._across_models()
        for part in (target, *target.walk()):
            how = "in its place" if part.automatic else "of this name"
            self._leave(part.weights.values(), f"the source has no layer {how}")
        self._join_shared()

    def _follow(self, target: LayerTree, name: str | None) -> None:
        if name is None:
            self._leave(target.all_weights.values(), "the mapping leaves it out")
            return
        source = _find(self.source, name, "source")
        self._pair(target, source, guessed=False)
        self._leave(target.all_weights.values(), f"{source.label} in the source has no layer for it")

    def _pair(self, target: LayerTree, source: LayerTree, *, guessed: bool) -> None:
        self._paired.add(source.path)
        if target.kind == source.kind == MODEL:
            self._models(target, source)
        else:
            self._weights(target, source, guessed)

    def _models(self, target: LayerTree, source: LayerTree) -> None:
        if target.weights:
            # A weights file has a model's own weights as if they were those of a layer of its name.
            stored = (
                part
                for part in source.parts
                if not part.origin and without_number(part.name) == without_number(target.name)
            )
            self._weights(target, replace(source, weights=source.weights or next(stored, source).weights), False)
        targets, sources = ([part for part in side.parts if part.all_weights] for side in (target, source))
        if source.in_any_order:
            targets, sources = ([part for part in side if part.all_weights] for side in _as_made(targets, sources))
        kinds = {stem_of(part.kind): part.kind for part in targets}
        # Where a file does not give a layer's class, its automatic name does.
        sources = [
            part if part.kind else replace(part, kind=kinds.get(without_number(part.name), "")) for part in sources
        ]
        by_name = {part.name: part for part in sources}
        for part in targets:
            if part.name in by_name and not (part.automatic and by_name[part.name].automatic):
                self._named(part, by_name[part.name])
        for ours, theirs in _automatic_pairs(targets, sources):
            waiting = self._open(ours.all_weights.values())
            self._pair(ours, theirs, guessed=True)
            if ours.name != theirs.name and any(weight.path in self.sources for weight in waiting):
                self.placed.append((ours, theirs))

    def _named(self, target: LayerTree, source: LayerTree) -> None:
        if _same_kind(target, source):
            self._pair(target, source, guessed=False)
        else:
            self._leave(target.all_weights.values(), f'"{source.path}" is a {source.kind} in the source')

    def _across_models(self) -> None:
        """One side may have as a nested model what the other has flat, or as the whole."""
        for outer, whole, flip in ((self.target, self.source, 1), (self.source, self.target, -1)):
            nested = [part for part in outer.walk() if part.kind == MODEL and part.name == whole.name]
            if len(nested) == 1 and not self.sources:
                self._models(*(nested[0], whole)[::flip])
        targets = [part for part in self.target.walk() if self._open(part.all_weights.values())]
        sources = [part for part in self.source.walk() if part.all_weights and part.path not in self._paired]
        counts = Counter(part.name for part in targets), Counter(part.name for part in sources)
        by_name = {part.name: part for part in sources}
        for part in targets:
            if not part.automatic and counts[0][part.name] == counts[1][part.name] == 1:
                self._named(part, by_name[part.name])

    def _weights(self, target: LayerTree, source: LayerTree, guessed: bool) -> None:
        """Of two layers that only stand in the same place, all weights must fit: a bias alone proves nothing."""
        both_models = target.kind == source.kind == MODEL
        ours, theirs = (part.weights if both_models else part.all_weights for part in (target, source))
        theirs = _under_target_names(target, ours, theirs)
        misfits = {name: _misfit(weight, theirs[name]) for name, weight in ours.items() if name in theirs}
        spoiled = guessed and any(misfits.values())
        for name, weight in ours.items():
            if name not in theirs:
                self._leave([weight], f'{source.label} in the source has nothing that is known to be its "{name}"')
            elif misfits[name] or spoiled:
                other = f"{source.label} stands in its place in the source, but its other weights do not fit"
                self._leave([weight], misfits[name] or other)
            elif self._open([weight]):
                self.sources[weight.path] = theirs[name]

    def _join_shared(self) -> None:
        """A variable that is in several places gets one value, from the first source that was found for it."""
        weights = {weight.path: weight for weight in self.target.all_weights.values()}
        first: dict[int, TreeWeight] = {}
        for path, source in self.sources.items():
            first.setdefault(id(weights[path].value), source)
        self.sources = {path: first[id(weight.value)] for path, weight in weights.items() if id(weight.value) in first}
        self.reasons = {path: self.reasons[path] for path in weights if path not in self.sources}

    def _open(self, weights: Iterable[TreeWeight]) -> list[TreeWeight]:
        return [weight for weight in weights if weight.path not in self.sources and weight.path not in self.reasons]

    def _leave(self, weights: Iterable[TreeWeight], reason: str) -> None:
        self.reasons |= {weight.path: reason for weight in self._open(weights)}


def _find(root: LayerTree, name: object, role: str) -> LayerTree:
    """By path, by a name that only one nested layer has, or by the model's own name. Sublayers have paths too."""
    if not isinstance(name, str):
        raise EditError(f"a mapping holds names as text, {{target: source}}, but this is a {type(name).__name__}.")
    parts = list(root.walk())
    found = [part for part in parts if part.path == name] or [part for part in parts if part.name == name]
    if len(found) > 1:
        raise EditError(f'the {role} has several layers "{name}". {suggest(name, (part.path for part in found))}')
    if found and not found[0].all_weights:
        raise EditError(f"{found[0].label} in the {role} has no weights. Leave it out of the mapping.")
    if found or name == root.name:
        return found[0] if found else root
    for start in (f"{name}/", *_by_attributes(root, name)):
        if inside := {path[len(start) :]: each for path, each in root.all_weights.items() if path.startswith(start)}:
            return replace(root, name=name, path=start[:-1], kind="", weights=inside, parts=(), origin=None)
    known = {path[:at]: None for path in root.all_weights for at, letter in enumerate(path) if letter == "/"}
    raise EditError(f'the {role} has no layer "{name}". {suggest(name, known)} A mapping is {{target: source}}.')


def _by_attributes(root: LayerTree, name: str) -> Iterator[str]:
    """For a sublayer that is named by its class, as "block/dense_1", what the paths of its weights begin with."""
    for part, layer in _layers(root):
        if name.startswith(f"{part.path}/"):
            paths = paths_by_class(layer).items()
            yield from (f"{part.path}/{path}/" for path, by_class in paths if f"{part.path}/{by_class}" == name)


def _misfit(target: TreeWeight, source: TreeWeight) -> str | None:
    if target.shape != source.shape:
        return f'its shape is {target.shape}, and that of "{source.path}" in the source is {source.shape}'
    dtypes = {target.dtype, source.dtype}
    if len(dtypes) > 1 and dtypes != _COUNTS and not all(map(keras.backend.is_float_dtype, dtypes)):
        return f'it is {target.dtype}, and "{source.path}" in the source is {source.dtype}'
    return None


def _same_kind(target: LayerTree, source: LayerTree) -> bool:
    """A file gives the class in snake case, or not at all. In Keras 2's, a layer that holds others is a model."""
    if source.in_any_order and any("/" in name for name in target.weights):
        return True
    return stem_of(target.kind) == stem_of(source.kind) or not (target.kind and source.kind)


def _as_made(targets: Sequence[LayerTree], sources: Sequence[LayerTree]) -> tuple[list[LayerTree], list[LayerTree]]:
    """The layers of a model and of its weights in a file of Keras 2, in an order that freezing does not change.

    That is the order of the numbers in their names. The file does not show the models within a nested one.
    """
    named = {part.name for part in sources if not part.parts}

    def opened(parts: Sequence[LayerTree]) -> Iterator[LayerTree]:
        for part in parts:
            yield from opened(part.parts) if part.kind == MODEL and part.name not in named else [part]

    def place(part: LayerTree) -> tuple[bool, list[int], str]:
        numbers = [int(each) for each in re.findall(r"\d{1,9}", part.name)]
        return part.automatic, numbers if part.automatic else [], part.name

    return sorted(opened(targets), key=place), sorted(opened(sources), key=place)


def by_structure(targets: Sequence[LayerTree], sources: Sequence[LayerTree]) -> list[Pair]:
    """Pairs layers of one kind in their order. Names that someone chose, and both sides have, hold them in line."""
    chosen = {part.name for part in targets if not part.automatic} & {part.name for part in sources}
    pairs: list[Pair] = []
    for kind in dict.fromkeys(part.kind for part in targets):
        ours = [part for part in targets if part.kind == kind]
        theirs = [part for part in sources if stem_of(part.kind) == stem_of(kind) or _may_be_among(part, ours)]
        anchors = [[part.name if part.name in chosen else None for part in side] for side in (ours, theirs)]
        if anchors[0] == anchors[1]:
            pairs += zip(ours, theirs, strict=True)
        else:
            pairs += in_common(ours, theirs, lambda part: part.name if part.name in chosen else part.shapes)
    return pairs


def _automatic_pairs(targets: Sequence[LayerTree], sources: Sequence[LayerTree]) -> list[Pair]:
    """Pairs the layers that Keras named.

    An automatic name means the same layer only in a model and its edited copy. Two models that were built apart may
    both have a "dense_2", in different places. So names count only if as many weights fit by them as by structure.
    """
    placed = [(a, b) for a, b in by_structure(targets, sources) if b.nameless or (a.automatic and b.automatic)]
    ours, theirs = (
        {part.name: part for part in side if part.automatic and not part.nameless} for side in (targets, sources)
    )
    named = [(part, theirs[name]) for name, part in ours.items() if name in theirs and _same_kind(part, theirs[name])]
    return named if _fitting(named) >= max(_fitting(placed), 1) else placed


def in_common(
    targets: Sequence[LayerTree], sources: Sequence[LayerTree], key: Callable[[LayerTree], Hashable]
) -> Iterator[Pair]:
    """Pairs with equal keys, in order: from the start, from the end, and then the longest runs in between."""
    ours, theirs = [key(part) for part in targets], [key(part) for part in sources]
    shortest = min(len(ours), len(theirs))
    start = next((at for at in range(shortest) if ours[at] != theirs[at]), shortest)
    end = next((at for at in range(shortest - start) if ours[-1 - at] != theirs[-1 - at]), shortest - start)
    between = SequenceMatcher(None, ours[start : len(ours) - end], theirs[start : len(theirs) - end], autojunk=False)
    runs = [(start + one, start + other, size) for one, other, size in between.get_matching_blocks()]
    for one, other, size in ((0, 0, start), *runs, (len(ours) - end, len(theirs) - end, end)):
        yield from zip(targets[one : one + size], sources[other : other + size], strict=True)


def _may_be_among(source: LayerTree, targets: list[LayerTree]) -> bool:
    """For a layer whose kind a file does not say."""
    return not source.kind and any(source.name == part.name or source.shapes == part.shapes for part in targets)


def _fitting(pairs: list[Pair]) -> int:
    """How many weights would be copied."""
    return sum(
        _fitting(by_structure(target.parts, source.parts))
        if target.parts and source.parts
        else len(target.shapes) * (target.shapes == source.shapes)
        for target, source in pairs
    )


def _under_target_names(target: LayerTree, ours: _ByName, theirs: _ByName) -> _ByName:
    """The source's weights under the target's names, as far as that is certain."""
    if any(weight.stored_as for weight in theirs.values()):
        return _in_new_layout(target, ours, _by_stored_name(target, ours, theirs))
    if ours.keys() == theirs.keys() or len(ours) != len(theirs):
        return theirs
    if all(map(is_numbered, theirs)):
        # Keras 3 numbers a layer's arrays, and lists sublayers by the alphabet of their attributes.
        stored = {_public(name): weight for name, weight in theirs.items()}
        paths = stored_paths(target.layer()) if target.origin is not None else {}
        if all(_public(paths.get(name, "")) in stored for name in ours):
            return {name: stored[_public(paths[name])] for name in ours}
        return theirs
    return dict(zip(ours, theirs.values(), strict=True)) if _in_same_order(ours, theirs) else theirs


def _by_stored_name(target: LayerTree, ours: _ByName, theirs: _ByName) -> _ByName:
    """For a weights file of Keras 2."""
    if len(ours) != len(theirs):  # Then only names tell, other than those that Keras numbered.
        return {
            name: weight
            for name, weight in theirs.items()
            if STOCK_CLASSES.keys().isdisjoint(map(without_number, name.split("/")[:-1]))
        }
    real: dict[str, str] = {}
    for part, layer in _layers(target):
        names = names_within(layer)
        real |= {weight.path: f"{part.path}/{names[key]}" for key, weight in part.weights.items()}
    weights, arrays = (
        [NamedShape(real.get(weight.path, weight.path), weight.shape) for weight in ours.values()],
        [*theirs.values()],
    )
    try:
        places = pair_by_name(weights, [NamedShape(weight.stored_as, weight.shape) for weight in arrays])
    except AmbiguousError:
        return {}
    pairs = zip(ours, (arrays[place] for place in places), strict=True)
    return {name: weight for name, weight in pairs if role_of(name) == role_of(weight.stored_as)}


def _in_new_layout(target: LayerTree, ours: _ByName, theirs: _ByName) -> _ByName:
    found, names = dict(theirs), {weight.path: name for name, weight in ours.items() if name in theirs}
    for part, layer in _layers(target):
        variables = variables_of(layer)
        own = {id(variables[key]): names[weight.path] for key, weight in part.weights.items() if weight.path in names}
        backend = next((theirs[name].backend for name in own.values()), "")
        for key, value in in_new_layout(layer, {key: theirs[name].value for key, name in own.items()}, backend).items():
            found[own[key]] = theirs[own[key]]._replace(value=value, shape=value.shape)
    return found


def _layers(target: LayerTree) -> list[tuple[LayerTree, Any]]:
    parts = (target, *target.walk())
    return [(part, part.layer()) for part in parts if part.weights and part.origin is not None and part.kind != MODEL]


def _in_same_order(ours: _ByName, theirs: _ByName) -> bool:
    """Sublayers may be named after their layer."""
    for (name, one), (other_name, other) in zip(ours.items(), theirs.items(), strict=True):
        moved = name != other_name and (name in theirs or other_name in ours)
        if moved or one.shape != other.shape or not other_name.endswith(name.rpartition("/")[2]):
            return False
    return True


def _public(path: str) -> str:
    """Releases differ in whether a sublayer's attribute is private."""
    return re.sub(r"(^|/)_", r"\1", path)
