"""The classes of each family, and their constructors' arguments, with the help and the starting value of each."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from inspect import Parameter
from typing import Any, Literal

import keras
from docstring_parser import ParseError
from docstring_parser.google import GoogleParser, Section, SectionType

from regraft.graph.structure import Json
from regraft.model.config_names import is_stock

_PARSER = GoogleParser([Section(title, "param", SectionType.MULTIPLE) for title in ("Args", "Arguments", "Parameters")])
_SENTENCE_END = re.compile(r"(?<!e\.g\.)(?<!i\.e\.)(?<!al\.)(?<!etc\.)(?<!vs\.)(?<!a\.k\.a\.)(?<=\.) (?=[A-Z`\"(-])")
_ONLY_A_TYPE = re.compile(
    r"(\W*\b(an?|or|of|to|optional|positive|python|scalar|single|int|integers?|floats?|bool|boolean|str|string|tuple"
    r"|list|none|true|false|defaults?|number|between|and|\d+|two|floating|point|value|keras|tensor|tuples|ints|length"
    r"|dictionary|1e)\b)*\W*|.*a callable that takes no arguments.*|Only (used|valid|applicable|relevant) .*",
    re.IGNORECASE,
)
_LONGEST_SUMMARY = 110
_LONGEST_HELP = 200

ClassFamily = Literal["layers", "initializers", "regularizers", "constraints", "optimizers", "losses"]
BASES: dict[ClassFamily, type] = {
    "layers": keras.layers.Layer,
    "initializers": keras.initializers.Initializer,
    "regularizers": keras.regularizers.Regularizer,
    "constraints": keras.constraints.Constraint,
    "optimizers": keras.optimizers.Optimizer,
    "losses": keras.losses.Loss,
}
YOURS = " (yours)"

_NOT_SETTINGS = {"name", "trainable", "autocast", "weights", "input_tensor", "quantization_config"}
_FIXED_BY_SHAPE = {"batch_size", "batch_shape"}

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


@cache
def stock_classes(family: ClassFamily) -> dict[str, type]:
    """Under the names that configs give them, so an alias is there once."""
    public = {name: each for name, each in vars(getattr(keras, family)).items() if _is_concrete(each, family)}
    names = {cls: cls.__name__ if cls.__name__ in public else name for name, cls in public.items()}
    return {names[cls]: cls for cls in sorted(names, key=lambda cls: names[cls].lower())}


def user_classes(family: ClassFamily, objects: Iterable[Any]) -> dict[str, type]:
    """Those among `objects`, and those that are registered or in the notebook, where the latest definition is."""
    around = [*keras.saving.get_custom_objects().values(), *vars(sys.modules.get("__main__", keras)).values()]
    # A model that merely lies around is not meant as a layer, and making one to try it may download weights.
    found = [*objects, *(each for each in around if _is_class(each) and not issubclass(each, keras.Model))]
    own = {cls.__name__: cls for cls in found if _is_concrete(cls, family) and not is_stock(cls)}
    return {name + YOURS if name in stock_classes(family) else name: own[name] for name in sorted(own)}


def keras_folder_of(cls: type) -> str:
    """The folder that Keras keeps a layer in, such as "pooling". A user's class has that of its nearest base."""
    return stock_base(cls).__module__.split(".")[-2]


def stock_base(cls: type) -> type:
    return next(base for base in cls.__mro__ if is_stock(base))


@lru_cache(maxsize=512)
def constructor_parameters(cls: type) -> dict[str, Parameter]:
    found: dict[str, Parameter] = {}
    by_position, by_name = 0, set[str | None]()
    for base in _constructors(cls):
        given = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        named = [each for each in given if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        found |= {each.name: each for each in named[by_position:] if each.name not in {*found, *by_name}}
        if not any(each.kind is each.VAR_KEYWORD for each in given):
            break
        if is_stock(base):
            if not named:  # Such as Add, which hands everything on.
                continue
            # The bases of Keras' classes take internals, such as a convolution's rank, beside these.
            if issubclass(cls, keras.Layer) and not issubclass(cls, keras.layers.InputLayer):
                shared = constructor_parameters(keras.Layer) if base is not keras.Layer else {}
                found |= {name: each for name, each in shared.items() if name not in {*found, *by_name}}
            break
        by_position, keywords = _handed_on(base)
        if None not in keywords:
            break
        by_name |= keywords
    hidden = _NOT_SETTINGS | (_FIXED_BY_SHAPE if issubclass(cls, keras.layers.InputLayer) else set())
    return {name: each for name, each in found.items() if name not in hidden and not name.startswith("_")}


def takes_name(cls: type) -> bool:
    given = inspect.signature(vars(_constructors(cls)[0])["__init__"]).parameters
    return "name" in given or any(each.kind is each.VAR_KEYWORD for each in given.values())


def annotation_of(parameter: Parameter) -> str:
    return getattr(parameter.annotation, "__name__", str(parameter.annotation))


@lru_cache(maxsize=512)
def starting_values(cls: type) -> Json:
    """Only what differs from the defaults. A required argument is missing if nothing suggests a value."""
    parameters, starts = constructor_parameters(cls), {}
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty:
            starts[name] = _required_value(cls, parameter)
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


def arguments_without_value(cls: type) -> list[str]:
    """The required arguments that have no starting value."""
    required = (name for name, each in constructor_parameters(cls).items() if each.default is each.empty)
    return [name for name in required if name not in starting_values(cls)]


def summary_of(cls: type) -> str:
    paragraph = re.split(r"\n\s*\n|\n\s*Args:", (cls.__doc__ or "").strip(), maxsplit=1)[0]
    return _clipped(_plain(_SENTENCE_END.split(" ".join(paragraph.split()))[0]), _LONGEST_SUMMARY)


def descriptions_of(cls: type) -> dict[str, str]:
    """All that is said of each argument, as Markdown on one line. A class overrides its bases."""
    found: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        for doc in (getattr(vars(base).get("__init__"), "__doc__", None), base.__doc__):
            found |= described_in(doc or "")
    return found


def help_line(description: str) -> str:
    """The first sentence that says more than the argument's type."""
    sentences = _SENTENCE_END.split(description)
    telling = (sentence for sentence in sentences if not _ONLY_A_TYPE.fullmatch(sentence))
    line = _plain(next(telling, description)).removeprefix("- ")
    kind, comma, rest = line.partition(", ")
    if comma and _ONLY_A_TYPE.fullmatch(kind) and not re.match(r"(or|and|\d|default)", rest):
        line = rest.removeprefix("specifying ")
    if re.match(r"[a-z]+ ", line):
        line = line[0].upper() + line[1:]
    return _clipped(line, _LONGEST_HELP)


@lru_cache(maxsize=512)
def described_in(doc: str) -> dict[str, str]:
    """What a docstring says of each argument, on one line. Nothing, if it cannot be parsed."""
    try:
        arguments = _PARSER.parse(_evenly_indented(doc)).params
    except ParseError:
        return {}
    return {
        name.strip("* "): " ".join(", ".join(filter(None, (each.type_name, each.description))).split())
        for each in arguments
        for name in each.arg_name.split(",")
    }


def _evenly_indented(doc: str) -> str:
    """Keras pastes examples in with no indentation, and indents some arguments and their further lines wrongly."""
    doc = inspect.cleandoc(re.sub(r"(?ms)^```.*?^```", "", doc))
    doc = re.sub(r"(?m)^ {2,5}(?=\S)", " " * 4, doc)
    return re.sub(r"(?m)^ {4}(?!\s|\**\w+(, \w+)*( \(.*\))? ?:)", " " * 8, doc)


def _plain(markdown: str) -> str:
    return re.sub(r"\[([^\]]*)\]\( ?http[^)]*\)", r"\1", re.sub(r" ?\{\{.*", "", markdown)).replace("`", "")


def _clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[:length].rsplit(" ", 1)[0].rstrip(",;:") + "…"


def _is_class(thing: Any) -> bool:
    """A notebook may hold proxies, which `isinstance` would wake."""
    return issubclass(type(thing), type)


def _is_concrete(thing: Any, family: ClassFamily) -> bool:
    base = BASES[family]
    if not _is_class(thing) or not issubclass(thing, base) or thing is base:
        return False
    return family != "layers" or thing.call is not keras.layers.Layer.call


def _constructors(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if inspect.isfunction(vars(base).get("__init__"))]


def _handed_on(cls: Any) -> tuple[int, set[str | None]]:
    """What a user's constructor gives to its base's: how many arguments by position, and which by name or `**`."""
    with suppress(OSError, TypeError, SyntaxError):
        for call in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls.__init__)))):
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.func.attr == "__init__":
                plain = [each for each in call.args if not isinstance(each, ast.Starred)]
                return len([each for each in plain if ast.unparse(each) != "self"]), {k.arg for k in call.keywords}
    return 0, {None}


def _required_value(cls: type, parameter: Parameter) -> Any:
    """A value for an argument that has no default, or None if nothing suggests one."""
    description = descriptions_of(cls).get(parameter.name, "")
    match parameter.name:
        case "layer":
            return _object_config("layers", "LSTM" if re.search("RNN|LSTM", description) else "Dense")
        case "cell":
            return _object_config("layers", "LSTMCell")
        case "cells":
            return [_object_config("layers", "LSTMCell")]
        case "layers":
            return [_object_config("layers", "Rescaling")]
        case "inner_optimizer":
            return _object_config("optimizers", "Adam")
    # The usual value may be below the range that this class gives.
    if bounds := re.search(r"between `?([1-9]\d*)`?(?: and |-)`?(\d+)", description):
        return (int(bounds[1]) + int(bounds[2])) // 2
    return _REQUIRED.get(parameter.name, _BY_ANNOTATION.get(annotation_of(parameter)))


def _object_config(family: ClassFamily, class_name: str) -> Json:
    config = starting_values(stock_classes(family)[class_name])
    return {"module": f"keras.{family}", "class_name": class_name, "config": config, "registered_name": None}
