"""One batch at a time through Keras' own `train_step` and `test_step`.

`model.fit` cannot take up an epoch in the middle on another model, and `train_on_batch` resets the metrics at each
call. Between two steps every variable holds its value, on every backend.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import keras

from regraft.backend import backend
from regraft.backend.interface import StepFunction, StepKind
from regraft.keras_bridge.dial import Dial
from regraft.keras_bridge.internals import build_for_batch, core, store_value
from regraft.keras_bridge.replicas import is_distributed, step
from regraft.keras_bridge.variables import is_random_state, write

Logs = dict[str, Any]


class Stepper:
    def __init__(self, model: Any) -> None:
        self.model = model
        self._is_distributed = is_distributed(model)
        self._prepared = False
        self._dial: Dial | None = None
        # Each of ours stands for one function of Keras, and goes when someone has Keras make another.
        self._functions: dict[StepKind, tuple[Any, Any]] = {}

    @property
    def has_trace(self) -> bool:
        """Whether it holds a compiled training step, which is worth keeping."""
        return self.model.train_function is not None and self._compiles

    @property
    def can_step_eagerly(self) -> bool:
        """Whether an eager step is quicker than a trace, and gives the same weights within rounding.

        JAX compiles each operation of an eager step. XLA draws other random numbers from the same seed.
        """
        if self._is_distributed or not (backend.steps_eagerly and self._compiles):
            return False
        if not is_keras_own(self.model, "make_train_function"):
            return False
        return not self.model.jit_compile or not any(map(is_random_state, self.model.non_trainable_variables))

    def train(self, batch: Any, rows_vary: bool = False) -> Logs:
        if self._is_distributed:
            return self._on_replicas("train", batch)
        model = self._ready(batch)
        function = self._function("train")
        if self._dial is None and self._compiles and is_keras_own(model, "train_step"):
            self._dial = Dial(model.optimizer)
        with self._dial.in_effect() if self._dial else nullcontext():
            return _plain(function(batch, rows_vary))

    def train_eagerly(self, batch: Any) -> Logs:
        return _plain(self.model.train_step(backend.as_tensors(batch)))

    def test(self, batch: Any, rows_vary: bool = False) -> Logs:
        if self._is_distributed:
            return self._on_replicas("test", batch)
        self._ready(batch)
        return _plain(self._function("test")(batch, rows_vary))

    def totals(self, logs: Logs) -> Logs:
        """What Keras reports of an epoch whose last step gave `logs`. A step of the user's may give that batch's."""
        if not logs or (is_keras_own(self.model, "train_step") and is_keras_own(self.model, "test_step")):
            return logs
        totals = self.model.get_metrics_result()
        return _plain(totals) if totals.keys() == logs.keys() else logs

    def is_running_mean(self, loss: float) -> bool:
        """Whether a training step's loss is over the epoch so far, as it is from Keras' own."""
        if is_keras_own(self.model, "train_step"):
            return True
        return math.isclose(_plain(self.model.get_metrics_result()).get("loss", math.nan), loss, rel_tol=1e-5)

    def rate_was_replaced(self) -> None:
        """The model's own `fit` must trace again. With a dial, the steps here need not."""
        model, (then, ours) = self.model, self._functions.pop("train", (None, None))
        is_current = then is not None and then is model.train_function
        model.train_function = None
        if is_current and self._dial is not None:
            model.make_train_function()
            self._functions["train"] = model.train_function, ours

    def finish(self) -> None:
        """Ends training as `fit` does: an optimizer with a moving average writes it into the weights."""
        if getattr(core(self.model.optimizer), "use_ema", False) and self.model.optimizer.built:
            weights = self.model.trainable_weights
            self.model.optimizer.finalize_variable_values(weights)
            write(
                weights, [backend.read(weight) for weight in weights]
            )  # JAX cannot donate a buffer that two variables share.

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

    def _function(self, kind: StepKind) -> StepFunction:
        model, maker = self.model, f"make_{kind}_function"
        getattr(model, maker)()
        of_keras = getattr(model, f"{kind}_function")
        if self._functions.get(kind, (None,))[0] is not of_keras:
            ours = backend.step_function(model, kind, is_keras_own(model, maker), store_value)
            self._functions[kind] = of_keras, ours
        function: StepFunction = self._functions[kind][1]
        return function

    def _ready(self, batch: Any) -> Any:
        if not self._prepared and not backend.builds_within_step:
            build_for_batch(self.model, batch)
        self._prepared = True
        return self.model

    def _on_replicas(self, kind: StepKind, batch: Any) -> Logs:
        with backend.retracing_expected():
            return _plain(step(self.model, kind, batch))


def is_keras_own(model: Any, method: str) -> bool:
    return method not in vars(model) and getattr(type(model), method) is getattr(keras.Model, method)


def _plain(logs: Mapping[str, Any]) -> Logs:
    values = {name: keras.ops.convert_to_numpy(value) for name, value in logs.items()}
    return {name: float(value) if value.size == 1 and value.ndim == 0 else value for name, value in values.items()}
