"""The layer object that a node keeps: taking it from a live layer, and making copies of it."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import keras

from regraft.graph.nests import as_json
from regraft.graph.read import HEADER_KEYS
from regraft.graph.structure import Json, Original, Reference
from regraft.keras_bridge.adoption import placeholder_for, set_settings, settings_of
from regraft.keras_bridge.copying import Copier
from regraft.keras_bridge.internals import layers_within
from regraft.keras_bridge.stock import is_stock, public_name
from regraft.keras_bridge.strides import stride_apart
from regraft.keras_bridge.variables import mark_trainable_kind, trainable_flags, variables_of

_SPECIAL = ("", "[UNK]", -1, 0)
Resolve = Callable[[Reference], Any]


def serialize(thing: Any) -> Any:
    with warnings.catch_warnings():
        # The lambda itself travels with the node, so its bytecode is never loaded.
        warnings.filterwarnings("ignore", message="The object being serialized includes a `lambda`")
        if isinstance(thing, keras.Model):
            # Leaves out `compile_config`, which fails on a schedule that has no config.
            config = keras.saving.serialize_keras_object(thing.get_config())
            return as_json({**header_of(type(thing)), "config": config})
        return as_json(keras.saving.serialize_keras_object(thing))


def header_of(cls: type) -> Json:
    module, name = public_name(cls)
    is_public = is_stock(cls) and module != cls.__module__
    registered = None if is_public else keras.saving.get_registered_name(cls)
    return {"module": module, "class_name": name, "registered_name": registered}


def original_of(layer: Any, outside: Mapping[int, Reference], calls: tuple[tuple[Any, Any], ...]) -> Original:
    """It holds on to nothing of `layer` that takes memory. `outside` is the rest of the model, by id."""
    copy, uses = unallocated(layer, outside)
    entry = _entry_of(layer)
    spec = _with_vocabulary({key: entry[key] for key in (*HEADER_KEYS, "config")}, layer)
    for part in layers_within(copy):
        _note_vocabulary(part)
    flags = {} if isinstance(layer, keras.layers.InputLayer) else trainable_flags(copy)
    flags = flags if any(flag != spec["config"].get("trainable", True) for flag in flags.values()) else {}
    return Original(copy, spec, entry.get("build_config"), flags, calls, uses)


def unallocated(layer: Any, outside: Mapping[int, Reference]) -> tuple[Any, frozenset[Reference]]:
    """A copy whose variables are placeholders, and what it uses of the rest of the model."""
    placeholders = {id(each): (each, placeholder_for(each)) for each in variables_of(layer).values()}
    copier = Copier([layer], {key: new for key, (_, new) in placeholders.items()}, outside)
    copy = copier(layer)
    for old, new in placeholders.values():
        set_settings(new, copier(settings_of(old)))
    mark_trainable_kind(copy)
    for part in layers_within(copy):
        stride_apart(part)
    return copy, frozenset(copier.uses)


def copier_for(original: Original, variables: Mapping[str, Any], resolve: Resolve) -> Callable[[Any], Any]:
    """Gives the copy of `original.layer` that holds `variables`, or of any part of it. Ask for the layer first."""
    placeholders = variables_of(original.layer)
    copier = Copier([original.layer], {id(each): variables[path] for path, each in placeholders.items()}, {}, resolve)

    def copy(part: Any) -> Any:
        made = copier(part)
        if part is original.layer and placeholders:
            for path in list(placeholders):
                set_settings(variables[path], copier(settings_of(placeholders.pop(path))))
            for each in layers_within(made):
                if isinstance(each, keras.layers.Normalization):
                    each.finalize_state()  # It computes with a copy of its weights.
        return made

    return copy


def blank_copy(original: Original, resolve: Resolve = lambda reference: reference) -> Any:
    """A copy with placeholders of its own, to change or to call on symbolic tensors."""
    placeholders = {path: placeholder_for(each) for path, each in variables_of(original.layer).items()}
    return copier_for(original, placeholders, resolve)(original.layer)


def _entry_of(layer: Any) -> Json:
    with suppress(Exception):  # Whatever a user's get_config raises. Only files need one.
        return dict(serialize(layer))
    config = {"name": layer.name}
    if isinstance(layer, keras.Layer):
        config |= {"trainable": layer.trainable, "dtype": serialize(layer.dtype_policy)}
    # With no module, no rule takes it for one of Keras' own, whose settings it would look for.
    return {**header_of(type(layer)), "module": None, "config": config}


def _with_vocabulary(spec: Json, layer: Any) -> Json:
    """An adapted vocabulary is neither a weight nor in the config, so it is written there. So is one from a file."""
    settings = spec["config"]
    if not hasattr(layer, "get_vocabulary") or "vocabulary" not in settings:
        return spec
    tokens, given = layer.get_vocabulary(), settings["vocabulary"]
    if not layer.get_vocabulary(include_special_tokens=False) or (isinstance(given, list) and _gives(given, tokens)):
        return spec
    learned = {"vocabulary": tokens}
    if settings.get("output_mode") == "tf_idf":
        lookup = next(part for part in layers_within(layer) if hasattr(part, "idf_weights_const"))
        learned["idf_weights"] = lookup.idf_weights_const.numpy()[: len(tokens)]
    return {**spec, "config": settings | as_json(learned)}


def _note_vocabulary(lookup: Any) -> None:
    """Keras would write the vocabulary that the layer was made with into its files, whatever has been set since."""
    given = getattr(lookup, "input_vocabulary", None)
    if (
        given is not None
        and not isinstance(given, str)
        and not _gives(as_json(given), tokens := lookup.get_vocabulary())
    ):
        vars(lookup)["input_vocabulary"] = as_json(tokens)
        if lookup.output_mode == "tf_idf":
            vars(lookup)["input_idf_weights"] = lookup.idf_weights_const.numpy()[: len(tokens)].tolist()


def _gives(listed: list[Any], tokens: list[Any]) -> bool:
    """Whether a vocabulary comes to these tokens, which begin with those for a mask and for what is unknown."""
    return (
        bool(listed)
        and listed == as_json(tokens[-len(listed) :])
        and all(each in _SPECIAL for each in tokens[: -len(listed)])
    )
