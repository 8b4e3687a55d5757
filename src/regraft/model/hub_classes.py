"""What regraft knows of KerasHub's model classes. None of it imports KerasHub."""

from typing import Any

import keras

GENERATE_FUNCTION = "generate_function"
"""Where a Task keeps its compiled `generate`, as a model does its compiled steps."""

PREPROCESSOR = "_preprocessor"
"""Where a Task keeps it."""

LORA_LAYERS = "_lora_enabled_layers"
"""Where a Backbone notes which of its layers with weights have a LoRA, by their places."""

LAYER_IDS = "_functional_layer_ids"
"""Where a Backbone or Task notes the ids of the layers that it was made with."""


def in_hub(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "keras_hub"


def is_hub_class(cls: type) -> bool:
    """One of KerasHub's, or the user's subclass of one."""
    return any(in_hub(base.__module__) for base in cls.__mro__)


def shared_preprocessor(model: Any) -> Any | None:
    """A Task's preprocessor, unless it has variables. Every model of an editor holds that very object."""
    preprocessor = getattr(model, "preprocessor", None) if is_hub_class(type(model)) else None
    return preprocessor if isinstance(preprocessor, keras.Layer) and not preprocessor.variables else None


def forget_generating(model: Any) -> None:
    """Drops a Task's compiled `generate`, which holds the layers as they were."""
    if hasattr(type(model), f"make_{GENERATE_FUNCTION}"):
        vars(model)[GENERATE_FUNCTION] = None
