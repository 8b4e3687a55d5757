"""Weights whose rows stand for tokens, where source and target number the tokens differently."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from regraft.errors import EditError
from regraft.graph.flat import Flat, Step
from regraft.transplants.anatomy import Part
from regraft.transplants.matching import Matching

_LOOKUPS = ("StringLookup", "IntegerLookup", "TextVectorization")
_KEEP_TOKENS = ("Reshape", "Flatten", "Dropout", "Identity")


def vocabulary_of(part: Part) -> list[Any]:
    """Empty unless it is a lookup layer that has been given one."""
    if part.kind not in _LOOKUPS or part.origin is None:
        return []
    layer = part.layer()
    return list(layer.get_vocabulary()) if layer.get_vocabulary(include_special_tokens=False) else []


def values_by_token(matching: Matching, flat: Callable[[], Flat]) -> dict[str, Any]:
    """By path, copied weights with the source's row for each of the target's tokens. `flat` gives its calls."""
    ours, theirs = (
        [part for part in root.walk() if vocabulary_of(part)] for root in (matching.target, matching.source)
    )
    parts, values = {part.path: part for part in matching.target.walk()}, {}
    for place, lookup in enumerate(ours):
        others = [part for part in theirs if part.name == lookup.name and not part.automatic]
        others = others or (theirs[place : place + 1] if len(theirs) == len(ours) else theirs)
        if not others or vocabulary_of(lookup) in map(vocabulary_of, others):
            continue
        for step, is_direct in _first_with_weights(flat(), lookup.path, parts):
            weights = parts[step.path].weights
            if not any(weight.path in matching.sources for weight in weights.values()):
                continue
            gives_ids = lookup.settings.get("output_mode") == "int"
            kind, name = ("Embedding", "embeddings") if gives_ids else ("Dense", "kernel")
            if not (is_direct and len(others) == 1 and step.node.class_name == kind):
                raise EditError(
                    f"{lookup.label} has another vocabulary than the source, so the weights of {step.label} would "
                    f'stand for other tokens. Give it the same, or leave them out: mapping={{"{step.path}": None}}.'
                )
            if source := matching.sources.get(weights[name].path):
                values[weights[name].path] = _rows(lookup, others[0], weights[name].value, source.value)
    return values


def _first_with_weights(flat: Flat, path: str, parts: dict[str, Part]) -> Iterator[tuple[Step, bool]]:
    """The layers with weights that a lookup feeds, and whether each gets its tokens as they are."""
    waiting = [(step, True) for step in flat.steps.values() if step.path == path]
    seen = set(waiting)
    for step, is_direct in waiting:
        for user in (each for wire in step.outputs for each in flat.users[wire]):
            if user.path in parts and parts[user.path].weights:
                yield user, is_direct
            elif any(spec.dtype != "bool" for spec in user.specs):  # A mask says nothing of which token it is.
                following = user, is_direct and user.node.class_name in _KEEP_TOKENS
                waiting += [] if following in seen else [following]
                seen.add(following)


def _rows(target: Part, source: Part, own: Any, copied: Any) -> Any:
    """A token that the source does not know gets the row that it got there: that for unknown tokens."""
    rows, theirs = np.array(keras.ops.convert_to_numpy(own)), keras.ops.convert_to_numpy(copied)
    places: dict[Any, list[int]] = {}
    for place, token in enumerate(vocabulary_of(source)[: len(theirs)]):
        places.setdefault(token, []).append(place)
    unknown = places.get(source.settings.get("oov_token", "[UNK]"), [])[:1]
    for place, token in enumerate(vocabulary_of(target)[: len(rows)]):
        if found := places.get(token) or unknown:
            rows[place] = theirs[found.pop(0) if len(found) > 1 else found[0]]
    return rows
