"""Which layers of two models stand in the same place, where their names cannot tell."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher

from regraft.graph.names import stem_of
from regraft.transplants.anatomy import MODEL, Part

Pair = tuple[Part, Part]
"""A target and its source."""


def same_kind(target: Part, source: Part) -> bool:
    """A file gives the class in snake case, or not at all. In Keras 2's, a layer that holds others is a model."""
    if source.in_any_order and any("/" in name for name in target.weights):
        return True
    return stem_of(target.kind) == stem_of(source.kind) or not (target.kind and source.kind)


def as_made(targets: Sequence[Part], sources: Sequence[Part]) -> tuple[list[Part], list[Part]]:
    """The layers of a model and of its weights in a file of Keras 2, in an order that freezing does not change.

    That is the order of the numbers in their names. The file does not show the models within a nested one.
    """
    named = {part.name for part in sources if not part.parts}

    def opened(parts: Sequence[Part]) -> Iterator[Part]:
        for part in parts:
            yield from opened(part.parts) if part.kind == MODEL and part.name not in named else [part]

    def place(part: Part) -> tuple[bool, list[int], str]:
        numbers = [int(each) for each in re.findall(r"\d{1,9}", part.name)]
        return part.automatic, numbers if part.automatic else [], part.name

    return sorted(opened(targets), key=place), sorted(opened(sources), key=place)


def by_structure(targets: Sequence[Part], sources: Sequence[Part]) -> list[Pair]:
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


def automatic_pairs(targets: Sequence[Part], sources: Sequence[Part]) -> list[Pair]:
    """Pairs the layers that Keras named.

    An automatic name means the same layer only in a model and its edited copy. Two models that were built apart may
    both have a "dense_2", in different places. So names count only if as many weights fit by them as by structure.
    """
    placed = [(a, b) for a, b in by_structure(targets, sources) if b.nameless or (a.automatic and b.automatic)]
    ours, theirs = (
        {part.name: part for part in side if part.automatic and not part.nameless} for side in (targets, sources)
    )
    named = [(part, theirs[name]) for name, part in ours.items() if name in theirs and same_kind(part, theirs[name])]
    return named if _fitting(named) >= max(_fitting(placed), 1) else placed


def in_common(targets: Sequence[Part], sources: Sequence[Part], key: Callable[[Part], Hashable]) -> Iterator[Pair]:
    """Pairs with equal keys, in order: from the start, from the end, and then the longest runs in between."""
    ours, theirs = [key(part) for part in targets], [key(part) for part in sources]
    room = min(len(ours), len(theirs))
    start = next((at for at in range(room) if ours[at] != theirs[at]), room)
    end = next((at for at in range(room - start) if ours[-1 - at] != theirs[-1 - at]), room - start)
    between = SequenceMatcher(None, ours[start : len(ours) - end], theirs[start : len(theirs) - end], autojunk=False)
    runs = [(start + one, start + other, size) for one, other, size in between.get_matching_blocks()]
    for one, other, size in ((0, 0, start), *runs, (len(ours) - end, len(theirs) - end, end)):
        yield from zip(targets[one : one + size], sources[other : other + size], strict=True)


def _may_be_among(source: Part, targets: list[Part]) -> bool:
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
