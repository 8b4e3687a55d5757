"""A traced model's methods, other than `call`, that call its layers themselves, and so would not see an edit.

The user's `call` is traced again, over stand-ins for the layers that the attributes hold. Where that gives the model's
graph, a method is right as it is. Elsewhere, one that `call` uses runs its stretch of the graph, and any other refuses.
"""

import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

import keras

from regraft.errors import EditError
from regraft.graph.nests import leaves, substitute
from regraft.graph.structure import Ref, without_masks
from regraft.model.call_tracing import nodes_before, run_call
from regraft.model.class_source import AttributeRead, methods_of, reads_in
from regraft.model.config_names import is_stock
from regraft.model.copying import Copier, put_attributes, serialize
from regraft.model.internals import OVERRULES_TRAINING, calls_in, origin_of, own_name_counts, with_mode
from regraft.model.layer_attributes import attributes_in
from regraft.model.traced_models import layers_in_graph, users_class
from regraft.model.trial_runs import is_symbolic, trying

_NOT_WIRING = ("call", "__init__", "build", "build_from_config", "get_config", "compute_output_shape")


class _Stretch(NamedTuple):
    """The part of a graph that a method stands for: `Ref`s for its arguments by name, and for what it returns."""

    arguments: dict[str, Any]
    outputs: Any


class WiringMethods:
    """Those of one traced model. Nothing is traced unless there is one."""

    def __init__(self, model: Any) -> None:
        self._model, self._attributes = model, attributes_in(model)
        self._layers = {id(layer): layer for layer in layers_in_graph(model)}
        self._methods = {k: v for k, v in methods_of(users_class(type(model))).items() if k not in _NOT_WIRING}
        self._retraced: _Retraced | None = None

    def stale_read(self, reads: Iterable[AttributeRead]) -> AttributeRead | None:
        """The first by which code would call a layer that the graph wires otherwise than the user's `call` does."""
        for read in reads:
            if layers := self._called_through(read):
                self._retraced = self._retraced or _Retraced(self._model, self._methods)
                if not all(map(self._retraced.wires_alike, layers)):
                    return read
        return None

    def stale(self) -> Iterator[tuple[str, AttributeRead, _Stretch | None]]:
        """Each method that does so, with its stretch of the graph if it has one."""
        for name, functions in self._methods.items():
            if read := self.stale_read(each for function in functions for each in reads_in(function) if each.is_own):
                assert self._retraced is not None
                yield name, read, self._retraced.stretch_of(name)

    def _called_through(self, read: AttributeRead) -> list[Any]:
        """None by `self.dense.kernel`, or by what all layers have."""
        value = self._attributes.get(read.name)
        layers = [each for each in leaves(value, keras.Layer) if id(each) in self._layers]
        if layers and read.then not in ("", "call") and isinstance(value, keras.Layer):
            return [] if hasattr(keras.Layer, read.then) or not callable(getattr(value, read.then, None)) else layers
        return layers


def follow_methods(model: Any) -> None:
    """Gives a traced model, in the place of each stale method, one that runs the graph or one that refuses."""
    for name, read, stretch in WiringMethods(model).stale():
        if not hasattr(keras.Model, name) and isinstance(inspect.getattr_static(model, name), types.FunctionType):
            vars(model)[name] = partial(_run, model, name, stretch) if stretch else partial(_refuse, str(read))


def _refuse(line: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise EditError(
        f"This method calls layers itself, as they were wired before an edit ({line}). "
        "Call the model, or make a keras.Model of the layers that you need."
    )


def _run(model: Any, name: str, stretch: _Stretch, /, *args: Any, **kwargs: Any) -> Any:
    given = _bound(getattr(type(model), name), model, args, kwargs)
    mode = {"training": given.pop("training")} if "training" in given else {}
    starts, ends = (substitute(each, _is_ref, partial(_tensor_at, model)) for each in stretch)
    pairs = zip(keras.tree.flatten(starts), keras.tree.flatten(given), strict=True)
    values = {id(tensor): value for tensor, value in pairs}
    for node in nodes_before(ends, keras.tree.flatten(starts)):
        its_args, its_kwargs = node.arguments.fill_in(values)
        outputs = with_mode(node.operation, mode)(*its_args, **its_kwargs)
        values.update(zip(map(id, node.outputs), keras.tree.flatten(outputs), strict=True))
    return substitute(ends, is_symbolic, lambda tensor: values[id(tensor)])


def _bound(method: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(method).bind(model, *args, **kwargs)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


def _is_ref(part: Any) -> bool:
    return isinstance(part, Ref)


def _tensor_at(model: Any, ref: Ref) -> Any:
    operation = next(each for each in model.operations if each.name == ref.layer)
    return calls_in(model, operation)[ref.call].outputs[ref.output]


class _StandIn(keras.Operation):
    """Gives what its layer gives in the graph, whatever it is fed."""

    def __init__(self) -> None:
        super().__init__(name="stand_in")
        self.layer: Any = None
        self.calls: list[Any] = []
        self.count = 0

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        node, self.count = self.calls[self.count], self.count + 1
        outputs = [keras.KerasTensor(each.shape, each.dtype) for each in node.outputs]
        if isinstance(self.layer, keras.Function):
            return keras.tree.pack_sequence_as(self.layer.output, outputs)
        return outputs if len(outputs) > 1 else outputs[0]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("layer") if name[0] != "_" else None, name)


class _Retraced:
    """What the user's `call` makes of a traced model's attributes, beside the model's graph."""

    def __init__(self, model: Any, methods: Mapping[str, Any]) -> None:
        self._model = model
        self._inputs = keras.tree.map_structure(
            lambda x: keras.Input(batch_shape=x.shape, dtype=x.dtype, name="x"), model.input
        )
        self._uses: dict[str, list[tuple[dict[str, Any], Any]]] = {}
        self._stand_ins: dict[int, _StandIn] = {}
        self._outputs: list[Any] = []
        for skips_removed in (False, True):
            with suppress(Exception), trying(), own_name_counts():  # It may fail in any way on what an edit has left.
                self._outputs = self._outputs or self._trace(methods, skips_removed)
        self._forms: dict[str, int] = {}
        self._ours, self._theirs = self._wiring(self._inputs, self._outputs), self._wiring(model.input, model.outputs)

    def wires_alike(self, layer: Any) -> bool:
        return bool(self._outputs) and self._ours.get(id(layer)) == self._theirs.get(id(layer))

    def stretch_of(self, method: str) -> _Stretch | None:
        """Of one that `call` uses once, on nothing but tensors that are a layer's or the model's."""
        if not self._outputs or len(uses := self._uses.get(method, [])) != 1:
            return None
        ((given, result),) = uses
        if given.pop("training", True) is not True:
            return None
        try:
            starts, ends = (keras.tree.map_structure(self._in_graph, each) for each in (given, result))
        except LookupError:
            return None
        if not all(node.input_tensors for node in nodes_before(ends, keras.tree.flatten(starts))):
            return None  # An edit has wired in something that it is not given.
        return _Stretch(*(substitute(each, is_symbolic, self._ref) for each in (starts, ends)))

    def _trace(self, methods: Mapping[str, Any], skips_removed: bool) -> list[Any]:
        """A removed layer has left None in its attribute."""
        model, cls = self._model, users_class(type(self._model))
        self._uses, self._stand_ins = {}, {id(layer): _StandIn() for layer in layers_in_graph(model)}
        for layer in layers_in_graph(model):
            put_attributes(self._stand_ins[id(layer)], {"layer": layer, "calls": calls_in(model, layer)})
        twin = object.__new__(cls)
        attributes = Copier([], {**self._stand_ins, id(model): twin})(attributes_in(model))
        skipped = {name: _skip for name, each in attributes.items() if each is None and skips_removed}
        plain = (name for name in methods if isinstance(inspect.getattr_static(cls, name), types.FunctionType))
        watched = {name: partial(self._use, twin, name) for name in plain}
        put_attributes(twin, {**vars(model), **attributes, **skipped, **watched})
        return list(keras.tree.flatten(run_call(twin, self._inputs, training=True)))

    def _use(self, twin: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        result = (method := getattr(type(twin), name))(twin, *args, **kwargs)
        self._uses.setdefault(name, []).append((_bound(method, twin, args, kwargs), result))
        return result

    def _in_graph(self, tensor: Any) -> Any:
        """The graph's tensor for one of the trace's."""
        for ours, theirs in ((self._inputs, self._model.input), (self._outputs, self._model.outputs)):
            ours, theirs = keras.tree.flatten(ours), keras.tree.flatten(theirs)
            if len(ours) == len(theirs) and id(tensor) in (ids := list(map(id, ours))):
                return theirs[ids.index(id(tensor))]
        stand_in, _, output = origin_of(tensor) if is_symbolic(tensor) else (None, None, 0)
        if not isinstance(stand_in, _StandIn) or len(stand_in.calls) != 1:
            raise LookupError
        return stand_in.calls[0].outputs[output]

    def _ref(self, tensor: Any) -> Ref:
        operation, node, output = origin_of(tensor)
        return Ref(operation.name, calls_in(self._model, operation).index(node), output)

    def _wiring(self, inputs: Any, outputs: list[Any]) -> dict[int, list[object]]:
        """By the id of each layer that `call` uses: what it is fed, and the outputs that it is the last layer of."""
        used = {key for key, each in self._stand_ins.items() if each.count}
        forms: dict[int, object] = {id(tensor): ("input", at) for at, tensor in enumerate(keras.tree.flatten(inputs))}
        last: dict[int, set[int]] = {id(tensor): set() for tensor in keras.tree.flatten(inputs)}
        found: dict[int, list[object]] = {}
        for node in nodes_before(outputs, keras.tree.flatten(inputs)):
            operation = node.operation.layer if isinstance(node.operation, _StandIn) else node.operation
            given = [list(node.arguments.args), sorted(_options(node.arguments.kwargs).items())]
            form: object = serialize(substitute(given, is_symbolic, lambda tensor: forms.get(id(tensor))))
            layers = {id(operation)}
            if id(operation) in used:
                found.setdefault(id(operation), []).append(form)
                form = id(operation)
            else:
                is_plain = is_stock(type(operation)) and not isinstance(operation, keras.Model)
                config = serialize(operation.get_config() | {"name": "", "trainable": True}) if is_plain else {}
                form = self._forms.setdefault(repr([type(operation), config, form]), len(self._forms))
                layers = {each for tensor in node.input_tensors for each in last.get(id(tensor), ())}
            for at, tensor in enumerate(node.outputs):
                forms[id(tensor)], last[id(tensor)] = f"{form}:{at}", layers
        for tensor in outputs:
            for layer in last[id(tensor)]:
                found[layer].append(forms[id(tensor)])
        return found


def _options(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Without what Keras hands on by itself, which 3.13 writes into a call."""
    if OVERRULES_TRAINING:
        return without_masks(kwargs) | {"training": False}
    return {key: each for key, each in kwargs.items() if each is not None} | {
        "training": kwargs.get("training") is False
    }


def _skip(inputs: Any, *args: Any, **kwargs: Any) -> Any:
    return inputs
