"""Repeating a layer's symbolic call on a copy of the layer: the same tensors and node, with nothing worked out anew."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from regraft.graph.nests import leaves, substitute
from regraft.graph.shapes import TensorSpec
from regraft.keras_bridge.instantiate import spec_of
from regraft.keras_bridge.privates import KerasHistory, KerasNode, SymbolicArguments, masking, tracking, uniquify

_PLAIN = (str, int, float, bool, type(None))
_new: Any = object.__new__


@dataclass(frozen=True, slots=True)
class Replay:
    """It holds only for tensors that have no mask, and the same specs as those of the first call.

    Attributes:
        kwargs: As Keras noted them. Older releases add `training` and `mask`.
        outputs: The attributes of each tensor that the call gave.
    """

    kwargs: Mapping[str, Any]
    flat_kwargs: tuple[Any, ...]
    outputs: tuple[dict[str, Any], ...]

    def call(self, layer: Any, args: tuple[Any, ...], tensors: list[Any]) -> list[Any]:
        """`args` are tensors, lists of tensors and plain values, and `tensors` are the tensors among them."""
        outputs = self._tensors()
        for tensor in outputs:
            tensor.name = uniquify("keras_tensor")
        self._link(layer, args, tensors, outputs)
        return outputs

    def input_layer(self, make: Callable[[Any], Any]) -> Any:
        """The layer that `make` gives for a new tensor, as the source of that tensor."""
        outputs = self._tensors()
        self._link(layer := make(*outputs), (), [], outputs)
        return layer

    def _tensors(self) -> list[Any]:
        tensors = []
        for attributes in self.outputs:
            tensors.append(tensor := _new(keras.KerasTensor))
            tensor.__dict__ = attributes.copy()
        return tensors

    def _link(self, layer: Any, args: tuple[Any, ...], tensors: list[Any], outputs: list[Any]) -> None:
        single = len(args) == 1 == len(tensors) and args[0] is tensors[0]
        flat = tensors if single else [each for arg in args for each in (arg if isinstance(arg, list) else (arg,))]
        arguments, node = _new(SymbolicArguments), _new(KerasNode)
        arguments.args = args
        arguments.kwargs = copy.deepcopy(self.kwargs) if self.kwargs else {}
        arguments._flat_arguments = [*flat, *self.flat_kwargs]
        arguments._single_positional_tensor = args[0] if single and not self.kwargs else None
        arguments.keras_tensors = tensors
        node.operation, node.arguments, node.outputs, node.is_input = layer, arguments, outputs[:], not tensors
        at = len(layer._inbound_nodes)
        _append(layer._inbound_nodes, node)
        for tensor in tensors:
            _append(tensor._keras_history[0]._outbound_nodes, node)
        for index, tensor in enumerate(outputs):
            tensor._keras_history = KerasHistory(layer, at, index)


def replay_of(layer: Any, first_call: Any) -> Replay | None:
    """None unless the layer's one call came down to new tensors and a node. A Lambda's function could do anything."""
    if len(layer._inbound_nodes) != 1 or isinstance(layer, keras.layers.Lambda):
        return None
    (node,) = layer._inbound_nodes
    args, kwargs, given = node.arguments.args, node.arguments.kwargs, node.arguments.keras_tensors
    # Older Keras casts an input first, and notes the result.
    if any(tensor._keras_history[0] is not None for tensor in given) or not _are_simple(first_call[0]):
        return None
    if list(substitute(args, lambda part: isinstance(part, keras.KerasTensor), spec_of)) != list(first_call[0]):
        return None
    flat_kwargs = tuple(keras.tree.flatten(kwargs))
    if any(leaves(first_call[1], TensorSpec)) or not all(type(each) in _PLAIN for each in flat_kwargs):
        return None
    outputs = []
    for tensor in node.outputs:
        attributes = {key: value for key, value in vars(tensor).items() if key != "_keras_history"}
        plain = all(type(value) in (*_PLAIN, tuple) for value in attributes.values())
        if not plain or type(tensor) is not keras.KerasTensor or masking.get_keras_mask(tensor) is not None:
            return None
        outputs.append(attributes)
    return Replay(kwargs, flat_kwargs, tuple(outputs))


def _are_simple(args: Sequence[Any]) -> bool:
    flat = (each for arg in args for each in (arg if type(arg) is list else (arg,)))
    return all(type(each) in (*_PLAIN, TensorSpec) for each in flat)


def _append(nodes: Any, node: Any) -> None:
    """Keras' own list would ask whether a node is a weight or a layer."""
    if type(nodes) is tracking.TrackedList:
        list.append(nodes, node)
    else:
        nodes.append(node)
