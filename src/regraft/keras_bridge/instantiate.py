"""From a graph node to a Keras layer, and calling it on symbolic tensors."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

import keras

from regraft.errors import EditError, cause_of, suggest
from regraft.graph.nests import substitute
from regraft.graph.settings import paths_of, with_setting
from regraft.graph.shapes import TensorSpec
from regraft.graph.structure import Node
from regraft.keras_bridge.context import custom_objects
from regraft.keras_bridge.internals import layers_within, set_own_flag
from regraft.keras_bridge.safety import admit, admit_node
from regraft.keras_bridge.stock import is_stock
from regraft.keras_bridge.symbols import spec_of, trace_shapes
from regraft.keras_bridge.variables import parts_of, trainable_flags

T = TypeVar("T")
_BUILT = ("build_config", "compile_config")
_NOT_SETTINGS = {"self", "args", "kwargs"}


class LayerError(EditError):
    """A refusal whose subject is one layer. `problem` is the rest of the sentence, for whoever knows its whole path."""

    def __init__(self, node: Node, problem: str) -> None:
        super().__init__(f"{node.label} {problem}")
        self.problem = problem


def instantiate(node: Node, *, strict: bool = False) -> Any:
    """A new, unbuilt layer. Unless it is to be as `strict` as Keras' loader, its `__init__` needs no `**kwargs`."""

    def unbuilt(part: Any) -> Any:
        return substitute(
            part, _is_object, lambda entry: {key: unbuilt(each) for key, each in entry.items() if key not in _BUILT}
        )

    node = admit_node(replace(node, spec=unbuilt(node.spec)), node.name, {})
    settings, objects = node.settings, dict(node.objects)
    for key, value in node.assigned.items():
        if value is not None:  # Keras takes a function by its name, and gives the object that has that name.
            objects[name := f"<{key}>"] = value
            for path in paths_of(key, settings) or [(key,)]:
                settings = with_setting(settings, path, {"module": None, "class_name": "function", "config": name})
    untaken = {} if strict else _untaken(objects.get(node.spec.get("registered_name", "")), settings)
    config = {key: value for key, value in settings.items() if key not in untaken}
    with custom_objects(objects), _default_policy(untaken.get("dtype")):
        layer = keras.saving.deserialize_keras_object({**node.spec, "config": config})
    if not isinstance(layer, keras.Operation):
        raise LayerError(node, "is not a layer.")
    layer.name = node.name
    if untaken.get("trainable") is False:
        layer.trainable = False
    return layer


def _untaken(cls: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that Keras writes for every layer, and that this class's constructor does not take."""
    if not isinstance(cls, type):
        return {}
    parameters = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return {}
    return {key: settings[key] for key in ("name", "trainable", "dtype") if key in settings and key not in parameters}


@contextmanager
def _default_policy(written: Any) -> Iterator[None]:
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy(keras.dtype_policies.get(written))
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)


def set_flags(layer: Any, flags: Mapping[str, bool]) -> None:
    """Sets what is frozen, once a layer is built. The constructor's flag reaches only its own `add_weight`."""
    if not isinstance(layer, keras.Layer):
        return
    frozen = not flags.get("", layer.trainable)
    flags = {**(dict.fromkeys(trainable_flags(layer), False) if frozen else {}), **flags}
    for path, part in parts_of(layer).items():
        if path in flags and isinstance(part, keras.Layer):
            set_own_flag(part, flags[path])
        elif path in flags:
            part.trainable = flags[path]


def call_symbolically(node: Node, layer: Any, call: Any) -> tuple[TensorSpec, ...]:
    """Builds the layer for `call`, whose tensors are `TensorSpec`s, and gives its outputs."""
    if node.is_input:
        return (spec_of(layer.output),)
    args, kwargs = arguments(call[0], call[1], TensorSpec, symbolic)
    outputs = tuple(spec_of(tensor) for tensor in keras.tree.flatten(layer(*args, **kwargs)))
    if not all(part.built for part in layers_within(layer)):  # Such as a PReLU that is given as an activation.
        trace_call(layer, call)
    return outputs


def trace_call(layer: Any, call: Any) -> None:
    args, kwargs = arguments(call[0], call[1], TensorSpec, symbolic)
    if is_stock(type(layer)) and "training" in inspect.signature(layer.call).parameters:
        kwargs["training"] = False  # An augmentation may take minutes to trace otherwise.
    with suppress(Exception):  # What cannot be traced here is built by its first batch.
        trace_shapes(layer.call, *args, **kwargs)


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
    return keras.KerasTensor(spec.shape, spec.dtype, sparse=spec.sparse, ragged=spec.ragged)


def explain(node: Node, error: Exception) -> str:
    """Why the node's settings make no layer, as the end of a sentence about it."""
    layer_class = getattr(keras.layers, node.class_name, None)
    if isinstance(layer_class, type) and "nrecognized keyword" in str(error):
        inits = (vars(base)["__init__"] for base in layer_class.__mro__ if "__init__" in vars(base))
        known = sorted({name for init in inits for name in inspect.signature(init).parameters} - _NOT_SETTINGS)
        if unknown := next((key for key in node.settings if key not in known), None):
            return f'has no setting "{unknown}". {suggest(unknown, known)}'
    return f"cannot have these settings. {cause_of(error)}"


def _is_object(part: Any) -> bool:
    return isinstance(part, dict) and "class_name" in part and "config" in part
