"""Where Keras 3 puts a layer's variables in a weights file, which gives them numbers and no names."""

from collections.abc import Iterator
from typing import Any

import keras

from regraft.graph.names import free_name, stem_of
from regraft.keras_bridge.internals import own_variables, saved_children
from regraft.keras_bridge.variables import variables_of


def stored_paths(layer: Any) -> dict[str, str]:
    """For each weight's path within the layer, its path in a file, such as `"cell/vars/0"`."""
    seen: set[int] = set()

    def visit(thing: Any, prefix: str) -> Iterator[tuple[int, str]]:
        if isinstance(thing, keras.Layer) and id(thing) not in seen:
            seen.add(id(thing))
            yield from ((id(each), f"{prefix}vars/{at}") for at, each in enumerate(own_variables(thing)))
            for name, child in saved_children(thing):
                yield from visit(child, f"{prefix}{name}/")
        elif isinstance(thing, list | tuple | dict):
            names: set[str] = set()
            for child in thing.values() if isinstance(thing, dict) else thing:
                if isinstance(child, keras.Layer | list | tuple | dict):
                    stem = stem_of(type(child).__name__) if isinstance(child, keras.Layer) else "container"
                    names.add(name := free_name(stem, names))
                    yield from visit(child, f"{prefix}{name}/")

    found = dict(visit(layer, ""))
    return {path: found[id(variable)] for path, variable in variables_of(layer).items() if id(variable) in found}
