"""A mask as a formula, which becomes operations in a graph only when a layer has to be handed it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras

from regraft.files.read.settings import operation_entry
from regraft.graph.nests import substitute
from regraft.graph.read import read_config
from regraft.graph.shapes import TensorSpec
from regraft.graph.structure import Call, Json, Ref, map_refs
from regraft.keras_bridge.originals import serialize


@dataclass(frozen=True, eq=False)
class Operation:
    """`call` has formulas in the place of tensors."""

    stem: str
    spec: Json
    call: Call


@dataclass(frozen=True, eq=False)
class Incoming:
    """The mask that one input of a nested model comes with."""

    input: str
    rank: int


@dataclass(frozen=True, eq=False)
class OutOfReach:
    """A mask that cannot be had as a tensor, since it is made within this layer."""

    layer: str


Formula = Ref | Operation | Incoming | OutOfReach


@dataclass(frozen=True)
class Mask:
    """The mask that a tensor had in Keras 2.

    Attributes:
        carried: Whether Keras 3 brings it along by itself.
        may_be_carried: Whether some releases do. They differ in whether a layer passes on a mask that it is handed.
    """

    formula: Formula
    rank: int
    carried: bool = False
    may_be_carried: bool = False


def operation(stem: str, kind: str, *operands: Any, **settings: Any) -> Operation:
    return Operation(stem, operation_entry(kind, **settings) or {}, Call(list(operands)))


def map_formulas(nest: Any, change: Callable[[Any], Any]) -> Any:
    return substitute(nest, lambda part: isinstance(part, Formula), change)


def all_of(stem: str, formulas: Sequence[Formula]) -> Formula:
    first, *rest = dict.fromkeys(formulas)
    for each in rest:
        first = operation(stem, "LogicalAnd", first, each)
    return first


def rebased(formula: Formula, leaves: Mapping[Formula, Formula], layer: str, *, per_step: bool = False) -> Formula:
    """A formula from within `layer`, in terms of what that is given. `per_step` puts a time axis before its axes."""
    known = dict(leaves)

    def visit(part: Formula) -> Formula:
        if part not in known:
            axes = keras.tree.flatten(part.spec["config"].get("axis", -1)) if isinstance(part, Operation) else []
            if not isinstance(part, Operation) or (per_step and any(axis is None or axis >= 0 for axis in axes)):
                return OutOfReach(layer)
            known[part] = replace(part, call=Call(*map_formulas([part.call.args, part.call.kwargs], visit)))
        return known[part]

    return visit(formula)


def traced(layer: Any, first: Any, specs: Mapping[Ref, TensorSpec], masks: Mapping[Ref, Mask]) -> list[Mask | None]:
    """What the layer's own `compute_mask` makes for each output."""
    sources: dict[str, Formula] = {}

    def placeholder(formula: Formula, shape: Any, dtype: str) -> Any:
        sources[name := f"source_{len(sources)}"] = formula
        return keras.Input(batch_shape=shape, dtype=dtype, name=name)

    tensors = {ref: placeholder(ref, spec.shape, spec.dtype) for ref, spec in specs.items()}
    given = {ref: placeholder(mask.formula, specs[ref].shape[: mask.rank], "bool") for ref, mask in masks.items()}
    results = keras.tree.flatten(layer.compute_mask(map_refs(first, tensors.get), map_refs(first, given.get)))
    made = [each for each in results if each is not None]
    if not all(isinstance(each, keras.KerasTensor) for each in made):
        return [None if each is None else Mask(OutOfReach(layer.name), 2, carried=True) for each in results]
    inputs = [*tensors.values(), *given.values()]
    graph = read_config(serialize(keras.Model(inputs, [*made, *inputs], name="masks")))
    lost = {mask.formula for mask in masks.values() if not mask.carried}
    needs_lost = False

    def formula(ref: Ref) -> Formula:
        nonlocal needs_lost
        if ref.layer in sources:
            needs_lost |= sources[ref.layer] in lost
            return sources[ref.layer]
        node, call = graph.nodes[ref.layer], graph.call_at(ref.source)
        if not node.is_operation or ref.output:
            return OutOfReach(layer.name)
        spec = {**node.spec, "config": {key: each for key, each in node.settings.items() if key != "name"}}
        return Operation(f"{layer.name}_mask", spec, Call(*map_refs([call.args, call.kwargs], formula)))

    formulas = iter([formula(ref) for ref in graph.output_refs[: len(made)]])
    return [None if each is None else Mask(next(formulas), len(each.shape), not needs_lost, True) for each in results]
