"""The layers that the page offers to insert."""

from typing import Any

import keras

from regraft.errors import EditError, cause_of, suggest
from regraft.graph.names import free_name, stem_of
from regraft.graph.structure import Graph

PALETTE: dict[str, dict[str, Any]] = {
    "Dense": {"units": 64, "activation": "relu"},
    "Dropout": {"rate": 0.2},
    "Activation": {"activation": "relu"},
    "BatchNormalization": {},
    "LayerNormalization": {},
    "GaussianNoise": {"stddev": 0.1},
    "Conv1D": {"filters": 16, "kernel_size": 3, "padding": "same", "activation": "relu"},
    "Conv2D": {"filters": 16, "kernel_size": 3, "padding": "same", "activation": "relu"},
    "MaxPooling1D": {"pool_size": 2},
    "MaxPooling2D": {"pool_size": 2},
    "AveragePooling2D": {"pool_size": 2},
    "GlobalAveragePooling1D": {},
    "GlobalAveragePooling2D": {},
    "Flatten": {},
    "Reshape": {"target_shape": [-1, 1]},
    "LSTM": {"units": 32, "return_sequences": True},
    "GRU": {"units": 32, "return_sequences": True},
}


def make_layer(class_name: str, settings: dict[str, Any], graph: Graph) -> Any:
    """A layer from the palette. It is named here, since on the page's thread Keras' names start again at `dense`."""
    if class_name not in PALETTE:
        raise EditError(f'there is no "{class_name}" in the palette. {suggest(class_name, PALETTE)}')
    try:
        return getattr(keras.layers, class_name)(**{"name": free_name(stem_of(class_name), graph.nodes), **settings})
    except Exception as error:
        raise EditError(f"a {class_name} cannot have these settings. {cause_of(error)}") from error
