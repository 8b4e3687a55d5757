"""One batch at a time through Keras' own compiled step.

`model.fit` cannot take up an epoch in the middle on another model, and `train_on_batch` resets the metrics at each
call. Between two steps every variable holds its value, on every backend.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras

from regraft.keras_bridge.optimizers import core
from regraft.keras_bridge.variables import read, write

Logs = dict[str, Any]


class Stepper:
    def __init__(self, model: Any) -> None:
        self.model = model
        self._backend = keras.backend.backend()
        self._prepared = False

    def train(self, batch: Any) -> Logs:
        model = self._ready(batch)
        model.make_train_function()
        if self._backend == "jax":
            groups = [model.trainable_variables, model.non_trainable_variables, model.optimizer.variables]
            return self._jax(model.train_function, [*groups, model.metrics_variables], batch)
        if self._backend == "torch":
            model.train()
        return _plain(model.train_function([batch]))

    def test(self, batch: Any) -> Logs:
        model = self._ready(batch)
        model.make_test_function()
        if self._backend == "jax":
            groups = [model.trainable_variables, model.non_trainable_variables, model.metrics_variables]
            return self._jax(model.test_function, groups, batch)
        if self._backend == "torch":
            model.eval()
        return _plain(model.test_function([batch]))

    def finish(self) -> None:
        """Ends training as `fit` does: an optimizer with a moving average writes it into the weights."""
        weights = self.model.trainable_weights
        if getattr(core(self.model.optimizer), "use_ema", False) and self.model.optimizer.built:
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

    def _ready(self, batch: Any) -> Any:
        if not self._prepared and self._backend != "tensorflow":
            self.model._symbolic_build(data_batch=batch)
        self._prepared = True
        return self.model

    def _jax(self, function: Any, groups: list[list[Any]], batch: Any) -> Logs:
        logs, state = function(tuple([variable.value for variable in group] for group in groups), iter([batch]))
        for group, values in zip(groups, state, strict=True):
            for variable, value in zip(group, values, strict=True):
                variable._value = value
        return _plain(logs)


def _plain(logs: Mapping[str, Any]) -> Logs:
    values = {name: keras.ops.convert_to_numpy(value) for name, value in logs.items()}
    return {name: float(value) if value.size == 1 and value.ndim == 0 else value for name, value in values.items()}
