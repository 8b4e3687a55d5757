"""The class of a subclassed model whose `call` has become a graph."""

import inspect
from typing import Any

import keras

from regraft.errors import EditError
from regraft.model.class_source import reads_from
from regraft.model.internals import Functional, run_graph, sublayers
from regraft.model.layer_attributes import attributes_in


class TracedModel:
    """Comes before the user's class, and Functional after it. So the graph runs, and all else is the user's."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return users_class(cls)(*args, **kwargs)

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        """Each layer is handed `training`, with the default of the user's `call`, unless the graph gives it its own."""
        parameter = call_parameters_of(type(self)).get("training")
        if training is None and parameter and parameter.default is not parameter.empty:
            return run_graph(self, inputs, mask, training=parameter.default)
        return run_graph(self, inputs, mask, **({} if training is None else {"training": training}))

    @property
    def layers(self) -> list[Any]:
        """The inputs, and then in the constructor's order, by which Keras finds their weights in a file."""
        in_graph = layers_in_graph(self)
        inputs = (each for each in in_graph if isinstance(each, keras.layers.InputLayer))
        return list(dict.fromkeys([*inputs, *sublayers(self), *in_graph]))

    build = Functional.build
    compute_output_shape = Functional.compute_output_shape
    compute_output_spec = Functional.compute_output_spec

    def __setattr__(self, name: str, value: Any) -> None:
        """The graph holds what `call` found in its attributes, so another value would have no effect."""
        if name[0] != "_" and (then := attributes_in(self).get(name, value)) is not value:
            reads = reads_from(users_class(type(self)), ["call"])
            is_same = type(then) in (int, float, str) and then == value
            if not is_same and (read := next((each for each in reads if each.is_own and each.name == name), None)):
                raise EditError(
                    f'Cannot set "{name}": the graph was traced with its present value ({read}). '
                    "Edit the graph, or open a model that has the new value."
                )
        super().__setattr__(name, value)


def is_subclassed(layer: Any) -> bool:
    """Whether it is a model with no graph."""
    return isinstance(layer, keras.Model) and not isinstance(layer, keras.Sequential | Functional)


def layers_in_graph(model: Any) -> list[Any]:
    return [each for each in model.operations if isinstance(each, keras.Layer)]


def traced_class(cls: type) -> type:
    subclasses: list[type] = cls.__subclasses__()
    made = next((each for each in subclasses if TracedModel in each.__bases__), None)
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__", "get_config")}
    return made or type(cls.__name__, (TracedModel, cls, Functional), names)


def users_class(cls: type) -> Any:
    """The class that `traced_class` was given. Any other stays."""
    return cls.__bases__[1] if TracedModel in cls.__bases__ else cls


def call_parameters_of(cls: type) -> dict[str, inspect.Parameter]:
    """Those of the user's `call`, after `self`."""
    return dict(list(inspect.signature(users_class(cls).call).parameters.items())[1:])
