"""Second moments for new weights, from the gradients of their first batch.

A typical second moment is too small where the edit has raised the loss: Adam's steps were then up to four times the
learning rate. It is too large for a body that is unfrozen after its head has trained: that would hardly move for
thousands of steps. An eager step shows its gradients. Of a compiled one, a trial that is taken back does, with no
further trace.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from keras import ops

from regraft.backend import backend
from regraft.model.internals import SECOND_MOMENT, SECOND_MOMENTS, before_update, inner_optimizer
from regraft.model.optimizers import step_count
from regraft.model.steps import Stepper
from regraft.training.rollback import Rollback
from regraft.weights.weight_cache import Weight

_MOST_OVER_THE_BATCH = 10
"""How far a guess may stay above the first batch's mean square, since that batch may be an easy one."""


def size_second_moments(stepper: Stepper, weights: Iterable[Weight], step: Callable[[], object]) -> None:
    """Brings the second moments that are only a guess to what a new Adam would go by. `step` trains one batch."""
    if not (guessed := _guessed(stepper, weights)):
        return
    decay, slots = inner_optimizer(stepper.model.optimizer).beta_2, [weight.slots[SECOND_MOMENT] for weight in guessed]
    before, rollback = [backend.read(slot) for slot in slots], Rollback(stepper.model)
    rollback.keep(0, 0)
    try:
        for slot in slots:  # Beside a large guess, small gradients would be lost in rounding.
            slot.assign(ops.zeros(slot.shape, slot.dtype))
        with stepper.own_metrics():
            step()
        after = [backend.read(slot) for slot in slots]
    finally:
        rollback.restore()
    filled = _filled(stepper)
    for weight, old, new in zip(guessed, before, after, strict=True):
        _size_moment(weight, old, filled * new / (1 - decay))
        weight.guessed_moments = False


@contextmanager
def sizing_second_moments(stepper: Stepper, weights: Iterable[Weight]) -> Iterator[None]:
    """The same, within an eager step."""
    guessed = {id(weight.variable): weight for weight in _guessed(stepper, weights)}
    filled = _filled(stepper) if guessed else 1.0

    def look(variable: Any, gradient: Any) -> None:
        if weight := guessed.get(id(variable)):
            old = backend.read(weight.slots[SECOND_MOMENT])
            _size_moment(weight, old, filled * ops.square(ops.cast(backend.dense(gradient), old.dtype)))

    with before_update(stepper.model.optimizer, look):
        yield
    for weight in guessed.values():
        weight.guessed_moments = False


def _guessed(stepper: Stepper, weights: Iterable[Weight]) -> list[Weight]:
    if getattr(inner_optimizer(stepper.model.optimizer), "beta_2", None) is None:
        return []
    return [weight for weight in weights if weight.guessed_moments and SECOND_MOMENT in weight.slots]


def _filled(stepper: Stepper) -> float:
    """The share of a steady gradient's square that a second moment has reached by now. Adam divides by it."""
    optimizer = inner_optimizer(stepper.model.optimizer)
    return float(1 - optimizer.beta_2 ** (step_count(optimizer) // (optimizer.gradient_accumulation_steps or 1)))


def _size_moment(weight: Weight, old: Any, squares: Any) -> None:
    # One batch says little of a single entry, so none is taken to be below the mean. With no gradient it says nothing.
    mean = ops.mean(squares)
    sized = ops.maximum(ops.minimum(old, _MOST_OVER_THE_BATCH * mean), ops.maximum(squares, mean))
    sized = ops.where(ops.logical_and(ops.isfinite(sized), mean > 0), sized, old)
    for key in SECOND_MOMENTS.intersection(weight.slots):  # AMSGrad keeps the largest so far, too.
        weight.slots[key].assign(ops.copy(sized))
