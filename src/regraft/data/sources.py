"""The forms that data comes in, behind one interface."""

import itertools
import math
from collections.abc import Iterator
from numbers import Number
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from regraft.errors import EditError, cause_of
from regraft.graph.nests import substitute
from regraft.keras_bridge import streams


class Batch(NamedTuple):
    x: Any
    y: Any = None
    sample_weight: Any = None

    def packed(self) -> Any:
        return tuple(keras.utils.pack_x_y_sample_weight(*self)) if self.y is not None else (self.x,)


class Source(Protocol):
    @property
    def sample(self) -> Batch:
        """All the rows of arrays, or else the first batch. Looking at it uses nothing up."""

    @property
    def endless(self) -> bool: ...

    def batch_count(self, batch_size: int) -> int | None: ...

    def batches(self, batch_size: int, shuffle: np.random.Generator | None) -> Iterator[Batch]:
        """One pass over the data."""


def source_of(data: Any) -> Source:
    if streams.is_stream(data):
        return _Stream(data)
    if isinstance(data, Iterator):
        return _OneShot(data)
    parts = data if isinstance(data, tuple) or (isinstance(data, list) and not _is_numbers(data)) else (data,)
    if not 1 <= len(parts) <= 3:
        raise EditError(f"data is (x, y) or (x, y, sample_weight), but this has {len(parts)} parts.")
    return Arrays(Batch(*(_as_arrays(part) for part in parts)))


def _as_arrays(nest: Any) -> Any:
    """The same lists and dicts, with an array for each table, tensor or list of numbers."""
    return substitute(nest, lambda part: _is_numbers(part) or not isinstance(part, list | tuple | dict), _as_array)


class Arrays:
    endless = False

    def __init__(self, arrays: Batch) -> None:
        self.sample = arrays
        shapes = [array.shape for array in keras.tree.flatten(tuple(arrays)) if array is not None]
        if arrays.x is None:
            raise EditError("the inputs are None.")
        if len({shape[0] for shape in shapes}) != 1:
            raise EditError(
                f"each array needs the same number of rows, but the shapes are {', '.join(map(str, shapes))}."
            )
        self.rows: int = shapes[0][0]
        if not self.rows:
            raise EditError(f"the data has no rows: its shape is {shapes[0]}.")

    def batch_count(self, batch_size: int) -> int:
        return math.ceil(self.rows / batch_size)

    def batches(self, batch_size: int, shuffle: np.random.Generator | None) -> Iterator[Batch]:
        order = None if shuffle is None else shuffle.permutation(self.rows)
        for start in range(0, self.rows, batch_size):
            rows = slice(start, start + batch_size)
            yield self._take(rows if order is None else order[rows], dense=True)

    def split(self, fraction: float) -> tuple["Arrays", "Arrays"]:
        """Sets the last rows aside, as Keras' `validation_split` does."""
        cut = math.floor(self.rows * (1 - fraction))
        if not 0 < cut < self.rows:
            raise EditError(f"validation_split={fraction} leaves one side of {self.rows} rows empty.")
        return Arrays(self._take(slice(cut), dense=False)), Arrays(self._take(slice(cut, None), dense=False))

    def _take(self, rows: Any, dense: bool) -> Batch:
        floatx = keras.config.floatx()

        def take(array: Any) -> Any:
            part = array[rows]
            if not dense:
                return part
            part = part.toarray() if hasattr(part, "toarray") else part
            return part.astype(floatx, copy=False) if part.dtype.kind == "f" else part

        return Batch(*substitute(tuple(self.sample), lambda part: hasattr(part, "shape"), take))


class _Stream:
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.sample = _unpack(streams.first_batch(stream))
        self.endless = streams.is_endless(stream)

    def batch_count(self, batch_size: int) -> int | None:
        return None if self.endless else streams.batch_count(self._stream)

    def batches(self, batch_size: int, shuffle: np.random.Generator | None) -> Iterator[Batch]:
        for batch in streams.one_pass(self._stream, shuffle is not None):
            yield _unpack(batch)


class _OneShot:
    """A generator. The batch that was looked at is still the first to be trained on."""

    endless = False

    def __init__(self, iterator: Iterator[Any]) -> None:
        first = next(iterator, None)
        self.sample = _unpack(first)
        self._rest = itertools.chain([first], iterator)

    def batch_count(self, batch_size: int) -> None:
        return None

    def batches(self, batch_size: int, shuffle: np.random.Generator | None) -> Iterator[Batch]:
        return map(_unpack, self._rest)


def _unpack(batch: Any) -> Batch:
    if batch is None:
        raise EditError("the data has no batches.")
    if isinstance(batch, list | tuple) and not 1 <= len(batch) <= 3:
        raise EditError(f"a batch is (x, y) or (x, y, sample_weight), but this one has {len(batch)} parts.")
    return Batch(*batch) if isinstance(batch, list | tuple) else Batch(batch)


def _is_numbers(part: Any) -> bool:
    while isinstance(part, list) and part and isinstance(part[0], list):
        part = part[0]
    return isinstance(part, list) and (not part or isinstance(part[0], Number | str))


def _as_array(part: Any) -> Any:
    if part is None:
        return None
    if hasattr(part, "tocsr"):
        return part.tocsr()
    try:
        array = keras.ops.convert_to_numpy(part) if keras.ops.is_tensor(part) else np.asarray(part)
        if array.dtype == object and array.ndim and array.size and not isinstance(array.flat[0], str | bytes):
            array = array.astype(keras.config.floatx())
    except (ValueError, TypeError) as error:
        raise EditError(f"a {type(part).__name__} in the data is not an array of numbers. {cause_of(error)}") from error
    if not array.ndim:
        raise EditError(
            f"a {type(part).__name__} is not data. Give (x, y) as arrays or pandas, a tf.data.Dataset, "
            "a PyDataset, a DataLoader or a generator."
        )
    return array
