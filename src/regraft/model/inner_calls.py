"""The calls of Keras' own layers and operations that a layer makes, found on tensors that have no values."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any

import keras

from regraft.graph.nests import leaves, substitute
from regraft.graph.shapes import InnerCall, Shape, TensorSpec, Trace, sized_like
from regraft.graph.structure import Graph, Node, Reference
from regraft.model.config_names import is_stock
from regraft.model.copying import blank_copy
from regraft.model.internals import operation_of, origin_of, own_name_counts, own_variables, sublayers
from regraft.model.remaking import arguments, symbolic
from regraft.model.trial_runs import trying
from regraft.model.variables import parts_of, unallocated, variables_of

_HOLDERS = (keras.Model, keras.layers.Lambda, keras.layers.Wrapper, keras.layers.Pipeline)


def trace_calls(graph: Graph, node: Node, call: Any) -> Trace | None:
    """`call` has a `TensorSpec` of known shape for each tensor. None if the layer runs only on values."""
    is_users = bool(node.objects or (node.original and not _stock_class(node.original.layer)))
    for tracer in (_SymbolicTracer, _BackendTracer):
        with suppress(Exception), trying() if is_users else nullcontext(), own_name_counts(), unallocated():
            layer, used = _copies(graph, node)
            args, kwargs = arguments(call[0], call[1], TensorSpec, symbolic)
            return tracer().trace(layer, used, args, kwargs)
    return None


def _copies(graph: Graph, node: Node) -> tuple[Any, list[Any]]:
    """That of the layer, and those of the others that it uses, as a tied output uses an embedding."""

    @cache
    def copy(identity: int) -> Any:
        original = graph.by_identity[identity].original
        assert original is not None
        return blank_copy(original, resolve)

    def resolve(reference: Reference) -> Any:
        other = graph.by_identity.get(reference.identity)
        if other is None or other.original is None:
            return reference
        used.append(copy(reference.identity))
        return parts_of(used[-1]).get(reference.path, reference)

    used: list[Any] = []
    return copy(node.identity), used


def _stock_class(layer: Any) -> type | None:
    """The class of Keras' own whose `call` it has, unless that only hands on to other code."""
    owner = next(cls for cls in type(layer).__mro__ if "call" in vars(cls))
    if not is_stock(owner) or "call" in vars(layer) or isinstance(layer, _HOLDERS):
        return None
    return next(cls for cls in type(layer).__mro__ if is_stock(cls))


class _Tracer(ABC):
    def __init__(self) -> None:
        self.calls: list[InnerCall] = []
        self._stock: dict[int, type | None] = {}
        self._classes: dict[int, Any] = {}

    def trace(self, layer: Any, used: list[Any], args: Any, kwargs: Any) -> Trace:
        parts = list({id(each): each for each in _reached([layer, *used])}.values())
        self._stock = {id(each): _stock_class(each) for each in parts}
        self._classes = {id(each): type(each) for each in parts}
        if isinstance(layer, keras.Layer) and "training" in inspect.signature(layer.call).parameters:
            kwargs["training"] = False
        self._listen_to(parts)
        outputs = self._run(layer, parts, args, kwargs)
        return Trace(tuple(_shapes(outputs)), tuple(self.calls), isinstance(self, _SymbolicTracer))

    @abstractmethod
    def _run(self, layer: Any, parts: list[Any], args: Any, kwargs: Any) -> Any: ...

    @abstractmethod
    def _call(self, layer: Any, args: Any, kwargs: Any) -> Any: ...

    def _note(self, part: Any, args: Any, kwargs: Any, result: Any) -> None:
        stock = self._stock.get(id(part)) or _stock_class(part)
        if stock:
            weights = {path: tuple(each.shape) for path, each in variables_of(part).items()}
        else:
            weights = {f"{at}/{each.name}": tuple(each.shape) for at, each in enumerate(own_variables(part))}
        named = [kwargs.get(key) for key in ("query", "value", "key")]
        inputs = _shapes([args, named]) or _shapes(kwargs)
        name, settings = (stock.__name__, stock.get_config(part)) if stock else ("", {})  # type: ignore[attr-defined]
        self.calls.append(InnerCall(name, settings, inputs, sized_like(_shapes(result)[0], (*inputs, ())[0]), weights))

    def _listen_to(self, parts: list[Any]) -> None:
        """The copies are thrown away afterwards, so they do not get their classes back."""

        def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(layer, keras.layers.TimeDistributed):
                return _over_all_steps(layer.layer, *args[:1])
            return self._call(layer, args, kwargs)

        for each in parts:
            cls = type(each)
            object.__setattr__(
                each, "__class__", type(cls.__name__, (cls,), {"__call__": call, "__module__": cls.__module__})
            )


class _SymbolicTracer(_Tracer):
    """Runs each `call` on symbolic tensors, with such tensors for the weights too, and so sees every operation."""

    def _run(self, layer: Any, parts: list[Any], args: Any, kwargs: Any) -> Any:
        for part in parts:
            weights = {name: held for name, held in vars(part).items() if isinstance(held, keras.Variable)}
            vars(part).update({name: _as_symbolic(held) for name, held in weights.items()})
        self._pending: list[Any] = []
        outputs = layer(*args, **kwargs)
        self._note_operations([*self._pending, *leaves(outputs, keras.KerasTensor)])
        return outputs

    def _call(self, layer: Any, args: Any, kwargs: Any) -> Any:
        if not self._stock[id(layer)]:
            return layer.call(*args, **kwargs)
        args, kwargs = substitute((args, kwargs), keras.ops.is_tensor, _as_symbolic)
        result = self._classes[id(layer)].__call__(layer, *args, **kwargs)
        if isinstance(layer, keras.layers.EinsumDense):  # It says None for each size that its settings leave open.
            result = keras.ops.reshape(result, sized_like(result.shape, _shapes([args, kwargs])[0]))
        self._pending += leaves(result, keras.KerasTensor)
        return result

    def _note_operations(self, tensors: list[Any]) -> None:
        seen = set()
        while tensors:
            if operation_of(tensor := tensors.pop()) is not None:
                operation, made, _ = origin_of(tensor)
                if id(made) not in seen:
                    seen.add(id(made))
                    self._note(operation, made.arguments.args, made.arguments.kwargs, made.outputs)
                    tensors += made.arguments.keras_tensors


class _BackendTracer(_Tracer):
    """For code that takes only the backend's tensors. It sees the layers that are called, and nothing between them."""

    def _run(self, layer: Any, parts: list[Any], args: Any, kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            self.calls.clear()  # A backend may try twice.
            return layer(*args, **kwargs)

        operation = keras.Operation(name="trace")
        operation.call = run
        return operation.compute_output_spec(*args, **kwargs)

    def _call(self, layer: Any, args: Any, kwargs: Any) -> Any:
        result = self._classes[id(layer)].__call__(layer, *args, **kwargs)
        self._note(layer, args, kwargs, result)
        return result


def _reached(layers: Iterable[Any]) -> Iterator[Any]:
    for layer in layers:
        if isinstance(layer, keras.Layer):
            yield layer
            if not _stock_class(layer):
                yield from _reached(sublayers(layer))


def _over_all_steps(layer: Callable[[Any], Any], x: Any) -> Any:
    """As TimeDistributed, in one call."""
    rows, steps, *sizes = x.shape
    result = layer(keras.ops.reshape(x, (rows * steps, *sizes)))
    return keras.ops.reshape(result, (rows, steps, *result.shape[1:]))


def _as_symbolic(tensor: Any) -> Any:
    return keras.KerasTensor(tuple(tensor.shape), keras.backend.standardize_dtype(tensor.dtype))


def _shapes(nest: Any) -> list[Shape]:
    tensors = keras.tree.flatten(nest)
    return [tuple(each.shape) for each in tensors if hasattr(each, "shape")]
