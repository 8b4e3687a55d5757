"""From a graph node to a Keras layer, and calling it on symbolic tensors."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import keras

from regraft.errors import EditError, cause_of, suggest
from regraft.graph.nests import substitute
from regraft.graph.shapes import TensorSpec
from regraft.graph.structure import Node
from regraft.keras_bridge.context import custom_objects
from regraft.keras_bridge.parts import set_own_flag
from regraft.keras_bridge.safety import admit, admit_node
from regraft.keras_bridge.strides import stride_first
from regraft.keras_bridge.variables import mark_trainable_kind, parts_of, trainable_flags

T = TypeVar("T")
_BUILT = ("build_config", "compile_config")
_NOT_SETTINGS = {"self", "args", "kwargs"}


def instantiate(node: Node) -> Any:
    """A new, unbuilt layer."""

    def unbuilt(part: Any) -> Any:
        return substitute(
            part, _is_object, lambda entry: {key: unbuilt(each) for key, each in entry.items() if key not in _BUILT}
        )

    node = admit_node(replace(node, spec=unbuilt(node.spec)), node.name, {})
    with custom_objects(node.objects):
        layer = keras.saving.deserialize_keras_object(node.spec)
    if not isinstance(layer, keras.Operation):
        raise EditError(f"{node.label} is not a layer.")
    layer.name = node.name
    return layer


def settle(layer: Any, node: Node) -> None:
    """Sets what is frozen and how it convolves, once a layer is built."""
    if not isinstance(layer, keras.Layer):
        return
    mark_trainable_kind(layer)
    # The constructor's flag reaches only what comes from the layer's own `add_weight`.
    frozen = not node.flags.get("", layer.trainable)
    flags = {**(dict.fromkeys(trainable_flags(layer), False) if frozen else {}), **node.flags}
    for path, part in parts_of(layer).items():
        stride_first(part)
        if path in flags and isinstance(part, keras.Layer):
            set_own_flag(part, flags[path])
        elif path in flags:
            part.trainable = flags[path]


def arguments(args: Any, kwargs: Any, kind: type[T], tensor: Callable[[T], Any]) -> tuple[Any, Any]:
    """A call's arguments, with its constants revived and `tensor(part)` in the place of each part of that `kind`."""

    def revive(nest: Any) -> Any:
        return substitute(nest, lambda part: isinstance(part, kind) or _is_object(part), revive_one)

    def revive_one(part: Any) -> Any:
        if not isinstance(part, dict):
            return tensor(part)
        if part["class_name"] == "__tuple__":
            return tuple(revive(part["config"]["value"]))
        return keras.saving.deserialize_keras_object(*admit(part, None))

    return revive(args), revive(kwargs)


def symbolic(spec: TensorSpec) -> Any:
    return keras.KerasTensor(spec.shape, spec.dtype, sparse=spec.sparse, **({"ragged": True} if spec.ragged else {}))


def spec_of(tensor: Any) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), tensor.dtype, bool(tensor.sparse), getattr(tensor, "ragged", False))


def explain(node: Node, error: Exception) -> str:
    """Why the node's settings make no layer."""
    layer_class = getattr(keras.layers, node.class_name, None)
    if isinstance(layer_class, type) and "nrecognized keyword" in str(error):
        inits = (vars(base)["__init__"] for base in layer_class.__mro__ if "__init__" in vars(base))
        known = sorted({name for init in inits for name in inspect.signature(init).parameters} - _NOT_SETTINGS)
        if unknown := next((key for key in node.settings if key not in known), None):
            return f'{node.label} has no setting "{unknown}". {suggest(unknown, known)}'
    return f"{node.label} cannot have these settings. {cause_of(error)}"


def _is_object(part: Any) -> bool:
    return isinstance(part, dict) and "class_name" in part and "config" in part
