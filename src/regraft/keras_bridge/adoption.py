"""Variables that stand in for others: placeholders with no values, and aliases."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import keras

from regraft.backend import backend
from regraft.keras_bridge.internals import drop_value, initializer_of
from regraft.keras_bridge.variables import can_train

_SETTINGS = ("trainable", "regularizer", "constraint", "overwrite_with_gradient")
_ZEROS = keras.initializers.Zeros()


def alias(placeholder: Any, variable: Any) -> None:
    """Makes `placeholder` a second name for `variable`: one state, whichever of them is read or written."""
    if "_regraft_aliased" not in vars(variable):
        # Python 3.13.0 keeps attributes inside the object, and collects them with it even if another shares its dict.
        variable.__dict__ = {**vars(variable), "_regraft_aliased": True}
    placeholder.__dict__ = variable.__dict__


def placeholder_for(variable: Any) -> Any:
    """One with the same shape and settings, which has no value and cannot be drawn."""
    placeholder = object.__new__(type(variable))
    own = {name: value for name, value in vars(variable).items() if not name.startswith(backend.own_prefixes)}
    vars(placeholder).update(own, _regraft_can_train=can_train(variable))
    drop_value(placeholder, _ZEROS)
    return placeholder


def can_be_drawn(variable: Any) -> bool:
    return initializer_of(variable) is not _ZEROS


def settings_of(variable: Any) -> dict[str, Any]:
    """What Keras keeps on the variable and not on its layer, and any attribute that the user has set there."""
    own = {name: value for name, value in vars(variable).items() if name[0] != "_"}
    return {name: getattr(variable, name) for name in _SETTINGS} | own


def set_settings(variable: Any, settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if getattr(variable, name, None) is not value:
            setattr(variable, name, value)


def bookmark_settings(variables: Iterable[Any]) -> Callable[[], None]:
    """A function that gives the variables back the settings that they have now."""
    saved = [(each, settings_of(each)) for each in variables]

    def restore() -> None:
        for variable, settings in saved:
            set_settings(variable, settings)

    return restore


@contextmanager
def settings_kept(variables: Iterable[Any]) -> Iterator[None]:
    """For building a layer that is not going to be used around variables that are."""
    restore = bookmark_settings(variables)
    try:
        yield
    finally:
        restore()
