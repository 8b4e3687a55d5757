"""Which control fits a setting, judged by its name, its starting value and what its docstring says."""

import inspect
import re
from functools import cache
from typing import Any

import keras

from regraft.catalog.classes import Family
from regraft.catalog.signatures import annotation_of
from regraft.graph.structure import Json

_FAMILIES: dict[str, Family] = {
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


def control_of(cls: type, parameter: inspect.Parameter, start: Any, description: str) -> Json:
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
        return _sequence(name, start, description)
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


def _sequence(name: str, start: Any, description: str) -> Json:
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
