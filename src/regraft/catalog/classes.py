"""Finding the classes of each family: Keras' own, and the user's."""

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any, Literal

import keras

from regraft.keras_bridge.stock import is_stock

Family = Literal["layers", "initializers", "regularizers", "constraints", "optimizers", "losses"]
BASES: dict[Family, type] = {
    "layers": keras.layers.Layer,
    "initializers": keras.initializers.Initializer,
    "regularizers": keras.regularizers.Regularizer,
    "constraints": keras.constraints.Constraint,
    "optimizers": keras.optimizers.Optimizer,
    "losses": keras.losses.Loss,
}
YOURS = " (yours)"


@cache
def stock_classes(family: Family) -> dict[str, type]:
    """Under the names that configs give them, so an alias is there once."""
    public = {name: each for name, each in vars(getattr(keras, family)).items() if _is_concrete(each, family)}
    names = {cls: cls.__name__ if cls.__name__ in public else name for name, cls in public.items()}
    return {names[cls]: cls for cls in sorted(names, key=lambda cls: names[cls].lower())}


def user_classes(family: Family, objects: Iterable[Any]) -> dict[str, type]:
    """Those among `objects`, and those that are registered or in the notebook, where the latest definition is."""
    around = [*keras.saving.get_custom_objects().values(), *vars(sys.modules.get("__main__", keras)).values()]
    # A model that merely lies around is not meant as a layer, and making one to try it may download weights.
    found = [*objects, *(each for each in around if _is_class(each) and not issubclass(each, keras.Model))]
    own = {cls.__name__: cls for cls in found if _is_concrete(cls, family) and not is_stock(cls)}
    return {name + YOURS if name in stock_classes(family) else name: own[name] for name in sorted(own)}


def module_of(cls: type) -> str:
    """The folder that Keras keeps a layer in, such as "pooling". A user's class has that of its nearest base."""
    return next(base for base in cls.__mro__ if is_stock(base)).__module__.split(".")[-2]


def _is_class(thing: Any) -> bool:
    """A notebook may hold proxies, which `isinstance` would wake."""
    return issubclass(type(thing), type)


def _is_concrete(thing: Any, family: Family) -> bool:
    base = BASES[family]
    if not _is_class(thing) or not issubclass(thing, base) or thing is base:
        return False
    return family != "layers" or thing.call is not keras.layers.Layer.call
