"""Giving a new layer variables that exist, in the place of its own."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras

from regraft.keras_bridge.parts import layers_within
from regraft.keras_bridge.variables import variables_of

SETTINGS = ("trainable", "regularizer", "constraint", "overwrite_with_gradient")


def alias(placeholder: Any, variable: Any) -> None:
    """Makes `placeholder` a second name for `variable`: one state, whichever of them is read or written."""
    if "_regraft_aliased" not in vars(variable):
        # Python 3.13.0 keeps attributes inside the object, and collects them with it even if another shares its dict.
        variable.__dict__ = {**vars(variable), "_regraft_aliased": True}
    placeholder.__dict__ = variable.__dict__


def take_settings(variable: Any, placeholder: Any, path: str) -> Any:
    """Gives `variable` what a layer's config put on the one that it replaces."""
    for setting in SETTINGS:
        setattr(variable, setting, getattr(placeholder, setting))
    variable._path = path  # PyTorch keys its parameters by path, so paths must not collide.
    return variable


def bookmark_settings(variables: Iterable[Any]) -> Callable[[], None]:
    """A function that gives the variables back the settings and paths that they have now."""
    names = (*SETTINGS, "_path")
    saved = [(each, [getattr(each, name) for name in names]) for each in variables]

    def restore() -> None:
        for variable, values in saved:
            for name, value in zip(names, values, strict=True):
                setattr(variable, name, value)

    return restore


@contextmanager
def settings_kept(variables: Iterable[Any]) -> Iterator[None]:
    """For building a layer that is not going to be used around variables that are."""
    restore = bookmark_settings(variables)
    try:
        yield
    finally:
        restore()


def adopt(layer: Any, variables: Mapping[str, Any], path: str) -> None:
    """Puts `variables` in the place of those that the layer was built with."""
    swaps = {}
    for name, placeholder in variables_of(layer).items():
        variable = swaps[id(placeholder)] = take_settings(variables[name], placeholder, f"{path}/{name}")
        alias(placeholder, variable)  # For references that cannot be reached below, as in a closure.
    if not swaps:
        return
    for part in layers_within(layer):
        for store in ("trainable_variables", "non_trainable_variables"):
            part._tracker.stored_ids[store] = {id(variable) for variable in _swapped(getattr(part, f"_{store}"), swaps)}
        for holder in (part, *part._seed_generators):
            _swap_attributes(holder, swaps)
        if keras.backend.backend() == "torch":
            part._track_variables()
        if isinstance(part, keras.layers.Normalization):
            part.finalize_state()  # It computes with a copy of its weights.


def _swap_attributes(holder: Any, swaps: Mapping[int, Any]) -> None:
    attributes = vars(holder)
    for name, value in list(attributes.items()):
        if id(value) in swaps and hasattr(holder, "_track_trackable"):
            holder._track_trackable(swaps[id(value)], name, overwrite=True)
        attributes[name] = _swapped(value, swaps)


def _swapped(value: Any, swaps: Mapping[int, Any]) -> Any:
    kind = type(value)
    if kind is tuple:
        return tuple(_swapped(item, swaps) for item in value)
    # TensorFlow's own containers refuse to be saved once changed. The alias serves there.
    if kind in (list, dict) or kind.__name__ in ("TrackedList", "TrackedDict", "TrackedOrderedDict"):
        base: Any = list if isinstance(value, list) else dict
        for key, item in list(enumerate(value) if base is list else value.items()):
            base.__setitem__(value, key, _swapped(item, swaps))
    return swaps.get(id(value), value)
