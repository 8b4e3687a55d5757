"""Weights of Keras 2 for Keras 3: those laid out otherwise, and those that feed its steeper `hard_sigmoid`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from regraft.errors import FormatError
from regraft.files.read.weight_pairing import layers_within
from regraft.graph.structure import Graph, Json
from regraft.model.config_names import is_stock
from regraft.model.describe import describe_model

_CONVOLUTIONS = ("Conv1D", "Conv2D", "Conv3D", "Conv2DTranspose", "Conv3DTranspose", "ConvLSTM2D")

HARD_SIGMOID_SCALE = 1.2
"""Keras 2's is clip(x / 5 + 0.5, 0, 1) and Keras 3's is clip(x / 6 + 0.5, 0, 1), so the old is the new of 1.2 x."""
OLD_HARD_SIGMOID = 'custom_objects={"hard_sigmoid": …}, a function of another name that gives clip(0.2 * x + 0.5, 0, 1)'

Scaling = tuple[Any, Any]
"""A variable, and the factors along its last axis."""

# Whether each block of a recurrent layer's weights feeds a gate.
_GATES = {"LSTMCell": (True, True, False, True), "GRUCell": (True, True, False)}
_LINEAR = ("Dense", "EinsumDense", "Conv", "SeparableConv", "DepthwiseConv")


def in_new_layout(layer: Any, stored: Mapping[int, Any], backend: str) -> dict[int, Any]:
    """Arrays for a layer's weights, by their ids. They may come from cuDNN, from Theano or from an early release."""
    values = dict(stored)
    for part in layers_within(layer):
        own = [id(weight) for weight in part.weights if id(weight) in values]
        if isinstance(part, keras.layers.LSTM | keras.layers.GRU) and len(own) == 3:
            gates = 4 if isinstance(part, keras.layers.LSTM) else 3
            if [values[key].shape for key in own[1:]] == [(part.units, gates * part.units), (2 * gates * part.units,)]:
                values.update(zip(own, _from_cudnn([values[key] for key in own], gates), strict=True))
        for key in own if type(part).__name__ in _CONVOLUTIONS else ():
            value = values[key]
            if isinstance(part, keras.layers.Conv1D) and value.ndim == 4 and value.shape[1] == 1:
                value = value[:, 0]  # Early releases ran Conv1D as Conv2D.
            # Theano convolved, where the others correlate.
            values[key] = np.flip(value, tuple(range(value.ndim - 2))) if backend == "theano" else value
    return values


def _from_cudnn(values: list[Any], gates: int) -> list[Any]:
    """cuDNN keeps each gate's matrix transposed in a buffer of the same shape, and has a second bias."""

    def turned(matrix: Any) -> Any:
        return np.hstack([block.reshape(block.shape[::-1]).T for block in np.hsplit(matrix, gates)])

    kernel, recurrent, bias = values
    biases = bias.reshape(2, -1)
    return [turned(kernel), turned(recurrent), biases.sum(axis=0) if gates == 4 else biases]


def hard_sigmoid_scalings(model: Any, matters: Callable[[Any], bool] = lambda layer: True) -> list[Scaling]:
    """For a model that is given weights from Keras 2. `matters` says whether a layer is given any.

    Raises:
        FormatError: If one is fed in a way that no scaling makes up for.
    """
    scalings = feeder_scalings(model)
    for part in filter(matters, layers_within(model)):
        scalings += () if _stands_alone(part) or hasattr(part, "cell") else _own_scalings(part)
    return scalings


def feeder_scalings(model: Any) -> list[Scaling]:
    """For the activations that are layers of their own. One that follows a `Rescaling(SCALE)` needs none."""
    parts, scalings = layers_within(model), list[Scaling]()
    standing = {id(each): each for part in parts for each in getattr(part, "operations", [part]) if _stands_alone(each)}
    for graph in (part for part in parts if isinstance(part, keras.Sequential | keras.Function)):
        members = graph.layers if isinstance(graph, keras.Sequential) else graph.operations
        for member in (each for each in members if _stands_alone(_unwrapped(each))):
            if (found := _through_feeder(describe_model(graph, None)[0], members, member.name)) is not None:
                scalings += found
                standing.pop(id(_unwrapped(member)), None)
    if standing:
        raise _refusal(next(iter(standing.values())), f"Put Rescaling({HARD_SIGMOID_SCALE}) before it.")
    return scalings


def scale_penalties(kind: str, settings: Json) -> None:
    """Makes a converted layer's regularizers and constraints do to the scaled weights what they did to the old."""
    for key, entry in settings.items():
        if not _is_on_scaled_weight(kind, key, entry):
            continue
        if entry["class_name"] == "UnitNorm":
            entry |= {"class_name": "MinMaxNorm", "config": {**entry["config"], "min_value": 1.0, "max_value": 1.0}}
        for name, power in {"l1": -1, "l2": -2, "min_value": 1, "max_value": 1}.items():
            if entry["config"].get(name):
                entry["config"][name] *= HARD_SIGMOID_SCALE**power


def unequal_penalty(model: Any, scalings: list[Scaling]) -> str | None:
    """A layer whose regularizer or constraint cannot act on its scaled weights as it did on the old."""
    factors = {id(variable): each for variable, each in scalings}
    for layer in layers_within(model)[1:]:
        for weight in () if isinstance(layer, keras.Model) else layer.weights:
            penalties = [each for each in (weight.regularizer, weight.constraint) if each is not None]
            penalties = [each for each in penalties if not isinstance(each, keras.constraints.NonNeg)]
            if penalties and id(weight) in factors:
                is_even = len(set(factors[id(weight)])) == 1
                if not (is_even and all(is_stock(type(each)) for each in penalties)):
                    return str(layer.name)
    return None


def _is_on_scaled_weight(kind: str, key: str, entry: Any) -> bool:
    if not (isinstance(entry, dict) and entry.get("module") and key.endswith(("_regularizer", "_constraint"))):
        return False
    return key != "activity_regularizer" and not (kind.startswith("Separable") and key.startswith("depthwise"))


def _is_hard(function: Any) -> bool:
    return function is keras.activations.hard_sigmoid or function is keras.ops.hard_sigmoid


def _stands_alone(part: Any) -> bool:
    if isinstance(part, keras.layers.Activation | keras.layers.Lambda):
        return any(map(_is_hard, vars(part).values()))
    return type(part).__name__ == "HardSigmoid" and is_stock(type(part))


def _unwrapped(layer: Any) -> Any:
    return _unwrapped(layer.layer) if isinstance(layer, keras.layers.TimeDistributed) else layer


def _through_feeder(graph: Graph, members: list[Any], name: str) -> list[Scaling] | None:
    """For an activation that is a layer of its own. None unless what feeds it is linear, and feeds nothing else."""
    by_name, scalings = {each.name: _unwrapped(each) for each in members}, list[Scaling]()
    for source in dict.fromkeys(graph.nodes[name].feeders):
        feeder: Any = by_name.get(source)
        if isinstance(feeder, keras.layers.Rescaling) and np.all(np.equal(feeder.scale, HARD_SIGMOID_SCALE)):
            continue
        users = {node.name for node in graph.nodes.values() if source in node.feeders}
        if users != {name} or any(ref.layer == source for ref in graph.output_refs):
            return None
        if isinstance(feeder, keras.layers.BatchNormalization | keras.layers.LayerNormalization) and feeder.scale:
            scalings += _scaled(
                [each for each in feeder.weights if each.name in ("gamma", "beta")], [HARD_SIGMOID_SCALE]
            )
        elif _is_linear(feeder) and feeder.activation is keras.activations.linear:
            scalings += _scaled(_last_weights(feeder), [HARD_SIGMOID_SCALE])
        else:
            return None
    return scalings


def _own_scalings(part: Any) -> Iterator[Scaling]:
    """For the activations that are a layer's own settings."""
    if not any(map(_is_hard, vars(part).values())):
        return
    kind = type(part).__name__
    kind = "LSTMCell" if kind.startswith("ConvLSTM") else kind
    if not (_is_linear(part) or (is_stock(type(part)) and kind.endswith("Cell"))):
        raise _refusal(part, "Make its code compute clip(0.2 * x + 0.5, 0, 1) in that place.")
    if kind == "LSTMCell" and _is_hard(part.activation):
        raise _refusal(part, f"Its state goes through it too. Give {OLD_HARD_SIGMOID}.")
    used = [part.recurrent_activation if gate else part.activation for gate in _GATES.get(kind, (False,))]
    yield from _scaled(_last_weights(part), [HARD_SIGMOID_SCALE if _is_hard(each) else 1.0 for each in used])


def _is_linear(layer: Any) -> bool:
    return is_stock(type(layer)) and type(layer).__name__.startswith(_LINEAR) and "LSTM" not in type(layer).__name__


def _last_weights(layer: Any) -> list[Any]:
    is_separable = type(layer).__name__.startswith("Separable")
    return [each for each in layer.weights if not (is_separable and each.name == "depthwise_kernel")]


def _scaled(variables: list[Any], blocks: list[float]) -> list[Scaling]:
    return [(each, np.repeat(blocks, each.shape[-1] // len(blocks))) for each in variables]


def _refusal(part: Any, way: str) -> FormatError:
    return FormatError(
        f'"{part.name}" uses hard_sigmoid, which was {HARD_SIGMOID_SCALE} times as steep in Keras 2, and no '
        f"change to the "
        f"weights makes up for that here. {way}"
    )
