"""What a model was compiled with, and whether it has been compiled again."""

from typing import Any

import keras

from regraft.keras_bridge.optimizer_parts import Schedule as Schedule
from regraft.keras_bridge.optimizer_parts import core as core
from regraft.keras_bridge.optimizer_parts import skips_weight_decay as skips_weight_decay
from regraft.keras_bridge.optimizer_parts import state_of as state_of


def compilation(model: Any) -> object | None:
    """An object that is new with each call of `compile`."""
    return getattr(model, "_compile_config", None)


def compile_arguments(model: Any) -> dict[str, Any] | None:
    """What a compiled model was compiled with."""
    if not model.compiled:
        return None
    held: Any = compilation(model)
    arguments = held.config if held else keras.saving.deserialize_keras_object(model.get_compile_config())
    return {**arguments, "optimizer": model.optimizer}
