"""Batches from the data sets that Keras knows: `tf.data`, `PyDataset`, a PyTorch `DataLoader` and the like."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from regraft.backend import backend
from regraft.backend.tf_objects import elements_of, may_read_a_generator
from regraft.errors import EditError
from regraft.model.internals import data_adapter

_CLASSES = {
    "tensorflow": ("DatasetV2",),
    "torch": ("DataLoader",),
    "grain": ("MapDataset", "IterDataset", "DataLoader"),
}


def is_stream(data: Any) -> bool:
    if isinstance(data, keras.utils.PyDataset):
        return True
    if type(data).__name__.startswith("DistributedDataset"):
        raise EditError(
            "the editor splits each batch over the replicas itself. Give the data set before it is distributed."
        )
    return any(_is_one_of(data, library) for library in _CLASSES)


def is_tf_dataset(data: Any) -> bool:
    return _is_one_of(data, "tensorflow")


def _is_one_of(data: Any, library: str) -> bool:
    """By name, since the library need not be installed."""
    bases = type(data).__mro__
    return any(base.__name__ in _CLASSES[library] and base.__module__.partition(".")[0] == library for base in bases)


def batch_count(stream: Any) -> int | None:
    count = data_adapter(stream).num_batches
    return None if count is None else int(count)


def is_endless(stream: Any) -> bool:
    if is_tf_dataset(stream):
        return int(stream.cardinality()) == -1
    return isinstance(stream, keras.utils.PyDataset) and stream.num_batches is None


def first_batch(stream: Any) -> Any | None:
    if isinstance(stream, keras.utils.PyDataset):
        return stream[0] if stream.num_batches != 0 else None
    return next(iter(stream), None)


def is_repeatable(stream: Any) -> bool:
    """False if it may be a wrapper around an iterator, from which a look would take batches for good."""
    if is_tf_dataset(stream):
        return not may_read_a_generator(stream)
    return batch_count(stream) is not None and not hasattr(getattr(stream, "dataset", None), "__next__")


def peek(stream: Any) -> Iterator[Any]:
    """Batches, without the hooks that tell a PyDataset of an epoch."""
    if isinstance(stream, keras.utils.PyDataset):
        order = np.random.default_rng(0).permutation(stream.num_batches)
        return (stream[int(index)] for index in order)
    return one_pass(stream, shuffle=False)


def one_pass(stream: Any, shuffle: bool) -> Generator[Any, None, None]:
    if is_tf_dataset(stream) and backend.takes_tf_batches:
        yield from elements_of(stream)
        return
    shuffle = shuffle and isinstance(stream, keras.utils.PyDataset) and not is_endless(stream)
    adapter = data_adapter(stream, shuffle=shuffle)
    _without_hooks(adapter, adapter.on_epoch_begin)
    try:
        yield from adapter.get_numpy_iterator()
    finally:
        _without_hooks(adapter, adapter.on_epoch_end)


def _without_hooks(adapter: Any, call: Callable[[], None]) -> None:
    """Starts or stops the workers of a PyDataset, which hears of epochs from `epoch_of`."""
    dataset, adapter.py_dataset = getattr(adapter, "py_dataset", None), keras.utils.PyDataset()
    try:
        call()
    finally:
        adapter.py_dataset = dataset


@contextmanager
def epoch_of(stream: Any) -> Iterator[None]:
    hooks = stream if isinstance(stream, keras.utils.PyDataset) else keras.utils.PyDataset()
    hooks.on_epoch_begin()
    try:
        yield
    finally:
        hooks.on_epoch_end()
