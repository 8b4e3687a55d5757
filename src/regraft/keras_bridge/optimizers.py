"""Passing an optimizer's state on to a new one. An optimizer serves only the variables that it was built with."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import keras

from regraft.backend import backend
from regraft.errors import EditError, cause_of
from regraft.keras_bridge.adoption import alias
from regraft.keras_bridge.hollow import Hollow, hollow
from regraft.keras_bridge.internals import (
    FIRST_MOMENT,
    MOVING_AVERAGE,
    SECOND_MOMENT,
    core,
    counter_of,
    give_rate_variable,
    no_decay_pattern,
    optimized_weights,
    rate_of,
    set_optimizer_strategy,
    shape_and_dtype,
    skips_weight_decay,
    state_of,
    track_slot,
)
from regraft.keras_bridge.optimizer_parts import optimizer_attributes, without_rate
from regraft.keras_bridge.placement import is_in_place
from regraft.keras_bridge.stock import is_stock
from regraft.keras_bridge.variables import copy_of

_BUILDS_HOLLOW: dict[object, bool] = {}

_ADAM_SLOTS = {"momentum": FIRST_MOMENT, "velocity": SECOND_MOMENT}


def mirrors_of(optimizer: Any) -> set[str]:
    """The slots that hold a version of the weight itself."""
    return {MOVING_AVERAGE, *([FIRST_MOMENT] if "ScheduleFree" in type(core(optimizer)).__name__ else [])}


def successor(optimizer: Any, *, share: bool = True, from_step_zero: bool = False) -> Any:
    """An unbuilt optimizer with the same settings, step count and learning rate: the same variables, or copies."""
    inner, rate = core(optimizer), rate_of(optimizer)
    constant = isinstance(rate, keras.Variable)
    # Making two variables only to replace them would be half of the cost, and this runs in every edit.
    borrows = share and is_stock(type(inner))
    first_rate = rate if not constant else float if borrows else 0.0  # Keras makes no variable for a function.
    try:
        with backend.reusing(counter_of(inner)) if borrows else nullcontext():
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


def moved_here(optimizer: Any) -> Any:
    """An unbuilt optimizer, with its step count and rate on the device or under the strategy that is in scope."""
    for variable in optimizer.variables:
        if not is_in_place(variable):
            alias(variable, copy_of(variable))
    if (strategy := backend.strategy()) is not None:
        set_optimizer_strategy(optimizer, strategy)
    return optimizer


def serves_any(optimizer: Any, weights: Sequence[Any]) -> bool:
    return bool({id(each) for each in optimized_weights(core(optimizer))} & {id(each) for each in weights})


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
    inner = core(optimizer)
    if no_decay:
        pattern, already = no_decay_pattern(inner), [each for each in weights if skips_weight_decay(inner, each)]
        inner.exclude_from_weight_decay([*no_decay, *already], [pattern] if pattern else None)
    made = Hollow()
    if _builds_hollow(optimizer, weights):
        with hollow() as made, _moments_handed_over(inner, earlier):
            optimizer.build(list(weights))
    else:
        optimizer.build(list(weights))
    optimizer.built = True
    for weight, key, variable in state_of(optimizer):
        kept = earlier(weight, key)
        if kept is not None and tuple(kept.shape) == tuple(variable.shape):
            alias(variable, kept)
        elif key == MOVING_AVERAGE:
            made.fill(variable)
            variable.assign(
                backend.read(weight)
            )  # An average that began at zero would later be written over the weight.
        elif key in typical:
            made.fill(variable)
            variable.assign(
                keras.ops.full(variable.shape, keras.ops.cast(typical[key], variable.dtype), variable.dtype)
            )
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


def _builds_hollow(optimizer: Any, weights: Sequence[Any]) -> bool:
    """Keras' own optimizers go by which settings are on and which kinds of weight there are, so they are tried once."""
    inner = core(optimizer)
    if not is_stock(type(inner)):
        return _try_hollow(optimizer, weights)
    switched_on = (name for name, value in vars(inner).items() if isinstance(value, bool | int | float) and value)
    kinds = ((weight.ndim, shape_and_dtype(weight)[1], weight.overwrite_with_gradient) for weight in weights)
    case = type(optimizer), type(inner), frozenset(switched_on), frozenset(kinds)
    if case not in _BUILDS_HOLLOW:
        _BUILDS_HOLLOW[case] = _try_hollow(optimizer, weights)
    return _BUILDS_HOLLOW[case]


def _try_hollow(optimizer: Any, weights: Sequence[Any]) -> bool:
    """Tried on a stand-in, since a failure leaves an optimizer half built. Nadam fails, for one."""
    stand_in = successor(optimizer)
    try:
        with hollow():
            stand_in.build(list(weights))
    except (ValueError, AttributeError):
        return False
    return True
