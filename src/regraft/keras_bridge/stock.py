"""Which of Keras' own classes and functions a config may name. They are found without importing anything."""

import sys
import types
from typing import Any

import keras
from keras.src.api_export import get_name_from_symbol

# By where they are defined, since any module also holds what it imports. The layers that load files or wrap foreign
# code (TFSMLayer, TorchModuleWrapper, JaxLayer) are defined elsewhere.
_BOTH = ("activations", "ops", "losses", "metrics", "random")
_CLASSES = (
    *_BOTH,
    *("layers", "models", "applications", "legacy.layers", "legacy.losses", "optimizers"),
    *("initializers", "regularizers", "constraints", "dtype_policies", "quantizers"),
)
_FUNCTIONS = (*_BOTH, "layers.merging")
_LOADERS = ("get", "serialize", "deserialize")

UNSAID = ""
"""The module of an entry that gives none. Keras then looks in these places."""

_CLASS_HOMES = (
    *("keras.layers", "keras.initializers", "keras.regularizers", "keras.constraints", "keras.dtype_policies"),
    *("keras.optimizers", "keras.optimizers.schedules", "keras.losses", "keras.metrics", "keras.models"),
    *("keras.src.models.functional", "keras.src.legacy.layers", "keras.quantizers"),
)
_FUNCTION_HOMES = ("keras.activations", "keras.losses", "keras.metrics")


def is_stock(thing: Any) -> bool:
    return str(thing.__module__).startswith("keras.src.")


def in_keras(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "keras"


def is_model_part(thing: Any) -> bool:
    """Whether it is a class or function of Keras' that only computes."""
    if isinstance(thing, type):
        return _defined_in(thing, _CLASSES) and hasattr(thing, "from_config")
    if not isinstance(thing, types.FunctionType) or thing.__name__ in _LOADERS or not get_name_from_symbol(thing):
        return False
    prepares_images = thing.__name__ == "preprocess_input" and _defined_in(thing, ("applications",))
    return prepares_images or _defined_in(thing, _FUNCTIONS)


def find_stock(module: object, name: str, *, function: bool) -> Any | None:
    """Whatever Keras has under that name, allowed or not. A module of None is the user's notebook."""
    if module == UNSAID or (function and module == "builtins"):
        homes: tuple[str, ...] = _FUNCTION_HOMES if function else _CLASS_HOMES
    elif str(module).startswith("keras.src.backend.torch.optimizers."):
        homes = ("keras.optimizers",)  # On PyTorch an optimizer is written as a subclass that other backends lack.
    else:
        homes = (str(module),) if in_keras(module) else ()
    found = (vars(home).get(name) for home in map(_loaded, homes) if home)
    return next((each for each in found if each is not None), None)


def public_name(thing: Any) -> tuple[str, str]:
    """The module and the name under which Keras' deserializer finds exactly this."""
    module, _, name = (get_name_from_symbol(thing) or f"{thing.__module__}.{thing.__name__}").rpartition(".")
    return module, name


def _defined_in(thing: Any, packages: tuple[str, ...]) -> bool:
    return f"{thing.__module__}.".startswith(tuple(f"keras.src.{package}." for package in packages))


def _loaded(name: str) -> types.ModuleType | None:
    """Older Keras has its public modules only as attributes."""
    if name in sys.modules:
        return sys.modules[name]
    module: Any = keras
    for part in name.split(".")[1:]:
        module = vars(module).get(part)
        if not (isinstance(module, types.ModuleType) and in_keras(module.__name__)):
            return None
    return module if isinstance(module, types.ModuleType) else None
