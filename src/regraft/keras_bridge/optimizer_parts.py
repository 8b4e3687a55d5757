"""What an optimizer holds. Where Keras' private names cannot be trusted, each part is known by what it is."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from regraft.keras_bridge.fetching import tensor_of
from regraft.keras_bridge.stock import is_stock
from regraft.keras_bridge.verdict import shares

Schedule = keras.optimizers.schedules.LearningRateSchedule

# A slot's key is the private name of its list in Keras 3.16, and stays that in every workspace.
STEPS, AVERAGE = "_iterations", "_model_variables_moving_average"
_KEYS = {
    "gradient_accumulator": "_accumulated_gradients",
    "accumulated_delta_var": "_accumulated_delta_vars",
    "accumulated_grad": "_accumulated_grads",
    "accumulator": "_accumulators",
    "average": AVERAGE,
    "average_gradient": "_average_gradients",
    "linear": "_linears",
    "momentum": "_momentums",
    "norm": "_u",
    "velocity": "_velocities",
    "velocity_hat": "_velocity_hats",
}
"""By the end of a slot's public name."""


def core(optimizer: Any) -> Any:
    """The optimizer that does the updates, inside any loss scaling."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def counter_of(optimizer: Any) -> Any:
    """The variable that counts its steps."""
    return core(optimizer)._iterations if shares() else core(optimizer).variables[0]


def rate_of(optimizer: Any) -> Any:
    """A variable, a schedule or a function."""
    inner = core(optimizer)
    if shares():
        return inner._learning_rate
    held = [value for name, value in vars(inner).items() if name.startswith("_") and callable(value)]
    schedule = next((each for each in held if isinstance(each, Schedule)), None)
    if schedule is None and isinstance(rate := inner.learning_rate, keras.Variable):
        return rate
    return schedule or held[0]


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
    if shares():
        return list(part._trainable_variables)
    own = set(map(id, part.variables))
    lists = (value for value in vars(part).values() if isinstance(value, list | tuple) and value)
    return next((list(each) for each in lists if isinstance(each[0], keras.Variable) and id(each[0]) not in own), [])


def state_of(optimizer: Any) -> Iterator[tuple[Any | None, str, Any]]:
    """Each variable of an optimizer: the weight that it belongs to (None for a counter), its key, and itself."""
    parts = {"": core(optimizer)} | ({"scaling.": optimizer} if core(optimizer) is not optimizer else {})
    for prefix, part in parts.items():
        for weight, key, variable in _state_by_name(part) if shares() else _state_by_kind(part):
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


def _state_by_kind(part: Any) -> Iterator[tuple[Any | None, str, Any]]:
    weights, own = weights_of(part), set(map(id, part.variables))
    is_inner, factors = core(part) is part, iter(("_r", "_c"))
    for name, value in list(vars(part).items()):
        if isinstance(value, keras.Variable):
            if value.name == "iteration":
                yield None, STEPS, value
            elif is_inner and value is not rate_of(part):
                yield None, "_u_product" if type(part).__name__ == "Nadam" else name, value
            elif not name.startswith("_"):
                yield None, name, value
            continue
        items = [value.get(weight.path) for weight in weights] if isinstance(value, Mapping) else value
        found = [entry for entry in _paired(weights, name, items) if id(entry[2]) in own]
        if found and found[0][2].name != "iteration":
            key = _key_of(part, name, found[0][2], factors) if name.startswith("_") else name
            yield from ((weight, key, slot) for weight, _, slot in found)


def _key_of(part: Any, name: str, slot: Any, factors: Iterator[str]) -> str:
    key = next((key for end, key in _KEYS.items() if slot.name.endswith(f"_{end}")), None)
    match next(base.__name__ for base in type(part).__mro__ if is_stock(base)), key:
        case "Optimizer", _ if key not in (AVERAGE, "_accumulated_gradients"):
            return name  # The user's own, which Keras cannot have renamed.
        case "Adafactor", None:
            return next(factors, name)
        case "Adafactor", "_velocities":
            return "_v"
        case "Adamax", "_momentums":
            return "_m"
    return key or name


def _paired(weights: Sequence[Any], key: str, slots: Any) -> Iterator[tuple[Any, str, Any]]:
    if isinstance(slots, list | tuple) and len(slots) == len(weights):
        pairs = zip(weights, slots, strict=True)
        yield from ((weight, key, slot) for weight, slot in pairs if isinstance(slot, keras.Variable))


def no_decay_pattern(optimizer: Any) -> str | None:
    """For the names of the weights that are excluded from weight decay."""
    attributes = vars(core(optimizer))
    held = [attributes.get("_exclude_from_weight_decay_pattern")] if shares() else attributes.values()
    return next((str(each.pattern) for each in held if isinstance(each, re.Pattern)), None)


def no_decay_keys(optimizer: Any) -> set[Any]:
    """Keras' keys for the weights that are excluded from weight decay one by one."""
    attributes = vars(core(optimizer))
    held = [attributes.get("_exclude_from_weight_decay")] if shares() else attributes.values()
    return {key for each in held if isinstance(each, set) for key in each}


def skips_weight_decay(optimizer: Any, weight: Any) -> bool:
    if not (excluded := no_decay_keys(optimizer)):
        return False
    if shares():
        return core(optimizer)._var_key(weight) in excluded
    asked = keras.optimizers.SGD(name="asked")
    asked.exclude_from_weight_decay([weight])
    return not excluded.isdisjoint(no_decay_keys(asked))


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
