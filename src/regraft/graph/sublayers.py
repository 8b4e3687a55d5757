"""Freezing, resetting and removing a sublayer. The layer that holds it stays one node, and keeps its identity."""

from dataclasses import replace

from regraft.graph.structure import Graph, Node, new_identity


def is_within(path: str, sublayer: str) -> bool:
    return f"{path}/".startswith(f"{sublayer}/")


def with_sublayer_flag(node: Node, sublayer: str, trainable: bool) -> Node:
    """A frozen layer trains nothing, so those around a sublayer are unfrozen with it, but not what else they hold."""
    assert node.original is not None
    parts = node.original.parts.freezable
    inside = [path for path in parts if is_within(path, sublayer)]
    flags = {**({} if node.trainable else dict.fromkeys(parts, False)), **node.flags}
    flags |= {path: trainable and _lora_beside(path) not in inside for path in inside}
    if trainable:
        flags |= {path: True for path in parts if not path or is_within(sublayer, path)}
        node = node.with_settings({"trainable": True}) if "trainable" in node.settings else node
    return replace(node, flags=flags)


def with_sublayer_reset(node: Node, sublayer: str) -> Node:
    return replace(node, resets={**node.resets, sublayer: new_identity()})


def without_sublayer(node: Node, sublayer: str) -> Node:
    return replace(node, removed=(*node.removed, sublayer))


def reset_since(old: Graph, new: Graph) -> list[tuple[int, str]]:
    """The sublayers that have been reset between the two, each after the identity of the layer that holds it."""
    marks = [(node.identity, *each) for _, node in new.walk() for each in node.resets.items()]
    earlier = {mark for _, node in old.walk() for mark in node.resets.values()} if marks else set()
    return [(identity, path) for identity, path, mark in marks if mark not in earlier]


def _lora_beside(path: str) -> str:
    """The weight that there is if this one is frozen under a LoRA."""
    folder, _, name = path.rpartition("/")
    return f"{folder}/lora_{name}_a"
