"""Starting inserted layers so that they change nothing: as the identity on an edge, and as zero in a new branch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from regraft.channels.axes import KernelAxis, size_of
from regraft.channels.channel_layout import rule_for
from regraft.channels.elementwise_rules import AUGMENTATIONS, IDLE
from regraft.channels.rule_context import LayerLayout, Reads, layout_of
from regraft.graph.flat_graph import Step, Wire
from regraft.graph.layer_paths import stem_of
from regraft.graph.structure import is_keras_class
from regraft.repair.graph_match import GraphMatch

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


class Bounds(NamedTuple):
    """What the graph alone says of a tensor's values, such as that a ReLU's are not negative."""

    low: float = -math.inf
    high: float = math.inf


_GIVES = {
    **dict.fromkeys(("relu", "softplus", "exponential", "exp", "abs", "absolute", "square"), Bounds(0)),
    **dict.fromkeys(("sigmoid", "hard_sigmoid", "softmax"), Bounds(0, 1)),
    "relu6": Bounds(0, 6),
}
_KEEPS = {**dict.fromkeys(("relu", "leaky_relu", "elu", "celu"), Bounds(0)), "relu6": Bounds(0, 6), "linear": Bounds()}


@dataclass
class StartValues:
    """How the inserted layers start. Layers go by identity.

    Attributes:
        values: By layer and role: the values to start from, with NaN where the drawn one is to stay.
        passing: Layers that give their input back, perhaps with further channels.
        near: Blocks that start as close to that as they can.
        zero: Layers that give zero.
        norms: BatchNormalization layers that are the identity, and stay so when they are set from the data.
    """

    values: dict[int, Mapping[str, Any]] = field(default_factory=dict)
    passing: set[int] = field(default_factory=set)
    near: set[int] = field(default_factory=set)
    zero: set[int] = field(default_factory=set)
    norms: set[int] = field(default_factory=set)


def start_values(match: GraphMatch) -> StartValues:
    starts = StartValues()
    if not match.fresh:
        return starts
    spliced = spliced_layers(match)
    bounds: dict[Wire, Bounds] = {}
    for step in _concerned(match):
        identity, given = step.node.identity, [bounds.get(wire, Bounds()) for wire in step.operands]
        if identity in match.fresh and len(given) == 1:
            exact = _is_activation(step) and _activation_keeps(step, given[0])
            if identity in spliced and not exact:
                exact = _start_as_identity(step, given[0], match, starts)
            if exact and (step.key[1] == 0 or identity in starts.passing):
                starts.passing.add(identity)
            else:
                starts.passing.discard(identity)
        passes = identity in starts.passing  # Further channels may have any value, since nothing reads them yet.
        bounds.update(dict.fromkeys(step.outputs, given[0] if passes else _bounds_of(step, given)))
        if step.node.class_name == "Add":
            _zero_new_branches(step, match, spliced, starts)
    return starts


def started(drawn: Any, start: Any) -> Any:
    drawn_here = np.isnan(start)
    value = ops.convert_to_tensor(np.broadcast_to(np.nan_to_num(start), drawn.shape).copy(), drawn.dtype)
    return ops.where(drawn_here, ops.convert_to_tensor(drawn), value) if drawn_here.any() else value


def norm_as_identity(settings: Mapping[str, Any], mean: Any, variance: Any) -> dict[str, Any]:
    """A BatchNormalization that undoes itself. With the data's own statistics, it does so in training too."""
    epsilon = settings["epsilon"]
    mean = mean if settings["center"] else np.zeros(())
    variance = variance if settings["scale"] else np.full((), 1 - epsilon)
    return {"moving_mean": mean, "beta": mean, "moving_variance": variance, "gamma": np.sqrt(variance + epsilon)}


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


def _concerned(match: GraphMatch) -> list[Step]:
    """The fresh layers, the Adds that they feed, and the steps on which the bounds of their inputs depend."""
    flat = match.new.flat
    pending = [step for identity in match.fresh for step in flat.calls[identity]]
    needed = {step.key for step in pending}
    while pending:
        for wire in pending.pop().operands:
            if wire.step not in needed:
                needed.add(wire.step)
                pending += filter(_follows_inputs, [flat.steps[wire.step]])
    return [
        step
        for key, step in flat.steps.items()
        if key in needed or (step.node.class_name == "Add" and key[0] not in match.unaffected)
    ]


def spliced_layers(match: GraphMatch) -> set[int]:
    """The inserted layers that are on an edge of the old graph."""
    flat, found = match.new.flat, set()

    def is_new(wire: Wire) -> bool:
        return wire.identity not in match.carried and not flat.steps[wire.step].node.replaces

    reached = [step for key, step in flat.steps.items() if key[0] not in match.unaffected]
    origins: dict[Wire, set[Wire]] = {}
    for step in reached:
        for wire in filter(is_new, step.outputs):
            origins[wire] = set().union(*(origins.get(each, {each}) for each in step.operands))
    ends = [(flat.outputs, set(match.old.flat.outputs) - set(flat.outputs))]
    ends += [(step.operands, set(was.operands)) for step in reached if (was := match.old_step(step))]
    for wires, before in ends:
        for wire in wires:
            if wire in origins and origins[wire] & (before - set(wires)):
                while is_new(wire) and (len((step := flat.steps[wire.step]).operands) == 1 or step.node.is_block):
                    found.add(wire.identity)
                    wire = step.main
    return found


def _start_as_identity(step: Step, given: Bounds, match: GraphMatch, starts: StartValues) -> bool:
    """Returns whether it is exactly the identity. One that is nearly so is still a better start than a random one."""
    identity, found, channel_layout = step.node.identity, match.new.by_step[step.key], match.new
    name, settings = step.node.class_name, step.node.settings
    if found.guessed or channel_layout.checked.facts[identity].unquantized:
        return False
    if name == "BatchNormalization":
        starts.values[identity] = norm_as_identity(settings, np.zeros(()), np.ones(()))
        starts.norms.add(identity)
        return True
    if name in ("PReLU", "LayerScale"):
        starts.values[identity] = dict.fromkeys(found.weights, np.ones(()))
        return True
    kernels = {role: weight.axes for role, weight in found.weights.items() if role != "bias"}
    if not kernels or not set(kernels) <= {"kernel", "depthwise_kernel", "pointwise_kernel"}:
        return False
    window = [axis for axes in kernels.values() for axis in axes if isinstance(axis, KernelAxis)]
    axis = -len(window) - 1 if step.node.own_settings.get("data_format") == "channels_first" else -1
    x, y = channel_layout.axes[step.operands[0]], channel_layout.axes[step.outputs[0]]
    if len(x) != len(y) or (name == "EinsumDense" and not found.projections):
        return False
    channels, made = size_of(x[axis]), size_of(y[axis])
    exact = _activation_keeps(step, given) and all(map(_is_centred, window))
    is_head = not exact and not set(channel_layout.ties.roots(y[axis])).isdisjoint(channel_layout.at_outputs)
    if made < channels or is_head or not (values := _passing_kernels(found, channels, made)):
        return False
    starts.values[identity] = values
    match.maps.pass_on(y[axis], x[axis])
    return exact


def _is_centred(axis: KernelAxis) -> bool:
    return axis.sees_what(KernelAxis(transposed=axis.transposed))


def _passing_kernels(found: LayerLayout, channels: int, made: int) -> dict[str, Any]:
    """Each input channel goes to one output channel. Further ones stay as they are drawn."""
    values, multiplier = dict[str, Any](), 1
    receivers = np.arange(channels)
    for role in ("depthwise_kernel", "pointwise_kernel", "kernel"):
        if role not in found.weights:
            continue
        *window, first, last = found.weights[role].axes
        shape = [
            axis.size if isinstance(axis, KernelAxis) else size_of(layout_of(axis)) for axis in (*window, first, last)
        ]
        middle: Any = tuple(axis.middle if isinstance(axis, KernelAxis) else 0 for axis in window)
        kernel = values[role] = np.full(shape, np.nan, "float32")
        view, sources = kernel.swapaxes(-1, -2) if isinstance(last, Reads) else kernel, np.arange(channels)
        if not isinstance(first, Reads) and not isinstance(last, Reads):  # Each channel has filters of its own.
            multiplier = shape[-2] * shape[-1] // channels
            view = kernel.reshape(*shape[:-2], channels, multiplier)
            view[..., 0] = 0
            view[*middle, :, 0] = 1
            receivers = sources * multiplier
            continue
        read = view.shape[-2]
        if read < channels and made != channels:
            return {}
        receivers = sources
        view[..., receivers] = 0
        view[*middle, sources * multiplier % read, receivers] = 1
    values["bias"] = np.full(made, np.nan, "float32")
    values["bias"][receivers] = 0
    return values


def _zero_new_branches(add: Step, match: GraphMatch, spliced: set[int], starts: StartValues) -> None:
    """A new branch into an Add starts at zero, if its last layer can still learn from there."""
    flat, ends = match.new.flat, {}
    for wire in add.operands:
        step = flat.steps[wire.step]
        while is_idle(step) and step.node.identity in match.fresh:
            step = flat.steps[step.operands[0].step]
        identity = step.node.identity
        if identity not in match.fresh or identity in spliced or step.node.replaces:
            continue
        if len(flat.users[step.outputs[0]]) == 1 and step.outputs[0] not in flat.outputs:
            roles = set(match.new.by_step[step.key].weights)
            last = roles & {"gamma", "attention_output/kernel", "pointwise_kernel"}
            if not last and roles <= {"kernel", "bias"} and _activation_keeps(step, Bounds()):
                last = roles & {"kernel"}
            if last:
                ends[identity] = last | (roles & {"bias", "beta", "attention_output/bias"})
    if len(ends) < len(add.operands):
        starts.values.update({identity: dict.fromkeys(roles, np.zeros(())) for identity, roles in ends.items()})
        starts.zero.update(ends)


def _is_activation(step: Step) -> bool:
    names = ("Activation", "ReLU", "LeakyReLU", "ELU", "PReLU")
    return step.node.class_name in names and rule_for(step.node.spec) is not None


def _activation_keeps(step: Step, given: Bounds) -> bool:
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


def _follows_inputs(step: Step) -> bool:
    """Whether `_bounds_of` looks at what it is given."""
    return is_idle(step) or _moves(step.node.class_name) or step.node.class_name in ("Add", "Multiply")


def _moves(class_name: str) -> bool:
    return "Conv" not in class_name and any(word in class_name for word in _MOVES)


def _bounds_of(step: Step, given: list[Bounds]) -> Bounds:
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
