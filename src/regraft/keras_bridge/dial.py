"""A learning rate that a traced step reads from one variable, whatever number or schedule the optimizer has now."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras

from regraft.backend import backend
from regraft.backend.interface import TensorFunction
from regraft.keras_bridge.internals import core, counter_of, rate_from, rate_of
from regraft.keras_bridge.optimizer_parts import rate_variable
from regraft.keras_bridge.tracing import stateless


class Dial:
    """A schedule is compiled by itself, so that another one does not cost a trace of the whole model."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = inner = core(optimizer)
        self._variable: Any = rate_variable(inner)
        if self._variable is None:
            with backend.beside(counter_of(inner)):
                self._variable = keras.Variable(0.0, dtype=keras.config.floatx(), trainable=False, name="learning_rate")
        self._schedule: tuple[Any, TensorFunction] | None = None

    def in_effect(self) -> AbstractContextManager[None]:
        """For one step. In here the optimizer has the dial for its rate."""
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
