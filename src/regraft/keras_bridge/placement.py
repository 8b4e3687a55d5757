"""Where an editor's variables live: on one device, or on those of a `tf.distribute` strategy.

Both are scopes that belong to a thread, so they are captured once and entered for each piece of work.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import keras

from regraft.keras_bridge.devices import default_device, device_of, on_device
from regraft.keras_bridge.variables import has_value


@dataclass(frozen=True)
class Placement:
    """With a `strategy`, `device` is that of this worker's first replica."""

    device: str
    strategy: Any = None

    @staticmethod
    def of(model: Any | None) -> "Placement":
        """Where the model is. With no model, where one would be made now. It allocates nothing."""
        variables = [] if model is None else [each for each in model.variables if has_value(each)]
        strategy = scoped_strategy() if model is None else _strategy_of(model, variables)
        if strategy is not None:
            return Placement(strategy.extended.worker_devices[0].rpartition("device:")[2].lower(), strategy)
        # TensorFlow keeps text and some counters on the host, wherever the rest is.
        largest = max(variables, key=lambda each: (each.dtype != "string", math.prod(each.shape)), default=None)
        return Placement(default_device() if largest is None else device_of(largest))

    @contextmanager
    def entered(self) -> Iterator[None]:
        if scoped_strategy() is self.strategy:
            with on_device(self.device):
                yield
            return
        with _no_strategy(), self.strategy.scope() if self.strategy else nullcontext(), on_device(self.device):
            yield

    def local(self) -> AbstractContextManager[None]:
        """The device alone. Making a distributed variable waits for all workers, and making a plain one for none."""
        return Placement(self.device).entered()


def scoped_strategy() -> Any | None:
    """The strategy whose scope this thread is in."""
    if keras.backend.backend() != "tensorflow":
        return None
    distribute = sys.modules["tensorflow"].distribute
    return distribute.get_strategy() if distribute.has_strategy() else None


def strategy_of(variable: Any) -> Any | None:
    return getattr(variable.value, "distribute_strategy", None)


def is_in_place(variable: Any) -> bool:
    """Whether it is where a new variable would be."""
    strategy = scoped_strategy()
    return strategy_of(variable) is strategy and (strategy is not None or device_of(variable) == default_device())


def _strategy_of(model: Any, variables: list[Any]) -> Any | None:
    """A model that was put together outside the scope may have layers that were built inside it."""
    return next(filter(None, map(strategy_of, variables)), strategy_at_birth(model))


def strategy_at_birth(model: Any) -> Any | None:
    """The one in whose scope the model was made."""
    return getattr(model, "_distribute_strategy", None)


@contextmanager
def _no_strategy() -> Iterator[None]:
    """Steps out of the scope that the caller is in, for which TensorFlow has no call."""
    if scoped_strategy() is None:
        yield
        return
    graph = sys.modules["tensorflow"].compat.v1.get_default_graph()
    saved = graph._distribution_strategy_stack, graph._variable_creator_stack
    graph._distribution_strategy_stack, graph._variable_creator_stack = [], []
    try:
        yield
    finally:
        graph._distribution_strategy_stack, graph._variable_creator_stack = saved
