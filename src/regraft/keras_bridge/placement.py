"""Where an editor's variables live: on one device, or on those of a `tf.distribute` strategy.

Both are scopes that belong to a thread, so they are captured once and entered for each piece of work.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from regraft.backend import backend
from regraft.backend.strategies import first_device, strategy_of
from regraft.keras_bridge.internals import has_value, strategy_of_model


@dataclass(frozen=True)
class Placement:
    """With a `strategy`, `device` is that of this worker's first replica."""

    device: str
    strategy: Any = None

    @staticmethod
    def of(model: Any | None) -> "Placement":
        """Where the model is. With no model, where one would be made now. It allocates nothing."""
        variables = [] if model is None else [each for each in model.variables if has_value(each)]
        strategy = backend.scoped_strategy() if model is None else _strategy_of(model, variables)
        if strategy is not None:
            return Placement(first_device(strategy), strategy)
        # TensorFlow keeps text and some counters on the host, wherever the rest is.
        largest = max(variables, key=lambda each: (each.dtype != "string", math.prod(each.shape)), default=None)
        return Placement(backend.default_device() if largest is None else backend.device_of(largest.value))

    @contextmanager
    def entered(self) -> Iterator[None]:
        if backend.scoped_strategy() is self.strategy:
            with backend.on_device(self.device):
                yield
            return
        with (
            backend.outside_strategy(),
            self.strategy.scope() if self.strategy else nullcontext(),
            backend.on_device(self.device),
        ):
            yield

    def local(self) -> AbstractContextManager[None]:
        """The device alone. Making a distributed variable waits for all workers, and making a plain one for none."""
        return Placement(self.device).entered()


def is_in_place(variable: Any) -> bool:
    """Whether it is where a new variable would be."""
    strategy = backend.scoped_strategy()
    return strategy_of(variable) is strategy and (
        strategy is not None or backend.device_of(variable.value) == backend.default_device()
    )


def _strategy_of(model: Any, variables: list[Any]) -> Any | None:
    """A model that was put together outside the scope may have layers that were built inside it."""
    return next(filter(None, map(strategy_of, variables)), strategy_of_model(model))
