"""Reading and changing a layer's settings, those of the layers that it wraps included."""

from collections.abc import Mapping
from typing import Any

from regraft.graph.structure import Node

SettingPath = tuple[str | int, ...]
_WRAPPED = ("layer", "backward_layer", "cell")


def with_updates(node: Node, updates: Mapping[str, Any]) -> Node:
    """An input takes `shape` as `keras.Input` does. A wrapper hands on a setting that only its layer has."""
    settings = node.settings
    for key, value in updates.items():
        if node.is_input and key == "shape" and isinstance(value, list) and "batch_shape" in settings:
            key, value = "batch_shape", [settings["batch_shape"][0], *value]
        if key == "vocabulary" and "vocabulary_size" in settings:  # Keras would hold the new one to it.
            settings["vocabulary_size"] = None
        for path in paths_of(key, settings) or [(key,)]:
            settings = with_setting(settings, path, value)
    return node.with_settings(settings)


def paths_of(key: str, settings: Any) -> list[SettingPath]:
    """Where a setting is: in the layer's own config, or else in those of the layers that it wraps."""
    if not isinstance(settings, dict):
        return []
    if key in settings:
        return [(key,)]
    wrapped = {name: setting_at(settings, (name, "config")) for name in _WRAPPED}
    return [(name, "config", *path) for name, inner in wrapped.items() for path in paths_of(key, inner)]


def setting_at(settings: Any, path: SettingPath) -> Any:
    """None if there is no such setting."""
    for key in path:
        try:
            settings = settings[key]
        except (KeyError, IndexError, TypeError):
            return None
    return settings


def with_setting(settings: Any, path: SettingPath, value: Any) -> Any:
    copy = settings.copy()
    copy[path[0]] = with_setting(settings[path[0]], path[1:], value) if path[1:] else value
    return copy


def with_flag(settings: Any, trainable: bool) -> Any:
    """Sets `trainable` wherever it is."""
    if isinstance(settings, list):
        return [with_flag(item, trainable) for item in settings]
    if isinstance(settings, dict):
        return {key: trainable if key == "trainable" else with_flag(item, trainable) for key, item in settings.items()}
    return settings
