"""Second moments for new weights, from the gradients of their first batch.

A typical second moment is too small where the edit has raised the loss: Adam's steps were then up to four times the
learning rate. It is too large for a body that is unfrozen after its head has trained: that would hardly move for
thousands of steps. A trial step that is taken back shows the gradients, with no further trace.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from keras import ops

from regraft.backend import backend
from regraft.model.internals import SECOND_MOMENT, SECOND_MOMENTS, inner_optimizer, state_of
from regraft.model.optimizers import step_count
from regraft.model.steps import Stepper
from regraft.state.editor_state import EditorState
from regraft.training.rollback import Rollback
from regraft.weights.optimizer_set import OptimizerSet
from regraft.weights.weight_cache import Weight

_MOST_OVER_THE_BATCH = 10
"""How far a guess may stay above the first batch's mean square, since that batch may be an easy one."""


def size_second_moments(state: EditorState, stepper: Stepper, step: Callable[[], object]) -> None:
    """Brings the second moments that are only a guess to what a new Adam would go by. `step` trains one batch."""
    optimizers = state.optimizers
    if not (guessed := _guessed(optimizers, state.revision.tags)):
        return
    found: dict[tuple[int, int], tuple[Any, dict[str, Any], Any]] = {}

    def empty(optimizer: Any) -> None:  # Beside a large guess, small gradients would be lost in rounding.
        for key, slots in _moments_of(optimizer, guessed).items():
            if (id(optimizer), key) not in found:
                found[id(optimizer), key] = optimizer, slots, backend.read(slot := slots[SECOND_MOMENT])
                slot.assign(ops.zeros(slot.shape, slot.dtype))

    rollback = Rollback(state, stepper.model)
    rollback.keep(0, 0)
    try:
        with rollback.during_step(), optimizers.watched(empty), stepper.own_metrics():
            step()
        after = [backend.read(slots[SECOND_MOMENT]) for _, slots, _ in found.values()]
    finally:
        rollback.restore()
    for (optimizer, slots, old), new in zip(found.values(), after, strict=True):
        _size_moment(slots, old, _filled(optimizer) * new / (1 - inner_optimizer(optimizer).beta_2))
    for weight in guessed.values():
        weight.guessed_moments = False


def _guessed(optimizers: OptimizerSet, weights: Iterable[Weight]) -> dict[int, Weight]:
    """By the ids of their variables."""
    if not any(_is_like_adam(each.optimizer) for each in optimizers):
        return {}
    return {id(weight.variable): weight for weight in weights if weight.guessed_moments}


def _is_like_adam(optimizer: Any) -> bool:
    return getattr(inner_optimizer(optimizer), "beta_2", None) is not None


def _moments_of(optimizer: Any, guessed: Mapping[int, Weight]) -> dict[int, dict[str, Any]]:
    """Its second moments for each of those, by kind. AMSGrad keeps the largest so far, too."""
    found: dict[int, dict[str, Any]] = {}
    for variable, kind, slot in state_of(optimizer) if guessed and _is_like_adam(optimizer) else ():
        if id(variable) in guessed and kind in SECOND_MOMENTS:
            found.setdefault(id(variable), {})[kind] = slot
    return {key: slots for key, slots in found.items() if SECOND_MOMENT in slots}


def _filled(optimizer: Any) -> float:
    """The share of a steady gradient's square that a second moment has reached by now. Adam divides by it."""
    inner = inner_optimizer(optimizer)
    return float(1 - inner.beta_2 ** (step_count(inner) // (inner.gradient_accumulation_steps or 1)))


def _size_moment(slots: Mapping[str, Any], old: Any, squares: Any) -> None:
    # One batch says little of a single entry, so none is taken to be below the mean. With no gradient it says nothing.
    mean = ops.mean(squares)
    sized = ops.maximum(ops.minimum(old, _MOST_OVER_THE_BATCH * mean), ops.maximum(squares, mean))
    sized = ops.where(ops.logical_and(ops.isfinite(sized), mean > 0), sized, old)
    for slot in slots.values():
        slot.assign(ops.copy(sized))
