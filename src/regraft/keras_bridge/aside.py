"""Running a function on a thread of its own. Keras keeps its scopes and counters per thread, so none is open there."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def aside(function: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1, "regraft-aside") as thread:
        return thread.submit(function).result()
