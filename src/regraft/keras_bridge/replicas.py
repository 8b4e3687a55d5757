"""One batch, split over the replicas of a `tf.distribute` strategy.

The model's own `train_step` or `test_step` runs on each. Keras' function around them is not called: on several workers
it fails to reduce the logs, and on one it averages the replicas' metrics whatever their shares of the rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras

from regraft.backend import backend
from regraft.backend.interface import StepKind
from regraft.backend.strategies import (
    broadcast,
    has_several_workers,
    row_count,
    row_shares,
    run_on_replicas,
    traced_for_any_rows,
)
from regraft.keras_bridge.internals import (
    build_for_batch,
    layers_within,
    own_variables,
    set_model_strategy,
    strategy_of_model,
    trainable_when_unfrozen,
)


def is_distributed(model: Any) -> bool:
    return strategy_of_model(model) is not None


def is_on_several_workers(model: Any) -> bool:
    return is_distributed(model) and has_several_workers(model.distribute_strategy)


def step(model: Any, kind: StepKind, batch: Any) -> dict[str, Any]:
    """`batch` is the whole of it, on every worker. The logs are tensors, and the same on every worker."""
    strategy = model.distribute_strategy
    batch = backend.as_tensors(batch)
    rows = row_count(batch)
    getattr(model, f"make_{kind}_function")()
    # Kept on Keras' function, so that whatever puts that out of date does the same to this.
    kept = vars(getattr(model, f"{kind}_function"))
    with strategy.scope():
        if "on_replicas" not in kept:
            build_for_batch(model, batch)
            run = partial(_on_replicas, model, kind)
            kept["on_replicas"] = run if model.run_eagerly else traced_for_any_rows(run)
        replicas = strategy.num_replicas_in_sync
        needs_rows = kind == "train" and rows < replicas**2 and _takes_batch_statistics(model)
        return dict(kept["on_replicas"](batch, row_shares(rows, replicas, needs_rows)))


def level_workers(model: Any) -> None:
    """Gives all workers the first one's weights and optimizer state. Other hardware may have rounded a repair apart."""
    if is_on_several_workers(model):
        broadcast(model.distribute_strategy, [*model.weights, *model.optimizer.variables])


@contextmanager
def predicting_alone(model: Any) -> Iterator[None]:
    """Under no strategy, `model.predict` then takes all rows on this worker, and waits for no other."""
    model.make_predict_function()
    function, strategy = model.predict_function, strategy_of_model(model)
    set_model_strategy(model, None)
    vars(model)["predict_function"] = vars(function).get("alone")
    try:
        yield
    finally:
        vars(function)["alone"] = model.predict_function
        vars(model)["predict_function"] = function
        set_model_strategy(model, strategy)


def _takes_batch_statistics(model: Any) -> bool:
    return any(isinstance(each, keras.layers.BatchNormalization) and each.trainable for each in layers_within(model))


def _on_replicas(model: Any, kind: StepKind, batch: Any, shares: Any) -> dict[str, Any]:
    strategy = model.distribute_strategy
    logs = run_on_replicas(model, getattr(model, f"{kind}_step"), batch, shares)
    if kind == "train":
        broadcast(strategy, _running_statistics(model))
    totals = model.get_metrics_result()
    if totals.keys() == logs.keys():
        return dict(totals)
    return {name: strategy.reduce("MEAN", value, axis=None) for name, value in logs.items()}


def _running_statistics(model: Any) -> list[Any]:
    """Keras lets each replica move its own, so the model that it validates is not the one that it saves."""
    layers = [each for each in layers_within(model) if not isinstance(each, keras.layers.Normalization)]
    variables = [each for layer in layers if layer.trainable for each in own_variables(layer)]
    trained = set(map(id, trainable_when_unfrozen(model)))
    return [each for each in variables if each.aggregation == "none" and id(each) not in trained]
