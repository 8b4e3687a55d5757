"""From a class name and JSON settings to a layer. Keras' own deserializer would import any module that is named."""

from collections.abc import Callable, Mapping
from typing import Any

import keras

from regraft.catalog.classes import BASES, YOURS, Family
from regraft.catalog.signatures import parameters_of, takes_name
from regraft.catalog.starts import starts_of, unknowns_of
from regraft.errors import EditError, cause_of, quoted, suggest
from regraft.graph.nests import substitute
from regraft.graph.structure import Json
from regraft.keras_bridge.stock import is_stock

Classes = Callable[[Family], Mapping[str, type]]


def make_layer(cls: type, settings: Json, name: str, classes: Classes) -> Any:
    """An unbuilt layer, from the starting values overlaid with `settings`."""
    known = [*parameters_of(cls), "trainable"]
    if unknown := next((key for key in settings if key not in known), None):
        raise EditError(f'it has no setting "{unknown}". {suggest(unknown, known)}')
    layer = _construct(cls, {**settings, "name": name} if takes_name(cls) else settings, classes)
    layer.name = name
    return layer


def can_make(setting: Any, classes: Classes) -> bool:
    try:
        _revived(setting, classes)
    except EditError:
        return False
    return True


def _construct(cls: type, settings: Json, classes: Classes) -> Any:
    unknowns = unknowns_of(cls)
    if unknowns and is_stock(cls):
        raise EditError(
            f"its {quoted(unknowns)} cannot be given here. Insert it from Python: "
            f"editor.insert(keras.layers.{cls.__name__}(…), after=…)."
        )
    if missing := [name for name in unknowns if name not in settings]:
        raise EditError(f"it needs a value for {quoted(missing)}. Give one, or insert it from Python.")
    arguments = {key: _revived(value, classes) for key, value in {**starts_of(cls), **settings}.items()}
    try:
        return cls(**arguments)
    except ImportError as error:
        raise EditError(f"it needs a package that is not installed. {cause_of(error)}") from error
    except Exception as error:
        raise EditError(f"it cannot have these settings. {cause_of(error)}") from error


def _revived(value: Any, classes: Classes) -> Any:
    def revive(entry: Json) -> Any:
        name, config = entry["class_name"], entry.get("config", {})
        if isinstance(config, dict):
            if name in ("DTypePolicy", "FloatDTypePolicy"):
                return _revived(config.get("name"), classes)
            if name == "__tuple__":
                return _revived(config.get("value"), classes)
            if cls := _class_of(str(entry.get("module") or ""), str(name), classes):
                return _construct(cls, config, classes)
        raise EditError(f'a setting holds a "{name}", which cannot be made here. Set it from Python.')

    revived = substitute(value, lambda part: isinstance(part, dict) and "class_name" in part, revive)
    is_numbers = isinstance(revived, list) and not any(isinstance(item, str | keras.Layer) for item in revived)
    return tuple(revived) if is_numbers else revived


def _class_of(module: str, name: str, classes: Classes) -> type | None:
    """The module is never imported. It only tells the `Identity` layer from the initializer, and yours from Keras'."""
    families = [family for family in BASES if module == f"keras.{family}"]
    names = [name] if families else [name + YOURS, name]
    return next(
        (classes(family)[each] for family in families or BASES for each in names if each in classes(family)), None
    )
