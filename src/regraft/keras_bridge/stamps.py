"""Copying a built layer object, which is much quicker than making and building it from its config.

Only for Keras' own layers and operations, whose state is all in plain attributes. The original is the layer that
checking built: it has no values and is in no model.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import keras

from regraft.keras_bridge.adoption import SETTINGS, take_settings
from regraft.keras_bridge.copying import Copier
from regraft.keras_bridge.privates import tracking
from regraft.keras_bridge.replays import Replay, replay_of
from regraft.keras_bridge.stock import defined_in, home_of, is_stock
from regraft.keras_bridge.variables import variables_of

_settings_of = attrgetter(*SETTINGS)
_SIMPLE, _PREPROCESSING = (home_of(keras.Layer), home_of(keras.Operation)), (home_of(keras.layers.Rescaling),)
_new: Any = object.__new__
_ON_TORCH = keras.backend.backend() == "torch"


@dataclass(frozen=True, slots=True)
class Mould:
    """What copies of one layer are made from.

    Attributes:
        placeholders: The original's variables, by path.
        replay: Repeats its first call, if that can be done.
        assigns: Whether it wrote to a variable while it was built.
    """

    copier: Copier
    placeholders: Mapping[str, Any]
    replay: Replay | None
    is_input: bool
    has_sublayers: bool
    assigns: bool

    def stamp(self, variables: Mapping[str, Any], path: str) -> Any:
        """A layer like the original that is in no model, and holds `variables`."""
        own = []
        for name, placeholder in self.placeholders.items():
            own.append(variable := variables[name])
            if variable.path != f"{path}/{name}" or _settings_of(variable) != _settings_of(placeholder):
                take_settings(variable, placeholder, f"{path}/{name}")
        if self.replay is not None and self.is_input:
            return self.replay.input_layer(self.copier)
        layer = self.copier(*own)
        if _ON_TORCH and own:
            for part in layer._flatten_layers():
                part._track_variables()
        return layer

    def blank(self) -> Any:
        """A layer like the original, whose variables have no values."""
        if self.replay is not None and self.is_input:
            return self.replay.input_layer(self.copier)
        return self.copier(*self.placeholders.values())

    def undrawn(self) -> dict[str, Any] | None:
        """Variables with no values, as a new layer would have. None unless Keras' initializers alone fill them."""
        initializers = [placeholder._initializer for placeholder in self.placeholders.values()]
        stock = all(isinstance(each, keras.Initializer) and is_stock(type(each)) for each in initializers)
        if self.assigns or self.has_sublayers or not stock:
            return None
        variables = {path: _new(type(placeholder)) for path, placeholder in self.placeholders.items()}
        for variable, placeholder in zip(variables.values(), self.placeholders.values(), strict=True):
            own = {
                key: each.copy() if type(each) in (list, dict, set) else each for key, each in vars(placeholder).items()
            }
            vars(variable).update(own, _initializer=_reseeded(placeholder._initializer))
        return variables

    def named(self, name: str) -> "Mould":
        """For a layer with no sublayers, that differs in nothing but its name."""

        def change(attribute: str, value: Any) -> Any:
            if attribute in ("name", "_path"):
                return name
            if attribute == "_auto_config" and "name" in value.config:
                return type(value)(**{**value.config, "name": name})
            return _reseeded(value) if isinstance(value, keras.Initializer) else value

        return replace(self, copier=self.copier.altered(change))


def mould_of(layer: Any, first_call: Any, assigns: bool) -> Mould | None:
    """For a layer that has been called once, with `first_call`. The layer forgets that call."""
    if not _is_simple(layer):
        return None
    is_input, placeholders = isinstance(layer, keras.layers.InputLayer), variables_of(layer)
    try:
        has_sublayers = isinstance(layer, keras.Layer) and bool(layer._layers)
        replay = replay_of(layer, first_call)
        if is_input and replay is None:
            return None
        exchanged = [layer.output] if is_input else list(placeholders.values())
        layer._inbound_nodes.clear()
        _ready_for_tracking(layer)
        return Mould(Copier(layer, exchanged, _is_simple), placeholders, replay, is_input, has_sublayers, assigns)
    except Exception:  # It is `Uncopyable`, or this Keras has other private attributes.
        return None


def _reseeded(initializer: Any) -> Any:
    """One that was given no seed has drawn its own, and would give the same values each time."""
    return initializer.from_config(initializer.get_config())


def _ready_for_tracking(layer: Any) -> None:
    """TensorFlow would otherwise do this to each copy as it joins a model, which takes longer than the copying."""
    if hasattr(layer, "_maybe_initialize_trackable"):
        with tracking.DotNotTrackScope():
            layer._maybe_initialize_trackable()


def _is_simple(layer: Any) -> bool:
    return defined_in(type(layer), _SIMPLE) and not defined_in(type(layer), _PREPROCESSING)
