"""Names for the variables and layers in generated code."""

import builtins
import keyword
import re
from collections.abc import Iterable

from regraft.graph.names import free_name, looks_automatic
from regraft.graph.structure import Graph, Node
from regraft.keras_bridge.internals import ACTIVATIONS_PACKAGE

RUNNING = "x"
"""The name of a tensor that only the next line uses."""

_RESERVED = {RUNNING, "model", "keras", "np", "Path", "WEIGHTS", "build_model", "load_model"}
_RESERVED |= {*keyword.kwlist, *vars(builtins)}


class Scope:
    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = {*taken, *_RESERVED}

    def new(self, wish: str) -> str:
        stem = re.sub(r"\W+", "_", wish, flags=re.ASCII).strip("_")
        name = free_name(stem if stem[:1].isalpha() else f"layer_{stem}".rstrip("_"), self.taken)
        self.taken.add(name)
        return name


def is_operation(node: Node) -> bool:
    """The functions in `keras.activations` make operations too."""
    return node.is_operation or str(node.spec.get("module")).startswith(ACTIVATIONS_PACKAGE)


def layer_names(graph: Graph) -> dict[str, str]:
    """Code cannot name an operation, so a layer gives way if Keras might hand its name to one."""
    kinds = {node.class_name for node in graph.nodes.values() if is_operation(node)}
    return {
        name: free_name(f"{name}_layer", graph.nodes) if any(looks_automatic(name, kind) for kind in kinds) else name
        for name, node in graph.nodes.items()
        if not is_operation(node)
    }
