"""TensorFlow's data sets, ragged and sparse tensors and seed, which a user may have on any backend.

Whoever has one of them has imported TensorFlow. Importing this module does not.
"""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np


def may_read_a_generator(dataset: Any) -> bool:
    """TensorFlow makes such a data set as a flat map, of a function that only private attributes lead to."""
    pending = [dataset]
    while pending:
        part = pending.pop()
        function = getattr(getattr(part, "_map_func", None), "_func", None)
        if "_from_generator" in getattr(function, "__qualname__", ""):
            return True
        if function is None and "FlatMap" in type(part).__name__:
            return True
        pending.extend(part._inputs())
    return False


def elements_of(dataset: Any) -> Iterator[Any]:
    """As `iter(dataset)`, which takes longer to put an element's tuples and dicts together than to read it."""
    import tensorflow as tf

    iterator, specs = iter(dataset), keras.tree.flatten(dataset.element_spec)
    if not all(type(each) is tf.TensorSpec for each in specs):
        yield from iterator
        return
    places = tf.nest.pack_sequence_as(dataset.element_spec, range(len(specs)))
    types, shapes = iterator._flat_output_types, iterator._flat_output_shapes
    while True:
        try:
            flat = tf.raw_ops.IteratorGetNext(
                iterator=iterator._iterator_resource, output_types=types, output_shapes=shapes
            )
        except tf.errors.OutOfRangeError:
            return
        yield keras.tree.map_structure(flat.__getitem__, places)


def rows_of(tensor: Any, rows: Any) -> Any:
    """Of a ragged or sparse tensor, by a slice or an array of numbers."""
    import tensorflow as tf

    numbers = np.arange(tensor.shape[0])[rows]
    if isinstance(tensor, tf.RaggedTensor):
        return tf.gather(tensor, numbers)
    size = [1, *tensor.shape[1:]]
    return tf.sparse.concat(0, [tf.sparse.slice(tensor, [row] + [0] * (len(size) - 1), size) for row in numbers])


def latest_seeding() -> object:
    """An object that is new with each `keras.utils.set_random_seed`, even of the same number. None if there is none."""
    eager = sys.modules.get("tensorflow.python.eager.context")
    return eager and getattr(eager.context(), "_rng", None)


@contextmanager
def own_operation_seeds() -> Iterator[None]:
    """A scope in which the functions of `tf.random` do not use up the seeds that follow from the global one."""
    if (generator := latest_seeding()) is None:
        yield
        return
    context = sys.modules["tensorflow.python.eager.context"].context()
    try:
        context._rng = random.Random()
        yield
    finally:
        context._rng = generator
