"""Second moments for new weights, from the gradients of their first batch.

A typical second moment is too small where the edit has raised the loss: Adam's steps were then up to four times the
learning rate. A trial step that is taken back shows the gradients, and needs no further trace.
"""

from collections.abc import Iterable
from typing import Any

from keras import ops

from regraft.keras_bridge.optimizers import ADAM_MOMENT, core
from regraft.keras_bridge.steps import Stepper
from regraft.keras_bridge.variables import read
from regraft.training.rollback import Rollback
from regraft.weights.cache import Weight


def prime(stepper: Stepper, weights: Iterable[Weight], batch: Any) -> None:
    """Raises the second moments that are only a guess to what a new Adam would go by."""
    decay = getattr(core(stepper.model.optimizer), "beta_2", None)
    guessed = [weight for weight in weights if weight.guessed_moments and ADAM_MOMENT in weight.slots]
    if not guessed or decay is None:
        return
    slots = [weight.slots[ADAM_MOMENT] for weight in guessed]
    before, rollback = [read(slot) for slot in slots], Rollback(stepper.model)
    rollback.keep(0, 0)
    try:
        with stepper.own_metrics():
            stepper.train(batch)
        after = [read(slot) for slot in slots]
    finally:
        rollback.restore()
    for weight, slot, old, new in zip(guessed, slots, before, after, strict=True):
        squares = (new - decay * old) / (1 - decay)
        # One batch says little of a single entry, so none is taken to be below the mean.
        sized = ops.maximum(old, ops.maximum(squares, ops.mean(squares)))
        slot.assign(ops.where(ops.isfinite(sized), sized, old))
        weight.guessed_moments = False
