"""KerasHub's classes and activations, which a config may name as it does Keras' own.

That makes them safe to load. To the rest of regraft they are like the user's, of which nothing is known in advance.
"""

import importlib
import inspect
import sys
import types
from collections.abc import Mapping
from typing import Any

import keras

from regraft.errors import EditError
from regraft.model.config_names import defined_in
from regraft.model.hub_classes import in_hub, is_hub_class

HUB_PREFIXES = ("keras_hub>", "keras_nlp>")  # Files from before it was renamed have the second.
"""How its keys in Keras' registry begin. It registers all that it exports, also what downloads or uploads."""

_HOMES = tuple(
    f"keras_hub.src.{name}." for name in ("layers", "models", "tokenizers", "samplers", "metrics", "utils.keras_utils")
)
_PATH_IF_TEXT = ("vocabulary", "merges", "proto", "special_tokens", "language_tokens")


def only_computes(thing: Any) -> bool:
    """Whether it is a class of KerasHub's that is a part of a model, or one of its activations."""
    if not isinstance(thing, type | types.FunctionType) or not defined_in(thing, _HOMES):
        return False
    if isinstance(thing, type):
        return hasattr(thing, "from_config")
    return list(inspect.signature(thing).parameters) == ["x"]


def find_in_hub(module: object, name: str) -> Any | None:
    """What a module or a registered name stands for, if it is KerasHub's. Only then is that imported.

    Raises:
        EditError: If KerasHub is missing, or lacks it, or it does more than compute.
    """
    module = str(module).replace("keras_nlp", "keras_hub", 1)
    if not (name.startswith(HUB_PREFIXES) or (in_hub(module) and ">" not in name)):
        return None
    short = name.rpartition(">")[2]
    try:
        hub = importlib.import_module("keras_hub")
    except ImportError as error:
        raise EditError(
            f'"{short}" is from KerasHub, which cannot be imported ({error}). Install it: pip install "regraft[hub]".'
        ) from error
    home = sys.modules.get(module) if in_hub(module) else None
    found = (vars(home).get(short) if home else None) or keras.saving.get_custom_objects().get(f"keras_hub>{short}")
    if found is None:
        raise EditError(f'KerasHub {hub.__version__} has no "{short}". Install the release that wrote the file.')
    if not only_computes(found):
        raise EditError(
            f'KerasHub\'s "{short}" is not a plain part of a model, and could read files or run code. '
            f'If you trust the source, give it yourself: custom_objects={{"{short}": …}}.'
        )
    return found


def named_file(cls: type, settings: Mapping[str, Any]) -> str | None:
    """The setting, if any, that a tokenizer would take for the path of a file."""
    keys = _PATH_IF_TEXT if is_hub_class(cls) else ("vocabulary",) * hasattr(cls, "set_vocabulary")
    return next((key for key in keys if isinstance(settings.get(key), str)), None)
