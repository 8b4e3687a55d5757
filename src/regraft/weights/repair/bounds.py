"""What is known of a tensor's values from the graph alone, such as that a ReLU's are not negative."""

import math
from typing import Any, NamedTuple

from regraft.graph.flat import Step
from regraft.graph.names import stem_of
from regraft.graph.structure import is_keras_class
from regraft.weights.channels.rules import rule_for
from regraft.weights.channels.rules.elementwise import AUGMENTATIONS, IDLE


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf


_GIVES = {
    **dict.fromkeys(("relu", "softplus", "exponential", "exp", "abs", "absolute", "square"), Bounds(0)),
    **dict.fromkeys(("sigmoid", "hard_sigmoid", "softmax"), Bounds(0, 1)),
    "relu6": Bounds(0, 6),
}
_KEEPS = {**dict.fromkeys(("relu", "leaky_relu", "elu", "celu"), Bounds(0)), "relu6": Bounds(0, 6), "linear": Bounds()}
_IDLE = frozenset(f"{IDLE} {AUGMENTATIONS}".split())
_MOVES = (
    "Pooling",
    "Padding",
    "Cropping",
    "UpSampling",
    "Flatten",
    "Reshape",
    "Permute",
    "Concatenate",
    "GetItem",
    "RepeatVector",
    "Transpose",
    "Average",
    "Mean",
)


def is_idle(step: Step) -> bool:
    """Whether the layer gives its input back unchanged, except in training."""
    return len(step.operands) == 1 == len(step.specs) and _is_idle(step.node.spec)


def _is_idle(entry: Any) -> bool:
    name, settings = entry.get("class_name"), entry.get("config", {})
    if not is_keras_class(entry):
        return False
    if name == "Pipeline":
        return all(map(_is_idle, settings["layers"]))
    return name in _IDLE or (name == "Activation" and settings.get("activation") == "linear")


def is_activation(step: Step) -> bool:
    names = ("Activation", "ReLU", "LeakyReLU", "ELU", "PReLU")
    return step.node.class_name in names and rule_for(step.node.spec) is not None


def activation_keeps(step: Step, given: Bounds) -> bool:
    """Whether the layer's activation leaves such values as they are."""
    settings = step.node.own_settings
    match step.node.class_name:
        case "ReLU":
            limit = settings["max_value"]
            kept = Bounds(max(settings["threshold"], 0), math.inf if limit is None else limit)
        case "LeakyReLU" | "ELU" | "PReLU":
            kept = Bounds(0)
        case _:
            kept = _KEEPS.get(str(settings.get("activation", "linear")), Bounds(math.inf))
    return kept.low <= given.low and given.high <= kept.high


def follows_inputs(step: Step) -> bool:
    """Whether `bounds_of` looks at what it is given."""
    return is_idle(step) or _moves(step.node.class_name) or step.node.class_name in ("Add", "Multiply")


def _moves(class_name: str) -> bool:
    return "Conv" not in class_name and any(word in class_name for word in _MOVES)


def bounds_of(step: Step, given: list[Bounds]) -> Bounds:
    name, settings = step.node.class_name, step.node.own_settings
    if rule_for(step.node.spec) is None or "recurrent_activation" in settings or not given:
        return Bounds()
    if name == "ReLU" and not settings["negative_slope"]:
        return Bounds(min(settings["threshold"], 0), settings["max_value"] or math.inf)
    low, high = min(each.low for each in given), max(each.high for each in given)
    if is_idle(step) or _moves(name):
        smooth = settings.get("interpolation", "nearest") not in ("nearest", "bilinear")
        return Bounds() if smooth else Bounds(min(low, 0), max(high, 0))
    if name in ("Add", "Multiply") and low >= 0 and len(given) > 1:
        return Bounds(0)
    return _GIVES.get(str(settings.get("activation", stem_of(name))), Bounds())
