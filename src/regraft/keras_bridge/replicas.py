"""One batch, split over the replicas of a `tf.distribute` strategy.

The model's own `train_step` or `test_step` runs on each. Keras' function around them is not called: on several workers
it fails to reduce the logs, and on one it averages the replicas' metrics whatever their shares of the rows.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import keras
import numpy as np

from regraft.keras_bridge.graph_steps import as_tensors
from regraft.keras_bridge.parts import layers_within, own_variables, trainable_kind
from regraft.keras_bridge.placement import strategy_at_birth
from regraft.keras_bridge.readiness import build_for
from regraft.keras_bridge.workers import has_several_workers, level

Kind = Literal["train", "test"]


def is_distributed(model: Any) -> bool:
    return strategy_at_birth(model) is not None


def is_on_several_workers(model: Any) -> bool:
    return is_distributed(model) and has_several_workers(model.distribute_strategy)


def step(model: Any, kind: Kind, batch: Any) -> dict[str, Any]:
    """`batch` is the whole of it, on every worker. The logs are tensors, and the same on every worker."""
    tf, strategy = sys.modules["tensorflow"], model.distribute_strategy
    batch = as_tensors(batch)
    rows = next(int(tf.shape(part)[0]) for part in keras.tree.flatten(batch) if part is not None)
    getattr(model, f"make_{kind}_function")()
    # Kept on Keras' function, so that whatever puts that out of date does the same to this.
    kept = vars(getattr(model, f"{kind}_function"))
    with strategy.scope():
        if "on_replicas" not in kept:
            build_for(model, batch)
            run = partial(_on_replicas, model, kind)
            kept["on_replicas"] = run if model.run_eagerly else _traced(run)
        replicas = strategy.num_replicas_in_sync
        needs_rows = kind == "train" and rows < replicas**2 and _takes_batch_statistics(model)
        return dict(kept["on_replicas"](batch, _shares(rows, replicas, needs_rows)))


def level_workers(model: Any) -> None:
    """Gives all workers the first one's weights and optimizer state. Other hardware may have rounded a repair apart."""
    if is_on_several_workers(model):
        level(model.distribute_strategy, [*model.weights, *model.optimizer.variables])


@contextmanager
def predicting_alone(model: Any) -> Iterator[None]:
    """Under no strategy, `model.predict` then takes all rows on this worker, and waits for no other."""
    state = vars(model)
    model.make_predict_function()
    function, strategy = (
        model.predict_function,
        {key: each for key, each in state.items() if each is model.distribute_strategy},
    )
    state.update(dict.fromkeys(strategy), predict_function=vars(function).get("alone"))
    try:
        yield
    finally:
        vars(function)["alone"] = model.predict_function
        state.update(strategy, predict_function=function)


def _traced(run: Any) -> Any:
    return sys.modules["tensorflow"].function(
        lambda batch, shares: run(batch, shares), autograph=False, reduce_retracing=True
    )


def _shares(rows: int, replicas: int, needs_rows: bool) -> Any:
    """Each replica's first row and the one past its last, as TensorFlow cuts a batch of arrays for `fit`.

    The statistics of no rows are NaN. So with `needs_rows`, a replica that would get none repeats the last.
    """
    edges = np.minimum(np.arange(replicas + 1) * math.ceil(rows / replicas), rows)
    return np.stack([np.minimum(edges[:-1], rows - needs_rows), edges[1:]], axis=1).astype(np.int64)


def _takes_batch_statistics(model: Any) -> bool:
    return any(isinstance(each, keras.layers.BatchNormalization) and each.trainable for each in layers_within(model))


def _on_replicas(model: Any, kind: Kind, batch: Any, shares: Any) -> dict[str, Any]:
    tf, strategy = sys.modules["tensorflow"], model.distribute_strategy

    def share(replica: Any) -> Any:
        start, stop = (shares[replica.replica_id_in_sync_group, end] for end in (0, 1))
        return keras.tree.map_structure(lambda part: _rows(part, start, stop), batch)

    with tf.device("cpu:0"):  # So that a device is sent only its own rows.
        parts = strategy.experimental_distribute_values_from_function(share)
    with _overflow_shared(model.optimizer):
        logs = strategy.run(getattr(model, f"{kind}_step"), args=(parts,))
    if kind == "train":
        level(strategy, _running_statistics(model))
    totals = model.get_metrics_result()
    if totals.keys() == logs.keys():
        return dict(totals)
    return {name: strategy.reduce("MEAN", value, axis=None) for name, value in logs.items()}


@contextmanager
def _overflow_shared(optimizer: Any) -> Iterator[None]:
    """Keras' loss scaling goes by one replica's gradients. Another's infinities would be added to the weights."""
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        yield
        return
    tf = sys.modules["tensorflow"]

    def check_finite(gradients: Any) -> Any:
        overflows = tf.cast(~type(optimizer).check_finite(optimizer, gradients), "float32")
        return tf.equal(tf.distribute.get_replica_context().all_reduce("SUM", overflows), 0)

    vars(optimizer)["check_finite"] = check_finite
    try:
        yield
    finally:
        del vars(optimizer)["check_finite"]


def _rows(part: Any, start: Any, stop: Any) -> Any:
    tf = sys.modules["tensorflow"]
    if not isinstance(part, tf.SparseTensor):
        return None if part is None else part[start:stop]
    rest = part.dense_shape[1:]
    cut = tf.sparse.slice(part, tf.concat([[start], 0 * rest], 0), tf.concat([[stop - start], rest], 0))
    cut.set_shape([None, *part.shape[1:]])
    return cut


def _running_statistics(model: Any) -> list[Any]:
    """Keras lets each replica move its own, so the model that it validates is not the one that it saves."""
    layers = [each for each in layers_within(model) if not isinstance(each, keras.layers.Normalization)]
    variables = [each for layer in layers if layer.trainable for each in own_variables(layer)]
    trained = set(map(id, trainable_kind(model)))
    return [each for each in variables if each.aggregation == "none" and id(each) not in trained]
