"""Following each token to its new id, when an edit gives a lookup layer another vocabulary."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from regraft.graph.flat import Flat, Step
from regraft.graph.settings import SettingPath

_KEEP_IDS = ("Cast", "ExpandDims", "Flatten", "GetItem", "Identity", "Permute", "RepeatVector", "Reshape", "Squeeze")
_COUNTS = {"Embedding": "input_dim", "CategoryEncoding": "num_tokens"}
_MOST_SPARE_ROWS = 2


class NewVocabulary(NamedTuple):
    """What an edit does to one lookup layer.

    Attributes:
        index: For each token, its old id, or -1.
        unknown: The old id of a token that was not in the vocabulary.
        readers: The embeddings and encodings that take its ids, and no others.
    """

    lookup: Step
    index: Any
    old_size: int
    unknown: int
    readers: list[Step]

    @property
    def loses_tokens(self) -> bool:
        return int(np.count_nonzero(self.index >= 0)) < self.old_size

    def index_for(self, size: int, old_size: int, filler: int) -> Any:
        """For an axis by id, which may be longer than the vocabulary."""
        index = np.full(size, -1)
        index[: len(self.index)] = np.where(self.index >= 0, self.index, filler)[:size]
        return np.where(index < old_size, index, -1)


def new_vocabularies(old: Flat, new: Flat) -> list[NewVocabulary]:
    found = []
    for identity, (step, *_) in new.calls.items():
        if "vocabulary" not in step.node.spec["config"]:
            continue
        was = next((old.calls[each][0] for each in (identity, *step.node.replaces) if each in old.calls), None)
        if (
            was
            and was.node.spec is not step.node.spec
            and (then := _tokens(was))
            and (now := _tokens(step))
            and then != now
        ):
            ids = {token: at for at, token in enumerate(then)}
            index = [at if then[at : at + 1] == [token] else ids.get(token, -1) for at, token in enumerate(now)]
            unknown = next(
                (at for at, token in enumerate(then) if token in (was.node.settings.get("oov_token"), "[UNK]")), -1
            )
            readers = [
                each for each in _readers(new, step) if len(new.calls[each.node.identity]) <= len(new.calls[identity])
            ]
            found.append(NewVocabulary(step, np.array(index), len(then), unknown, readers))
    return found


def sizes_for_vocabularies(old: Flat, new: Flat) -> dict[int, dict[SettingPath, Any]]:
    """Settings by identity, for the readers whose number of rows the edit has not set."""
    found: dict[int, dict[SettingPath, Any]] = {}
    for vocabulary in new_vocabularies(old, new):
        for node in (each.node for each in vocabulary.readers if each.node.identity in old.calls):
            key, size = _COUNTS[node.class_name], len(vocabulary.index)
            if (rows := node.settings[key]) == old.calls[node.identity][0].node.settings[key]:
                spare = rows - vocabulary.old_size
                found[node.identity] = {(key,): size + spare if 0 <= spare <= _MOST_SPARE_ROWS else max(rows, size)}
    return found


def _tokens(step: Step) -> list[Any]:
    layer = step.node.original and step.node.original.layer
    return list(layer.get_vocabulary()) if layer is not None and hasattr(layer, "get_vocabulary") else []


def _readers(flat: Flat, lookup: Step) -> Iterator[Step]:
    pending = [
        step.outputs[0] for step in flat.calls[lookup.node.identity] if lookup.node.settings.get("output_mode") == "int"
    ]
    while pending:
        for step in flat.users[pending.pop()]:
            if step.node.class_name in _COUNTS:
                yield step
            elif step.node.class_name in _KEEP_IDS:
                pending += step.outputs
