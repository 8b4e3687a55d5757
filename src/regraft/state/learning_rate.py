"""Reading and setting the learning rate."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import keras
import numpy as np

from regraft.errors import EditError, cause_of, quoted, refusing, suggest
from regraft.model.internals import counter_of, inner_optimizer
from regraft.model.optimizers import Schedule, schedule_of, set_rate, step_count
from regraft.model.out_of_memory import out_of_memory_in
from regraft.weights.optimizer_set import OptimizerSet


@keras.saving.register_keras_serializable(package="regraft")
class Restarted(keras.optimizers.schedules.LearningRateSchedule):
    """A schedule whose step 0 is the optimizer's step `start`. To Keras' files it is that schedule itself.

    It is registered for the files that name it.
    """

    def __init__(self, schedule: Any, start: int) -> None:
        self.schedule = keras.saving.deserialize_keras_object(schedule) if isinstance(schedule, dict) else schedule
        self.start = start

    def __call__(self, step: Any) -> Any:
        return self.schedule(keras.ops.subtract(step, self.start))

    def get_config(self) -> dict[str, Any]:
        return dict(self.schedule.get_config())

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.schedule.__class__


def count_from_restart(optimizer: Any) -> None:
    """Has the files that Keras writes count steps from the schedule's start, since Keras has none that starts late."""
    if isinstance(schedule_of(optimizer), Restarted):
        for part in (optimizer, inner_optimizer(optimizer)):
            vars(part).update(save_own_variables=partial(_save, part), load_own_variables=partial(_load, part))


def _save(optimizer: Any, store: Any) -> None:
    type(optimizer).save_own_variables(optimizer, values := dict[str, Any]())
    for key, value in _shifted(optimizer, values, -1).items():
        store[key] = value


def _load(optimizer: Any, store: Any) -> None:
    type(optimizer).load_own_variables(optimizer, _shifted(optimizer, {key: store[key] for key in store.keys()}, 1))  # noqa: SIM118


def _shifted(optimizer: Any, values: dict[str, Any], sign: int) -> dict[str, Any]:
    schedule, counter = schedule_of(optimizer), counter_of(optimizer)
    key = next(str(at) for at, each in enumerate(optimizer.variables) if each is counter)
    if not isinstance(schedule, Restarted) or key not in values:
        return values
    return {**values, key: np.asarray(values[key]) + sign * schedule.start}


def from_the_start(optimizer: Any) -> None:
    """Puts the schedule of an optimizer whose step count is 0 again at its own step 0."""
    if isinstance(schedule := schedule_of(optimizer), Restarted):
        set_rate(optimizer, schedule.schedule)


def current_rate(optimizer: Any) -> float:
    return _number_from(lambda: optimizer.learning_rate)


def _number_from(rate: Callable[[], Any]) -> float:
    """Keras' schedules take anything for a setting, and fail when they are called."""
    try:
        return float(str(keras.ops.convert_to_numpy(rate())))  # Through text, so that a float32 0.001 reads as 0.001.
    except Exception as error:
        if out_of_memory_in(error):
            raise
        raise EditError(f"the learning rate's schedule gives no number. {cause_of(error)}") from error


def change_rates(optimizers: OptimizerSet, rate: Any) -> bool:
    """A number is the first one's, and the others keep their ratios to it. A dict has a rate for each that it names.

    Returns whether traced steps are out of date.
    """
    by_name = {each.name: each.optimizer for each in optimizers.at_work or [optimizers.main()]}
    for each in rate.values() if isinstance(rate, Mapping) else [rate]:
        _check_rate(each)
    now = {name: current_rate(optimizer) for name, optimizer in by_name.items()}
    if first := next(iter(now.values())):  # A schedule may be at zero only for the moment.
        known = {name: each / first for name, each in now.items() if each or not schedule_of(by_name[name])}
        optimizers.ratios = {**optimizers.ratios, **known}
    ratios = {name: optimizers.ratios.get(name, 1.0) for name in by_name}
    if isinstance(rate, Mapping):
        if unknown := [str(name) for name in rate if name not in by_name]:
            hint = suggest(unknown[0], by_name)
            raise EditError(f'Cannot set the learning rate of "{unknown[0]}": there is no such optimizer. {hint}')
    elif not isinstance(rate, Schedule):
        rate = {name: float(rate) * ratio for name, ratio in ratios.items()}
    elif all(math.isclose(ratio, 1, rel_tol=1e-5) for ratio in ratios.values()):
        rate = dict.fromkeys(by_name, rate)
    else:
        raise EditError(
            f"Cannot give {quoted(by_name)} one schedule, since their learning rates differ. Assign a dict with a "
            "schedule for each of these names."
        )
    outdated = [_change_rate(by_name[name], each) for name, each in rate.items()]
    return any(outdated)


def _check_rate(rate: Any) -> None:
    if isinstance(rate, Schedule):
        with refusing("set the learning rate"):
            _number_from(lambda: rate(keras.ops.convert_to_tensor(0, "int")))
    elif isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= float(rate) < math.inf:
        raise EditError(
            f"Cannot set the learning rate to {rate!r}: it is a number from 0 up, or a LearningRateSchedule."
        )


def _change_rate(optimizer: Any, rate: Any) -> bool:
    if not isinstance(rate, Schedule):
        return set_rate(optimizer, float(rate))
    start, rate = step_count(optimizer), rate.schedule if isinstance(rate, Restarted) else rate
    set_rate(optimizer, Restarted(rate, start) if start else rate)
    count_from_restart(optimizer)
    return True


def has_run_down(optimizer: Any, *, steps_ago: int) -> bool:
    """Whether the rate has fallen to zero for good. A warm-up that starts from zero has not."""
    step, schedule = step_count(optimizer) - steps_ago, schedule_of(optimizer)
    if step <= 0:
        return False
    rates = [schedule(step), schedule(step + 1)] if schedule else [optimizer.learning_rate]
    return all(float(keras.ops.convert_to_numpy(rate)) < 1e-12 for rate in rates)
