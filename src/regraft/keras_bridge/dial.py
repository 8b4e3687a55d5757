"""A learning rate that a traced step reads from one variable, whatever number or schedule the optimizer has now."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from regraft.keras_bridge.devices import beside
from regraft.keras_bridge.optimizer_parts import core, rate_variable
from regraft.keras_bridge.tracing import Function, traced
from regraft.keras_bridge.variables import read


class Dial:
    """A schedule is compiled by itself, so that another one does not cost a trace of the whole model."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = inner = core(optimizer)
        self._variable: Any = rate_variable(inner)
        if self._variable is None:
            with beside(inner._iterations):
                self._variable = keras.Variable(0.0, dtype=keras.config.floatx(), trainable=False, name="learning_rate")
        self._schedule: tuple[Any, Function] | None = None

    @contextmanager
    def turned(self) -> Iterator[None]:
        """For one step. In here the optimizer has the dial for its rate."""
        attributes = vars(self._optimizer)
        rate, variables = attributes["_learning_rate"], attributes["_variables"]
        if rate is self._variable:
            yield
            return
        self._variable.assign(read(rate) if isinstance(rate, keras.Variable) else self._scheduled(rate))
        # JAX's step takes the optimizer's variables by their places, and the rate's is after the step count.
        steps, *others = (each for each in variables if each is not rate)
        attributes.update(_learning_rate=self._variable, _variables=[steps, self._variable, *others])
        try:
            yield
        finally:
            attributes.update(_learning_rate=rate, _variables=variables)

    def _scheduled(self, schedule: Any) -> Any:
        if self._schedule is None or self._schedule[0] is not schedule:
            optimizer, dtype = self._optimizer, self._variable.dtype

            def rate(_: Any) -> list[Any]:
                return [keras.ops.cast(optimizer.learning_rate, dtype)]

            self._schedule = schedule, traced(rate, [optimizer._iterations], [])
        return self._schedule[1]([])[0]
