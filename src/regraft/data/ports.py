"""Matching the user's lists and dicts to a model's inputs and outputs, whose names edits can change."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import keras

from regraft.errors import EditError, quoted
from regraft.graph.nests import leaves
from regraft.graph.structure import Ref, map_refs


@dataclass(frozen=True)
class Ports:
    """A model's inputs, or its outputs.

    Attributes:
        structure: The graph's `inputs` or `outputs`.
        names: For each one, every name that it has had, the present one first.
        earlier: The other arrangements that they have had, latest first.
    """

    structure: Any
    names: tuple[tuple[str, ...], ...]
    earlier: tuple[Ports, ...] = ()

    @staticmethod
    def of(structure: Any, earlier: Ports | None = None) -> Ports:
        present = [ref.layer for ref in leaves(structure, Ref)]
        past = earlier.names if earlier else ()
        older = earlier.earlier if earlier else ()
        by_name = {names[0]: names for names in past}
        returning = {names[0]: names for ports in reversed(older) for names in ports.names}

        def history(place: int, name: str) -> tuple[str, ...]:
            replaces = len(past) == len(present) and past[place][0] not in present
            known = by_name.get(name) or returning.get(name)
            return known or tuple(dict.fromkeys((name, *(past[place] if replaces else ()))))

        if earlier and len(past) != len(present):
            older = (replace(earlier, earlier=()), *(ports for ports in older if ports.names != past))
        return Ports(structure, tuple(history(place, name) for place, name in enumerate(present)), older)

    @property
    def present(self) -> list[str]:
        """The names that their layers have now."""
        return [names[0] for names in self.names]

    @property
    def keys(self) -> list[str]:
        """What a dict calls them: the model's own keys if it has any, or else the layers' names."""
        return list(self.structure) if isinstance(self.structure, dict) else self.present

    def places_in(self, other: Ports) -> list[int | None]:
        """Where each port was in an earlier arrangement, or None for one that has been added since."""
        present, then = self.present, other.present
        if present == then:
            return list(range(len(present)))
        known_as = ([name for name in names if name == names[0] or name not in present] for names in self.names)
        return [next((then.index(name) for name in names if name in then), None) for names in known_as]

    def keys_for(self, value: Any) -> list[str] | None:
        """The keys of the arrays in a list, so that they find their ports when an edit drops or reorders some."""
        if isinstance(value, list | tuple) and len(value) > 1:
            for ports in (self, *self.earlier):
                keys = sorted(ports.structure) if isinstance(ports.structure, dict) else ports.present
                if len(value) == len(ports.names) == len(set(keys)) == len(keras.tree.flatten(value)):
                    return keys
        return None

    def rekeyed(self, value: Any) -> Any:
        """A dict by layer name, with names that edits have changed brought up to date. Anything else is unchanged."""
        if not isinstance(value, dict):
            return value
        present = self.present
        renamed = {was: names[0] for names in self.names for was in names if was not in present}
        if isinstance(self.structure, dict):
            keys = {ref.layer: key for key, ref in self.structure.items() if isinstance(ref, Ref)}
            renamed = {was: keys[now] for was, now in (renamed | {name: name for name in keys}).items() if now in keys}
            renamed = {was: key for was, key in renamed.items() if was not in self.structure and key not in value}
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

    def packed(self, items: list[Any]) -> Any:
        """One item for each port, in the model's own structure."""
        by_ref = iter(items)
        if isinstance(self.structure, dict):
            return {key: map_refs(self.structure[key], lambda _: next(by_ref)) for key in sorted(self.structure)}
        return map_refs(self.structure, lambda _: next(by_ref))

    def spread(self, value: Any, argument: str = "") -> list[Any]:
        """One item for each port, from a single item, a list or a dict: an `argument` of `compile`, for instance."""
        value = self.rekeyed(value)
        if argument.endswith("metrics") and len(self.names) == 1 and not isinstance(value, dict):
            return [value]
        if isinstance(value, dict):
            keys = sorted(self.structure) if isinstance(self.structure, dict) else self.present
            value = [value.get(key) for key in keys]
        if not isinstance(value, list | tuple):
            return [value] * len(self.names)
        return list(value) if len(value) == len(self.names) else [None] * len(self.names)
