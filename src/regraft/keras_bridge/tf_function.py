"""For code that a user may call inside their own `tf.function`."""

import sys
from typing import Any, TypeVar

import keras

F = TypeVar("F")


def is_tracing() -> bool:
    """Whether this is inside a `tf.function`."""
    return keras.backend.backend() == "tensorflow" and not sys.modules["tensorflow"].executing_eagerly()


def unconverted(function: F) -> F:
    """Within a `tf.function`, AutoGraph would rewrite it and all that it calls."""
    if keras.backend.backend() == "tensorflow":
        function = sys.modules["tensorflow"].autograph.experimental.do_not_convert(function)
    return function


def outside_trace() -> Any:
    return sys.modules["tensorflow"].init_scope()
