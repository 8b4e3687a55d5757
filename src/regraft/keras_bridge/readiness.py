"""Having a model make what Keras puts off until its first batch."""

from typing import Any

import keras

from regraft.keras_bridge.privates import Use
from regraft.keras_bridge.symbols import trace_shapes
from regraft.keras_bridge.verdict import trusts


def build_for(model: Any, batch: Any) -> None:
    """Builds its losses, metrics and optimizer. Nothing is computed."""
    if trusts(Use.ROUTINES):
        model._symbolic_build(data_batch=batch)
        return

    def symbolic(part: Any) -> Any:
        return None if part is None else keras.KerasTensor(part.shape, keras.backend.standardize_dtype(part.dtype))

    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(keras.tree.map_structure(symbolic, batch))
    outputs = trace_shapes(model, x)
    for method in (model.compute_metrics, model.compute_loss):
        trace_shapes(method, x, y, outputs, sample_weight=sample_weight)
    if model.optimizer is not None and not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)


def count_as_called(model: Any) -> None:
    """Keras exports only a model that has been called, to learn the inputs' shapes, which a graph has."""
    if trusts(Use.ROUTINES):
        model._called = True
    else:
        model(model.inputs[0] if isinstance(model, keras.Sequential) else model.input)
