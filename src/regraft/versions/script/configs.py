"""An assigned config as the statements that change `editor.config` into it."""

import difflib
import json
from collections.abc import Iterator
from typing import Any

from regraft.graph.structure import Graph
from regraft.graph.write import unchecked_config_text
from regraft.keras_bridge.dialect import installed_dialect
from regraft.versions.script.syntax import indented, literal

_LAYERS = 'config["config"]["layers"]'


def assignment(text: str, base: Graph | None) -> list[str]:
    """Without a `base`, or if that is shorter, the whole config is written out."""
    new = _without_shapes(json.loads(text.lstrip("\ufeff")))
    whole = _whole(new)
    if base is None or not base.nodes:
        return whole
    old = _without_shapes(json.loads(unchecked_config_text(base, installed_dialect())))
    changes = list(_changes("config", old, new))
    lines = ["config = editor.config", *changes, "editor.config = config"]
    return min(lines, whole, key=lambda each: sum(map(len, each)))


def _whole(config: dict[str, Any]) -> list[str]:
    layers = indented(f"{literal(layer)}," for layer in config["config"]["layers"])
    rest = literal({**config, "config": {**config["config"], "layers": []}})
    return [f"config = {rest}", f"{_LAYERS} = [", *layers, "]", "editor.config = config"]


def _changes(path: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict) and old.get("class_name") == new.get("class_name"):
        yield from (f"del {path}[{literal(key)}]" for key in old if key not in new)
        for key, value in new.items():
            place = f"{path}[{literal(key)}]"
            if key == "layers" and _are_entries(old.get(key)) and _are_entries(value):
                yield from _layer_changes(place, old[key], value)
            else:
                yield from _changes(place, old[key], value) if key in old else [f"{place} = {literal(value)}"]
    elif _are_entries(old) and _are_entries(new) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _changes(f"{path}[{index}]", *pair)
    elif json.dumps(old) != json.dumps(new):
        yield f"{path} = {literal(new)}"


def _layer_changes(path: str, old: list[Any], new: list[Any]) -> Iterator[str]:
    names = [[literal(_name_of(entry)) for entry in entries] for entries in (old, new)]
    for verb, start, stop, at, until in difflib.SequenceMatcher(None, names[0], names[1], autojunk=False).get_opcodes():
        if verb == "equal":
            for index in range(at, until):
                changes = _changes(f"{path}[{index}]", old[start + index - at], new[index])
                yield from (line if "  # " in line else f"{line}  # {names[1][index]}" for line in changes)
        else:
            yield from (f"del {path}[{at}]  # {name}" for name in names[0][start:stop])
            yield from (f"{path}.insert({index}, {literal(new[index])})" for index in range(at, until))


def _name_of(entry: dict[str, Any]) -> Any:
    return entry["config"].get("name") if isinstance(entry.get("config"), dict) else None


def _are_entries(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _without_shapes(part: Any) -> Any:
    """Reading a config ignores them."""
    if isinstance(part, list):
        return [_without_shapes(item) for item in part]
    if not isinstance(part, dict):
        return part
    if part.get("class_name") == "__keras_tensor__":
        return {**part, "config": {"keras_history": part["config"]["keras_history"]}}
    ignored = ("build_config", "compile_config") if "class_name" in part else ()
    return {key: _without_shapes(item) for key, item in part.items() if key not in ignored}
