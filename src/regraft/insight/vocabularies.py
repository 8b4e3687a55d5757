"""The words that token ids stand for, from a lookup layer or a KerasHub tokenizer that the model holds."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import keras
import numpy as np

from regraft.graph.structure import Graph
from regraft.model.internals import layers_within

LOOKUPS = (keras.layers.TextVectorization, keras.layers.StringLookup)


class Vocabulary:
    """One that knows no words, and so shows the ids.

    Attributes:
        size: How many ids it has words for.
        end: The id that ends a text.
    """

    size = 0
    end: int | None = None

    def tokens(self, ids: Sequence[int]) -> list[str]:
        return list(map(str, ids))

    def text(self, ids: Sequence[int]) -> str:
        return " ".join(self.tokens(ids))


class LookupVocabulary(Vocabulary):
    def __init__(self, layer: Any) -> None:
        self._words = [str(word) for word in layer.get_vocabulary()]
        self.size = len(self._words)
        self.end = 0 if self._words[:1] == [""] else None

    def tokens(self, ids: Sequence[int]) -> list[str]:
        return [self._words[each] if 0 <= each < self.size else f"[{each}]" for each in ids]

    def text(self, ids: Sequence[int]) -> str:
        return self._separator.join(self.tokens(ids))

    @cached_property
    def _separator(self) -> str:
        """Nothing between characters, which may come with markers such as [UNK], and a space between words."""
        is_marker = (word[:1] + word[-1:] in ("[]", "<>") for word in self._words)
        letters = all(len(word) < 2 or marker for word, marker in zip(self._words, is_marker, strict=True))
        return "" if letters or " " in self._words else " "


class TokenizerVocabulary(Vocabulary):
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.size, self.end = int(tokenizer.vocabulary_size()), getattr(tokenizer, "end_token_id", None)

    def tokens(self, ids: Sequence[int]) -> list[str]:
        known = sorted({each for each in ids if 0 <= each < self.size})
        words = dict(zip(known, self._decoded([[each] for each in known]), strict=True)) if known else {}
        return [words.get(each, f"[{each}]") for each in ids]

    def text(self, ids: Sequence[int]) -> str:
        known = [each for each in ids if 0 <= each < self.size]
        return self._decoded([known])[0] if known else ""

    def _decoded(self, rows: list[list[int]]) -> list[str]:
        """A token may be part of a character."""
        texts = np.asarray(self._tokenizer.detokenize(np.array(rows, "int32")), object)
        return [text.decode(errors="replace") if isinstance(text, bytes) else str(text) for text in texts]


def held_vocabularies(graph: Graph) -> list[Vocabulary]:
    """Those in the model's attributes, such as its preprocessor, and in its blocks. Layers of its graph are not."""
    blocks = (node.original.layer for _, node in graph.walk() if node.original and node.is_block)
    found: dict[int, Vocabulary] = {}
    for holder in (*graph.attributes.values(), *blocks):
        for each in (holder, getattr(holder, "tokenizer", None), *layers_within(holder)):
            if id(each) in found:
                continue
            with suppress(ValueError):  # A tokenizer may not have been given its vocabulary.
                if isinstance(each, LOOKUPS):
                    found[id(each)] = LookupVocabulary(each)
                elif hasattr(each, "detokenize") and hasattr(each, "vocabulary_size"):
                    found[id(each)] = TokenizerVocabulary(each)
    return list(found.values())


def one_of(candidates: Sequence[Vocabulary]) -> Vocabulary | None:
    """None if they disagree, since ids are better than wrong words. A lookup and its inverse agree."""
    if len(candidates) > 1 and len({tuple(each.tokens(range(each.size))) for each in candidates}) > 1:
        return None
    return next(iter(candidates), None)
