"""The TensorFlow functions that Keras 2 wrapped as layers, as layers and operations of Keras 3."""

import base64
from typing import Any

import numpy as np

from regraft.errors import FormatError
from regraft.files.read.keras2.layer_conversion import ConfigOrigin
from regraft.files.read.stored_configs import layer_entry, operation_entry, settings_of
from regraft.graph.nests import leaves
from regraft.graph.structure import Call, Json, Ref

OPERATION_WRAPPERS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")

_ACTIVATIONS = ("relu", "relu6", "sigmoid", "tanh", "silu", "elu", "selu", "softplus", "softsign", "gelu")
_UNARY = {
    **{name: name.title() for name in ("exp", "log", "sqrt", "rsqrt", "square", "negative", "sin", "cos", "sign")},
    **{"abs": "Absolute", "floor": "Floor", "ceil": "Ceil", "stop_gradient": "StopGradient", "neg": "Negative"},
}
_BINARY = {
    **{name: name.title() for name in ("add", "subtract", "multiply", "maximum", "minimum", "greater", "less")},
    **{"addv2": "Add", "sub": "Subtract", "mul": "Multiply", "pow": "Power", "matmul": "Matmul"},
    **{"truediv": "Divide", "divide": "Divide", "realdiv": "Divide"},
    **{"eq": "Equal", "equal": "Equal", "ne": "NotEqual", "not_equal": "NotEqual"},
    **{"greater_equal": "GreaterEqual", "less_equal": "LessEqual"},
}
_REDUCTIONS = {f"reduce_{name}": name.title() for name in ("mean", "sum", "max", "min", "prod", "std", "any", "all")}


def converted_operation(entry: Json, name: str, calls: list[Call], origin: ConfigOrigin) -> tuple[Json, list[Call]]:
    """The entry and the calls that stand for a wrapped function."""
    settings = settings_of(entry)
    if origin.supplies(name):
        own = {"module": "builtins", "class_name": "function", "config": name}
        tensors = [Call.on(call.refs[0] if len(call.refs) == 1 else list(call.refs)) for call in calls]
        return layer_entry("Lambda", function=own, name=name), tensors
    function = settings["node_def"]["op"] if "node_def" in settings else settings["function"]
    made = [_convert(*_as_function(call, settings) if "node_def" in settings else (function, call)) for call in calls]
    found = [each for each in made if each]
    if not found or len(found) < len(made) or any(each[0] != found[0][0] for each in found):
        raise FormatError(
            f'"{name}" calls TensorFlow\'s {function} in a way that regraft cannot put in Keras 3. Write it with '
            f'keras.ops, as a function of its input or of the list of its inputs: custom_objects={{"{name}": …}}.'
        )
    first = found[0][0]
    named = first if ".ops." in first["module"] else {**first, "config": {**first["config"], "name": name}}
    return named, [call for _, call in found]


def _as_function(call: Call, settings: Json) -> tuple[str, Call]:
    """TensorFlow 2.0 to 2.3 stored a node of the graph. Those without attributes are their Python namesakes."""
    operands: list[Any] = list(call.refs)
    for index, value in sorted(settings.get("constants", {}).items()):
        operands.insert(int(index), value)
    kind, attributes = settings["node_def"]["op"], settings["node_def"].get("attr", {})
    if kind == "BiasAdd":
        layout = base64.b64decode(attributes["data_format"]["s"]).decode() if "data_format" in attributes else "NHWC"
        return "bias_add", Call(operands[:1], {"bias": operands[1], "data_format": layout})
    if kind == "StridedSlice" and len(call.refs) == 1:
        return "getitem", Call(operands[:1], {"slice_spec": _slice_spec(operands[1:], attributes)})
    others = {key: True for key in attributes if key != "T" and key[0] != "_"}
    return kind, Call(operands[:1], {**dict(zip(("y", "z"), operands[1:], strict=False)), **others})


def _slice_spec(bounds: list[Any], attributes: Json) -> list[Any]:
    """In the form that later releases wrote. Each attribute has a bit for each entry."""
    spec: list[Any] = []
    for place, (start, stop, step) in enumerate(zip(*bounds, strict=True)):
        flags = {key for key, value in attributes.items() if int(value.get("i", 0)) >> place & 1}
        if "ellipsis_mask" in flags:
            spec.append({})
        elif "new_axis_mask" in flags:
            spec.append(None)
        elif "shrink_axis_mask" in flags:
            spec.append(start)
        else:
            start, stop = None if "begin_mask" in flags else start, None if "end_mask" in flags else stop
            spec.append({"start": start, "stop": stop, "step": None if step == 1 else step})
    return spec


def _convert(function: str, call: Call) -> tuple[Json, Call] | None:
    x, rest = call.args[0], {key: value for key, value in call.kwargs.items() if key != "name" and value is not None}
    name = function.rpartition(".")[2].lower()
    args = [_constant(x)]
    entry: Json | None = None
    if name in _ACTIVATIONS:
        entry = layer_entry("Activation", activation=name)
    elif name in _UNARY:
        entry = operation_entry(_UNARY[name])
    elif name in _BINARY and (key := next((key for key in ("y", "b", "other") if key in rest), None)):
        entry, args = operation_entry(_BINARY[name]), [*args, _constant(rest.pop(key))]
    elif name == "bias_add" and isinstance(rest.get("bias"), list):
        layout = rest.pop("data_format", "NHWC")  # Such as "NCHW": the bias is for the axis "C".
        bias = np.reshape(rest.pop("bias"), [-1, *[1] * len(layout.rpartition("C")[2])])
        entry, args = operation_entry("Add"), [x, _constant(bias.tolist())]
    elif name in _REDUCTIONS:
        entry = operation_entry(_REDUCTIONS[name], axis=rest.pop("axis", None), keepdims=rest.pop("keepdims", False))
    elif name == "getitem" and not list(leaves(rest, Ref)):
        entry, args = operation_entry("GetItem"), [x, _index(rest.pop("slice_spec", None))]
    else:
        entry = _with_settings(name, rest)
    unused = [value for value in rest.values() if value is not False]
    return None if entry is None or unused or list(leaves(entry, Ref)) else (entry, Call(args))


def _with_settings(name: str, rest: Json) -> Json | None:
    """Takes what it uses out of `rest`."""
    match name:
        case "identity" | "convert_to_tensor":
            return layer_entry("Identity")
        case "softmax":
            return layer_entry("Softmax", axis=rest.pop("axis", -1))
        case "leaky_relu":
            return layer_entry("LeakyReLU", negative_slope=rest.pop("alpha", 0.2))
        case "concat":
            return layer_entry("Concatenate", axis=rest.pop("axis"))
        case "add_n":
            return layer_entry("Add")
        case "l2_normalize" if "axis" in rest:
            return layer_entry("UnitNormalization", axis=rest.pop("axis"))
        case "resize" if rest.get("method", "bilinear") in ("bilinear", "nearest") and not list(leaves(rest, Ref)):
            (height, width), method = rest.pop("size"), rest.pop("method", "bilinear")
            return layer_entry("Resizing", height=height, width=width, interpolation=method)
        case "stack":
            return operation_entry("Stack", axis=rest.pop("axis", 0))
        case "reshape" if "shape" in rest:
            return operation_entry("Reshape", newshape=rest.pop("shape"))
        case "transpose":
            return operation_entry("Transpose", axes=rest.pop("perm", None))
        case "expand_dims" | "squeeze":
            return operation_entry(name.title().replace("_", ""), axis=rest.pop("axis", None))
        case "cast" if "dtype" in rest:
            return operation_entry("Cast", dtype=rest.pop("dtype"))
        case "clip_by_value":
            return operation_entry("Clip", x_min=rest.pop("clip_value_min"), x_max=rest.pop("clip_value_max"))
        case "split" if "num_or_size_splits" in rest:
            parts = rest.pop("num_or_size_splits")
            if isinstance(parts, list) and not all(isinstance(size, int) and size > 0 for size in parts[:-1]):
                return None
            cuts = np.cumsum(parts[:-1]).tolist() if isinstance(parts, list) else parts
            return operation_entry("Split", indices_or_sections=cuts, axis=rest.pop("axis", 0))
    return None


def _constant(value: Any) -> Any:
    if not isinstance(value, list) or list(leaves(value, Ref)):
        return value
    dtype = {"f": "float32", "b": "bool"}.get(np.asarray(value).dtype.kind, "int32")
    return {"class_name": "__numpy__", "config": {"value": value, "dtype": dtype}}


def _index(part: Any) -> Any:
    if isinstance(part, list):
        return {"class_name": "__tuple__", "config": {"value": [_index(each) for each in part]}}
    if isinstance(part, dict):
        is_slice = "start" in part
        return {"class_name": "__slice__" if is_slice else "__ellipsis__", "config": part if is_slice else {}}
    return part
