"""Having a model make what Keras puts off until its first batch."""

from typing import Any


def build_for(model: Any, batch: Any) -> None:
    """Builds its losses, metrics and optimizer. Nothing is computed."""
    model._symbolic_build(data_batch=batch)


def count_as_called(model: Any) -> None:
    """Keras exports only a model that has been called, to learn the inputs' shapes, which a graph has."""
    model._called = True
