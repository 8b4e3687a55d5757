"""The forms that data comes in, behind one interface, and cutting them into epochs."""

import itertools
import math
import operator
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from numbers import Number
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

import keras
import numpy as np

from regraft.backend import backend
from regraft.backend.tf_objects import rows_of
from regraft.data import datasets
from regraft.errors import EditError, cause_of, some
from regraft.graph.nests import substitute
from regraft.model.keras_context import own_generators

_MOST_SHAPES = 6
EXCERPT_ROWS, EXCERPT_BYTES = 2048, 64 * 2**20


class Table(np.ndarray[Any, Any]):
    """The values of a DataFrame. `columns` is empty if they have no names, and in any array that is made from it."""

    columns: tuple[str, ...] = ()

    @staticmethod
    def of(values: Any, columns: Sequence[Any]) -> "Table":
        table: Table = values.view(Table)
        table.columns = () if type(columns).__name__ == "RangeIndex" else tuple(map(str, columns))
        return table


def _as_arrays(nest: Any) -> Any:
    """The same lists and dicts, with an array for each table, tensor or list of numbers."""
    return substitute(nest, lambda part: _is_values(part) or not isinstance(part, list | tuple | dict), _as_array)


def _with_arrays(batch: Any) -> Any:
    """As `_as_arrays`, for a batch of a stream. Its arrays and tensors stay as they are."""
    return substitute(batch, lambda part: _is_values(part) or _is_pandas(part), _as_array)


def _is_values(part: Any) -> bool:
    """Whether it is a list or tuple of numbers or text, at any depth, and not one of arrays.

    A tuple of lists of text is one of arrays, as the two sentences of each pair are to a preprocessor.
    """
    if not isinstance(part, list | tuple):
        return False
    if isinstance(part, tuple) and part and isinstance(part[0], list) and part[0] and isinstance(part[0][0], str):
        return False
    return not part or isinstance(part[0], Number | np.generic | str | bytes) or _is_values(part[0])


def shapes_of(arrays: Sequence[Any]) -> str:
    """For a message. So many arrays are mostly the rows of one."""
    shown = ", ".join(str(tuple(array.shape)) for array in arrays[:_MOST_SHAPES])
    if len(arrays) <= _MOST_SHAPES:
        return f"{shown}."
    return f"{shown} and {len(arrays) - _MOST_SHAPES} more. If they are rows, join them with np.stack."


def _as_array(part: Any) -> Any:
    if part is None:
        return None
    if is_composite(part):
        return part
    if hasattr(part, "tocsr"):
        return part.tocsr()
    if _is_pandas(part) and part.ndim == 2:
        return Table.of(_from_frame(part), part.columns)
    array = _numbers_or_text(part, f"a {type(part).__name__} in the data")
    if not array.ndim:
        raise EditError(
            f"a {type(part).__name__} is not data. Give (x, y) as arrays or pandas, a tf.data.Dataset, "
            "a PyDataset, a DataLoader or a generator."
        )
    return array


def is_composite(part: Any) -> bool:
    return type(part).__name__ in ("RaggedTensor", "SparseTensor")


def for_keras(nest: Any) -> Any:
    """Keras takes no `Table`, and on TensorFlow takes text only as a tensor."""

    def convert(array: Any) -> Any:
        is_text = array.dtype.kind in "OSU" and backend.has_text_tensors
        return keras.ops.convert_to_tensor(np.asarray(array), "string") if is_text else np.asarray(array)

    return substitute(nest, lambda part: isinstance(part, np.ndarray), convert)


def _is_pandas(part: Any) -> bool:
    return hasattr(part, "iloc")


def _from_frame(frame: Any) -> Any:
    kinds = set(frame.dtypes)
    if len(kinds) <= 1 and all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in kinds):
        return np.asarray(frame)
    columns = [(name, _numbers_or_text(column, f'the column "{name}"')) for name, column in frame.items()]
    texts = [str(name) for name, values in columns if values.dtype.kind in "OSU"]
    if 0 < len(texts) < len(columns):
        raise EditError(
            f"the table has text in {some(texts)}, and numbers in its other columns. "
            "Drop the text, or turn it into numbers, such as with pd.get_dummies."
        )
    return np.column_stack([values for _, values in columns])


def _numbers_or_text(part: Any, what: str) -> Any:
    """Numbers, with NaN for those that are missing, or else text."""
    try:
        array = np.asarray(keras.ops.convert_to_numpy(part) if keras.ops.is_tensor(part) else part)
        if array.dtype == object and array.ndim and array.size:
            array = _from_objects(np.where(part.isna(), np.nan, array) if _is_pandas(part) else array, what)
    except EditError:
        raise
    except (ValueError, TypeError, OverflowError) as error:
        if "sequence" in str(error):
            raise EditError(f"{what} has lists of unequal lengths, or in its cells. Pad or stack them.") from error
        raise EditError(f"{what} is not an array of numbers. {cause_of(error)}") from error
    if array.dtype.kind in "mM":
        raise EditError(f"{what} holds dates or durations. Turn them into numbers, such as days from a start.")
    if array.dtype.names:
        raise EditError(f"{what} has named fields. Give it as pd.DataFrame(array).")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _from_objects(array: Any, what: str) -> Any:
    is_text = np.fromiter((isinstance(each, str | bytes) for each in array.flat), bool, array.size)
    if is_text.all():
        return array
    if is_text.any():
        text, other = is_text.argmax(), is_text.argmin()
        rows = [place // (array.size // len(array)) for place in (text, other)]
        raise EditError(
            f"{what} has the text {array.flat[text]!r} in row {rows[0]}, but {array.flat[other]} in row {rows[1]}. "
            "It must be all numbers, or all text with none missing."
        )
    return array.astype(keras.config.floatx())


class Batch(NamedTuple):
    x: Any
    y: Any = None
    sample_weight: Any = None

    def packed(self) -> Any:
        return tuple(keras.utils.pack_x_y_sample_weight(*self)) if self.y is not None else (self.x,)

    def as_in(self, source: "Source") -> Any:
        """As Keras' own `fit` hands it to a step."""
        if source.width > 3:
            return tuple(self.x)
        if source.width:
            return tuple(self)[: source.width if self.sample_weight is None else 3]
        return keras.utils.pack_x_y_sample_weight(*self)


class BatchKeys(NamedTuple):
    """The keys for the arrays in a list or dict of inputs, and in one of labels or sample weights.

    `in_order` puts the columns of a batch's tables in order.
    """

    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    in_order: Callable[[Batch], Batch] | None = None

    def on(self, batch: Batch) -> Batch:
        def keyed(part: Any, keys: Sequence[str] | None) -> Any:
            if isinstance(part, dict):
                bound = {key: key for key in keys or ()}
                return {bound.get(key, key): item for key, item in part.items()}
            fits = keys is not None and isinstance(part, list | tuple) and len(part) == len(keys)
            return dict(zip(keys or (), part, strict=True)) if fits else part

        batch = Batch(*map(keyed, batch, (self.inputs, self.outputs, self.outputs)))
        return self.in_order(batch) if self.in_order else batch


class Source(Protocol):
    width: int
    """How many parts its batches come in. It is 0 if they are no tuples, or are cut from arrays."""

    @property
    def sample(self) -> Batch:
        """All the rows of arrays, or else the first batch. Looking at it uses nothing up."""

    @property
    def endless(self) -> bool: ...

    @property
    def repeatable(self) -> bool:
        """Whether a second reader would leave the first all of its batches."""

    def batch_count(self, batch_size: int) -> int | None: ...

    def full_rows(self, batch_size: int) -> int | None:
        """The rows of a full batch, if others may have another number."""

    def batches(self, batch_size: int, shuffle: np.random.Generator | None) -> Iterator[Batch]:
        """One pass over the data."""

    def epoch(self) -> AbstractContextManager[None]:
        """Tells a data set that cares of an epoch's beginning and end, which need not be those of a pass."""

    def use_keys(self, keys: BatchKeys) -> None:
        """From now on, its lists and dicts come as dicts with these keys."""

    def excerpt(self, rows: int) -> list[Batch]:
        """About that many rows, or all there are. They are the same each time, and training misses none of them."""


def source_of(data: Any) -> Source:
    if datasets.is_stream(data):
        return _Stream(data)
    if isinstance(data, Iterator):
        return OneShot(data)
    parts = data if isinstance(data, tuple) or (isinstance(data, list) and not _is_values(data)) else (data,)
    if not 1 <= len(parts) <= 3:
        raise EditError(f"data is (x, y) or (x, y, sample_weight), but this has {len(parts)} parts.")
    return Arrays(Batch(*map(_as_arrays, parts)))


class Arrays:
    endless, repeatable, width = False, True, 0

    def __init__(self, arrays: Batch) -> None:
        self.sample = arrays
        parts = _arrays_in(arrays)
        if arrays.x is None:
            raise EditError("the inputs are None.")
        if not parts:
            raise EditError("the data has no arrays.")
        if len({part.shape[0] for part in parts}) != 1:
            raise EditError(f"each array needs the same number of rows, but the shapes are {shapes_of(parts)}")
        self.rows: int = parts[0].shape[0]
        if not self.rows:
            raise EditError(f"the data has no rows: its shape is {parts[0].shape}.")

    def batch_count(self, batch_size: int) -> int:
        return math.ceil(self.rows / batch_size)

    def full_rows(self, batch_size: int) -> int | None:
        return batch_size if self.rows > batch_size and self.rows % batch_size else None

    def batches(self, batch_size: int, shuffle: np.random.Generator | None) -> Iterator[Batch]:
        order = None if shuffle is None else shuffle.permutation(self.rows)
        for start in range(0, self.rows, batch_size):
            rows = slice(start, start + batch_size)
            yield self._take(rows if order is None else order[rows], dense=True)

    def epoch(self) -> AbstractContextManager[None]:
        return nullcontext()

    def use_keys(self, keys: BatchKeys) -> None:
        self.sample = keys.on(self.sample)

    def excerpt(self, rows: int) -> list[Batch]:
        chosen = np.random.default_rng(0).choice(self.rows, min(rows, self.rows), replace=False)
        return [self._take(chosen, dense=True)]

    def split(self, fraction: float) -> tuple["Arrays", "Arrays"]:
        """Sets the last rows aside, as Keras' `validation_split` does."""
        cut = math.floor(self.rows * (1 - fraction))
        if not 0 < cut < self.rows:
            raise EditError(f"validation_split={fraction} leaves one side of {self.rows} rows empty.")
        return Arrays(self._take(slice(cut), dense=False)), Arrays(self._take(slice(cut, None), dense=False))

    def _take(self, rows: Any, dense: bool) -> Batch:
        floatx = keras.config.floatx()

        def take(array: Any) -> Any:
            if is_composite(array):
                return rows_of(array, rows)
            part = np.asarray(array)[rows] if isinstance(array, Table) else array[rows]
            if not dense:
                return part
            part = part.toarray() if hasattr(part, "toarray") else part
            return part.astype(floatx, copy=False) if part.dtype.kind == "f" else part

        return Batch(*substitute(tuple(self.sample), lambda part: hasattr(part, "shape"), take))


class _Batches:
    """Data that comes in batches. Its first ones are kept, up to a limit, as the excerpt."""

    endless = repeatable = False

    def __init__(self, first: Any) -> None:
        self.sample, self.width = _unpack(first), len(first) if isinstance(first, list | tuple) else 0
        if any(each is not None and not len(getattr(each, "shape", ())) for each in map(_first_in, self.sample[:2])):
            raise EditError(
                "the data gives single values, not batches of rows. Batch it, as in dataset.batch(32), "
                "or give (x, y) as arrays."
            )
        self._keys = BatchKeys()
        self._kept: list[Batch] = []
        self._room = EXCERPT_ROWS, EXCERPT_BYTES

    def epoch(self) -> AbstractContextManager[None]:
        return nullcontext()

    def use_keys(self, keys: BatchKeys) -> None:
        self._keys = BatchKeys(self._keys.inputs or keys.inputs, self._keys.outputs or keys.outputs, keys.in_order)
        self.sample = self._keys.on(self.sample)

    def excerpt(self, rows: int) -> list[Batch]:
        starts = itertools.accumulate(map(rows_in, self._kept), initial=0)
        kept = [self._keys.on(batch) for batch, start in zip(self._kept, starts, strict=False) if start < rows]
        return kept or [self.sample]

    def _keep(self, batch: Batch) -> bool:
        """Whether there is room for another."""
        if min(self._room) > 0:
            size = sum(math.prod(n or 1 for n in part.shape) for part in _arrays_in(batch))
            self._kept.append(batch)
            self._room = self._room[0] - rows_in(batch), self._room[1] - 4 * size
        return min(self._room) > 0


class _Stream(_Batches):
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.repeatable = datasets.is_repeatable(stream)
        self._begun: Iterator[Any] | None = None
        if self.repeatable or isinstance(stream, keras.utils.PyDataset):
            first = datasets.first_batch(stream)
        else:  # The pass that is looked at is the first to be trained on, since there may be no second.
            first = next(rest := datasets.one_pass(stream, shuffle=False), None)
            self._begun = itertools.chain([first], rest)
        super().__init__(first)
        self.endless = datasets.is_endless(stream)

    def epoch(self) -> AbstractContextManager[None]:
        return datasets.epoch_of(self._stream)

    def batch_count(self, batch_size: int) -> int | None:
        return None if self.endless else datasets.batch_count(self._stream)

    def full_rows(self, batch_size: int) -> int | None:
        specs = keras.tree.flatten(getattr(self._stream, "element_spec", None))
        is_fixed = any(getattr(spec, "shape", None) and spec.shape.rank and spec.shape[0] for spec in specs)
        return None if is_fixed else rows_in(self.sample)

    def batches(self, batch_size: int, shuffle: np.random.Generator | None) -> Iterator[Batch]:
        begun, self._begun = self._begun, None
        drawn = begun or datasets.one_pass(self._stream, shuffle is not None)
        for batch in map(_unpack, drawn if datasets.is_tf_dataset(self._stream) else map(_detached, drawn)):
            if not self.repeatable:
                self._keep(batch)
            yield self._keys.on(batch)

    def excerpt(self, rows: int) -> list[Batch]:
        if self.repeatable and not self._kept:
            with own_generators():  # The user's pipeline may shuffle and augment.
                for batch in datasets.peek(self._stream):
                    if not self._keep(_unpack(_detached(batch))):
                        break
        return super().excerpt(rows)


class _Unread(deque[Any]):
    """What has been drawn from a generator and not used: batches, and an error that it raised after them."""


_unread_by_generator: WeakValueDictionary[int, _Unread] = WeakValueDictionary()


class OneShot(_Batches):
    """A generator. What is drawn from it and not used comes first the next time, as the batch that was looked at does.

    That holds for another source of the same generator too, which each `fit(x=generator)` makes.
    """

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator, self._unread = iterator, _unread_by_generator.setdefault(id(iterator), _Unread())
        self._ahead: deque[Any] | None = None
        super().__init__(first := next(self._drawn(), None))
        self._unread.appendleft(first)
        self.endless = _never_ends(iterator)

    def batch_count(self, batch_size: int) -> None:
        return None

    def full_rows(self, batch_size: int) -> int | None:
        return rows_in(self.sample)

    def batches(self, batch_size: int, shuffle: np.random.Generator | None) -> Iterator[Batch]:
        try:
            for drawn in self._drawn():
                batch = _unpack(drawn)
                if self._ahead is None:
                    self._keep(batch)
                else:
                    self._ahead.append(drawn)
                yield self._keys.on(batch)
        except Exception as error:
            if self._ahead is not None:
                self._ahead.append(error)
            raise

    @contextmanager
    def drawing_ahead(self) -> Iterator[Callable[[int], None]]:
        """What is drawn in here counts as used, and joins the excerpt, only once the function is told how many are."""
        ahead = self._ahead = deque()

        def use_up(count: int) -> None:
            for drawn in [ahead.popleft() for _ in range(min(count, len(ahead)))]:
                if not isinstance(drawn, Exception) and min(self._room) > 0:
                    self._keep(_unpack(drawn))

        try:
            yield use_up
        finally:
            self._ahead = None
            self._unread.extendleft(reversed(ahead))

    def _drawn(self) -> Iterator[Any]:
        while True:
            if not self._unread:
                self._unread.extend(map(_detached, itertools.islice(self._iterator, 1)))
            if not self._unread:
                return
            if isinstance(drawn := self._unread.popleft(), Exception):
                raise drawn
            yield drawn


def _never_ends(iterator: Iterator[Any]) -> bool:
    """False if that cannot be told, as of any generator."""
    if isinstance(iterator, itertools.repeat):
        return operator.length_hint(iterator, -1) < 0
    return isinstance(iterator, itertools.cycle)


def _detached(batch: Any) -> Any:
    """A copy, since the user's code may fill the same arrays again for the next batch, before this one is used."""

    def copied(part: Any) -> Any:
        if isinstance(part, np.ndarray):
            return np.array(part)
        return backend.copy(part) if keras.ops.is_tensor(part) else part.copy()

    return substitute(
        batch, lambda part: isinstance(part, np.ndarray) or _is_pandas(part) or keras.ops.is_tensor(part), copied
    )


def rows_in(batch: Batch) -> int:
    return int(_arrays_in(batch)[0].shape[0])


def _arrays_in(batch: Batch) -> list[Any]:
    return [part for part in keras.tree.flatten(tuple(batch)) if hasattr(part, "shape")]


def _first_in(part: Any) -> Any:
    return next(iter(keras.tree.flatten(part)), None)


def _unpack(batch: Any) -> Batch:
    """More than three parts are all inputs, which only a step of the user's takes."""
    if batch is None:
        raise EditError("the data has no batches.")
    if isinstance(batch, list | tuple) and not batch:
        raise EditError(wrong_width(0))
    return Batch(*map(_with_arrays, batch if isinstance(batch, list | tuple) and len(batch) <= 3 else [batch]))


def wrong_width(width: int) -> str:
    return f"a batch is (x, y) or (x, y, sample_weight), but this one has {width} parts."


class EpochBatches:
    """With `steps`, an epoch is that many batches, and the next goes on where it ended."""

    def __init__(self, source: Source, batch_size: int, steps: int | None) -> None:
        self.source = source
        self.batch_size = batch_size
        self.length = steps or source.batch_count(batch_size)
        self.full_rows = source.full_rows(batch_size)
        self._steps = steps
        self._rest: Iterator[Batch] = iter(())

    def epoch(self, shuffle: np.random.Generator | None = None) -> Generator[Batch, None, None]:
        with self.source.epoch():
            yield from self._batches(shuffle)

    def _batches(self, shuffle: np.random.Generator | None) -> Iterator[Batch]:
        if self._steps is None:
            yield from self.source.batches(self.batch_size, shuffle)
            return
        for _ in range(self._steps):
            batch = next(self._rest, None)
            if batch is None:
                self._rest = self.source.batches(self.batch_size, shuffle)
                batch = next(self._rest, None)
            if batch is None:
                return
            yield batch
