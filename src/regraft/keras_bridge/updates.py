"""Seeing the gradients of an eager step, just before the optimizer applies them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from regraft.keras_bridge.optimizer_parts import core


@contextmanager
def before_update(optimizer: Any, look: Callable[[Any, Any], None]) -> Iterator[None]:
    """Calls `look(variable, gradient)` with each gradient as the update gets it: unscaled and clipped."""
    inner = core(optimizer)
    update = inner._backend_update_step

    def looking(gradients: Any, variables: Any, *args: Any, **kwargs: Any) -> Any:
        for variable, gradient in zip(variables, gradients, strict=True):
            look(variable, gradient)
        return update(gradients, variables, *args, **kwargs)

    vars(inner)["_backend_update_step"] = looking
    try:
        yield
    finally:
        del vars(inner)["_backend_update_step"]


def dense(gradient: Any) -> Any:
    """An Embedding's gradient comes as slices."""
    return sys.modules["tensorflow"].convert_to_tensor(gradient)
