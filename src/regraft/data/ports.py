"""Matching the user's lists and dicts to a model's inputs and outputs, whose names edits can change."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import keras

from regraft.errors import EditError, quoted
from regraft.graph.nests import leaves
from regraft.graph.structure import Ref


@dataclass(frozen=True)
class Ports:
    """A model's inputs, or its outputs.

    Attributes:
        structure: The graph's `inputs` or `outputs`.
        names: For each one, every name that it has had, the present one first.
    """

    structure: Any
    names: tuple[tuple[str, ...], ...]

    @staticmethod
    def of(structure: Any, earlier: Ports | None = None) -> Ports:
        present = [ref.layer for ref in leaves(structure, Ref)]
        past = earlier.names if earlier else ()
        by_name = {names[0]: names for names in past}

        def history(place: int, name: str) -> tuple[str, ...]:
            replaces = len(past) == len(present) and past[place][0] not in present
            return by_name.get(name) or tuple(dict.fromkeys((name, *(past[place] if replaces else ()))))

        return Ports(structure, tuple(history(place, name) for place, name in enumerate(present)))

    @property
    def present(self) -> list[str]:
        """The names that their layers have now."""
        return [names[0] for names in self.names]

    @property
    def keys(self) -> list[str]:
        """What a dict calls them: the model's own keys if it has any, or else the layers' names."""
        return list(self.structure) if isinstance(self.structure, dict) else self.present

    def rekeyed(self, value: Any) -> Any:
        """A dict by layer name, with names that edits have changed brought up to date. Anything else is unchanged."""
        if not isinstance(value, dict) or isinstance(self.structure, dict):
            return value
        present = self.present
        renamed = {was: names[0] for names in self.names for was in names if was not in present}
        return {renamed.get(key, key): item for key, item in value.items()}

    def arranged(self, value: Any, what: str) -> Any:
        """Arrays in the model's own structure."""
        keys = self.keys
        if isinstance(value := self.rekeyed(value), dict):
            if any(key not in value for key in keys):
                raise EditError(f"the model needs {what} {quoted(keys)}, but the data has {quoted(value)}.")
            if isinstance(self.structure, dict):
                return {key: value[key] for key in keys}
            value = [value[key] for key in keys]
        if isinstance(self.structure, Ref) and not isinstance(value, list | tuple):
            return value
        arrays = keras.tree.flatten(value)
        if len(arrays) != len(self.names):
            shapes = ", ".join(str(tuple(array.shape)) for array in arrays)
            raise EditError(f"the model needs {what} {quoted(keys)}, but the data has {len(arrays)}: {shapes}.")
        return keras.tree.pack_sequence_as(self.structure, arrays)

    def spread(self, value: Any) -> list[Any]:
        """One item for each port, from a single item, a list or a dict: a loss, for instance."""
        value = self.rekeyed(value)
        if isinstance(value, dict):
            keys = sorted(self.structure) if isinstance(self.structure, dict) else self.present
            value = [value.get(key) for key in keys]
        if not isinstance(value, list | tuple):
            return [value] * len(self.names)
        return list(value) if len(value) == len(self.names) else [None] * len(self.names)
