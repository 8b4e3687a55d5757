"""A class's settings, as the inspector draws them."""

import inspect
import json
from collections import Counter
from functools import cache
from typing import Any, Literal, NotRequired, TypedDict, cast

import keras

from regraft.catalog.classes import BASES, Family, stock_classes
from regraft.catalog.controls import control_of
from regraft.catalog.docstrings import described_in, descriptions_of, help_line
from regraft.catalog.signatures import parameters_of
from regraft.catalog.starts import starts_of
from regraft.graph.nests import as_json
from regraft.keras_bridge.describe import describe_settings
from regraft.keras_bridge.stock import is_stock

_COMMON = {
    *("activation", "strides", "padding", "pool_size", "size", "cropping", "axis", "dropout", "merge_mode"),
    *("depth_multiplier", "negative_slope", "max_value", "mask_zero", "mask_value", "offset", "factor", "mode"),
    *("output_mode", "vocabulary", "max_tokens", "l1", "l2", "learning_rate", "momentum", "weight_decay"),
    *("from_logits", "label_smoothing", "mean", "stddev", "minval", "maxval", "value", "gain"),
}
_NEVER_COMMON = {"dtype", "seed", "activity_regularizer", "data_format", "reduction", "input_axes", "output_axes"}
_SHARED_HELP = {
    "activity_regularizer": "Regularizer function applied to the layer's output.",
    "seed": "Makes what is drawn at random repeatable.",
}
_FEW = 3
_USUAL = 8


class Field(TypedDict):
    name: str
    help: str
    control: Literal["integer", "number", "boolean", "text", "tuple", "choice", "object", "value"]
    start: Any
    required: bool
    nullable: bool
    common: bool
    choices: NotRequired[list[str]]
    length: NotRequired[int | None]
    family: NotRequired[Family]


def fields_of(cls: type) -> list[Field]:
    """Common ones first. This makes initializers, so call it within `scratch`."""
    descriptions = _borrowed(cls) | descriptions_of(cls)
    fields = [_field(cls, each, descriptions.get(name, "")) for name, each in parameters_of(cls).items()]
    own = [field for field in fields if field["name"] not in _NEVER_COMMON]
    for field in own:
        field["common"] |= len(own) <= _FEW or _is_the_users(cls, field["name"])
    return sorted(fields, key=lambda field: not field["common"])


def _borrowed(cls: type) -> dict[str, str]:
    """For the arguments that Keras forgot to describe in this class."""
    if issubclass(cls, keras.layers.InputLayer):
        return described_in(keras.Input.__doc__ or "")
    family = next(family for family, base in BASES.items() if issubclass(cls, base))
    return _usual_descriptions(family) if is_stock(cls) else {}


@cache
def _usual_descriptions(family: Family) -> dict[str, str]:
    said = Counter(item for cls in stock_classes(family).values() for item in descriptions_of(cls).items())
    return {name: text for (name, text), count in reversed(said.most_common()) if count >= _USUAL}


def _field(cls: type, parameter: inspect.Parameter, description: str) -> Field:
    name, starts = parameter.name, starts_of(cls)
    required = parameter.default is parameter.empty or (name == "shape" and name in starts)
    start = starts[name] if name in starts else None if required else _as_json(parameter.default)
    control = control_of(cls, parameter, start, description)
    if control["control"] == "tuple" and isinstance(start, int):
        start = [start] * (control["length"] or 1)
    elif control["control"] == "object" and isinstance(start, str):
        start = _named_object(control["family"], start)
    takes_none = control["control"] in ("choice", "value") and "`None`" in description
    field = {
        "name": name,
        "help": help_line(description) or _SHARED_HELP.get(name, ""),
        "start": start,
        "required": required,
        "nullable": not required and (start is None or parameter.default is None or takes_none),
        "common": required or name in starts or name in _COMMON,
    }
    return cast(Field, field | control)


def _is_the_users(cls: type, name: str) -> bool:
    return not is_stock(cls) and name not in parameters_of(next(base for base in cls.__mro__ if is_stock(base)))


def _named_object(family: Family, name: str) -> Any:
    try:
        return _as_json(getattr(keras, family).get(name))
    except ValueError:
        return None


def _as_json(default: Any) -> Any:
    """None for a default that JSON cannot hold. It still applies, since a setting left at its start is not passed."""
    if inspect.isfunction(default):
        return default.__name__ if default in vars(keras.activations).values() else None
    try:
        value = describe_settings({"": default})[0][""] if hasattr(default, "get_config") else as_json(default)
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return None
    return value
