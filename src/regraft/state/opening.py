"""From what the user hands to `Editor` to a first revision, ready to train."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import keras

from regraft.backend.strategies import strategy_of
from regraft.data.data_checks import is_text, shape_of
from regraft.data.sources import Source, for_keras
from regraft.errors import EditError, refusing
from regraft.graph.edits import FIRST_INPUT, Insert
from regraft.graph.model_config import read_config
from regraft.graph.shapes import CheckedGraph, TensorSpec
from regraft.graph.structure import Graph
from regraft.graph.wiring import pruned
from regraft.model.build import with_own_attributes
from regraft.model.config_names import is_stock
from regraft.model.config_safety import find_class
from regraft.model.copying import serialize
from regraft.model.describe import (
    LiveLayers,
    describe_layer,
    describe_model,
    describe_with_parts,
    references_to,
    variables_in,
)
from regraft.model.keras_context import KerasContext
from regraft.model.parts import trains_parts
from regraft.model.trial_steps import found_parts
from regraft.state.editor_state import DEFAULT_BATCH_SIZE, EditorState
from regraft.weights.revision import first_revision
from regraft.weights.weight_cache import WeightCache


def open_source(
    source: Any,
    data: Source | None,
    check: Callable[[Graph], CheckedGraph],
    *,
    copy: bool,
    custom_objects: Mapping[str, Any] | None,
    cache_bytes: int | None,
    seed: int | None,
) -> EditorState:
    with refusing("open the model"):
        model = source if isinstance(source, keras.Model) else None
        context = KerasContext(model, custom_objects, seed)
        if model is not None:
            with context.local():
                graph, layers = _described(model, data)
        elif source is None:
            graph, layers = _canvas(data), {}
        elif isinstance(source, dict | str):
            with context.local():
                graph, layers = with_model_classes(read_config(source)), {}
        else:
            raise EditError(f"a Keras 3 model, its config or a file is needed, but this is a {type(source).__name__}.")
        with context.active():
            checked = with_own_attributes(check(pruned(graph)))
        variables = variables_in(graph, layers)
        if not copy and any(strategy_of(each) is not context.strategy for each in variables.values()):
            raise EditError(
                "some of its weights were made outside its strategy's scope, so they cannot be trained under it. "
                "Build it all inside the scope, or open it with copy=True."
            )
        revision = first_revision(checked, variables, copy, context)
        state = EditorState(revision, WeightCache(cache_bytes, context), context)
        if model is not None:
            known_as = [(each, revision.weights[key]) for key, each in variables.items() if key in revision.weights]
            state.go_on_from(model, known_as, references_to(graph, layers), copy=copy)
    return state


def _described(model: Any, data: Source | None) -> tuple[Graph, LiveLayers]:
    if not trains_parts(model):
        return describe_model(model, _input_like(data))
    batch = data and for_keras(data.excerpt(DEFAULT_BATCH_SIZE)[0].as_in(data))
    return describe_with_parts(model, found_parts(model, batch))


def with_model_classes(graph: Graph) -> Graph:
    """A config names a model's class, which is among the custom objects if the user has supplied it."""
    graph = graph.with_nodes(
        each.with_inner(with_model_classes(each.inner)) if each.inner else each for each in graph.nodes.values()
    )
    cls = find_class(graph.header)
    is_own = isinstance(cls, type) and issubclass(cls, keras.Model) and not is_stock(cls)
    return replace(graph, model_class=cls) if is_own else replace(graph, arguments={})


def inputs_for(data: Source) -> list[Any]:
    """An input layer for each array of the data, under its key if it has one."""
    x = data.sample.x
    arrays = [(key, x[key]) for key in sorted(x)] if isinstance(x, dict) else enumerate(keras.tree.flatten(x), 1)
    layers = []
    for key, array in arrays:
        name = key if isinstance(key, str) else f"{FIRST_INPUT}_{key}" if isinstance(x, list | tuple) else FIRST_INPUT
        if not hasattr(array, "shape"):
            raise EditError(f'the input "{name}" is not one array, so no input layer can be made for it.')
        shape = shape_of(array)[1:]
        dtype = "string" if is_text(array) else keras.config.floatx()
        layers.append(keras.layers.InputLayer(shape=shape or (1,), dtype=dtype, name=name))
    # The next input would take the place of one of this name.
    return sorted(layers, key=lambda layer: layer.name == FIRST_INPUT)


def _canvas(data: Source | None) -> Graph:
    header = {"module": "keras", "class_name": "Sequential", "registered_name": None}
    settings = {"name": "model", "trainable": True, "dtype": serialize(keras.config.dtype_policy())}
    graph = Graph(header, settings, {}, [], [], began_sequential=True, began_empty=True)
    for layer in inputs_for(data) if data else ():
        graph = Insert(describe_layer(layer)[0]).apply(graph)
    return graph


def count_or_none(name: str, value: object) -> int | None:
    if value is None:
        return None
    if not isinstance(value, Integral | float) or not 0 <= float(value) < float("inf"):
        raise EditError(f"{name} must be a number from 0 up, or None, not {value!r}.")
    return int(value)


def _input_like(data: Source | None) -> Any:
    """A `TensorSpec` for each of its inputs."""

    def spec(array: Any) -> TensorSpec:
        whole = re.search(r"u?int\d+|bool", str(array.dtype))
        return TensorSpec(shape_of(array), "string" if is_text(array) else whole[0] if whole else keras.config.floatx())

    x = data.sample.x if data else None
    return keras.tree.map_structure(spec, x) if all(hasattr(each, "shape") for each in keras.tree.flatten(x)) else None
