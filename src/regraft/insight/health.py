"""Each layer's gradient norm and share of dead units, from one pass in training mode."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from keras import ops

from regraft.backend.interface import TensorFunction
from regraft.graph.flat_graph import Wire
from regraft.insight.data_sample import DataSample, LossTerm
from regraft.insight.layer_views import LayerIndex
from regraft.insight.pictures import number
from regraft.model.forward_passes import RepeatedPasses, squared_gradients, stateless
from regraft.model.internals import loss_value
from regraft.weights.revision import Key

# Those that are exactly zero over a range. With any other, no unit dies.
_RECTIFIERS = (
    *("relu", "relu6", "hard_sigmoid", "hard_silu", "hard_swish"),
    *("hard_shrink", "soft_shrink", "sparse_plus", "threshold"),
)
_HALF_PRECISION_SCALE = 1024.0  # As in training, so that small gradients do not round to zero.


class Health(TypedDict):
    gradient_norm: float | None
    dead_share: float | None


def unknown_health(index: LayerIndex, paths: Sequence[str]) -> dict[str, Health]:
    return {path: Health(gradient_norm=None, dead_share=None) for path in paths if path in index.paths}


def health(
    index: LayerIndex, passes: RepeatedPasses, batch: DataSample, terms: Sequence[LossTerm] | None, paths: Sequence[str]
) -> dict[str, Health]:
    """With no `terms`, there are no gradients."""
    found = unknown_health(index, paths)
    # One trace then serves whichever layers are scrolled into view.
    measured = index.paths if passes.traces and found else found
    trained = {path: _trained(index, path) if terms is not None else [] for path in measured}
    watched = {path: wire for path in measured if (wire := index.wire(path)) and _can_die(index, wire)}
    keys, wires = sorted({key for own in trained.values() for key in own}), sorted(set(watched.values()))
    if not keys and not wires:
        return found
    scored = {at: term for at, term in enumerate(terms or ()) if keys and term.loss is not None}
    weighted = [at for at in scored if batch.weights[at] is not None]
    arrays = [*batch.inputs, *(batch.labels[at] for at in scored), *(batch.weights[at] for at in weighted)]
    purpose = ("health", *keys, *wires, *weighted, *(term.kind for term in scored.values()))
    (results,), _ = passes.run(
        purpose, lambda: (_health_function(index, passes, keys, wires, scored, weighted), None), arrays
    )
    squares, shares = dict(zip(keys, results, strict=False)), dict(zip(wires, results[len(keys) :], strict=True))
    for path, each in found.items():
        if trained[path]:
            each["gradient_norm"] = number(math.sqrt(sum(squares[key] for key in trained[path])))
        if path in watched:
            each["dead_share"] = number(shares[watched[path]])
    return found


def _health_function(
    index: LayerIndex,
    passes: RepeatedPasses,
    keys: Sequence[Key],
    wires: Sequence[Wire],
    terms: Mapping[int, LossTerm],
    weighted: Sequence[int],
) -> TensorFunction:
    """A function of inputs, labels and sample weights. It gives one vector: squared gradients, then dead shares."""
    flat = index.flat
    outputs = flat.outputs if keys else ()
    steps = passes.steps_to([*wires, *outputs])
    halved = any(spec.dtype == "float16" for step in steps for spec in step.specs)
    scale = _HALF_PRECISION_SCALE if halved else 1.0
    # Layers may share a variable, whose gradient is taken once.
    variables = list({id(passes.variables[key]): passes.variables[key] for key in keys}.values())

    def measure(tensors: Sequence[Any]) -> list[Any]:
        rest = iter(tensors[len(flat.inputs) :])
        labels, weights = dict(zip(terms, rest, strict=False)), dict(zip(weighted, rest, strict=False))

        def loss_and_shares(values: dict[int, Any]) -> tuple[Any, list[Any]]:
            shares, ends = {}, {}
            with stateless(values) as scope:
                for wire, tensor in passes.forward(steps, tensors[: len(flat.inputs)], training=True):
                    if wire in wires:
                        shares[wire] = _dead_share(tensor, index.is_channels_first(wire))
                    if wire in outputs:
                        ends[wire] = tensor
                parts = [*scope.losses, *passes.penalties()] if keys else []
                for at, term in terms.items():
                    parts.append(loss_value(term.loss, labels[at], ends[outputs[at]], weights.get(at)) * term.weight)
            if keys and not parts:
                raise ValueError("there is no loss.")
            return sum(ops.sum(ops.cast(part, "float32")) for part in parts) * scale, [shares[wire] for wire in wires]

        if not keys:
            return [ops.stack(loss_and_shares({})[1])]
        squares, shares = squared_gradients(loss_and_shares, variables)
        by_id = {
            id(variable): square / scale**2 if halved else square
            for variable, square in zip(variables, squares, strict=True)
        }
        return [ops.stack([*(by_id[id(passes.variables[key])] for key in keys), *shares])]

    return measure


def _trained(index: LayerIndex, path: str) -> list[Key]:
    return [place.key for place in index.places(path) if place.spec.trainable and "float" in place.spec.dtype]


def _can_die(index: LayerIndex, wire: Wire) -> bool:
    node = index.flat.steps[wire.step].node
    activation = node.own_settings.get("activation", node.class_name.lower())
    return activation in _RECTIFIERS and len(index.flat.spec_of(wire).shape) > 1


def _dead_share(tensor: Any, channels_first: bool) -> Any:
    rank = len(tensor.shape)
    others = tuple(axis for axis in range(rank) if axis != (1 if channels_first else rank - 1))
    return 1 - ops.mean(ops.cast(ops.any(tensor != 0, axis=others), "float32"))
