"""Living with `tf.function`: being called inside a user's own, and its warning about new traces."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def retracing_expected() -> Iterator[None]:
    """Each edit needs a trace. At the fifth, TensorFlow would print a warning that the user can do nothing about."""
    logger, thread = logging.getLogger("tensorflow"), threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread or "triggered tf.function retracing" not in str(record.msg)

    logger.addFilter(passes)
    try:
        yield
    finally:
        logger.removeFilter(passes)
