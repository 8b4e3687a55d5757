"""What an optimizer holds."""

from typing import Any

import keras

from regraft.backend import backend
from regraft.keras_bridge.internals import core, counter_of, give_rate_variable, rate_of

Schedule = keras.optimizers.schedules.LearningRateSchedule

_NO_SETTINGS = ("built", "name", "save_own_variables", "load_own_variables")


def without_rate(optimizer: Any) -> Any:
    """A stand-in that gives the config even where a schedule has none. It shares all else with the optimizer."""
    inner, rate = core(optimizer), rate_of(optimizer)
    stand_in = object.__new__(type(inner))
    vars(stand_in).update({name: None if value is rate else value for name, value in vars(inner).items()})
    return stand_in


def step_count(optimizer: Any) -> int:
    return int(keras.ops.convert_to_numpy(backend.tensor_of(counter_of(optimizer))))


def schedule_of(optimizer: Any) -> Any | None:
    rate = rate_of(optimizer)
    return rate if isinstance(rate, Schedule) else None


def rate_variable(optimizer: Any) -> Any | None:
    rate = rate_of(optimizer)
    return rate if isinstance(rate, keras.Variable) else None


def set_rate(optimizer: Any, rate: Any) -> bool:
    """Sets a number or a schedule. Returns whether traced steps are out of date."""
    inner, variable = core(optimizer), rate_variable(optimizer)
    if isinstance(rate, Schedule):
        inner.learning_rate = rate
    elif variable is not None:
        variable.assign(rate)
        return False
    else:
        traits = {"name": "learning_rate", "trainable": False, "aggregation": "only_first_replica"}
        give_rate_variable(inner, keras.Variable(rate, dtype=keras.config.floatx(), **traits))
    return True


def plain_settings(optimizer: Any) -> dict[str, Any]:
    """Its public numbers, flags and words, with those that its `get_config` leaves out."""
    public = {name: value for name, value in vars(optimizer).items() if name != "built" and name[0] != "_"}
    return {name: value for name, value in public.items() if isinstance(value, bool | int | float | str)}


def optimizer_attributes(optimizer: Any) -> dict[str, Any]:
    """Its public attributes that are not its state, such as lists of names, which `plain_settings` leaves out."""
    public = {name: value for name, value in vars(optimizer).items() if name not in _NO_SETTINGS and name[0] != "_"}
    return {
        name: value
        for name, value in public.items()
        if not any(isinstance(each, keras.Variable | keras.Optimizer) for each in keras.tree.flatten(value))
    }
