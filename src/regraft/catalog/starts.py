"""The values that a new layer starts with, where Keras has no default or one that would soon be changed."""

import re
from functools import lru_cache
from typing import Any

from regraft.catalog.classes import Family, stock_classes
from regraft.catalog.docstrings import descriptions_of
from regraft.catalog.signatures import annotation_of, parameters_of
from regraft.graph.structure import Json
from regraft.keras_bridge.stock import is_stock

_REQUIRED: dict[str, Any] = {
    "units": 64,
    "filters": 16,
    "kernel_size": 3,
    "pool_size": 2,
    "output_size": 2,
    "activation": "relu",
    "rate": 0.2,
    "stddev": 0.1,
    "num_heads": 2,
    "num_query_heads": 4,
    "num_key_value_heads": 2,
    "key_dim": 16,
    "head_dim": 16,
    "input_dim": 1000,
    "output_dim": 32,
    "equation": "...b,bc->...c",
    "output_shape": [64],
    "target_shape": [-1, 1],
    "dims": [2, 1],
    "axes": -1,
    "n": 2,
    "height": 32,
    "width": 32,
    "scale": 1.0,
    "factor": 0.1,
    "height_factor": 0.1,
    "width_factor": 0.1,
    "num_bins": 16,
    "max_number": 16,
}
_BY_ANNOTATION: dict[str, Any] = {"int": 8, "float": 1.0, "bool": False, "str": ""}
# These default to None, but Keras' layers do not work until they are given.
_NEEDED_ANYWAY: dict[str, Any] = {"shape": [16], "num_tokens": 16, "bin_boundaries": [-1.0, 0.0, 1.0]}


@lru_cache(maxsize=512)
def starts_of(cls: type) -> Json:
    """Only what differs from the defaults. A required argument is missing if nothing suggests a value."""
    parameters, starts = parameters_of(cls), {}
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty:
            annotation = annotation_of(parameter)
            guesses = (_wrapped(cls, name), _middle(cls, name), _REQUIRED.get(name), _BY_ANNOTATION.get(annotation))
            starts[name] = next((guess for guess in guesses if guess is not None), None)
        elif is_stock(cls):
            starts[name] = _NEEDED_ANYWAY.get(name)
    if is_stock(cls):
        if "activation" in parameters and parameters["activation"].default is None and "equation" not in parameters:
            starts["activation"] = "relu"
        if "kernel_size" in parameters and "padding" in parameters:
            starts["padding"] = "same"
        if "vocabulary" in parameters:  # A lookup cannot run without one.
            starts["vocabulary"] = ["one", "two", "three"] if "encoding" in parameters else [1, 2, 3]
        if "return_sequences" in parameters:
            starts["return_sequences"] = True
    return {name: value for name, value in starts.items() if value is not None}


def unknowns_of(cls: type) -> list[str]:
    """The required arguments that have no starting value."""
    required = (name for name, each in parameters_of(cls).items() if each.default is each.empty)
    return [name for name in required if name not in starts_of(cls)]


def _middle(cls: type, name: str) -> int | None:
    """For an argument whose usual starting value is below the range that this class gives."""
    bounds = re.search(r"between `?([1-9]\d*)`?(?: and |-)`?(\d+)", descriptions_of(cls).get(name, ""))
    return (int(bounds[1]) + int(bounds[2])) // 2 if bounds else None


def _wrapped(cls: type, name: str) -> Any:
    match name:
        case "layer":
            return _object("layers", "LSTM" if re.search("RNN|LSTM", descriptions_of(cls).get(name, "")) else "Dense")
        case "cell":
            return _object("layers", "LSTMCell")
        case "cells":
            return [_object("layers", "LSTMCell")]
        case "layers":
            return [_object("layers", "Rescaling")]
        case "inner_optimizer":
            return _object("optimizers", "Adam")
    return None


def _object(family: Family, class_name: str) -> Json:
    config = starts_of(stock_classes(family)[class_name])
    return {"module": f"keras.{family}", "class_name": class_name, "config": config, "registered_name": None}
