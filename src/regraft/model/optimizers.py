"""An optimizer's settings and state, and passing them on to a new one, since each serves one set of variables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import keras

from regraft.backend import backend
from regraft.errors import EditError, cause_of
from regraft.graph.structure import Json
from regraft.model.config_names import is_stock
from regraft.model.copying import serialize
from regraft.model.internals import (
    FIRST_MOMENT,
    MOVING_AVERAGE,
    SECOND_MOMENT,
    counter_of,
    give_rate_variable,
    give_routes,
    give_schedule,
    inner_optimizer,
    no_decay_pattern,
    optimized_weights,
    rate_of,
    routes_of,
    set_optimizer_strategy,
    shape_and_dtype,
    skips_weight_decay,
    state_of,
    track_slot,
)
from regraft.model.keras_context import is_in_place
from regraft.model.variables import UnallocatedVariables, alias, copy_of, unallocated

Schedule = keras.optimizers.schedules.LearningRateSchedule
_NO_SETTINGS = ("built", "name", "save_own_variables", "load_own_variables", "build", "apply")
_BUILDS_UNALLOCATED: dict[object, bool] = {}
_ADAM_SLOTS = {"momentum": FIRST_MOMENT, "velocity": SECOND_MOMENT}


# Settings


def has_loss_scaling(optimizer: Any) -> bool:
    return inner_optimizer(optimizer) is not optimizer


def is_multi(optimizer: Any) -> bool:
    """Whether it is a `MultiOptimizer`, which Keras 3.13 does not have."""
    return isinstance(inner_optimizer(optimizer), getattr(keras.optimizers, "MultiOptimizer", ()))


def averages_weights(optimizer: Any) -> bool:
    inner = inner_optimizer(optimizer)
    return any(each.use_ema for each in (inner.optimizers if is_multi(inner) else [inner]))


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
    inner, variable = inner_optimizer(optimizer), rate_variable(optimizer)
    if isinstance(rate, Schedule):
        give_schedule(inner, rate)
    elif variable is not None:
        variable.assign(rate)
        return False
    else:
        arguments = {"name": "learning_rate", "trainable": False, "aggregation": "only_first_replica"}
        give_rate_variable(inner, keras.Variable(rate, dtype=keras.config.floatx(), **arguments))
    return True


def without_rate(optimizer: Any) -> Any:
    """A stand-in that gives the config even where a schedule has none. It shares all else with the optimizer."""
    inner, rate = inner_optimizer(optimizer), rate_of(optimizer)
    stand_in = object.__new__(type(inner))
    vars(stand_in).update({name: None if value is rate else value for name, value in vars(inner).items()})
    return stand_in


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


def optimizer_settings(optimizer: Any) -> tuple[Json, Any]:
    """The settings, and the learning rate: a number, a schedule or a function."""
    inner = inner_optimizer(optimizer_like(optimizer, share=False))
    rate, entry = rate_of(inner), serialize(without_rate(inner))
    entry["config"].pop("learning_rate", None)
    if is_stock(type(inner)):  # On PyTorch, Keras swaps classes of that backend in for its public ones.
        entry |= {"module": "keras.optimizers", "registered_name": None}
    scaling = None
    if has_loss_scaling(optimizer):
        scaling = {"initial_scale": optimizer.initial_scale, "dynamic_growth_steps": optimizer.dynamic_growth_steps}
    settings = {
        "optimizer": entry,
        "attributes": {name: value for name, value in plain_settings(inner).items() if name not in entry["config"]},
        "no_decay_pattern": no_decay_pattern(inner),
        "loss_scaling": scaling,
    }
    return settings, float(keras.ops.convert_to_numpy(rate)) if isinstance(rate, keras.Variable) else rate


def with_optimizer_settings(optimizer: Any, settings: Json, rate: Any, step: int) -> Any:
    """An optimizer with what `optimizer_settings` gave. `optimizer` was made from the config in `settings`."""
    for name, default in plain_settings(optimizer).items():
        if type(value := settings["attributes"].get(name)) is type(default):
            setattr(optimizer, name, value)
    if pattern := settings["no_decay_pattern"]:
        optimizer.exclude_from_weight_decay(var_names=[pattern])
    counter_of(optimizer).assign(step)
    if not is_multi(optimizer):
        optimizer.learning_rate = rate
    if scaling := settings["loss_scaling"]:
        scale, steps = float(scaling["initial_scale"]), int(scaling["dynamic_growth_steps"])
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, scale, steps)
    return optimizer_like(optimizer)  # It is made with its rate, so it has no variable for one that it does not use.


# State


def weight_like_slots(optimizer: Any) -> set[str]:
    """The slots that hold a version of the weight itself."""
    return {MOVING_AVERAGE, *([FIRST_MOMENT] if "ScheduleFree" in type(inner_optimizer(optimizer)).__name__ else [])}


def optimizer_like(optimizer: Any, *, share: bool = True, from_step_zero: bool = False) -> Any:
    """An unbuilt optimizer with the same settings, step count and learning rate: the same variables, or copies.

    That of a `MultiOptimizer` is yet to be given its routes.
    """
    inner, rate = inner_optimizer(optimizer), rate_of(optimizer)
    constant = isinstance(rate, keras.Variable)
    # Making two variables only to replace them would be half of the cost, and this runs in every edit.
    borrows = share and is_stock(type(inner)) and not is_multi(inner)
    first_rate = rate if not constant else float if borrows else 0.0  # Keras makes no variable for a function.
    try:
        with backend.reusing(counter_of(inner)) if borrows else nullcontext():
            if is_multi(inner):
                fresh = type(inner)(None, inner.loss_scale_factor)
            else:
                fresh = type(inner).from_config({**without_rate(inner).get_config(), "learning_rate": first_rate})
    except (TypeError, NotImplementedError) as error:
        raise EditError(
            f"each edit needs a new {type(inner).__name__}, so give it a get_config() that makes one. {cause_of(error)}"
        ) from error
    for name, value in {"name": inner.name, **optimizer_attributes(inner)}.items():
        if name in vars(fresh) and vars(fresh)[name] is not value:
            setattr(fresh, name, value)
    if borrows and constant:
        placeholder = object.__new__(type(rate))
        alias(placeholder, rate)
        give_rate_variable(fresh, placeholder)
    for part_of in (counter_of, rate_of) if constant else (counter_of,):
        alias(part_of(fresh), part_of(inner) if share else copy_of(part_of(inner)))
    if from_step_zero:
        counter_of(fresh).assign(0)
    if pattern := no_decay_pattern(inner):
        fresh.exclude_from_weight_decay(var_names=[pattern])
    if inner is optimizer:
        return fresh
    return type(optimizer)(fresh, optimizer.initial_scale, optimizer.dynamic_growth_steps, name=optimizer.name)


def start_over(optimizer: Any) -> None:
    """Makes it unbuilt, in place. Keras builds an optimizer once, for one list of weights."""
    fresh = optimizer_like(optimizer)
    if is_multi(optimizer):
        give_routes(fresh, routes_of(optimizer))
    vars(optimizer).update(vars(fresh))


def moved_here(optimizer: Any) -> Any:
    """An unbuilt optimizer, with its step count and rate on the device or under the strategy that is in scope."""
    for variable in optimizer.variables:
        if not is_in_place(variable):
            alias(variable, copy_of(variable))
    if (strategy := backend.strategy()) is not None:
        set_optimizer_strategy(optimizer, strategy)
    return optimizer


def serves_any(optimizer: Any, weights: Sequence[Any]) -> bool:
    return not set(map(id, weights)).isdisjoint(map(id, optimized_weights(inner_optimizer(optimizer))))


def build_optimizer(
    optimizer: Any,
    weights: Sequence[Any],
    no_decay: Sequence[Any],
    earlier: Callable[[Any | None, str], Any | None],
    typical: Mapping[str, Any],
) -> None:
    """Builds `optimizer` in place. Each variable is the one that `earlier(weight, key)` gives, or else a new one.

    A new slot is filled with the `typical` value for its key, if there is one.
    """
    inner = inner_optimizer(optimizer)
    if no_decay:
        pattern, already = no_decay_pattern(inner), [each for each in weights if skips_weight_decay(inner, each)]
        inner.exclude_from_weight_decay([*no_decay, *already], [pattern] if pattern else None)
    made = UnallocatedVariables()
    build = type(optimizer).build  # The object's own may be what has called this.
    if not is_multi(optimizer) and _builds_unallocated(optimizer, weights):
        with unallocated() as made, _moments_handed_over(inner, earlier):
            build(optimizer, list(weights))
    else:
        build(optimizer, list(weights))
    optimizer.built = True
    for weight, key, variable in state_of(optimizer):
        kept = earlier(weight, key)
        if kept is not None and tuple(kept.shape) == tuple(variable.shape):
            alias(variable, kept)
        elif key == MOVING_AVERAGE:  # An average that began at zero would later be written over the weight.
            made.fill(variable)
            variable.assign(backend.read(weight))
        elif key in typical:
            made.fill(variable)
            value = keras.ops.cast(typical[key], variable.dtype)
            variable.assign(keras.ops.full(variable.shape, value, variable.dtype))
    made.fill_rest()


@contextmanager
def _moments_handed_over(optimizer: Any, earlier: Callable[[Any, str], Any | None]) -> Iterator[None]:
    """Adam gets the moments that there are, since making placeholders for them would be most of a build."""
    make = optimizer.add_variable_from_reference

    def find(reference_variable: Any, name: str | None = None, **settings: Any) -> Any:
        kept = earlier(reference_variable, _ADAM_SLOTS[name]) if name in _ADAM_SLOTS else None
        if kept is None or tuple(kept.shape) != tuple(reference_variable.shape):
            return make(reference_variable, name=name, **settings)
        track_slot(optimizer, kept)
        return kept

    if type(optimizer) in (keras.optimizers.Adam, keras.optimizers.AdamW):
        vars(optimizer)["add_variable_from_reference"] = find
    try:
        yield
    finally:
        vars(optimizer).pop("add_variable_from_reference", None)


def _builds_unallocated(optimizer: Any, weights: Sequence[Any]) -> bool:
    """Keras' own optimizers go by which settings are on and which kinds of weight there are, so they are tried once."""
    inner = inner_optimizer(optimizer)
    if not is_stock(type(inner)):
        return _try_unallocated(optimizer, weights)
    switched_on = (name for name, value in vars(inner).items() if isinstance(value, bool | int | float) and value)
    kinds = ((weight.ndim, shape_and_dtype(weight)[1], weight.overwrite_with_gradient) for weight in weights)
    case = type(optimizer), type(inner), frozenset(switched_on), frozenset(kinds)
    if case not in _BUILDS_UNALLOCATED:
        _BUILDS_UNALLOCATED[case] = _try_unallocated(optimizer, weights)
    return _BUILDS_UNALLOCATED[case]


def _try_unallocated(optimizer: Any, weights: Sequence[Any]) -> bool:
    """Tried on a stand-in, since a failure leaves an optimizer half built. Nadam fails, for one."""
    stand_in = optimizer_like(optimizer)
    try:
        with unallocated():
            stand_in.build(list(weights))
    except (ValueError, AttributeError):
        return False
    return True
