"""Masks that go as far as they went in Keras 2, and do what they did there.

Keras 3 drops a mask at some layers, carries it past others that dropped it, and lets it change what a merge gives. So
the graph is written again such that each tensor carries either its old mask or none. A layer that would do otherwise
with one is fed a plain copy, and one that needs a mask which is not carried is handed it as an argument.
"""

from __future__ import annotations

import inspect
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
from keras import layers

from regraft.errors import FormatError
from regraft.files.read.keras2.model_conversion import ModelConversion
from regraft.files.read.keras2.operation_conversion import OPERATION_WRAPPERS
from regraft.files.read.stored_configs import dicts_in, layer_entry, operation_entry, stock_entry, with_inputs
from regraft.graph.layer_paths import FreeNames
from regraft.graph.model_config import config_text, is_model, read_config
from regraft.graph.nests import leaves, substitute
from regraft.graph.shapes import CheckedGraph, TensorSpec
from regraft.graph.structure import Call, Graph, Json, Node, Ref, map_refs
from regraft.graph.wiring import call_order
from regraft.model.check import check
from regraft.model.config_names import in_keras, is_stock
from regraft.model.copying import serialize
from regraft.model.remaking import instantiate
from regraft.model.variables import make_unallocated

_DROPPED_BY = (*OPERATION_WRAPPERS, "Identity", "Normalization", "Rescaling")
_MERGES = (layers.Add, layers.Subtract, layers.Multiply, layers.Average, layers.Maximum, layers.Minimum)
_USED_SINCE = {"Softmax": 4, "MultiHeadAttention": 10, "BatchNormalization": 12}
"""The release of Keras 2 from which each took notice of a mask."""
_CARRIERS = ("Dense", "Activation", "Dropout")


@dataclass(frozen=True, eq=False)
class MaskOperation:
    """`call` has formulas in the place of tensors."""

    stem: str
    spec: Json
    call: Call


@dataclass(frozen=True, eq=False)
class IncomingMask:
    """The mask that one input of a nested model comes with."""

    input: str
    rank: int


@dataclass(frozen=True, eq=False)
class OutOfReach:
    """A mask that cannot be had as a tensor, since it is made within this layer."""

    layer: str


Formula = Ref | MaskOperation | IncomingMask | OutOfReach


@dataclass(frozen=True)
class Keras2Mask:
    """The mask that a tensor had in Keras 2.

    Attributes:
        carried: Whether Keras 3 brings it along by itself.
        may_be_carried: Whether some releases do. They differ in whether a layer passes on a mask that it is handed.
    """

    formula: Formula
    rank: int
    carried: bool = False
    may_be_carried: bool = False


def _operation(stem: str, kind: str, *operands: Any, **settings: Any) -> MaskOperation:
    return MaskOperation(stem, operation_entry(kind, **settings) or {}, Call(list(operands)))


def _map_formulas(nest: Any, change: Callable[[Any], Any]) -> Any:
    return substitute(nest, lambda part: isinstance(part, Formula), change)


def _all_of(stem: str, formulas: Sequence[Formula]) -> Formula:
    first, *rest = dict.fromkeys(formulas)
    for each in rest:
        first = _operation(stem, "LogicalAnd", first, each)
    return first


def _rebased(formula: Formula, leaves: Mapping[Formula, Formula], layer: str, *, per_step: bool = False) -> Formula:
    """A formula from within `layer`, in terms of what that is given. `per_step` puts a time axis before its axes."""
    known = dict(leaves)

    def visit(part: Formula) -> Formula:
        if part not in known:
            axes = keras.tree.flatten(part.spec["config"].get("axis", -1)) if isinstance(part, MaskOperation) else []
            if not isinstance(part, MaskOperation) or (per_step and any(axis is None or axis >= 0 for axis in axes)):
                return OutOfReach(layer)
            known[part] = replace(part, call=Call(*_map_formulas([part.call.args, part.call.kwargs], visit)))
        return known[part]

    return visit(formula)


def _traced(
    layer: Any, first: Any, specs: Mapping[Ref, TensorSpec], masks: Mapping[Ref, Keras2Mask]
) -> list[Keras2Mask | None]:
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
        return [None if each is None else Keras2Mask(OutOfReach(layer.name), 2, carried=True) for each in results]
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
        return MaskOperation(f"{layer.name}_mask", spec, Call(*map_refs([call.args, call.kwargs], formula)))

    formulas = iter([formula(ref) for ref in graph.output_refs[: len(made)]])
    return [
        None if each is None else Keras2Mask(next(formulas), len(each.shape), not needs_lost, True) for each in results
    ]


Masks = list[Keras2Mask | None]


def with_old_masks(checked: CheckedGraph, conversion: ModelConversion) -> Graph:
    """The same graph if Keras 3 already does the same with it."""
    return _MaskConversion(checked, checked.graph, conversion, {}, is_outermost=True).graph


def _may_make_a_mask(node: Node) -> bool:
    if node.inner:
        return any(map(_may_make_a_mask, node.inner.nodes.values()))
    return any(key.endswith("mask") for call in node.calls for key in call.kwargs) or any(
        part.get("mask_zero")
        or part.get("mask")
        or part.get("class_name") == "Masking"
        or ("class_name" in part and "module" in part and not in_keras(part["module"]))
        for part in dicts_in(node.spec)
    )


class _MaskConversion:
    """Writes one model again, on being made. `given` has the masks of its inputs, by name.

    Attributes:
        graph: The result.
        output_masks: In the order of its outputs.
        wanted: The masks that it now takes as further inputs.
        uses_a_mask: Whether any layer in it does more than pass one on.
    """

    def __init__(
        self,
        checked: CheckedGraph,
        old: Graph,
        conversion: ModelConversion,
        given: Mapping[str, Keras2Mask],
        *,
        is_outermost: bool,
    ) -> None:
        self._checked, self._old, self._conversion = checked, old, conversion
        self._nodes = {name: replace(node, calls=()) for name, node in old.nodes.items()}
        self._names = FreeNames()
        self._new: dict[Ref, Ref] = {}
        self._specs: dict[Ref, TensorSpec] = {}
        self._masks = {Ref(name): mask for name, mask in given.items()}
        self._tensors: dict[Formula, Ref] = {}
        self._copies: dict[Ref, Ref] = {}
        self._carriers: dict[Ref, Ref] = {}
        self._shared: set[Ref] = set()
        self._patterns: dict[str, Any] = {}
        self._uses = Counter([*old.output_refs, *(ref for at in call_order(old) for ref in old.call_at(at).refs)])
        self.wanted: list[IncomingMask] = []
        self.uses_a_mask = False
        # The loss takes its mask from the outputs. It is put back before the last layers, so they stay the outputs.
        restoring = {self._start_of_tail(ref) for ref in old.output_refs} if is_outermost else set()
        for name, index in call_order(old):
            call = old.nodes[name].calls[index].rewired(self._new.__getitem__)
            self._visit(name, index, self._restored(call) if name in restoring else call)
        outputs = map_refs(old.outputs, self._output if is_outermost else self._new.__getitem__)
        self.output_masks = [self._masks.get(ref) for ref in leaves(outputs, Ref)]
        inputs = [*old.input_refs, *map(self._tensors.get, self.wanted)] if self.wanted else old.inputs
        is_same = self._nodes == old.nodes
        self.graph = old if is_same else replace(old, nodes=self._nodes, inputs=inputs, outputs=outputs)

    def _start_of_tail(self, ref: Ref) -> str | None:
        name = None
        while (node := self._old.nodes[ref.layer]).class_name in _CARRIERS and len(node.calls) == self._uses[ref] == 1:
            name, ref = node.name, node.calls[0].refs[0]
        return name

    def _output(self, old: Ref) -> Ref:
        ref = self._with_mask(self._new[old])
        if ref.layer != old.layer:
            self._conversion.output_names[self._conversion.order.old_names.get(old.layer, old.layer)] = ref.layer
        return ref

    def _visit(self, name: str, index: int, call: Call) -> None:
        node = self._old.nodes[name]
        results, masks = self._calls(node, call)
        for output, spec in enumerate(self._checked.tensors[node.identity][index]):
            old, ref = Ref(name, index, output), results[output] if output < len(results) else None
            ref = self._new[old] = ref or replace(results[0], output=output)
            self._specs[ref] = spec
            self._shared |= {ref} if self._uses[old] > 1 else set()
            if output < len(masks) and (mask := masks[output]):
                self._masks[ref] = mask

    def _calls(self, node: Node, call: Call) -> tuple[list[Ref], Masks]:
        """Adds what stands for one call. Returns its first outputs, and their masks."""
        masks: Masks = []
        if not node.is_operation and (_may_make_a_mask(node) or not self._masks.keys().isdisjoint(call.refs)):
            layer = None if node.inner else make_unallocated(lambda: instantiate(node))[0]
            if type(layer) is layers.MultiHeadAttention:
                return self._attention(node, call)
            if isinstance(layer, layers.TimeDistributed):
                return self._time_distributed(node, layer, call)
            call, masks = self._nested(node, call) if node.inner else self._layer(node, layer, call)
        return [self._call(node.name, call)], masks

    # What each kind of layer did with a mask

    def _layer(self, node: Node, layer: Any, call: Call) -> tuple[Call, Masks]:
        if not isinstance(layer, keras.Layer):
            return call, []
        masks, kind = self._incoming(call), type(layer).__name__
        old_kind = self._conversion.order.classes.get((self._old.settings["name"], node.name))
        if old_kind in _DROPPED_BY and is_stock(type(layer)):
            return self._plain(call) if layer.supports_masking else call, []
        if isinstance(layer, (*_MERGES, layers.Concatenate)):
            return self._merge(node, layer, call)
        if isinstance(layer, layers.RNN | layers.Bidirectional):
            self._conversion.masked_recurrent |= {node.name} if masks[0] and is_stock(type(layer)) else set()
            count = 2 if getattr(layer, "merge_mode", "") is None else 1
            return self._handed(call), [_past(layer, masks[0])] * count * bool(layer.return_sequences)
        if isinstance(layer, layers.Embedding | layers.Masking | layers.Lambda) or not is_stock(type(layer)):
            return self._own(layer, call)
        if kind in _USED_SINCE and self._conversion.origin.is_before(_USED_SINCE[kind]) and not call.kwargs.get("mask"):
            return self._plain(call), [masks[0] and Keras2Mask(masks[0].formula, masks[0].rank)]
        if isinstance(layer, layers.GlobalAveragePooling1D):
            return self._handed(call), []
        if _takes_a_mask(layer.call):
            return self._handed(call), [_past(layer, masks[0])]
        return call, masks[:1] if layer.supports_masking and not isinstance(layer, layers.Dot) else []

    def _own(self, layer: Any, call: Call) -> tuple[Call, Masks]:
        """The layer's own code says what it does, in the same words as in Keras 2."""
        is_lambda = isinstance(layer, layers.Lambda)
        takes = _takes_a_mask(layer.function if is_lambda else layer.call) or (is_lambda and callable(layer.mask))
        is_own = not is_stock(type(layer))
        self.uses_a_mask |= is_own
        # The layers within it may look for a mask on their input.
        call = self._restored(call) if is_own and not takes else call
        operands = _operands(call)
        masks = {ref: mask for ref, mask in zip(operands, self._incoming(call), strict=True) if mask}
        call = self._handed(call) if takes else call
        if not (layer.supports_masking and operands):
            return call, []
        specs = {ref: self._specs[ref] for ref in operands}
        return call, _traced(layer, call.args[0], specs, masks)

    def _merge(self, node: Node, layer: Any, call: Call) -> tuple[Call, Masks]:
        """Keras 2 kept a step that all inputs kept, and merged the values of the others too."""
        masks, stem = self._incoming(call), f"{node.name}_mask"
        if not (present := [mask for mask in masks if mask]):
            return call, []
        formula, rank = _all_of(stem, [mask.formula for mask in present]), present[0].rank
        if isinstance(layer, layers.Concatenate):
            axis = layer.axis % len(self._specs[call.refs[0]].shape)
            if axis < rank:
                formula = _operation(stem, "Concatenate", [each.formula for each in present], axis=axis - rank)
                formula = formula if len(present) == len(masks) else OutOfReach(node.name)
            elif present[0].carried and masks == present[:1] * len(masks):
                return call, masks[:1]
        return self._plain(call), [Keras2Mask(formula, rank)]

    def _attention(self, node: Node, call: Call) -> tuple[list[Ref], Masks]:
        """Keras 3's takes the masks off its inputs, which other layers may still need."""
        named = {"query": call.args[0], "value": call.kwargs.get("value"), "key": call.kwargs.get("key")}
        masks = {key: self._masks[ref] for key, ref in named.items() if ref in self._masks}
        masks = {} if self._conversion.origin.is_before(_USED_SINCE["MultiHeadAttention"]) else masks
        stem, call = f"{node.name}_mask", self._plain(call)
        parts: list[Formula] = [
            _operation(stem, "ExpandDims", formula, axis=-1 if is_query else -2)
            for formula, is_query in dict.fromkeys((mask.formula, key == "query") for key, mask in masks.items())
        ]
        parts += leaves(call.kwargs.get("attention_mask"), Ref)
        if not parts:
            return [self._call(node.name, call)], []
        self.uses_a_mask = True
        allowed = _all_of(stem, parts)
        attended = self._call(node.name, Call(call.args, {**call.kwargs, "attention_mask": self._tensor(allowed)}))
        passed = [Keras2Mask(masks["query"].formula, masks["query"].rank) if "query" in masks else None]
        if any(len(self._specs[ref].shape) != 3 for ref in leaves([*named.values(), *parts], Ref)):
            return [attended], passed
        # A step that may attend to none gets zeros in Keras 3. In Keras 2 it attended to all alike, as to their mean.
        means = {
            key: self._tensor(_operation(f"{node.name}_mean", "Mean", call.kwargs[key], axis=1, keepdims=True))
            for key in ("value", "key")
            if named[key]
        }
        evenly = self._call(node.name, Call(call.args[:1], means))
        attends = _operation(stem, "Any", allowed, axis=-1, keepdims=True)
        result = self._tensor(_operation(f"{node.name}_padded", "Where", attends, attended, evenly))
        return [result, replace(attended, output=1)], passed

    def _nested(self, node: Node, call: Call) -> tuple[Call, Masks]:
        assert node.inner is not None
        masks = self._incoming(call)
        inside, outside = self._within(self._checked, node.inner, masks, _operands(call))
        pattern = (
            [mask and (mask.rank, mask.carried, mask.may_be_carried) for mask in masks]
            if inside.graph is not node.inner
            else None
        )
        if self._patterns.setdefault(node.name, pattern) != pattern:
            raise FormatError(
                f"{node.label} is called on inputs that are masked in different ways, which Keras 3 cannot do as "
                "Keras 2 did. Give each call a copy of it, and save the model again."
            )
        if not self._nodes[node.name].calls:
            self._nodes[node.name] = self._nodes[node.name].with_inner(inside.graph)
        if inside.wanted:
            call = Call([[*_operands(call), *(self._tensor(outside[each]) for each in inside.wanted)]], call.kwargs)
        results = inside.output_masks
        return call, [each and replace(each, formula=_rebased(each.formula, outside, node.name)) for each in results]

    def _time_distributed(self, node: Node, layer: Any, call: Call) -> tuple[list[Ref], Masks]:
        mask, [x] = self._incoming(call)[0], _operands(call)
        spec, wrapped = self._specs[x], node.settings["layer"]
        checked = check(_graph_around(wrapped, replace(spec, shape=(spec.shape[0], *spec.shape[2:]))))
        within = mask and Keras2Mask(mask.formula, mask.rank - 1, carried=True)
        inside, outside = self._within(checked, checked.graph, [within], [x])
        if is_model(wrapped) and inside.graph is not checked.graph:
            if inside.wanted:
                raise _out_of_reach(node.name)
            rewritten = json.loads(config_text(check(inside.graph, checked)))
            self._nodes[node.name] = self._nodes[node.name].with_settings({"layer": rewritten})
        if result := inside.output_masks[0]:
            result = Keras2Mask(_rebased(result.formula, outside, node.name, per_step=True), result.rank + 1)
        elif mask:
            result = Keras2Mask(mask.formula, mask.rank)
            while result.rank > 2:
                result = Keras2Mask(_operation(f"{node.name}_mask", "Any", result.formula, axis=-1), result.rank - 1)
        is_passed = bool(mask and result and result.formula == mask.formula)
        call = self._handed(call) if inside.uses_a_mask else call
        made = self._call(node.name, call)
        if not (layer.supports_masking and mask and (mask.carried or mask.may_be_carried or inside.uses_a_mask)):
            return [made], [result]
        # Some releases hand on whatever mask it is given.
        if is_passed:
            return [made], [_past(layer, mask)]
        return [self._tensor(_operation(f"{node.name}_unmasked", "Multiply", made, 1))], [result]

    def _within(
        self, checked: CheckedGraph, graph: Graph, masks: Masks, operands: list[Ref]
    ) -> tuple[_MaskConversion, dict[Formula, Formula]]:
        """A model that is called on `operands`, and what its inputs and their masks stand for out here."""
        outside: dict[Formula, Formula] = dict(zip(graph.input_refs, operands, strict=True))
        given = {}
        for ref, mask in zip(graph.input_refs, masks, strict=True):
            if mask:
                given[ref.layer] = replace(mask, formula=IncomingMask(ref.layer, mask.rank))
                outside[given[ref.layer].formula] = mask.formula
        inside = _MaskConversion(checked, graph, self._conversion, given, is_outermost=False)
        self.uses_a_mask |= inside.uses_a_mask
        return inside, outside

    # Changing a call

    def _incoming(self, call: Call) -> Masks:
        """The mask of each tensor in the first argument. One that the call names takes the place of the tensor's."""
        operands, named = _operands(call), call.kwargs.get("mask")
        named = [*(named if isinstance(named, list) else [named]), *[None] * len(operands)]
        return [
            Keras2Mask(own, len(self._specs[own].shape), may_be_carried=True)
            if isinstance(own, Ref)
            else self._masks.get(ref)
            for ref, own in zip(operands, named, strict=False)
        ] or [None]

    def _handed(self, call: Call) -> Call:
        masks = self._incoming(call)
        self.uses_a_mask |= any(masks)
        if all(mask is None or mask.carried for mask in masks):
            return call
        tensors = iter([mask and self._tensor(mask.formula) for mask in masks])
        return Call(call.args, {**call.kwargs, "mask": map_refs(call.args[0], lambda _: next(tensors))})

    def _plain(self, call: Call) -> Call:
        masked = {ref for ref in call.refs if (mask := self._masks.get(ref)) and (mask.carried or mask.may_be_carried)}
        return call.rewired(lambda ref: self._copy(ref) if ref in masked else ref)

    def _restored(self, call: Call) -> Call:
        return Call([map_refs(call.args[0], self._with_mask), *call.args[1:]], call.kwargs) if call.args else call

    # Adding to the graph

    def _copy(self, ref: Ref) -> Ref:
        """An operation gives a tensor with no mask."""
        copy = self._copies.get(ref) or self._tensor(_operation(f"{ref.layer}_unmasked", "Multiply", ref, 1))
        self._copies[ref], self._specs[copy] = copy, self._specs[ref]
        return copy

    def _with_mask(self, ref: Ref) -> Ref:
        """The tensor with its mask on it. A model puts the mask that it is handed on its input."""
        if (mask := self._masks.get(ref)) is None or mask.carried:
            return ref
        if ref not in self._carriers:
            spec, name = self._specs[ref], self._names.next(f"{ref.layer}_masked", self._nodes)
            inner = _graph_around(layer_entry("Identity", name=f"{name}_identity", dtype=spec.dtype), spec, name)
            x = self._tensor(_operation(f"{ref.layer}_copy", "Multiply", ref, 1)) if ref in self._shared else ref
            self._nodes[name] = Node(name, {}, inner=inner)
            made = self._carriers[ref] = self._call(name, Call([x], {"mask": self._tensor(mask.formula)}))
            self._masks[made], self._specs[made] = replace(mask, carried=True), spec
        return self._carriers[ref]

    def _tensor(self, formula: Formula) -> Ref:
        if isinstance(formula, Ref):
            return formula
        if isinstance(formula, OutOfReach):
            raise _out_of_reach(formula.layer)
        if formula not in self._tensors:
            if isinstance(formula, IncomingMask):
                name, call = self._names.next(f"{formula.input}_mask", self._nodes), Call()
                shape = list(self._specs[Ref(formula.input)].shape[: formula.rank])
                spec = layer_entry("InputLayer", batch_shape=shape, dtype="bool", name=name)
                self.wanted.append(formula)
            else:
                call = Call(*_map_formulas([formula.call.args, formula.call.kwargs], self._tensor))
                name, spec = self._names.next(formula.stem, self._nodes), formula.spec
            self._nodes[name] = Node(name, spec)
            self._tensors[formula] = self._call(name, call)
        return self._tensors[formula]

    def _call(self, name: str, call: Call) -> Ref:
        node = self._nodes[name]
        self._nodes[name] = replace(node, calls=(*node.calls, call))
        return Ref(name, len(node.calls))


def _operands(call: Call) -> list[Ref]:
    return list(leaves(call.args[:1], Ref))


def _takes_a_mask(function: Any) -> bool:
    return "mask" in inspect.signature(function).parameters


def _past(layer: Any, mask: Keras2Mask | None) -> Keras2Mask | None:
    """For a layer that gets its mask one way or the other, and that passed it on in Keras 2."""
    return mask and Keras2Mask(mask.formula, mask.rank, mask.carried and layer.supports_masking, layer.supports_masking)


def _graph_around(entry: Json, spec: TensorSpec, name: str = "wrapped") -> Graph:
    """A model's graph, or one of just this layer, for input of that kind."""
    whole = entry if is_model(entry) else stock_entry(keras.Sequential, {"name": name, "layers": [entry]})
    graph = read_config(with_inputs(whole, nested=True))
    first = graph.nodes[graph.input_refs[0].layer]
    if first.settings["batch_shape"]:
        return graph
    return graph.with_node(first.with_settings({"batch_shape": list(spec.shape), "dtype": spec.dtype}))


def _out_of_reach(name: str) -> FormatError:
    return FormatError(
        f'a mask that goes into or out of "{name}" is needed past a layer at which Keras 3 drops it, and cannot be '
        "brought there. In Keras 2, make the mask beside the layers that use it, and save the model again."
    )
