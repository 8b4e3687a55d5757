"""The function for one kind of step of one model: traced, eager, or split over the replicas of a strategy."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import keras

from regraft.backend import backend
from regraft.backend.interface import StepFunction, StepKind, TracedStep
from regraft.backend.strategies import broadcast, row_count, row_shares, run_on_replicas, traced_for_any_rows
from regraft.errors import EditError
from regraft.graph.nests import leaves
from regraft.model.adam_update import fused_adam
from regraft.model.distillation import DistillingStep, TaughtOutput, TeacherTargets
from regraft.model.internals import (
    build_for_batch,
    expecting_missing_gradients,
    inner_optimizer,
    layers_within,
    own_variables,
    store_value,
    strategy_of_model,
    trainable_when_unfrozen,
)
from regraft.model.optimizer_attributes import optimizers_in

StepKey = tuple[StepKind, tuple[TaughtOutput, ...]]
"""The kind of step, and the outputs that a teacher teaches in it."""


class StepInput(NamedTuple):
    """What one step is given. `full_rows` are those of a full batch, if batches of its data may differ in theirs."""

    kind: StepKind
    batch: Any
    full_rows: int | None = None
    targets: TeacherTargets | None = None

    @property
    def key(self) -> StepKey:
        return self.kind, self.targets.outputs if self.targets else ()

    @property
    def data(self) -> Any:
        return (self.batch, self.targets.arrays) if self.targets else self.batch


def is_keras_own(model: Any, method: str) -> bool:
    return method not in vars(model) and getattr(type(model), method) is getattr(keras.Model, method)


def is_traced(model: Any, kind: StepKind) -> bool:
    """Whether the step is a `TracedStep`, which can be prepared before it runs."""
    is_plain = strategy_of_model(model) is None and is_keras_own(model, f"make_{kind}_function")
    return is_plain and backend.compiles_steps(model)


class ModelStep:
    """Stands for the present `train_function` or `test_function` of `model`, for inputs with the key of `first`."""

    def __init__(self, model: Any, first: StepInput) -> None:
        self.model, (kind, taught) = model, first.key
        is_stock = is_keras_own(model, f"make_{kind}_function")
        if taught and not is_stock:
            raise EditError("a model with its own make_train_function cannot learn from a teacher.")
        if not backend.builds_within_step:
            build_for_batch(model, first.batch)
        self._distilling = DistillingStep(model, taught) if taught else None
        traces_updates = kind == "train" and is_traced(model, kind)
        self._optimizers = list(leaves(optimizers_in(model), keras.Optimizer)) if traces_updates else []
        losses = keras.tree.flatten(model.loss) if kind == "train" and is_keras_own(model, "train_step") else []
        self._has_idle_output = len(losses) > 1 and None in losses
        self._function: StepFunction
        with self._distilling.in_place(train_function=None) if self._distilling else nullcontext():
            getattr(model, f"make_{kind}_function")()
            if strategy_of_model(model) is None:
                self._function = backend.step_function(model, kind, is_stock, store_value)
            else:
                self._function = _ReplicaStep(model, kind, bool(taught))

    @property
    def traced(self) -> TracedStep:
        assert isinstance(self._function, TracedStep)
        return self._function

    def prepare(self, given: StepInput, between_operations: Callable[[], None]) -> None:
        with self._in_use():
            self.traced.prepare(given.data, given.full_rows, between_operations)

    def __call__(self, data: Any, full_rows: int | None) -> Mapping[str, Any]:
        with self._in_use():
            return self._function(data, full_rows)

    def leave_xla(self) -> bool:
        """Whether it goes on without XLA. Otherwise a new one must."""
        return isinstance(self._function, TracedStep) and self._function.leave_xla()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """Only in here has the model another step and update, so that its own `fit` never meets them."""
        with (
            self._distilling.in_place() if self._distilling else nullcontext(),
            fused_adam(self._optimizers),
            expecting_missing_gradients(inner_optimizer(self.model.optimizer))
            if self._has_idle_output
            else nullcontext(),
        ):
            yield


class _ReplicaStep:
    """One batch, split over the replicas of a `tf.distribute` strategy.

    The model's own `train_step` or `test_step` runs on each. Keras' function around them is not called: on several
    workers it fails to reduce the logs, and on one it averages the replicas' metrics whatever their shares of the rows.
    """

    def __init__(self, model: Any, kind: StepKind, has_targets: bool) -> None:
        self._model, self._kind, self._strategy = model, kind, model.distribute_strategy
        self._has_targets = has_targets
        self._function: Any = None

    def __call__(self, batch: Any, full_rows: int | None) -> Mapping[str, Any]:
        """`batch` is the whole of it, on every worker. The logs are the same on every worker."""
        batch = backend.as_tensors(batch)
        rows, replicas = row_count(batch), self._strategy.num_replicas_in_sync
        needs_rows = self._kind == "train" and rows < replicas**2 and _takes_batch_statistics(self._model)
        with backend.retracing_expected(), self._strategy.scope():
            if self._function is None:
                build_for_batch(self._model, batch[0] if self._has_targets else batch)
                self._function = self._run if self._model.run_eagerly else traced_for_any_rows(self._run)
            return dict(self._function(batch, row_shares(rows, replicas, needs_rows)))

    def _run(self, batch: Any, shares: Any) -> dict[str, Any]:
        logs = run_on_replicas(self._model, getattr(self._model, f"{self._kind}_step"), batch, shares)
        if self._kind == "train":
            broadcast(self._strategy, _running_statistics(self._model))
        totals = self._model.get_metrics_result()
        if totals.keys() == logs.keys():
            return dict(totals)
        return {name: self._strategy.reduce("MEAN", value, axis=None) for name, value in logs.items()}


def _takes_batch_statistics(model: Any) -> bool:
    return any(isinstance(each, keras.layers.BatchNormalization) and each.trainable for each in layers_within(model))


def _running_statistics(model: Any) -> list[Any]:
    """Keras lets each replica move its own, so the model that it validates is not the one that it saves."""
    layers = [each for each in layers_within(model) if not isinstance(each, keras.layers.Normalization)]
    variables = [each for layer in layers if layer.trainable for each in own_variables(layer)]
    trained = set(map(id, trainable_when_unfrozen(model)))
    return [each for each in variables if each.aggregation == "none" and id(each) not in trained]
