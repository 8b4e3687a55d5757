"""Raw text and images, for a model that has a preprocessor. Each batch goes through it, as in the model's own `fit`."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from regraft.data.data_checks import is_text
from regraft.data.sources import EXCERPT_BYTES, EXCERPT_ROWS, Arrays, Batch, BatchKeys, Source, is_composite, rows_in
from regraft.errors import EditError, cause_of
from regraft.graph.nests import substitute
from regraft.graph.structure import Graph
from regraft.model.copying import copier_for
from regraft.model.keras_context import own_generators
from regraft.model.out_of_memory import out_of_memory_in
from regraft.model.variables import variables_of

_ROWS_AT_ONCE = 32


@dataclass(frozen=True)
class Preprocessing:
    """A model's `preprocess_samples`. It stays equal across edits, until the preprocessor or its settings change.

    Attributes:
        task: An object of the model's class with its attributes and no layers, so that no model need be built or kept.
    """

    task: Any = field(compare=False)
    version: tuple[object, ...]

    @staticmethod
    def of(graph: Graph, variable_at: Callable[[tuple[int, str]], Any]) -> "Preprocessing | None":
        cls, own = graph.model_class, graph.own
        if cls is None or own is None or own.original is None or not hasattr(cls, "preprocess_samples"):
            return None
        task: Any = object.__new__(cls)
        vars(task).update(graph.attributes)
        if (preprocessor := getattr(task, "preprocessor", None)) is None:
            return None
        variables = {path: variable_at((own.identity, path)) for path in variables_of(own.original.layer)}
        if variables:
            vars(task).update(copier_for(own.original, variables, lambda each: each)(own.original.layer).attributes)
        config = None
        with suppress(Exception):  # Any callable may be a preprocessor.
            config = preprocessor.get_config()
        return Preprocessing(task, (preprocessor, repr(config), *map(id, variables.values())))

    @property
    def has_variables(self) -> bool:
        """Such as the state of a random layer, which a step may read and write with the model's."""
        return bool(self.version[2:])

    def is_like(self, other: "Preprocessing") -> bool:
        """Whether it is the same preprocessor with the same settings, as that of a checkpoint or a fork is."""
        return self.version[:2] == other.version[:2]

    def __call__(self, batch: Batch) -> Batch:
        try:
            x, y, weight = substitute(tuple(batch), is_text, _as_strings)
            # Resizing would round them here, and does not in the model's own `fit`.
            x = substitute(x, _is_pixels, lambda pixels: np.asarray(pixels, keras.config.floatx()))
            made = self.task.preprocess_samples(x, y, weight)
            return Batch(*keras.tree.map_structure(_on_host, keras.utils.unpack_x_y_sample_weight(made)))
        except Exception as error:
            if out_of_memory_in(error):
                raise
            raise EditError(
                f"the model's preprocessor fails on this data. {cause_of(error)} It takes raw data. For data that is "
                "already preprocessed, set editor.model.preprocessor = None."
            ) from error


def _is_pixels(part: Any) -> bool:
    return "uint8" in str(getattr(part, "dtype", "")) and not is_composite(part)


def _as_strings(texts: Any) -> Any:
    """Lists of `str`, which a tokenizer takes on every backend."""
    if is_composite(texts):
        return texts
    return substitute(np.asarray(texts).tolist(), lambda each: isinstance(each, bytes), bytes.decode)


def _on_host(part: Any) -> Any:
    if part is None or is_composite(part):
        return part
    return keras.ops.convert_to_numpy(part) if keras.ops.is_tensor(part) else np.asarray(part)


class PreprocessedBatch(Batch):
    """`raw` is what it was made of, for a teacher that has another preprocessor."""

    raw: Batch

    @staticmethod
    def of(batch: Batch, raw: Batch) -> "PreprocessedBatch":
        made = PreprocessedBatch(*batch)
        made.raw = raw
        return made


def raw_batch(batch: Batch) -> Batch:
    return batch.raw if isinstance(batch, PreprocessedBatch) else batch


def reweighted(batch: Batch, sample_weight: Any) -> Batch:
    return PreprocessedBatch.of(batch._replace(sample_weight=sample_weight), raw_batch(batch))


class PreprocessedSource:
    """Nothing is worked out ahead: images may grow many times over, and a random preprocessor differs each epoch."""

    def __init__(self, raw: Source, preprocess: Preprocessing) -> None:
        self.raw, self.preprocess = raw, preprocess
        self.endless, self.repeatable = raw.endless, raw.repeatable
        self.width = raw.width if raw.width > len(Batch._fields) else 0  # The preprocessor decides on its parts.
        self._keys = BatchKeys()
        self._kept: list[Batch] = []
        self._bytes_kept = 0

    @functools.cached_property
    def sample(self) -> Batch:
        first = next(self.raw.batches(_ROWS_AT_ONCE, None)) if isinstance(self.raw, Arrays) else self.raw.sample
        with own_generators():
            return self._keys.on(self.preprocess(first))

    def batch_count(self, batch_size: int) -> int | None:
        return self.raw.batch_count(batch_size)

    def full_rows(self, batch_size: int) -> int | None:
        return self.raw.full_rows(batch_size)

    def batches(self, batch_size: int, shuffle: np.random.Generator | None) -> Iterator[Batch]:
        for raw in self.raw.batches(batch_size, shuffle):
            yield PreprocessedBatch.of(self._keys.on(self.preprocess(raw)), raw)

    def epoch(self) -> AbstractContextManager[None]:
        return self.raw.epoch()

    def use_keys(self, keys: BatchKeys) -> None:
        self._keys = BatchKeys(self._keys.inputs or keys.inputs, self._keys.outputs or keys.outputs)
        self.sample = self._keys.on(self.sample)

    def excerpt(self, rows: int) -> list[Batch]:
        if self._bytes_kept < EXCERPT_BYTES and not (self.repeatable and self._kept):
            self._keep_more()
        starts = itertools.accumulate(map(rows_in, self._kept), initial=0)
        return [self._keys.on(batch) for batch, start in zip(self._kept, starts, strict=False) if start < max(rows, 1)]

    def _keep_more(self) -> None:
        """A generator's excerpt grows as training draws from it."""
        batches: Iterable[Batch]
        if isinstance(self.raw, Arrays):
            shuffled = self.raw.batches(_ROWS_AT_ONCE, np.random.default_rng(0))
            batches = itertools.islice(shuffled, EXCERPT_ROWS // _ROWS_AT_ONCE)
        else:
            batches = self.raw.excerpt(EXCERPT_ROWS)
        with own_generators():
            for batch in map(self.preprocess, itertools.islice(batches, len(self._kept), None)):
                self._kept.append(batch)
                self._bytes_kept += sum(getattr(each, "nbytes", 0) for each in keras.tree.flatten(tuple(batch)))
                if self._bytes_kept >= EXCERPT_BYTES:
                    break


def raw_of(source: Source) -> Source:
    return source.raw if isinstance(source, PreprocessedSource) else source


def preprocessed(source: Source, preprocess: Preprocessing | None) -> Source:
    """The same raw data under that preprocessing. It is the same object if it is under that already."""
    if isinstance(source, PreprocessedSource) and source.preprocess == preprocess:
        return source
    return raw_of(source) if preprocess is None else PreprocessedSource(raw_of(source), preprocess)


def preprocessed_like(source: Source, raw: Source) -> Source:
    """`raw`, such as a part of that source's rows, under the same preprocessing."""
    return preprocessed(raw, source.preprocess if isinstance(source, PreprocessedSource) else None)
