"""Agreeing on values under a `tf.distribute` strategy. With several workers, each call waits for all of them."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from regraft.keras_bridge.blending import is_float


def has_several_workers(strategy: Any | None) -> bool:
    return strategy is not None and strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)


def level(strategy: Any, variables: Sequence[Any]) -> None:
    """Gives every replica of these variables the value of the first worker's first."""
    values = [each.value for each in variables if is_float(each.dtype)]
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


def _from_first_replica(strategy: Any, values: Sequence[Any]) -> list[Any]:
    """A sum to which the others add zeros, since a strategy broadcasts only within a worker."""
    tf = sys.modules["tensorflow"]
    devices = strategy.extended.worker_devices

    def share(value: Any) -> Any:
        def of(replica: Any) -> Any:
            with tf.device(devices[replica.replica_id_in_sync_group % len(devices)]):
                return tf.zeros_like(value) if replica.replica_id_in_sync_group else tf.identity(value)

        return strategy.experimental_distribute_values_from_function(of)

    with strategy.scope():
        sums = strategy.extended.batch_reduce_to("SUM", [(share(value), devices[0]) for value in values])
    return [strategy.experimental_local_results(each)[0] for each in sums]
