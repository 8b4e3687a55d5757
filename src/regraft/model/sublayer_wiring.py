"""How a block's `call` wires its sublayers, found by running it on symbolic tensors. It is only for showing."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Literal, NamedTuple

import keras

from regraft.graph.nests import leaves, substitute
from regraft.graph.shapes import Shape, TensorSpec
from regraft.graph.structure import Original
from regraft.model.copying import Resolve, blank_copy
from regraft.model.forward_passes import takes_training
from regraft.model.internals import operation_of, origin_of
from regraft.model.remaking import arguments
from regraft.model.variables import parts_of, unallocated

_TRIAL_SIZES = ((2, 32), (3, 64))
"""A batch size and a length, since a `call` may compute with them. Whatever differs between the two is unknown."""
_CONVERSIONS = ("Cast", "ConvertToTensor")


class WiredStep(NamedTuple):
    """A sublayer, or an input or operation between them. `sources` are the keys of others in the same `Wiring`."""

    role: Literal["input", "layer", "operation"]
    label: str
    sources: tuple[str, ...]
    shapes: tuple[Shape, ...]
    calls: int = 1


Wiring = dict[str, WiredStep]
"""What one layer's `call` does in inference. A sublayer goes by its name in that layer, and anything else by "#1"."""


class _Call(NamedTuple):
    layer: Any
    arguments: Any
    outputs: list[Any]


def wirings_in(original: Original, call: Any, resolve: Resolve) -> dict[str, Wiring]:
    """By path within the layer, for itself and each sublayer that holds others, if its `call` can be followed.

    `call` has a `TensorSpec` for each tensor.
    """
    paths = original.parts.sublayers

    def trial(batch: int, length: int) -> dict[str, Wiring]:
        def tensor(spec: TensorSpec) -> Any:
            shape = [size or (length if axis else batch) for axis, size in enumerate(spec.shape)]
            return keras.KerasTensor(shape, spec.dtype)

        parts, found = parts_of(blank_copy(original, resolve)), {}
        calls = {"": arguments(call[0], call[1], TensorSpec, tensor)}
        for holder in dict.fromkeys(path.rpartition("/")[0] for path in paths):
            prefix = f"{holder}/" if holder else ""
            inside = {path.removeprefix(prefix): parts[path] for path in paths if path.startswith(prefix)}
            if holder in calls:
                with suppress(Exception), unallocated():  # Raw backend code, or control flow on values.
                    found[holder], made = _follow(parts[holder], inside, *calls[holder])
                    calls |= {prefix + name: each for name, each in made.items()}
        return found

    one, other = (trial(*sizes) for sizes in _TRIAL_SIZES)
    return {path: agreed for path, wiring in one.items() if (agreed := _in_common(wiring, other.get(path, {})))}


def _in_common(one: Wiring, other: Wiring) -> Wiring:
    """Nothing, if the wires depend on the sizes, as in a loop over time steps."""

    def outline(wiring: Wiring) -> list[Any]:
        return [(key, step._replace(shapes=()), list(map(len, step.shapes))) for key, step in wiring.items()]

    def common(key: str) -> Iterator[Shape]:
        for pair in zip(one[key].shapes, other[key].shapes, strict=True):
            yield tuple(a if a == b else None for a, b in zip(*pair, strict=True))

    is_alike = outline(one) == outline(other)
    return {key: step._replace(shapes=tuple(common(key))) for key, step in one.items() if is_alike}


def _follow(layer: Any, inside: Mapping[str, Any], args: Any, kwargs: Any) -> tuple[Wiring, dict[str, Any]]:
    """The wiring, and the arguments of the first call of each sublayer that the layer itself holds."""
    args, kwargs = _anew((args, kwargs))
    kwargs |= {"training": False} if takes_training(layer.__class__) and "training" not in kwargs else {}
    given = inspect.signature(layer.call).bind(*args, **kwargs).arguments.items()
    inputs = {id(each): name for name, value in reversed(given) for each in leaves(value, keras.KerasTensor)}
    held = {name: part for name, part in inside.items() if "/" not in name}
    with _symbolic_calls(held) as calls:
        results = keras.tree.flatten(layer.call(*args, **kwargs))
    names = {id(part): path.partition("/")[0] for path, part in inside.items()}
    origins = {id(tensor): call for call in calls for tensor in call.outputs}
    wiring: Wiring = {}
    keys: dict[int, str | None] = {}

    def key_of(tensor: Any) -> str | None:
        """That of the step that gives it. None for a constant."""
        if id(tensor) not in keys and id(tensor) in inputs:
            keys[id(tensor)] = key = f"#{len(wiring)}"
            wiring[key] = WiredStep("input", inputs[id(tensor)], (), (tuple(tensor.shape),))
        elif id(tensor) not in keys and (call := origins.get(id(tensor)) or _call_that_gave(tensor)):
            keys.update(dict.fromkeys(map(id, call.outputs), add(call)))
        return keys.get(id(tensor))

    def add(call: _Call) -> str | None:
        sources = tuple(dict.fromkeys(filter(None, map(key_of, leaves(call.arguments, keras.KerasTensor)))))
        label, shapes = type(call.layer).__name__, tuple(tuple(each.shape) for each in call.outputs)
        if (name := names.get(id(call.layer))) is None:
            if not sources or label in _CONVERSIONS:
                return next(iter(sources), None)
            wiring[key := f"#{len(wiring)}"] = WiredStep("operation", label, sources, shapes)
            return key
        step = wiring.get(name, WiredStep("layer", label, (), shapes if held[name] is call.layer else (), 0))
        wiring[name] = step._replace(sources=tuple(dict.fromkeys(step.sources + sources)), calls=step.calls + 1)
        return name

    for tensor in leaves([[call.outputs for call in calls], results], keras.KerasTensor):
        key_of(tensor)
    return wiring, {names[id(call.layer)]: call.arguments for call in reversed(calls)}


def _call_that_gave(tensor: Any) -> _Call | None:
    if operation_of(tensor) is None:
        return None
    operation, made, _ = origin_of(tensor)
    return _Call(operation, made.arguments.keras_tensors, made.outputs)


def _anew(nest: Any) -> Any:
    """The same, with symbolic tensors that no call has given. One that is there twice is so again."""
    made: dict[int, Any] = {}
    return substitute(
        nest,
        lambda part: isinstance(part, keras.KerasTensor),
        lambda tensor: made.setdefault(id(tensor), keras.KerasTensor(tensor.shape, tensor.dtype)),
    )


def _as_symbolic(constant: Any) -> Any:
    return keras.KerasTensor(tuple(constant.shape), keras.backend.standardize_dtype(constant.dtype))


def _symbolic_result(layer: Any, args: Any, kwargs: Any) -> Any:
    """A layer that is only ever called within another need not be able to say its shapes, and may give None."""
    with suppress(TypeError, ValueError):
        return layer(*args, **kwargs)
    operation = keras.Operation(name="trace")
    operation.call = layer
    return operation.compute_output_spec(*args, **kwargs)


@contextmanager
def _symbolic_calls(layers: Mapping[str, Any]) -> Iterator[list[_Call]]:
    """Notes the layers' calls. One on constants, as of positions, is made symbolic too."""
    calls: list[_Call] = []
    classes = {name: type(layer) for name, layer in layers.items()}

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = substitute((args, kwargs), keras.ops.is_tensor, _as_symbolic)
        become(classes)  # Working out its shapes may call the others, on tensors of the backend.
        result = _symbolic_result(layer, args, kwargs)
        calls.append(_Call(layer, (args, kwargs), list(leaves(result, keras.KerasTensor))))
        become(noting)
        return result

    def become(kinds: Mapping[str, type]) -> None:
        for name, layer in layers.items():
            object.__setattr__(layer, "__class__", kinds[name])

    become(noting := {name: type(cls.__name__, (cls,), {"__call__": call}) for name, cls in classes.items()})
    try:
        yield calls
    finally:
        become(classes)
