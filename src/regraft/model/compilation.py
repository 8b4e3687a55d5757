"""What a model was compiled with, and whether its compiled steps still compute what new ones would."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np

from regraft.backend import backend
from regraft.errors import EditError
from regraft.graph.nests import substitute
from regraft.graph.structure import Reference
from regraft.model.copying import Copier, references_in
from regraft.model.direct_changes import ModelWatcher
from regraft.model.internals import (
    compilation,
    counter_of,
    give_schedule,
    has_shaped_totals,
    inner_optimizer,
    layers_within,
    no_decay_pattern,
    rate_of,
    state_of,
)
from regraft.model.jit_compile import jit_setting
from regraft.model.layer_attributes import lacking_in
from regraft.model.optimizers import has_loss_scaling, plain_settings, set_rate
from regraft.model.variables import alias, settings_kept, settings_restorer


def compile_arguments(model: Any) -> dict[str, Any] | None:
    """What a compiled model was compiled with."""
    if not model.compiled:
        return None
    held: Any = compilation(model)
    is_half = model.dtype_policy.name == "mixed_float16"
    is_unscaled = is_half and model.optimizer and not has_loss_scaling(model.optimizer)
    set_since = {"optimizer": model.optimizer, "run_eagerly": model.run_eagerly, "jit_compile": jit_setting(model)}
    if held.config["loss"] is None:  # A `compile` of the user's may keep its own there.
        set_since["loss"] = model.loss
    return {**held.config, **set_since} | ({"auto_scale_loss": False} if is_unscaled else {})


def detached(arguments: Mapping[str, Any], references: Mapping[int, Reference]) -> dict[str, Any]:
    """Arguments of `compile` that hold nothing of a model: `references` stand for its parts, by id."""

    def detach(thing: Any) -> Any:
        if has_shaped_totals(thing) and not lacking_in(thing):
            thing = type(thing).from_config(thing.get_config())
        copy = Copier([], {}, references)(thing)
        if isinstance(copy, keras.Metric):
            copy.reset_state()
        return copy

    return {key: each if key == "optimizer" else substitute(each, _is_leaf, detach) for key, each in arguments.items()}


def attached(arguments: Mapping[str, Any], resolve: Callable[[Reference], Any]) -> dict[str, Any]:
    """Those arguments for one model. Each metric is a copy, since it holds running totals."""
    return dict(substitute(dict(arguments), _is_leaf, lambda thing: Copier([], {}, {}, resolve)(thing)))


def check_comes_back(thing: Any, what: str) -> None:
    """Refuses a loss, metric, schedule or the like of which a file would leave something out."""
    name = getattr(thing, "__name__", type(thing).__name__)
    if references_in(thing):
        raise EditError(f'the {what} "{name}" uses a layer or weight of the model, which no get_config() holds.')
    if lack := lacking_in(thing):
        raise EditError(f'the {what} "{name}" {lack}')


def _is_leaf(part: Any) -> bool:
    return not isinstance(part, list | tuple | dict)


def normalizers(layers: Iterable[Any]) -> list[Any]:
    """The Normalization layers with weights. Each computes with a copy of those, which a trace holds as a constant."""
    return [each for each in layers if isinstance(each, keras.layers.Normalization) and each.weights]


def refresh_statistics(model: Any, layers: Iterable[Any]) -> None:
    """Makes a model compute with the weights of these `normalizers`, after they have been written."""
    stale = [layer for layer in layers if has_stale_statistics(layer, layer.adapt_mean, layer.adapt_variance)]
    if not stale:
        return
    for layer in stale:
        layer.finalize_state()
    for part in layers_within(model):
        if isinstance(part, keras.Model):
            # A running `fit` or `predict` goes on calling its function, so each is made anew and not just dropped.
            for kind in ("train", "test", "predict"):
                if getattr(part, f"{kind}_function", None) is not None:
                    getattr(part, f"make_{kind}_function")(force=True)


def has_stale_statistics(layer: Any, mean: Any, variance: Any) -> bool:
    """Whether the layer computes with other statistics than these variables hold."""
    for used, held in ((layer.mean, mean), (layer.variance, variance)):
        one, other = (
            keras.ops.convert_to_numpy(keras.ops.cast(each, layer.compute_dtype)) for each in (used, held.value)
        )
        if not np.array_equal(one.ravel().astype("float64"), other.ravel().astype("float64"), equal_nan=True):
            return True
    return False


class CachedModel:
    """A compiled model that is set aside with its traces, and whether it can be taken up again.

    The user may hold the model meanwhile, and change it. Later models put their own settings on its variables.
    """

    def __init__(self, model: Any, watch: ModelWatcher, optimizers: Mapping[str, Any]) -> None:
        self._model, self.watch, self.optimizers = model, watch, optimizers
        self._compilation = compilation(model)
        self._restore_settings = settings_restorer(model.variables)
        self._optimizer_settings = {name: traced_settings(each) for name, each in optimizers.items()}

    def is_intact(self, optimizers: Mapping[str, Any], slot_of: Callable[[Any, str, str], Any | None]) -> bool:
        """Whether it computes what a new model would, with `optimizers` and the slots that `slot_of` gives.

        That takes a variable, an optimizer's name and a kind of slot.
        """
        if compilation(self._model) is not self._compilation:
            return False
        for each in (self.optimizers, optimizers):
            if self._optimizer_settings != {name: traced_settings(optimizer) for name, optimizer in each.items()}:
                return False
        with settings_kept(self._model.variables):
            self._restore_settings()
            if self.watch.changed():
                return False
        found = normalizers(layers_within(self._model))
        if any(has_stale_statistics(layer, layer.adapt_mean, layer.adapt_variance) for layer in found):
            return False
        pairs = [(counter_of(own), counter_of(optimizers[name])) for name, own in self.optimizers.items()]
        for name, own in self.optimizers.items():
            pairs += [(slot, slot_of(weight, name, kind)) for weight, kind, slot in state_of(own) if weight is not None]
        return all(_is_alias(*pair) for pair in pairs)

    def resume(self, optimizers: Mapping[str, Any]) -> bool:
        """Gives its own optimizers the rates of these. Returns whether any is another variable or schedule."""
        self._restore_settings()
        replaced = [
            _take_rate(inner_optimizer(own), rate_of(optimizers[name])) for name, own in self.optimizers.items()
        ]
        return any(replaced)


def _take_rate(optimizer: Any, rate: Any) -> bool:
    if _is_alias(rate_of(optimizer), rate):
        return False
    # By way of a function, so that it lets go of its variable. That one a trace may read, so it gets no alias.
    give_schedule(optimizer, (lambda: 0.0) if isinstance(rate, keras.Variable) else rate)
    if isinstance(rate, keras.Variable):
        with backend.beside(rate):
            set_rate(optimizer, 0.0)
        alias(rate_of(optimizer), rate)
    return True


def traced_settings(optimizer: Any) -> dict[str, Any]:
    """The optimizer's settings that a trace holds as constants."""
    inner = inner_optimizer(optimizer)
    unset = {name: None for name, value in vars(inner).items() if value is None and name[0] != "_"}
    others = {"name": None, "no decay": no_decay_pattern(inner), "loss scaling": has_loss_scaling(optimizer)}
    return plain_settings(inner) | unset | others


def _is_alias(one: Any, other: Any) -> bool:
    """An alias is another object with the same attributes."""
    if isinstance(one, keras.Variable) and isinstance(other, keras.Variable):
        return vars(one) is vars(other)
    return one is other
