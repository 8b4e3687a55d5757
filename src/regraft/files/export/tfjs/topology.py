"""The layers model as it is put together: its layers, their wiring and their weights."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from regraft.graph.names import free_name
from regraft.graph.structure import Json

# The loader keeps layers in a JavaScript object, which has these keys from the start.
_INHERITED = {"constructor", "hasOwnProperty", "isPrototypeOf", "propertyIsEnumerable", "valueOf"}
_INHERITED |= {"toLocaleString", "toString"}


@dataclass(eq=False)
class Entry:
    name: str
    kind: str
    settings: Json
    weights: Mapping[str, Any]
    calls: list["Use"] = field(default_factory=list)


@dataclass(eq=False)
class Use:
    """One call of a layer."""

    entry: Entry
    inputs: Sequence["Port"]


@dataclass(frozen=True)
class Port:
    """One tensor, and whether it carries a mask in TensorFlow.js."""

    use: Use
    output: int = 0
    masked: bool = False


class Topology:
    """`reserved` are the names that the model's own layers are going to ask for."""

    def __init__(self, reserved: Sequence[str]) -> None:
        self.uses: list[Use] = []
        self._entries: dict[Hashable, Entry] = {}
        self._reserved = set(reserved)
        self._taken = set(_INHERITED)

    def add(self, key: Hashable, wish: str, kind: str, settings: Json, weights: Json, inputs: Sequence[Port]) -> Use:
        """The same `key` and settings give another call of the same layer."""
        key = (key, kind, repr(settings))
        if key not in self._entries:
            stem = re.sub(r"[^A-Za-z0-9_.-]", "_", wish)
            stem = stem if stem[:1].isalnum() else f"layer{stem}"
            is_own = stem == wish and wish in self._reserved and wish not in self._taken
            name = wish if is_own else free_name(stem, self._taken | self._reserved)
            self._taken.add(name)
            self._entries[key] = Entry(name, kind, settings, weights)
        self.uses.append(use := Use(self._entries[key], inputs))
        use.entry.calls.append(use)
        return use

    def weights(self) -> dict[str, Any]:
        return {f"{each.name}/{path}": value for each in self._entries.values() for path, value in each.weights.items()}

    def config(self, name: str, inputs: Sequence[Port], outputs: Sequence[Port]) -> Json:
        """In the form of Keras 2."""
        numbers = self._call_numbers()

        def reference(port: Port) -> list[Any]:
            return [port.use.entry.name, numbers[port.use], port.output]

        def layer(entry: Entry) -> Json:
            calls = [use for use in sorted(entry.calls, key=numbers.__getitem__) if use.inputs]
            inbound: list[Any] = [[[*reference(port), {}] for port in use.inputs] for use in calls]
            config = {"name": entry.name, **entry.settings}
            return {"class_name": entry.kind, "name": entry.name, "config": config, "inbound_nodes": inbound}

        config = {"name": name, "layers": [layer(entry) for entry in self._entries.values()]}
        config |= {"input_layers": list(map(reference, inputs)), "output_layers": list(map(reference, outputs))}
        return {"class_name": "Model", "config": config}

    def _call_numbers(self) -> dict[Use, int]:
        """The loader goes round the layers, and numbers the calls of each as their inputs become ready."""
        numbers: dict[Use, int] = {}
        while len(numbers) < len(self.uses):
            for entry in self._entries.values():
                for use in entry.calls:
                    if use not in numbers and all(port.use in numbers for port in use.inputs):
                        numbers[use] = sum(each in numbers for each in entry.calls)
        return numbers
