"""A compiled model that is set aside with its traces, and whether it can be taken up again."""

from collections.abc import Callable
from typing import Any

import keras

from regraft.backend import backend
from regraft.keras_bridge.adoption import alias, bookmark_settings, settings_kept
from regraft.keras_bridge.direct_changes import ModelWatch
from regraft.keras_bridge.internals import (
    compilation,
    core,
    counter_of,
    layers_within,
    no_decay_pattern,
    rate_of,
    state_of,
)
from regraft.keras_bridge.optimizer_parts import plain_settings, set_rate
from regraft.keras_bridge.statistics import is_stale, normalizers


class Dormant:
    """The user may hold the model meanwhile, and change it. Later models put their own settings on its variables."""

    def __init__(self, model: Any, watch: ModelWatch) -> None:
        self._model, self.watch = model, watch
        self._compilation = compilation(model)
        self._restore_settings = bookmark_settings(model.variables)
        self._optimizer_settings = _constants(model.optimizer)

    def is_intact(self, optimizer: Any, slot_of: Callable[[Any, str], Any | None]) -> bool:
        """Whether it computes what a new model would, with `optimizer` and the slots that `slot_of` gives."""
        own = self._model.optimizer
        if compilation(self._model) is not self._compilation or (core(own) is own) != (core(optimizer) is optimizer):
            return False
        if not self._optimizer_settings == _constants(own) == _constants(optimizer):
            return False
        with settings_kept(self._model.variables):
            self._restore_settings()
            if self.watch.changed():
                return False
        found = normalizers(layers_within(self._model))
        if any(is_stale(layer, layer.adapt_mean, layer.adapt_variance) for layer in found):
            return False
        slots = ((slot, slot_of(weight, key)) for weight, key, slot in state_of(own) if weight is not None)
        return all(_are_one(*pair) for pair in ((counter_of(own), counter_of(optimizer)), *slots))

    def resume(self, optimizer: Any) -> bool:
        """Gives its own optimizer the rate of `optimizer`. Returns whether that is another variable or schedule."""
        self._restore_settings()
        own, rate = core(self._model.optimizer), rate_of(optimizer)
        if _are_one(rate_of(own), rate):
            return False
        # By way of a function, so that it lets go of its variable. That one a trace may read, so it gets no alias.
        own.learning_rate = (lambda: 0.0) if isinstance(rate, keras.Variable) else rate
        if isinstance(rate, keras.Variable):
            with backend.beside(rate):
                set_rate(own, 0.0)
            alias(rate_of(own), rate)
        return True


def _constants(optimizer: Any) -> dict[str, Any]:
    """Those that a trace holds as constants."""
    inner = core(optimizer)
    unset = {name: None for name, value in vars(inner).items() if value is None and name[0] != "_"}
    return plain_settings(inner) | unset | {"name": None, "no decay": no_decay_pattern(inner)}


def _are_one(one: Any, other: Any) -> bool:
    """An alias is another object with the same attributes."""
    if isinstance(one, keras.Variable) and isinstance(other, keras.Variable):
        return vars(one) is vars(other)
    return one is other
