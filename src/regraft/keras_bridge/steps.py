"""One batch at a time through Keras' own `train_step` and `test_step`.

`model.fit` cannot take up an epoch in the middle on another model, and `train_on_batch` resets the metrics at each
call. Between two steps every variable holds its value, on every backend.
"""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import keras
import numpy as np

from regraft.keras_bridge import replicas
from regraft.keras_bridge.dial import Dial
from regraft.keras_bridge.graph_steps import GraphStep, as_tensors
from regraft.keras_bridge.optimizer_parts import core
from regraft.keras_bridge.readiness import build_for
from regraft.keras_bridge.replicas import Kind
from regraft.keras_bridge.tf_function import retracing_expected
from regraft.keras_bridge.variables import is_random_state, put, read, write

Logs = dict[str, Any]


class Stepper:
    def __init__(self, model: Any) -> None:
        self.model = model
        self._backend = keras.backend.backend()
        self._is_distributed = replicas.is_distributed(model)
        self._prepared = False
        self._dial: Dial | None = None
        # Each of ours stands for one function of Keras, and goes when someone has Keras make another.
        self._functions: dict[Kind, tuple[Any, Any]] = {}

    @property
    def has_trace(self) -> bool:
        """Whether it holds a compiled training step, which is worth keeping."""
        return self.model.train_function is not None and self._compiles

    @property
    def can_step_eagerly(self) -> bool:
        """Whether an eager step is quicker than a trace, and gives the same weights within rounding.

        JAX compiles each operation of an eager step. XLA draws other random numbers from the same seed.
        """
        if self._is_distributed or not self._has_graph("train"):
            return False
        return not self.model.jit_compile or not any(map(is_random_state, self.model.non_trainable_variables))

    def train(self, batch: Any, rows_vary: bool = False) -> Logs:
        if self._is_distributed:
            return self._on_replicas("train", batch)
        model = self._ready(batch)
        function = self._function("train")
        if self._dial is None and self._compiles and is_keras_own(model, "train_step"):
            self._dial = Dial(model.optimizer)
        with self._dial.turned() if self._dial else nullcontext():
            if self._backend == "jax":
                groups = [model.trainable_variables, model.non_trainable_variables, model.optimizer.variables]
                return self._jax(function, [*groups, model.metrics_variables], batch)
            if self._backend == "torch":
                model.train()
            return _plain(function(batch, rows_vary) if isinstance(function, GraphStep) else function([batch]))

    def train_eagerly(self, batch: Any) -> Logs:
        return _plain(self.model.train_step(as_tensors(batch)))

    def test(self, batch: Any, rows_vary: bool = False) -> Logs:
        if self._is_distributed:
            return self._on_replicas("test", batch)
        model = self._ready(batch)
        function = self._function("test")
        if self._backend == "jax":
            groups = [model.trainable_variables, model.non_trainable_variables, model.metrics_variables]
            return self._jax(function, groups, batch)
        if self._backend == "torch":
            model.eval()
        return _plain(function(batch, rows_vary) if isinstance(function, GraphStep) else function([batch]))

    def totals(self, logs: Logs) -> Logs:
        """What Keras reports of an epoch whose last step gave `logs`. A step of the user's may give that batch's."""
        if not logs or (is_keras_own(self.model, "train_step") and is_keras_own(self.model, "test_step")):
            return logs
        return _plain(self.model._get_metrics_result_or_logs(logs))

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
            write(weights, [read(weight) for weight in weights])  # JAX cannot donate a buffer that two variables share.

    @contextmanager
    def own_metrics(self) -> Iterator[None]:
        """Metrics start from nothing in here, and afterwards go on from where they were."""
        variables = self.model.metrics_variables
        values = [read(variable) for variable in variables]
        self.model.reset_metrics()
        try:
            yield
        finally:
            self.model.reset_metrics()
            write(variables, values)

    @property
    def _compiles(self) -> bool:
        if self._backend == "torch" or self.model.run_eagerly:
            return False
        return self._backend == "tensorflow" or bool(self.model.jit_compile)

    def _has_graph(self, kind: Kind) -> bool:
        return self._backend == "tensorflow" and self._compiles and is_keras_own(self.model, f"make_{kind}_function")

    def _function(self, kind: Kind) -> Callable[..., Any]:
        model = self.model
        getattr(model, f"make_{kind}_function")()
        of_keras = getattr(model, f"{kind}_function")
        if self._functions.get(kind, (None,))[0] is not of_keras:
            ours = GraphStep(getattr(model, f"{kind}_step"), model.jit_compile) if self._has_graph(kind) else of_keras
            if self._backend == "jax":
                ours = _on_one_batch(of_keras, self._compiles)
            elif self._backend == "torch":
                ours = _on_tensors(of_keras)
            self._functions[kind] = of_keras, ours
        function: Callable[..., Any] = self._functions[kind][1]
        return function

    def _ready(self, batch: Any) -> Any:
        if not self._prepared and self._backend != "tensorflow":
            build_for(self.model, batch)
        self._prepared = True
        return self.model

    def _on_replicas(self, kind: Kind, batch: Any) -> Logs:
        with retracing_expected():
            return _plain(replicas.step(self.model, kind, batch))

    def _jax(self, function: Any, groups: list[list[Any]], batch: Any) -> Logs:
        logs, state = function(tuple([variable.value for variable in group] for group in groups), batch)
        logs, state = _plain(logs), sys.modules["jax"].block_until_ready(state)  # A failure may show only now.
        for group, values in zip(groups, state, strict=True):
            for variable, value in zip(group, values, strict=True):
                put(variable, value)
        return logs


def _on_one_batch(function: Any, compiles: bool) -> Any:
    """Keras donates the variables' buffers to its step, and a step that fails has used them up. In here it cannot."""

    def step(state: Any, batch: Any) -> Any:
        return function(state, iter([batch]))

    return sys.modules["jax"].jit(step) if compiles else step


def _on_tensors(function: Any) -> Any:
    """A step or a `compute_loss` of the user's gets tensors from `model.fit`, and may use their methods."""

    def tensor(part: Any) -> Any:
        is_numbers = isinstance(part, np.ndarray) and part.dtype.kind in "biufc"
        return keras.ops.convert_to_tensor(part) if is_numbers else part

    return lambda batches: function(keras.tree.map_structure(tensor, batches))


def is_keras_own(model: Any, method: str) -> bool:
    return method not in vars(model) and getattr(type(model), method) is getattr(keras.Model, method)


def _plain(logs: Mapping[str, Any]) -> Logs:
    values = {name: keras.ops.convert_to_numpy(value) for name, value in logs.items()}
    return {name: float(value) if value.size == 1 and value.ndim == 0 else value for name, value in values.items()}
