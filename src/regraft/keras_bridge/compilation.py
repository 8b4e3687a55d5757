"""What a model was compiled with, and whether it has been compiled again."""

from typing import Any

import keras

from regraft.keras_bridge.optimizer_parts import Schedule as Schedule
from regraft.keras_bridge.optimizer_parts import core as core
from regraft.keras_bridge.optimizer_parts import skips_weight_decay as skips_weight_decay
from regraft.keras_bridge.optimizer_parts import state_of as state_of
from regraft.keras_bridge.verdict import shares


def compilation(model: Any) -> object | None:
    """An object that is new with each call of `compile`."""
    if shares():
        return getattr(model, "_compile_config", None)
    return next((each for each in vars(model).values() if _is_compilation(each)), None)


def _is_compilation(held: Any) -> bool:
    arguments = vars(held).get("config") if hasattr(held, "__dict__") else None
    return isinstance(arguments, dict) and {"optimizer", "loss", "metrics"} <= arguments.keys()


def compile_arguments(model: Any) -> dict[str, Any] | None:
    """What a compiled model was compiled with."""
    if not model.compiled:
        return None
    held: Any = compilation(model)
    arguments = held.config if held else keras.saving.deserialize_keras_object(model.get_compile_config())
    return {**arguments, "optimizer": model.optimizer}
