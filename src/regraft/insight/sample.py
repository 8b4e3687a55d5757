"""Rows of the user's data as NumPy arrays: one for each input, and the labels for each output."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from regraft.data.sources import Arrays, Batch, Source, rows_in
from regraft.graph.nests import substitute
from regraft.training.recipe import Recipe

MOST_ROWS = 1024


@dataclass(frozen=True, eq=False)
class Sample:
    """`numbers` are the rows' places in the data."""

    numbers: Any
    inputs: list[Any]
    labels: list[Any | None]
    weights: list[Any | None]

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: Any) -> "Sample":
        inputs, labels, weights = (
            [None if array is None else array[rows] for array in arrays]
            for arrays in (self.inputs, self.labels, self.weights)
        )
        return Sample(self.numbers[rows], inputs, labels, weights)


def row_count(source: Source) -> int:
    return source.rows if isinstance(source, Arrays) else sum(map(rows_in, source.excerpt(MOST_ROWS)))


def sample_of(source: Source, recipe: Recipe, rows: int) -> Sample:
    """The same rows each time, in an order in which the first few are a fair sample too."""
    count = row_count(source)
    return rows_of(source, recipe, np.random.default_rng(0).choice(count, min(rows, count), replace=False))


def rows_of(source: Source, recipe: Recipe, numbers: Any) -> Sample:
    """Raises `EditError` if the model cannot take them."""
    recipe.check_inputs(source.sample.x)
    if isinstance(source, Arrays):
        chosen = Arrays(Batch(*substitute(tuple(source.sample), _is_array, lambda array: array[numbers])))
        return _arranged(next(chosen.batches(len(numbers), None)), recipe, numbers)
    # Batches that are padded to different lengths cannot be joined, so the commonest length is taken.
    by_shape: dict[object, list[Sample]] = defaultdict(list)
    start = 0
    for batch in source.excerpt(MOST_ROWS):
        own = np.arange(start, start := start + rows_in(batch))
        if (wanted := np.isin(own, numbers)).any():
            part = _arranged(batch, recipe, own).take(wanted)
            by_shape[tuple(each.shape[1:] for each in (*part.inputs, *part.labels) if each is not None)].append(part)
    whole = _joined(max(by_shape.values(), key=lambda parts: sum(map(len, parts))))
    return whole.take(np.searchsorted(whole.numbers, numbers[np.isin(numbers, whole.numbers)]))


def _arranged(batch: Batch, recipe: Recipe, numbers: Any) -> Sample:
    arrays = map(_on_host, keras.tree.flatten(recipe.inputs.arranged(batch.x, "inputs")))
    specs = map(recipe.checked.spec_of, recipe.checked.graph.input_refs)
    inputs = []
    for array, spec in zip(arrays, specs, strict=True):
        array = array.reshape((*array.shape, 1)[: len(spec.shape)])  # Keras adds or drops a last axis of 1.
        inputs.append(array if spec.dtype == "string" else array.astype(spec.dtype, copy=False))
    return Sample(numbers, inputs, _per_output(batch.y, recipe), _per_output(batch.sample_weight, recipe))


def _per_output(value: Any, recipe: Recipe) -> list[Any | None]:
    return [_on_host(part) if _is_array(part) else None for part in recipe.outputs.spread(value)]


def _joined(parts: Sequence[Sample]) -> Sample:
    def join(columns: Sequence[Sequence[Any]]) -> list[Any]:
        return [None if arrays[0] is None else np.concatenate(arrays) for arrays in zip(*columns, strict=True)]

    inputs, labels, weights = (
        join([getattr(part, name) for part in parts]) for name in ("inputs", "labels", "weights")
    )
    return Sample(np.concatenate([part.numbers for part in parts]), inputs, labels, weights)


def _is_array(part: Any) -> bool:
    return hasattr(part, "shape")


def _on_host(part: Any) -> Any:
    return part if isinstance(part, np.ndarray) else keras.ops.convert_to_numpy(part)
