"""Second moments for new weights, from the gradients of their first batch.

A typical second moment is too small where the edit has raised the loss: Adam's steps were then up to four times the
learning rate. An eager step shows its gradients. Of a compiled one, a trial that is taken back does, with no further
trace.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from keras import ops

from regraft.keras_bridge.optimizer_parts import core
from regraft.keras_bridge.optimizers import ADAM_MOMENT
from regraft.keras_bridge.steps import Stepper
from regraft.keras_bridge.updates import before_update, dense
from regraft.keras_bridge.variables import read
from regraft.training.rollback import Rollback
from regraft.weights.cache import Weight


def prime(stepper: Stepper, weights: Iterable[Weight], step: Callable[[], object]) -> None:
    """Raises the second moments that are only a guess to what a new Adam would go by. `step` trains one batch."""
    if not (guessed := _guessed(stepper, weights)):
        return
    decay, slots = core(stepper.model.optimizer).beta_2, [weight.slots[ADAM_MOMENT] for weight in guessed]
    before, rollback = [read(slot) for slot in slots], Rollback(stepper.model)
    rollback.keep(0, 0)
    try:
        with stepper.own_metrics():
            step()
        after = [read(slot) for slot in slots]
    finally:
        rollback.restore()
    for weight, old, new in zip(guessed, before, after, strict=True):
        _raise_moment(weight, old, (new - decay * old) / (1 - decay))
        weight.guessed_moments = False


@contextmanager
def priming(stepper: Stepper, weights: Iterable[Weight]) -> Iterator[None]:
    """The same, within an eager step."""
    guessed = {id(weight.variable): weight for weight in _guessed(stepper, weights)}

    def look(variable: Any, gradient: Any) -> None:
        if weight := guessed.get(id(variable)):
            old = read(weight.slots[ADAM_MOMENT])
            _raise_moment(weight, old, ops.square(ops.cast(dense(gradient), old.dtype)))

    with before_update(stepper.model.optimizer, look):
        yield
    for weight in guessed.values():
        weight.guessed_moments = False


def _guessed(stepper: Stepper, weights: Iterable[Weight]) -> list[Weight]:
    if getattr(core(stepper.model.optimizer), "beta_2", None) is None:
        return []
    return [weight for weight in weights if weight.guessed_moments and ADAM_MOMENT in weight.slots]


def _raise_moment(weight: Weight, old: Any, squares: Any) -> None:
    # One batch says little of a single entry, so none is taken to be below the mean.
    sized = ops.maximum(old, ops.maximum(squares, ops.mean(squares)))
    weight.slots[ADAM_MOMENT].assign(ops.where(ops.isfinite(sized), sized, old))
