"""One batch at a time through Keras' own `train_step` and `test_step`, and predicting.

`model.fit` cannot take up an epoch in the middle on another model, and `train_on_batch` resets the metrics at each
call. Between two steps every variable holds its value, on every backend.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import keras
import numpy as np

from regraft.backend import backend
from regraft.backend.interface import StepFunction, StepKind, TensorFunction
from regraft.backend.strategies import (
    broadcast,
    has_several_workers,
    row_count,
    row_shares,
    run_on_replicas,
    traced_for_any_rows,
)
from regraft.errors import EditError
from regraft.model.distillation import DistillingStep, TaughtOutput, TeacherTargets
from regraft.model.forward_passes import stateless
from regraft.model.internals import (
    build_for_batch,
    counter_of,
    has_value,
    held_value,
    inner_optimizer,
    layers_within,
    own_variables,
    rate_from,
    rate_of,
    set_model_strategy,
    store_value,
    strategy_of_model,
    trainable_when_unfrozen,
)
from regraft.model.jit_compile import predicting_with_xla_fallback, with_xla_fallback
from regraft.model.optimizers import averages_weights, is_multi, rate_variable
from regraft.model.variables import is_random_state, write

Logs = dict[str, Any]

_MOST_WEIGHTS_IN_A_LOOP = 32
_SUMS = ("total", "count")


class Stepper:
    """Runs the training and test steps of one compiled model, and holds their traces."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._is_distributed = strategy_of_model(model) is not None
        self._is_built = backend.builds_within_step
        self._rate: _LearningRateVariable | None = None
        # Each of ours stands for one function of Keras, and goes when someone has Keras make another.
        # They go by the kind of step, and the outputs that a teacher teaches in it.
        self._functions: dict[tuple[StepKind, tuple[TaughtOutput, ...]], tuple[Any, Any]] = {}
        self._loops: dict[StepKind, tuple[StepFunction, StepFunction]] = {}

    @property
    def has_trace(self) -> bool:
        """Whether it holds a compiled training step, which is worth keeping."""
        return self.model.train_function is not None and self._compiles

    @property
    def can_step_eagerly(self) -> bool:
        """Whether an eager step is quicker than a trace, and gives the same weights within rounding.

        JAX compiles each operation of an eager step. XLA draws other random numbers from the same seed.
        """
        is_plain = not self._is_distributed and is_keras_own(self.model, "make_train_function")
        if not (backend.steps_eagerly and self._compiles and is_plain):
            return False
        return not self.model.jit_compile or not any(map(is_random_state, self.model.non_trainable_variables))

    def can_loop(self, kind: StepKind) -> bool:
        """Whether a step takes `stacked` batches. That saves the calls between them, but its graph is optimised anew.

        So it pays only for a small model. A schedule sets the rate from here, before each step.
        """
        model = self.model
        is_plain = self._compiles and not self._is_distributed and is_keras_own(model, f"make_{kind}_function")
        if not (backend.loops_steps and is_plain and len(model.weights) <= _MOST_WEIGHTS_IN_A_LOOP):
            return False
        return kind == "test" or not self._rate or rate_variable(inner_optimizer(model.optimizer)) is not None

    def train(
        self, batch: Any, rows_vary: bool = False, targets: TeacherTargets | None = None, *, stacked: bool = False
    ) -> Logs:
        """The logs stay on the device until they are `fetched`, as those of `test` do."""
        return with_xla_fallback(self.model, "train", partial(self._train, batch, rows_vary, targets, stacked))

    def _train(self, batch: Any, rows_vary: bool, targets: TeacherTargets | None, stacked: bool) -> Logs:
        function = self._looped(self._function("train", batch, targets.outputs if targets else ()), "train", stacked)
        if not self._rate and not self._is_distributed and self._compiles and is_keras_own(self.model, "train_step"):
            self._rate = None if is_multi(self.model.optimizer) else _LearningRateVariable(self.model.optimizer)
        with self._rate.in_effect() if self._rate else nullcontext():
            return dict(function((batch, targets.arrays) if targets else batch, rows_vary))

    def train_eagerly(self, batch: Any, targets: TeacherTargets | None = None) -> Logs:
        with DistillingStep(self.model, targets.outputs).in_place() if targets else nullcontext():
            return dict(self.model.train_step(backend.as_tensors((batch, targets.arrays) if targets else batch)))

    def test(self, batch: Any, rows_vary: bool = False, *, stacked: bool = False) -> Logs:
        def run() -> Logs:
            return dict(self._looped(self._function("test", batch), "test", stacked)(batch, rows_vary))

        return with_xla_fallback(self.model, "test", run)

    def _looped(self, function: StepFunction, kind: StepKind, stacked: bool) -> StepFunction:
        if stacked and (kind not in self._loops or self._loops[kind][0] is not function):
            self._loops[kind] = function, backend.step_loop(function)
        return self._loops[kind][1] if stacked else function

    def totals(self, logs: Logs) -> Logs:
        """What Keras reports of an epoch whose last step gave `logs`. A step of the user's may give that batch's."""
        if not logs or (is_keras_own(self.model, "train_step") and is_keras_own(self.model, "test_step")):
            return fetched(logs)
        totals = self.model.get_metrics_result()
        return fetched(totals if totals.keys() == logs.keys() else logs)

    def losses_in(self, logs: Logs) -> dict[str, float]:
        """Of a training step of the user's: whatever has "loss" in its name, or else all that it gives."""
        if is_keras_own(self.model, "train_step"):
            return {name: logs[name] for name in ("loss",) if name in logs}
        numbers = {name: float(np.mean(each)) for name, each in logs.items() if np.asarray(each).dtype.kind == "f"}
        return {name: each for name, each in numbers.items() if "loss" in name.lower()} or numbers

    def read(self, logs: Logs, rows: int) -> tuple[Logs, dict[str, float]]:
        """A training step's logs, fetched, and what those losses that are means over the epoch so far are means over.

        The epoch has had `rows`.
        """
        if is_keras_own(self.model, "train_step"):
            return fetched(logs), dict.fromkeys(self.losses_in(logs), rows)
        means = [each for each in self.model.metrics if isinstance(each, keras.metrics.Mean) and each.name in logs]
        found = fetched({**logs, **{(part, each.name): getattr(each, part).value for each in means for part in _SUMS}})
        logs = {name: found[name] for name in logs}
        sums = {each.name: [found[part, each.name] for part in _SUMS] for each in means}
        return logs, {
            name: sums[name][1]
            for name, loss in self.losses_in(logs).items()
            if name in sums and math.isclose(sums[name][0], loss * sums[name][1], rel_tol=1e-5)
        }

    def rate_was_replaced(self) -> None:
        """The model's own `fit` must trace again. With a `_LearningRateVariable`, the steps here need not."""
        model = self.model
        current = {key: ours for key, (then, ours) in self._functions.items() if then is model.train_function}
        self._functions = {key: each for key, each in self._functions.items() if key[0] != "train"}
        model.train_function = None
        if current and self._rate is not None:
            model.make_train_function()
            self._functions |= {key: (model.train_function, ours) for key, ours in current.items()}

    def finish(self) -> None:
        """Ends training as `fit` does: an optimizer with a moving average writes it into the weights."""
        if averages_weights(self.model.optimizer) and self.model.optimizer.built:
            weights = self.model.trainable_weights
            self.model.optimizer.finalize_variable_values(weights)
            write(weights, list(map(backend.read, weights)))  # JAX cannot donate a buffer that two variables share.

    @contextmanager
    def own_metrics(self) -> Iterator[None]:
        """Metrics start from nothing in here, and afterwards go on from where they were."""
        variables = self.model.metrics_variables
        values = [backend.read(variable) for variable in variables]
        self.model.reset_metrics()
        try:
            yield
        finally:
            self.model.reset_metrics()
            write(variables, values)

    @property
    def _compiles(self) -> bool:
        return backend.compiles_steps(self.model)

    def _function(self, kind: StepKind, batch: Any, taught: tuple[TaughtOutput, ...] = ()) -> StepFunction:
        model, maker, key = self.model, f"make_{kind}_function", (kind, taught)
        if not self._is_built:
            build_for_batch(model, batch)
            self._is_built = True
        getattr(model, maker)()
        of_keras = getattr(model, f"{kind}_function")
        if key not in self._functions or self._functions[key][0] is not of_keras:
            self._functions[key] = of_keras, self._distilling_function(taught) if taught else self._made(kind)
        function: StepFunction = self._functions[key][1]
        return function

    def _made(self, kind: StepKind, has_targets: bool = False) -> StepFunction:
        if self._is_distributed:
            return _ReplicaStep(self.model, kind, has_targets)
        return backend.step_function(self.model, kind, is_keras_own(self.model, f"make_{kind}_function"), store_value)

    def _distilling_function(self, taught: tuple[TaughtOutput, ...]) -> StepFunction:
        """The model has the other `train_step` only while it is in use, so that its own `fit` never meets it."""
        if not is_keras_own(self.model, "make_train_function"):
            raise EditError("a model with its own make_train_function cannot learn from a teacher.")
        distilling = DistillingStep(self.model, taught)
        with distilling.in_place(train_function=None):
            self.model.make_train_function()
            function = self._made("train", has_targets=True)

        def step(data: Any, rows_vary: bool) -> Mapping[str, Any]:
            with distilling.in_place():
                return function(data, rows_vary)

        return step


def is_keras_own(model: Any, method: str) -> bool:
    return method not in vars(model) and getattr(type(model), method) is getattr(keras.Model, method)


def fetched(logs: Mapping[Any, Any]) -> dict[Any, Any]:
    """Numbers and arrays for the tensors. All of one dtype come in one transfer, which waits for the step."""
    by_dtype: dict[Any, list[Any]] = {}
    for name, value in logs.items():
        if keras.ops.is_tensor(value) and not isinstance(value, keras.Variable):
            by_dtype.setdefault(value.dtype, []).append(name)
    arrays: dict[Any, Any] = {}
    for names in by_dtype.values():
        arrays.update(zip(names, backend.fetch([logs[name] for name in names]), strict=True))
    arrays = {name: arrays[name] if name in arrays else keras.ops.convert_to_numpy(logs[name]) for name in logs}
    return {name: each if each.ndim else float(each) for name, each in arrays.items()}


class _LearningRateVariable:
    """The one variable from which a traced step reads its rate, whatever number or schedule the optimizer has now.

    A schedule is compiled by itself, so that another one does not cost a trace of the whole model.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = inner = inner_optimizer(optimizer)
        self._variable: Any = rate_variable(inner)
        if self._variable is None:
            with backend.beside(counter_of(inner)):
                self._variable = keras.Variable(0.0, dtype=keras.config.floatx(), trainable=False, name="learning_rate")
        self._schedule: tuple[Any, TensorFunction] | None = None

    def in_effect(self) -> AbstractContextManager[None]:
        """A scope for one step, in which the optimizer has this variable for its rate."""
        if (rate := rate_of(self._optimizer)) is self._variable:
            return nullcontext()
        self._variable.assign(backend.read(rate) if isinstance(rate, keras.Variable) else self._scheduled(rate))
        return rate_from(self._optimizer, self._variable)

    def _scheduled(self, schedule: Any) -> Any:
        if self._schedule is None or self._schedule[0] is not schedule:
            optimizer, dtype = self._optimizer, self._variable.dtype

            def rate(_: Any) -> list[Any]:
                return [keras.ops.cast(optimizer.learning_rate, dtype)]

            self._schedule = schedule, backend.compile(rate, [counter_of(optimizer)], [], stateless)
        return self._schedule[1]([])[0]


# Under a strategy


class _ReplicaStep:
    """One batch, split over the replicas of a `tf.distribute` strategy.

    The model's own `train_step` or `test_step` runs on each. Keras' function around them is not called: on several
    workers it fails to reduce the logs, and on one it averages the replicas' metrics whatever their shares of the rows.
    """

    def __init__(self, model: Any, kind: StepKind, has_targets: bool) -> None:
        self._model, self._kind, self._strategy = model, kind, model.distribute_strategy
        self._has_targets = has_targets
        self._function: Any = None

    def __call__(self, batch: Any, rows_vary: bool) -> Mapping[str, Any]:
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


def is_on_several_workers(model: Any) -> bool:
    return has_several_workers(strategy_of_model(model))


def broadcast_state(model: Any, of_optimizers: list[Any]) -> None:
    """Gives all workers the first one's weights and optimizer state. Other hardware may have rounded a repair apart."""
    if is_on_several_workers(model):
        broadcast(model.distribute_strategy, [*model.weights, *of_optimizers])


# Predicting


def predictions(model: Any, x: Any, batch_size: int | None, before_batch: Callable[[], None]) -> Any:
    """`model.predict` that may fail or be given up. On JAX that empties the variables, and fills them at its end.

    `x` has been through any preprocessor, which the model's own `predict` would apply again.
    """
    restorer = _ValueRestorer(model, before_batch)
    predict = partial(keras.Model.predict, model) if hasattr(model, "preprocess_samples") else model.predict
    try:
        with backend.retracing_expected(), predicting_with_xla_fallback(model):
            return predict(x, batch_size=batch_size, verbose=0, callbacks=[restorer])
    finally:
        restorer.put_back()


class _ValueRestorer(keras.callbacks.Callback):
    """Holds the values that the latest batch began with. A batch that fails has not used their buffers up."""

    def __init__(self, model: Any, before_batch: Callable[[], None]) -> None:
        super().__init__()
        self._predicting = model
        self._variables = model.variables if backend.empties_variables else []
        self._values = list(map(held_value, self._variables))
        self._before_batch = before_batch

    def put_back(self) -> None:
        for variable, value in zip(self._variables, self._values, strict=True):
            if not has_value(variable):
                store_value(variable, value)

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._before_batch()

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._variables:
            backend.refill_variables(self._predicting)
            self._values = list(map(held_value, self._variables))

    # Unless a callback has these too, Keras starts a thread pool, which an error leaves running.
    def on_train_batch_end(self, batch: int, logs: Any = None) -> None: ...

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None: ...


@contextmanager
def predicting_alone(model: Any) -> Iterator[None]:
    """`model.predict` then has a function for one batch, since Keras' traces the model for each step of an execution.

    With several workers, and under no strategy, it takes all rows on this one, and waits for no other.
    """
    if model.steps_per_execution == 1 and not is_on_several_workers(model):
        yield
        return
    model.make_predict_function()
    function, strategy, steps = model.predict_function, strategy_of_model(model), model.steps_per_execution
    set_model_strategy(model, None if has_several_workers(strategy) else strategy)
    vars(model).update(predict_function=vars(function).get("alone"), steps_per_execution=1)
    try:
        yield
    finally:
        vars(function)["alone"] = model.predict_function
        vars(model).update(predict_function=function, steps_per_execution=steps)
        set_model_strategy(model, strategy)
