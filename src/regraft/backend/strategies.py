"""Running on the replicas of a `tf.distribute` strategy. With several workers, each call waits for all of them.

Only TensorFlow has strategies, so it is imported only where there is one.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np


def has_several_workers(strategy: Any | None) -> bool:
    return strategy is not None and strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)


def first_device(strategy: Any) -> str:
    """That of this worker's first replica."""
    return str(strategy.extended.worker_devices[0]).rpartition("device:")[2].lower()


def strategy_of(variable: Any) -> Any | None:
    return getattr(variable.value, "distribute_strategy", None)


def broadcast(strategy: Any, variables: Sequence[Any]) -> None:
    """Gives every replica of these variables the value of the first worker's first."""
    values = [each.value for each in variables if keras.backend.is_float_dtype(each.dtype)]
    firsts = [strategy.experimental_local_results(value)[0].read_value() for value in values]
    if values and has_several_workers(strategy):
        firsts = _from_first_replica(strategy, firsts)
    for value, first in zip(values, firsts, strict=True):
        value.assign(first)


def agreed_number(strategy: Any | None, number: int) -> int:
    """The first worker's."""
    return int(agreed_arrays(strategy, [np.array(number, np.int64)])[0])


def agreed_arrays(strategy: Any | None, arrays: Sequence[Any]) -> list[Any]:
    """The first worker's. The others give as many, of the same ranks and dtypes. Text stays as it is."""
    if strategy is None or not has_several_workers(strategy):
        return list(arrays)

    def first(array: Any) -> Any:
        # Collectives take few dtypes, and these two hold all the others.
        wide = array.astype(np.int64 if array.dtype.kind in "biu" else np.float64)
        return np.asarray(_from_first_replica(strategy, [wide])[0]).astype(array.dtype)

    def agreed(array: Any) -> Any:
        shape = tuple(first(np.array([*array.shape, 0])))[:-1]
        return first((array if array.shape == shape else np.zeros(shape, array.dtype)).reshape(-1)).reshape(shape)

    return [array if array.dtype.kind in "OSU" else agreed(array) for array in arrays]


def row_count(batch: Any) -> int:
    import tensorflow as tf

    return next(int(tf.shape(part)[0]) for part in keras.tree.flatten(batch) if part is not None)


def row_shares(rows: int, replicas: int, needs_rows: bool) -> Any:
    """Each replica's first row and the one past its last, as TensorFlow cuts a batch of arrays for `fit`.

    The statistics of no rows are NaN. So with `needs_rows`, a replica that would get none repeats the last.
    """
    edges = np.minimum(np.arange(replicas + 1) * math.ceil(rows / replicas), rows)
    return np.stack([np.minimum(edges[:-1], rows - needs_rows), edges[1:]], axis=1).astype(np.int64)


def traced_for_any_rows(run: Callable[[Any, Any], Any]) -> Any:
    """`run` takes a batch and its `row_shares`."""
    import tensorflow as tf

    return tf.function(lambda batch, shares: run(batch, shares), autograph=False, reduce_retracing=True)


def run_on_replicas(model: Any, step: Callable[[Any], Any], batch: Any, shares: Any) -> Any:
    """Calls a step of the model on each replica with its share of the rows, and gives their logs."""
    import tensorflow as tf

    def share(replica: Any) -> Any:
        start, stop = (shares[replica.replica_id_in_sync_group, end] for end in (0, 1))
        return keras.tree.map_structure(lambda part: _rows(part, start, stop), batch)

    with tf.device("cpu:0"):  # So that a device is sent only its own rows.
        parts = model.distribute_strategy.experimental_distribute_values_from_function(share)
    with _overflow_shared(model.optimizer):
        return model.distribute_strategy.run(step, args=(parts,))


def _rows(part: Any, start: Any, stop: Any) -> Any:
    import tensorflow as tf

    if not isinstance(part, tf.SparseTensor):
        return None if part is None else part[start:stop]
    rest = part.dense_shape[1:]
    cut = tf.sparse.slice(part, tf.concat([[start], 0 * rest], 0), tf.concat([[stop - start], rest], 0))
    cut.set_shape([None, *part.shape[1:]])
    return cut


@contextmanager
def _overflow_shared(optimizer: Any) -> Iterator[None]:
    """Keras' loss scaling goes by one replica's gradients. Another's infinities would be added to the weights."""
    import tensorflow as tf

    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        yield
        return

    def check_finite(gradients: Any) -> Any:
        overflows = tf.cast(~type(optimizer).check_finite(optimizer, gradients), "float32")
        return tf.equal(tf.distribute.get_replica_context().all_reduce("SUM", overflows), 0)

    vars(optimizer)["check_finite"] = check_finite
    try:
        yield
    finally:
        del vars(optimizer)["check_finite"]


def _from_first_replica(strategy: Any, values: Sequence[Any]) -> list[Any]:
    """A sum to which the others add zeros, since a strategy broadcasts only within a worker."""
    import tensorflow as tf

    devices = strategy.extended.worker_devices

    def share(value: Any) -> Any:
        def of(replica: Any) -> Any:
            with tf.device(devices[replica.replica_id_in_sync_group % len(devices)]):
                return tf.zeros_like(value) if replica.replica_id_in_sync_group else tf.identity(value)

        return strategy.experimental_distribute_values_from_function(of)

    with strategy.scope():
        sums = strategy.extended.batch_reduce_to("SUM", [(share(value), devices[0]) for value in values])
    return [strategy.experimental_local_results(each)[0] for each in sums]
