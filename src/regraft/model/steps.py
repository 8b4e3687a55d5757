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
)
from regraft.model.distillation import TeacherTargets
from regraft.model.forward_passes import stateless
from regraft.model.internals import (
    counter_of,
    has_value,
    held_value,
    inner_optimizer,
    rate_from,
    rate_of,
    set_model_strategy,
    store_value,
    strategy_of_model,
)
from regraft.model.jit_compile import predicting_with_xla_fallback, with_xla_fallback
from regraft.model.optimizers import averages_weights, is_multi, rate_variable
from regraft.model.step_functions import ModelStep, StepInput, StepKey, is_keras_own, is_traced
from regraft.model.variables import write

Logs = dict[str, Any]

_MOST_WEIGHTS_IN_A_LOOP = 32
_SUMS = ("total", "count")


class Stepper:
    """Runs the training and test steps of one compiled model, and holds their traces."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._is_distributed = strategy_of_model(model) is not None
        self._rate: _LearningRateVariable | None = None
        # Each of ours stands for one function of Keras, and goes when someone has Keras make another.
        self._functions: dict[StepKey, tuple[Any, ModelStep]] = {}
        self._loops: dict[StepKind, tuple[StepFunction, StepFunction]] = {}

    @property
    def has_trace(self) -> bool:
        """Whether it holds a compiled training step, which is worth keeping."""
        made_for = (of_keras for (kind, _), (of_keras, _) in self._functions.items() if kind == "train")
        return self._compiles and any(each is self.model.train_function for each in made_for)

    def function_for(self, given: StepInput) -> ModelStep | None:
        of_keras, function = self._functions.get(given.key, (None, None))
        return function if of_keras is getattr(self.model, f"{given.kind}_function") else None

    def set_function(self, given: StepInput, function: ModelStep | None) -> None:
        self._functions.pop(given.key, None)
        if function is not None:
            getattr(self.model, f"make_{given.kind}_function")()
            self._functions[given.key] = getattr(self.model, f"{given.kind}_function"), function

    def rate_in_effect(self) -> AbstractContextManager[None]:
        """A scope for one training step, in which the optimizer has the variables that the step reads."""
        if not self._rate and not self._is_distributed and self._compiles and reads_rate_variable(self.model):
            self._rate = _LearningRateVariable(self.model.optimizer)
        return self._rate.in_effect() if self._rate else nullcontext()

    def can_loop(self, kind: StepKind) -> bool:
        """Whether a step takes `stacked` batches. That saves the calls between them, but its graph is optimised anew.

        So it pays only for a small model. A schedule sets the rate from here, before each step.
        """
        model = self.model
        if not (backend.loops_steps and is_traced(model, kind) and len(model.weights) <= _MOST_WEIGHTS_IN_A_LOOP):
            return False
        return kind == "test" or not self._rate or rate_variable(inner_optimizer(model.optimizer)) is not None

    def train(
        self, batch: Any, full_rows: int | None = None, targets: TeacherTargets | None = None, *, stacked: bool = False
    ) -> Logs:
        """The logs stay on the device until they are `fetched`, as those of `test` do."""
        return self._run_with_xla_fallback(StepInput("train", batch, full_rows, targets), stacked)

    def test(self, batch: Any, full_rows: int | None = None, *, stacked: bool = False) -> Logs:
        return self._run_with_xla_fallback(StepInput("test", batch, full_rows), stacked)

    def _run_with_xla_fallback(self, given: StepInput, stacked: bool) -> Logs:
        function = self._function(given)

        def keep_trace() -> None:
            self._loops.pop(given.kind, None)
            self.set_function(given, function if function.leave_xla() else None)

        return with_xla_fallback(self.model, given.kind, partial(self._run, given, stacked), keep_trace)

    def _run(self, given: StepInput, stacked: bool) -> Logs:
        function, kind = self._function(given), given.kind
        if stacked and (kind not in self._loops or self._loops[kind][0] is not function):
            self._loops[kind] = function, backend.step_loop(function)
        with self.rate_in_effect() if kind == "train" else nullcontext():
            return dict((self._loops[kind][1] if stacked else function)(given.data, given.full_rows))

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

    def _function(self, given: StepInput) -> ModelStep:
        if (function := self.function_for(given)) is None:
            self.set_function(given, function := ModelStep(self.model, given))
        return function


def reads_rate_variable(model: Any) -> bool:
    """Whether its traced step reads a `_LearningRateVariable`. A step of the user's may look at a schedule."""
    return is_keras_own(model, "train_step") and not is_multi(model.optimizer)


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
