"""How two graphs differ."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from regraft.graph.layer_paths import looks_automatic
from regraft.graph.structure import Graph, Node


def counterparts(one: Graph, other: Graph) -> dict[str, str]:
    """For each layer of `one` that `other` has too, its path there."""
    these, those = dict(one.walk()), dict(other.walk())
    pairs: dict[str, str] = {}

    def pair_by(mark: Callable[[str, Node], Hashable]) -> None:
        taken = set(pairs.values())
        free = {mark(path, node): path for path, node in those.items() if path not in taken}
        for path, node in these.items():
            if path not in pairs and (other_path := free.pop(mark(path, node), None)) is not None:
                pairs[path] = other_path

    pair_by(lambda _, node: node.identity)
    if not pairs and list(map(_outline, these.values())) == list(map(_outline, those.values())):
        return dict(zip(these, those, strict=True))  # Built twice by one function, and numbered anew.
    pair_by(lambda path, _: path)
    return {path: pairs[path] for path in these if path in pairs}


def changes(one: Graph, other: Graph, pairs: Mapping[str, str]) -> dict[str, dict[str, tuple[Any, Any]]]:
    """By path in `other`: each setting that differs, with "type", "inputs" and "output" for what is no setting."""
    these, those = dict(one.walk()), dict(other.walk())
    ends = [{ref.layer for ref in graph.output_refs} for graph in (one, other)]
    found = {}
    for path, other_path in pairs.items():
        first, second = these[path], those[other_path]
        differing: dict[str, tuple[Any, Any]] = {}
        if first.class_name != second.class_name:
            differing["type"] = first.class_name, second.class_name
        else:
            a, b = _settings(first), _settings(second)
            differing |= {key: (a.get(key), b.get(key)) for key in a | b if a.get(key) != b.get(key)}
        feeds = _feeds(path, first), _feeds(other_path, second)
        if [pairs.get(each) for each in feeds[0]] != feeds[1]:
            differing["inputs"] = feeds
        if (path in ends[0]) != (other_path in ends[1]):
            differing["output"] = path in ends[0], other_path in ends[1]
        if differing:
            found[other_path] = differing
    return found


def _outline(node: Node) -> tuple[str, str]:
    return node.class_name, "" if node.inner or looks_automatic(node.name, node.class_name) else node.name


def _settings(node: Node) -> dict[str, Any]:
    settings = {key: _without_ids(value) for key, value in node.settings.items() if key != "name"}
    return settings | ({"trainable": node.flags[""]} if "" in node.flags else {})


def _without_ids(value: Any) -> Any:
    """Keras numbers the objects that layers share, such as a dtype policy, by their addresses."""
    if isinstance(value, dict):
        return {key: _without_ids(item) for key, item in value.items() if key != "shared_object_id"}
    return value


def _feeds(path: str, node: Node) -> list[str]:
    return [path[: path.rfind("/") + 1] + name for name in node.feeders]
