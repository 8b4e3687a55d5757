"""A class's settings as the page draws them, each with its control, and those that a replacement takes over."""

import inspect
import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, NotRequired, TypedDict, cast

import keras

from regraft.catalog.constructors import (
    BASES,
    ClassFamily,
    annotation_of,
    constructor_parameters,
    described_in,
    descriptions_of,
    help_line,
    starting_values,
    stock_base,
    stock_classes,
)
from regraft.graph.nests import as_json
from regraft.graph.structure import Json
from regraft.model.config_names import is_stock
from regraft.model.describe import describe_settings

_FAMILIES: dict[str, ClassFamily] = {
    "initializer": "initializers",
    "regularizer": "regularizers",
    "constraint": "constraints",
    "optimizer": "optimizers",
    "layer": "layers",
    "cell": "layers",
}
_POLICIES = ["float32", "mixed_float16", "mixed_bfloat16", "float16", "bfloat16", "float64"]
_INPUT_DTYPES = ["float32", "float16", "bfloat16", "float64", "int32", "int64", "uint8", "bool", "string"]
_ONE_PER_AXIS = ("kernel_size", "strides", "dilation_rate", "pool_size", "output_padding")
_OPTION = re.compile(r"""(?<![\w=])["']([a-z][\w-]*)`?["']""")
_SEQUENCE = re.compile(r"\b(tuples?|lists?|sequence of|array|dict|dictionary)\b", re.IGNORECASE)
_TYPE_WORDS = {
    "boolean": r"\b(bool|boolean|whether)\b",
    "number": r"\b(floats?|floating|scalar)\b",
    "integer": r"\b(ints?|integers?|number of|size|length)\b",
    "text": r"\b(str|string)\b",
}
_TYPES = {"bool": "boolean", "int": "integer", "float": "number", "str": "text"}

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


class SettingField(TypedDict):
    name: str
    help: str
    control: Literal["integer", "number", "boolean", "text", "tuple", "choice", "object", "value"]
    start: Any
    required: bool
    nullable: bool
    common: bool
    choices: NotRequired[list[str]]
    length: NotRequired[int | None]
    family: NotRequired[ClassFamily]


def fields_of(cls: type) -> list[SettingField]:
    """Common ones first. This makes initializers, so call it within `throwaway_objects`."""
    descriptions = _borrowed_descriptions(cls) | descriptions_of(cls)
    fields = [_field(cls, each, descriptions.get(name, "")) for name, each in constructor_parameters(cls).items()]
    own = [field for field in fields if field["name"] not in _NEVER_COMMON]
    from_keras = constructor_parameters(stock_base(cls))
    for field in own:
        field["common"] |= len(own) <= _FEW or field["name"] not in from_keras
    return sorted(fields, key=lambda field: not field["common"])


def inherited_settings(settings: Json, old: Sequence[SettingField], new: Sequence[SettingField]) -> Json:
    """Of the old layer's `settings`, those that both types have in the same form.

    One that the form does not show at first is taken only if it was changed, since two types may differ in their
    defaults. Another type may need another dtype, and a wrapper makes its backward layer from the forward one.
    """
    before, taken = {field["name"]: field for field in old}, {}
    for field in new:
        name = field["name"]
        if name not in settings or name == "backward_layer" or (name == "dtype" and old != new):
            continue
        value, was = settings[name], before.get(name, field)
        alike = all(field.get(key) == was.get(key) for key in ("control", "length", "family"))
        if isinstance(value, str) and value in was.get("choices", ()):
            alike = value in field.get("choices", ())
        elif value is None:
            alike &= field["nullable"]
        if alike and (field["common"] or value != was["start"]):
            taken[name] = value
    return taken


def _field(cls: type, parameter: inspect.Parameter, description: str) -> SettingField:
    name, starts = parameter.name, starting_values(cls)
    required = parameter.default is parameter.empty or (name == "shape" and name in starts)
    start = starts[name] if name in starts else None if required else _as_json(parameter.default)
    control = _control_of(cls, parameter, start, description)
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
    return cast(SettingField, field | control)


def _control_of(cls: type, parameter: inspect.Parameter, start: Any, description: str) -> Json:
    """`control`, and whichever of `choices`, `length` and `family` goes with it."""
    name = parameter.name
    if family := _FAMILIES.get(name.rpartition("_")[2]) if not isinstance(start, bool | int | float) else None:
        return {"control": "object", "family": family}
    kind = re.split(r"(?<!e\.g)\.(?: |$)", description)[0]
    described = next((control for control, words in _TYPE_WORDS.items() if re.search(words, kind, re.I)), None)
    is_a_word = isinstance(start, str) or (start is None and described in ("text", None) and not _SEQUENCE.search(kind))
    if choices := _known_choices(cls, name, start) or (_quoted_choices(start, description) if is_a_word else []):
        return {"control": "choice", "choices": choices}
    if name in _ONE_PER_AXIS and (rank := re.search(r"(\d)D", cls.__name__)):
        return {"control": "tuple", "length": int(rank[1])}
    if isinstance(start, bool):
        return {"control": "boolean"}
    is_several = _SEQUENCE.search(kind) or (name.endswith(("axes", "shape")) and described != "text")
    if isinstance(start, list) or (is_several and not isinstance(start, str)):
        return _sequence_control(name, start, description)
    annotation = annotation_of(parameter).split(" |")[0]
    if type(start) is int and (name == "max_value" or "number" in (described, _TYPES.get(annotation))):
        return {"control": "number"}
    if start is not None:
        return {"control": _TYPES.get(type(start).__name__, "value")}
    return {"control": _TYPES.get(annotation) or ("integer" if name == "seed" else described) or "value"}


def _known_choices(cls: type, name: str, start: Any) -> list[str]:
    if not isinstance(start, str | None):
        return []
    if name.endswith("activation"):
        options = list(_activations())
    elif name.endswith("dtype") and name != "vocabulary_dtype":
        options = _INPUT_DTYPES if issubclass(cls, keras.layers.InputLayer) else _POLICIES
    elif name == "data_format":
        options = ["channels_last", "channels_first"]
    else:
        return []
    return list(dict.fromkeys([*options, start] if start else options))


def _quoted_choices(start: str | None, description: str) -> list[str]:
    """Quoted words that do not include the default are only examples."""
    options = list(dict.fromkeys(_OPTION.findall(description)))
    return options if len(options) > 1 and start in (*options, None) else []


def _sequence_control(name: str, start: Any, description: str) -> Json:
    items = start if isinstance(start, list) else [] if start is None else [start]
    integers = bool(items) or re.search(r"\b(ints?|integers?|axes|shape)\b", description, re.IGNORECASE)
    others = re.search(r"\b(floats?|tuples? of \d tuples|strings?|tensor|array)\b", description[:120], re.IGNORECASE)
    if not integers or others or any(type(item) is not int for item in items) or name.endswith("range"):
        return {"control": "value"}
    length = re.search(r"(?:tuple|list) of (\d) int|\(length (\d)\)", description, re.IGNORECASE)
    if isinstance(start, int) and not length:  # Such as `axes`, where one number is not the same as a tuple of one.
        return {"control": "value"}
    return {"control": "tuple", "length": int(length[1] or length[2]) if length else None}


@cache
def _activations() -> tuple[str, ...]:
    """Those that need only a tensor, the familiar ones first."""
    functions = [each for each in vars(keras.activations).values() if inspect.isfunction(each)]
    names = set()
    for function in functions:
        required = [name for name, each in inspect.signature(function).parameters.items() if each.default is each.empty]
        if required == ["x"]:
            names.add(function.__name__)
    return tuple(dict.fromkeys(["linear", "relu", "sigmoid", "tanh", "softmax", *sorted(names)]))


def _borrowed_descriptions(cls: type) -> dict[str, str]:
    """For the arguments that Keras forgot to describe in this class."""
    if issubclass(cls, keras.layers.InputLayer):
        return described_in(keras.Input.__doc__ or "")
    family = next(family for family, base in BASES.items() if issubclass(cls, base))
    return _usual_descriptions(family) if is_stock(cls) else {}


@cache
def _usual_descriptions(family: ClassFamily) -> dict[str, str]:
    said = Counter(item for cls in stock_classes(family).values() for item in descriptions_of(cls).items())
    return {name: text for (name, text), count in reversed(said.most_common()) if count >= _USUAL}


def _named_object(family: ClassFamily, name: str) -> Any:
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
