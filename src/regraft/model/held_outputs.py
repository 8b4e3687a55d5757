"""Symbolic tensors of a model's graph that its attributes hold, such as the levels of a feature pyramid.

Between models, each is a tuple of a mark, the layer, and the numbers of the call and of the output.
"""

from collections.abc import Callable, Mapping
from typing import Any

import keras

from regraft.graph.nests import substitute
from regraft.model.internals import calls_in, operation_of, origin_of

_MARK = "<output>"


def held_output(layer: Any, call: int, output: int) -> tuple[Any, ...]:
    return _MARK, layer, call, output


def is_held_output(value: Any) -> bool:
    return type(value) is tuple and len(value) == 4 and isinstance(value[0], str) and value[0] == _MARK


def without_tensors(model: Any, attributes: Mapping[str, Any]) -> dict[str, Any]:
    def is_of_graph(part: Any) -> bool:
        layer = operation_of(part) if isinstance(part, keras.KerasTensor) else None
        return (
            layer is not None
            and layer in getattr(model, "operations", ())
            and origin_of(part)[1] in calls_in(model, layer)
        )

    def held(tensor: Any) -> Any:
        layer, call, output = origin_of(tensor)
        return held_output(layer, calls_in(model, layer).index(call), output)

    return _changed(attributes, is_of_graph, held)


def with_tensors(model: Any, attributes: Mapping[str, Any]) -> dict[str, Any]:
    def tensor(held: Any) -> Any:
        _, layer, call, output = held
        outputs = [each.outputs for each in calls_in(model, layer)]
        return outputs[call][output] if call < len(outputs) and output < len(outputs[call]) else None

    return _changed(attributes, is_held_output, tensor)


def _changed(attributes: Mapping[str, Any], matches: Callable[[Any], bool], change: Any) -> dict[str, Any]:
    """The other attributes stay the objects that they are."""
    items = attributes.items()
    return {name: substitute(each, matches, change) if _has(each, matches) else each for name, each in items}


def _has(value: Any, matches: Callable[[Any], bool]) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return matches(value) or any(_has(each, matches) for each in items)
