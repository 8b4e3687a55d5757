"""What makes two live models compute alike, given the same weights. Names and what is frozen are no part of it."""

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import keras

from regraft.graph.nests import substitute
from regraft.model.copying import serialize
from regraft.model.internals import Functional, calls_in, layers_within, origin_of, own_variables, sublayers
from regraft.model.layer_attributes import attributes_in

_PLAIN = (bool, int, float, str, type(None))


class LayerOutline(NamedTuple):
    """All as JSON text. `parts` has the settings and the shapes of the weights of the layer and of each sublayer."""

    class_name: str
    settings: str
    parts: str


class ModelOutline(NamedTuple):
    """Of one model. Those nested in it have their own.

    Attributes:
        wiring: The class and the calls of each layer, the inputs and outputs, and which attribute holds which layer.
        cached: The `parts` of the innermost layers that take a cache, whose shape the model's class works out.
        weights: The place of each of its weights among those of its layers, which an optimizer's file goes by.
    """

    wiring: str
    layers: tuple[LayerOutline, ...]
    cached: tuple[str, ...]
    weights: str


def models_in(model: Any) -> list[Any]:
    """The model and those nested in its graph, outer ones first."""
    nested = (each for each in model.operations if isinstance(each, Functional))
    return [model, *(inner for each in nested for inner in models_in(each))]


def outlines_of(model: Any) -> tuple[ModelOutline, ...]:
    """One for each of `models_in`."""
    models = models_in(model)
    layers = (layer for each in models for layer in each.operations if not isinstance(layer, keras.layers.InputLayer))
    places = {key: place for place, key in enumerate(dict.fromkeys(map(id, layers)))}
    return tuple(_outline(each, places) for each in models)


def outline_of_part(part: Any) -> object:
    """Of a layer or model that is in no graph. It is the same whether a Sequential was given its input or found it."""
    within = layers_within(part)
    layers = [_parts_of(each) for each in within if not isinstance(each, keras.Model | keras.layers.InputLayer)]
    shapes = [tuple(each.shape) for each in _without_repeats(part)]
    return layers, shapes, [outlines_of(each)[0].wiring for each in within if isinstance(each, Functional)]


def layer_attributes_of(model: Any, places: Mapping[int, int]) -> dict[str, Any]:
    """The attributes that hold any of these layers, with their places."""
    held = ((name, _flattened(value)) for name, value in attributes_in(model).items())
    found = ((name, [places[id(each)] for each in items if id(each) in places]) for name, items in held)
    return {name: each for name, each in found if each}


def _outline(model: Any, places: Mapping[int, int]) -> ModelOutline:
    calls = {layer: calls_in(model, layer) for layer in model.operations}
    order = {layer: place for place, layer in enumerate(calls)}

    def source(tensor: Any) -> str:
        layer, call, output = origin_of(tensor)
        return f"<{order[layer]} {calls[layer].index(call)} {output}>"

    def wired(nest: Any) -> Any:
        return serialize(substitute(nest, lambda part: isinstance(part, keras.KerasTensor), source))

    wiring = [
        [type(layer).__qualname__, places.get(id(layer)), [wired([c.arguments.args, c.arguments.kwargs]) for c in made]]
        for layer, made in calls.items()
    ]
    layers = [each for each in calls if not isinstance(each, Functional)]
    parts = [part for layer in layers for part in layers_within(layer)]
    numbers = {key: at for at, key in enumerate(dict.fromkeys(id(w) for part in parts for w in _weights_of(part)))}
    return ModelOutline(
        _text([wiring, wired([model.input, model.output]), layer_attributes_of(model, places)]),
        tuple(LayerOutline(type(each).__name__, _text(_settings_of(each)), _parts_of(each)) for each in layers),
        tuple(_parts_of(part) for part in parts if _takes_cache(part) and not any(map(_takes_cache, sublayers(part)))),
        _text([[numbers.get(id(each)), each.shape] for each in _without_repeats(model)]),
    )


def _parts_of(layer: Any) -> str:
    parts = ((part, [[each.shape, each.dtype] for each in _weights_of(part)]) for part in layers_within(layer))
    return _text([[type(part).__qualname__, _settings_of(part), weights] for part, weights in parts])


def _settings_of(layer: Any) -> Any:
    """Its attributes, and the config that its class writes. One that Keras infers depends on how the layer was made."""
    config, writes = {}, type(layer).get_config
    if writes is not keras.Layer.get_config:
        with suppress(Exception):  # Whatever its get_config raises.
            config = serialize(writes(layer))
    attributes = {
        name: value.__name__ if inspect.isfunction(value) else _flattened(value) if isinstance(value, dict) else value
        for name, value in attributes_in(layer).items()
        if not (config and name[0] == "_") and (_is_plain(value) or (inspect.isfunction(value) and not config))
    }
    dtype = layer.dtype_policy.name if isinstance(layer, keras.Layer) else None
    return _computing({**attributes, **config, "dtype": dtype, "trainable": True})


def _is_plain(value: Any) -> bool:
    return all(type(each) in _PLAIN for each in _flattened(value))


def _computing(settings: Any) -> Any:
    """Without what makes no difference once the weights are loaded. Keras saves a LoRA as part of its kernel."""
    if isinstance(settings, list):
        return list(map(_computing, settings))
    if not isinstance(settings, dict):
        return settings
    skipped = ("build_config", *(("name", "trainable") if {"trainable", "batch_shape"} & settings.keys() else ()))
    return {
        key: _computing(value)
        for key, value in settings.items()
        if key not in skipped and not key.lstrip("_").startswith("lora_") and not key.endswith("initializer")
    }


def _weights_of(layer: Any) -> list[Any]:
    """By name, since freezing a kernel under a LoRA moves it."""
    return sorted((each for each in own_variables(layer) if not each.name.startswith("lora_")), key=lambda w: w.name)


def _without_repeats(model: Any) -> list[Any]:
    return list({id(each): each for layer in layers_within(model) for each in _weights_of(layer)}.values())


def _takes_cache(layer: Any) -> bool:
    return any("cache" in name for name in inspect.signature(layer.call).parameters)


def _flattened(value: Any) -> list[Any]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else None
    return [value] if items is None else [each for item in items for each in _flattened(item)]


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=list)
