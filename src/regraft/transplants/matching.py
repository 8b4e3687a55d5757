"""Which weight of the source goes into which of the target, and why the others get none."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

import keras

from regraft.errors import EditError, suggest
from regraft.graph.names import stem_of
from regraft.transplants.aligning import Pair, as_made, automatic_pairs, same_kind
from regraft.transplants.anatomy import MODEL, Held, Part, without_number
from regraft.transplants.counterparts import counterparts

_COUNTS = {"int32", "int64"}  # JAX has the one where the others have the other.


class Matching:
    """The mapping goes first, then names and structure model by model, then chosen names wherever they are.

    Attributes:
        sources: By the path of a target's weight.
        reasons: Why not, for each of the others.
        placed: The layers that were paired by structure, under different names.
    """

    def __init__(self, target: Part, source: Part, mapping: Mapping[str, str | None]) -> None:
        self.target, self.source = target, source
        self.sources: dict[str, Held] = {}
        self.reasons: dict[str, str] = {}
        self.placed: list[Pair] = []
        self._paired: set[str] = set()
        given = [(find(target, key, "target"), value) for key, value in mapping.items()]
        for part, name in sorted(given, key=lambda each: -each[0].path.count("/") - bool(each[0].path)):
            self._follow(part, name)
        self._models(target, source)
        self._across_models()
        for part in (target, *target.walk()):
            how = "in its place" if part.automatic else "of this name"
            self._leave(part.weights.values(), f"the source has no layer {how}")
        self._join_shared()

    def _follow(self, target: Part, name: str | None) -> None:
        if name is None:
            self._leave(target.all_weights.values(), "the mapping leaves it out")
            return
        source = find(self.source, name, "source")
        self._pair(target, source, guessed=False)
        self._leave(target.all_weights.values(), f"{source.label} in the source has no layer for it")

    def _pair(self, target: Part, source: Part, *, guessed: bool) -> None:
        self._paired.add(source.path)
        if target.kind == source.kind == MODEL:
            self._models(target, source)
        else:
            self._weights(target, source, guessed)

    def _models(self, target: Part, source: Part) -> None:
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
            targets, sources = ([part for part in side if part.all_weights] for side in as_made(targets, sources))
        kinds = {stem_of(part.kind): part.kind for part in targets}
        # Where a file does not give a layer's class, its automatic name does.
        sources = [
            part if part.kind else replace(part, kind=kinds.get(without_number(part.name), "")) for part in sources
        ]
        by_name = {part.name: part for part in sources}
        for part in targets:
            if part.name in by_name and not (part.automatic and by_name[part.name].automatic):
                self._named(part, by_name[part.name])
        for ours, theirs in automatic_pairs(targets, sources):
            waiting = self._open(ours.all_weights.values())
            self._pair(ours, theirs, guessed=True)
            if ours.name != theirs.name and any(weight.path in self.sources for weight in waiting):
                self.placed.append((ours, theirs))

    def _named(self, target: Part, source: Part) -> None:
        if same_kind(target, source):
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

    def _weights(self, target: Part, source: Part, guessed: bool) -> None:
        """Of two layers that only stand in the same place, all weights must fit: a bias alone proves nothing."""
        both_models = target.kind == source.kind == MODEL
        ours, theirs = (part.weights if both_models else part.all_weights for part in (target, source))
        theirs = counterparts(target, ours, theirs)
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
        first: dict[int, Held] = {}
        for path, source in self.sources.items():
            first.setdefault(id(weights[path].value), source)
        self.sources = {path: first[id(weight.value)] for path, weight in weights.items() if id(weight.value) in first}
        self.reasons = {path: self.reasons[path] for path in weights if path not in self.sources}

    def _open(self, weights: Iterable[Held]) -> list[Held]:
        return [weight for weight in weights if weight.path not in self.sources and weight.path not in self.reasons]

    def _leave(self, weights: Iterable[Held], reason: str) -> None:
        self.reasons |= {weight.path: reason for weight in self._open(weights)}


def find(root: Part, name: object, role: str) -> Part:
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
    if inside := {
        path[len(name) + 1 :]: weight for path, weight in root.all_weights.items() if path.startswith(f"{name}/")
    }:
        return replace(root, name=name, path=name, kind="", weights=inside, parts=(), origin=None)
    known = {path[:at]: None for path in root.all_weights for at, letter in enumerate(path) if letter == "/"}
    raise EditError(f'the {role} has no layer "{name}". {suggest(name, known)} A mapping is {{target: source}}.')


def _misfit(target: Held, source: Held) -> str | None:
    if target.shape != source.shape:
        return f'its shape is {target.shape}, and that of "{source.path}" in the source is {source.shape}'
    dtypes = {target.dtype, source.dtype}
    if len(dtypes) > 1 and dtypes != _COUNTS and not all(map(keras.backend.is_float_dtype, dtypes)):
        return f'it is {target.dtype}, and "{source.path}" in the source is {source.dtype}'
    return None
