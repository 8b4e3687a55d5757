"""An optimizer's settings as plain data, those that its config leaves out included."""

from typing import Any

import keras

from regraft.graph.structure import Json
from regraft.keras_bridge.internals import core, counter_of, no_decay_pattern, rate_of
from regraft.keras_bridge.optimizer_parts import plain_settings, without_rate
from regraft.keras_bridge.optimizers import successor
from regraft.keras_bridge.originals import serialize
from regraft.keras_bridge.stock import is_stock


def settings_of(optimizer: Any) -> tuple[Json, Any]:
    """The settings, and the learning rate: a number, a schedule or a function."""
    inner = core(successor(optimizer, share=False))
    rate, entry = rate_of(inner), serialize(without_rate(inner))
    entry["config"].pop("learning_rate", None)
    if is_stock(type(inner)):  # On PyTorch, Keras swaps classes of that backend in for its public ones.
        entry |= {"module": "keras.optimizers", "registered_name": None}
    scaling = None
    if core(optimizer) is not optimizer:
        scaling = {"initial_scale": optimizer.initial_scale, "dynamic_growth_steps": optimizer.dynamic_growth_steps}
    settings = {
        "optimizer": entry,
        "attributes": {name: value for name, value in plain_settings(inner).items() if name not in entry["config"]},
        "no_decay_pattern": no_decay_pattern(inner),
        "loss_scaling": scaling,
    }
    return settings, float(keras.ops.convert_to_numpy(rate)) if isinstance(rate, keras.Variable) else rate


def with_settings(optimizer: Any, settings: Json, rate: Any, step: int) -> Any:
    """`optimizer` was made from the config in `settings`."""
    for name, default in plain_settings(optimizer).items():
        if type(value := settings["attributes"].get(name)) is type(default):
            setattr(optimizer, name, value)
    if pattern := settings["no_decay_pattern"]:
        optimizer.exclude_from_weight_decay(var_names=[pattern])
    counter_of(optimizer).assign(step)
    optimizer.learning_rate = rate
    if scaling := settings["loss_scaling"]:
        scale, steps = float(scaling["initial_scale"]), int(scaling["dynamic_growth_steps"])
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, scale, steps)
    return successor(optimizer)  # It is made with its rate, so it has no variable for one that it does not use.
