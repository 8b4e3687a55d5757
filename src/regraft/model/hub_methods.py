"""Keeping KerasHub's methods true to an edited graph.

Those such as `call_with_cache` and `score` call the layers in the model's attributes, in the order that the class
knows. Each asks, when it is first called, whether that is still the graph's.
"""

import functools
import inspect
from collections.abc import Collection, Mapping
from typing import Any

import keras
from keras import ops

from regraft.errors import EditError
from regraft.model.class_configs import outlines_by_class
from regraft.model.class_source import methods_of, reads_from
from regraft.model.hub_classes import GENERATE_FUNCTION, LORA_LAYERS, forget_generating, in_hub
from regraft.model.internals import Functional, layers_within
from regraft.model.model_outlines import layer_attributes_of, models_in, outlines_of

_MAKE = f"make_{GENERATE_FUNCTION}"
_GENERATING = ("generate", "generate_step", _MAKE)


def give_hub_methods(model: Any) -> None:
    """For a model that has just been built, and is of one of KerasHub's classes."""
    own, cls = vars(model), model.__class__
    held = {name for each in models_in(model) for name in _names_of_layers(each)}
    is_causal = "sampler" in own and hasattr(cls, _MAKE)
    for name, reads in _reads_by_method(cls).items():
        if reads & held and not (is_causal and name in _GENERATING):
            own.setdefault(name, functools.partial(_guarded, model, name))
    forget_generating(model)
    if is_causal:
        own.setdefault(_MAKE, functools.partial(_make_generate_function, model))
    if hasattr(cls, "save_to_preset"):
        own.setdefault("save_to_preset", functools.partial(_save_to_preset, model))
    if LORA_LAYERS in own:
        layers = (each for each in layers_within(model)[1:] if each.weights)
        own[LORA_LAYERS] = [at for at, each in enumerate(layers) if getattr(each, "lora_enabled", False)]


@functools.lru_cache(maxsize=64)
def _reads_by_method(cls: type) -> dict[str, frozenset[str]]:
    """For KerasHub's own public methods."""
    return {
        name: frozenset(read.name for read in reads_from(cls, [name]))
        for name, functions in methods_of(cls).items()
        if name[0] != "_" and in_hub(functions[0].__module__) and not hasattr(keras.Model, name)
        if inspect.isfunction(inspect.getattr_static(cls, name))
    }


def _names_of_layers(model: Any) -> set[str]:
    """A property may stand for a private attribute."""
    places = {id(each): 0 for each in model.operations if not isinstance(each, Functional)}
    return {each for name in layer_attributes_of(model, places) for each in (name, name.lstrip("_"))}


def _unlike_its_class(model: Any, reads: Collection[str] | None = None) -> Any | None:
    """The model, or one in it, that a method which `reads` these attributes would get wrong. By default, any."""
    by_class = outlines_by_class(model)
    for at, (each, outline) in enumerate(zip(models_in(model), outlines_of(model), strict=True)):
        theirs = by_class[at] if at < len(by_class) else None
        if reads is None or each is model or _holds(each, reads):
            has_cache = reads is None or any("cache" in name for name in reads)
            if not theirs or theirs.wiring != outline.wiring or (has_cache and theirs.cached != outline.cached):
                return each
    return None


def _holds(model: Any, names: Collection[str]) -> bool:
    """Layers under any of these names, or nothing where a layer has been removed."""
    held = _names_of_layers(model)
    return any(name in held or vars(model).get(name, ()) is None for name in names)


def _guarded(model: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if unlike := _unlike_its_class(model, {name, *_reads_by_method(model.__class__)[name]}):
        raise EditError(
            f"{type(model).__name__}.{name} calls the layers as a {type(unlike).__name__} has them, and "
            f'"{unlike.name}" has been edited into something else. Call the model itself, or undo that edit.'
        )
    vars(model).pop(name, None)
    return getattr(type(model), name)(model, *args, **kwargs)


def _save_to_preset(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """KerasHub would have begun to write before it asks for a config."""
    model.get_config()
    return type(model).save_to_preset(model, *args, **kwargs)


def _make_generate_function(model: Any) -> Any:
    own = vars(model)
    if _unlike_its_class(model):
        own.setdefault("generate_step", functools.partial(_generate_with_graph, model))
    else:
        for name in [name for name, each in own.items() if getattr(each, "func", None) is _guarded]:
            del own[name]
    own.pop(_MAKE, None)
    return getattr(type(model), _MAKE)(model)


def _generate_with_graph(model: Any, inputs: Mapping[str, Any], stop_token_ids: Any = None) -> dict[str, Any]:
    """With no cache: for each token, the graph runs on all those before it."""
    prefix = "decoder_" if "decoder_token_ids" in inputs else ""
    tokens_key, mask_key = f"{prefix}token_ids", f"{prefix}padding_mask"
    ports = model.input if isinstance(model.input, dict) else {}
    if not {tokens_key, mask_key} <= ports.keys() <= inputs.keys() or len(getattr(model.output, "shape", ())) != 3:
        raise EditError(
            f'Cannot generate with "{model.name}": since it was edited, that takes a model from the inputs '
            f"{sorted(inputs)} to one output, the logits of each token."
        )
    inputs = {key: ops.convert_to_tensor(inputs[key]) for key in ports}
    given = ops.cast(inputs[mask_key], "bool")

    def next_logits(prompt: Any, cache: Any, index: Any) -> tuple[Any, None, Any]:
        known = ops.cast(ops.cumsum(ops.ones_like(prompt, "int32"), axis=1) <= index, "int32")
        beams = ops.shape(prompt)[0] // ops.shape(given)[0]
        batch = {key: ops.repeat(each, beams, axis=0) for key, each in inputs.items()}
        batch |= {tokens_key: ops.cast(prompt, "int32") * known, mask_key: known}
        return ops.take(model(batch, training=False), index - 1, axis=1), None, cache

    start = ops.min(ops.sum(ops.cast(given, "int32"), axis=-1))
    try:
        tokens = model.sampler(
            next_logits, inputs[tokens_key], index=start, mask=given, stop_token_ids=stop_token_ids, model=model
        )
    except ValueError as error:
        if "hidden_states" not in str(error):
            raise
        raise EditError(
            f'Cannot generate with "{model.name}": since it was edited, it needs another sampler.'
        ) from None
    stops = ops.zeros_like(tokens, "int32")
    for token in stop_token_ids or ():
        stops = ops.where(ops.logical_and(ops.equal(tokens, token), ops.logical_not(given)), 1, stops)
    return {tokens_key: tokens, mask_key: ops.equal(ops.cumsum(stops, axis=-1), stops)}
