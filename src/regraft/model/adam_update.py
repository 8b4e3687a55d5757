"""Adam's update as one operation for each weight, where the backend has one.

Keras' own is about forty, which makes half of a model's trace. The formula is the same.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
from keras import ops

from regraft.backend import backend
from regraft.model.internals import inner_optimizer, moments_of, replacing_update


@contextmanager
def fused_adam(optimizers: Sequence[Any]) -> Iterator[None]:
    """A scope for a trace, under no strategy. It leaves other optimizers alone."""
    with ExitStack() as scopes:
        for inner in dict.fromkeys(map(inner_optimizer, optimizers)) if backend.fuses_adam else ():
            is_adam = type(inner) in (keras.optimizers.Adam, keras.optimizers.AdamW)
            if is_adam and not inner.amsgrad and "update_step" not in vars(inner):
                scopes.enter_context(replacing_update(inner, partial(_update, inner)))
        yield


def _update(optimizer: Any, of_keras: Callable[..., None], gradients: Any, weights: Any, rate: Any) -> None:
    """Keras squares the rows of a sparse gradient before it sums those that repeat, so that stays with Keras."""
    pairs = list(zip(gradients, weights, strict=True))
    fuses = [weight.dtype == "float32" and backend.is_dense(gradient) for gradient, weight in pairs]
    if others := [pair for pair, is_fused in zip(pairs, fuses, strict=True) if not is_fused]:
        of_keras(*zip(*others, strict=True), rate)
    numbers = rate, optimizer.beta_1, optimizer.beta_2, optimizer.epsilon, optimizer.iterations + 1
    backend.apply_adam(
        [
            (weight, *moments_of(optimizer, weight), ops.cast(gradient, "float32"))
            for (gradient, weight), is_fused in zip(pairs, fuses, strict=True)
            if is_fused
        ],
        *(ops.cast(each, "float32") for each in numbers),
    )
