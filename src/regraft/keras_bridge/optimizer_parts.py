"""What an optimizer holds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from regraft.keras_bridge.fetching import tensor_of

Schedule = keras.optimizers.schedules.LearningRateSchedule

_NO_SETTINGS = ("built", "name", "save_own_variables", "load_own_variables")
# A slot's key is the private name of its list in Keras 3.16, and stays that in every workspace.
STEPS, AVERAGE = "_iterations", "_model_variables_moving_average"


def core(optimizer: Any) -> Any:
    """The optimizer that does the updates, inside any loss scaling."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def counter_of(optimizer: Any) -> Any:
    """The variable that counts its steps."""
    return core(optimizer)._iterations


def rate_of(optimizer: Any) -> Any:
    """A variable, a schedule or a function."""
    return core(optimizer)._learning_rate


def without_rate(optimizer: Any) -> Any:
    """A stand-in that gives the config even where a schedule has none. It shares all else with the optimizer."""
    inner, rate = core(optimizer), rate_of(optimizer)
    stand_in = object.__new__(type(inner))
    vars(stand_in).update({name: None if value is rate else value for name, value in vars(inner).items()})
    return stand_in


def give_rate_variable(optimizer: Any, variable: Any) -> None:
    """In the place of a schedule or function, which Keras' setter refuses."""
    inner, rate = core(optimizer), rate_of(optimizer)
    setattr(inner, next(name for name, value in vars(inner).items() if value is rate), variable)
    listed = next(each for each in vars(inner).values() if isinstance(each, list) and each and each[-1] is variable)
    listed.insert(1, listed.pop())  # Where a saved model expects it: after the step count.


def weights_of(part: Any) -> list[Any]:
    """Those that it was built for."""
    return list(part._trainable_variables)


def state_of(optimizer: Any) -> Iterator[tuple[Any | None, str, Any]]:
    """Each variable of an optimizer: the weight that it belongs to (None for a counter), its key, and itself."""
    parts = {"": core(optimizer)} | ({"scaling.": optimizer} if core(optimizer) is not optimizer else {})
    for prefix, part in parts.items():
        for weight, key, variable in _state_by_name(part):
            yield weight, prefix + key, variable


def _state_by_name(part: Any) -> Iterator[tuple[Any | None, str, Any]]:
    weights = weights_of(part)
    for name, value in list(vars(part).items()):
        if name in ("_variables", "_trainable_variables", "_learning_rate") or name.startswith("_self_"):
            continue
        if isinstance(value, keras.Variable):
            yield None, name, value
        elif isinstance(value, Mapping):
            slots = [value.get(weight.path, value.get(part._var_key(weight))) for weight in weights]
            yield from _paired(weights, name, slots)
        else:
            yield from _paired(weights, name, value)


def _paired(weights: Sequence[Any], key: str, slots: Any) -> Iterator[tuple[Any, str, Any]]:
    if isinstance(slots, list | tuple) and len(slots) == len(weights):
        pairs = zip(weights, slots, strict=True)
        yield from ((weight, key, slot) for weight, slot in pairs if isinstance(slot, keras.Variable))


def no_decay_pattern(optimizer: Any) -> str | None:
    """For the names of the weights that are excluded from weight decay."""
    pattern = getattr(core(optimizer), "_exclude_from_weight_decay_pattern", None)
    return None if pattern is None else str(pattern.pattern)


def no_decay_keys(optimizer: Any) -> set[Any]:
    """Keras' keys for the weights that are excluded from weight decay one by one."""
    return set(getattr(core(optimizer), "_exclude_from_weight_decay", ()))


def skips_weight_decay(optimizer: Any, weight: Any) -> bool:
    if not (excluded := no_decay_keys(optimizer)):
        return False
    return core(optimizer)._var_key(weight) in excluded


def step_count(optimizer: Any) -> int:
    return int(keras.ops.convert_to_numpy(tensor_of(counter_of(optimizer))))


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
