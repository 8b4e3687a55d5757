"""Matching the user's lists, dicts and tables to a model's inputs and outputs, whose names edits can change."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras
import numpy as np

from regraft.data.sources import Batch, Table, shapes_of
from regraft.errors import EditError, quoted, some
from regraft.graph.nests import leaves, substitute
from regraft.graph.structure import Graph, Ref, map_refs, new_identity


class PortKey(str):
    """A key in the user's dict that stays with the port that it meant at first, whatever is renamed later."""

    port: int
    is_of_list: bool

    @staticmethod
    def of(text: str, port: int, *, is_of_list: bool = False) -> PortKey:
        key = PortKey(text)
        key.port, key.is_of_list = port, is_of_list
        return key


class Port(NamedTuple):
    """`source` is the call that gives its tensor, and `names` are all that it has had, the present one first."""

    number: int
    source: Hashable
    names: tuple[str, ...]


@dataclass(frozen=True)
class Ports:
    """A model's inputs, or its outputs.

    Attributes:
        structure: The graph's `inputs` or `outputs`. None for a model with parts, which takes the data as it comes.
        each: In the order in which Keras flattens the structure.
        earlier: The other arrangements that they have had, latest first.
    """

    structure: Any
    each: tuple[Port, ...]
    earlier: tuple[Ports, ...] = ()

    @staticmethod
    def of(graph: Graph, structure: Any, earlier: Ports | None = None) -> Ports:
        """A port goes on from the one with the same layer, or else the same name, or else the same place."""
        if graph.has_parts:
            return Ports(None, ())
        new = [Port(new_identity(), _source(graph, ref), (ref.layer,)) for ref in leaves(structure, Ref)]
        if earlier is None:
            return Ports(structure, tuple(new))
        past, older = earlier.each, earlier.earlier
        if [(port.source, port.names[0]) for port in new] == [(port.source, port.names[0]) for port in past]:
            return Ports(structure, past, older)
        pairs = []
        for ports in (earlier, *older):
            both = list(itertools.product(new, ports.each))
            pairs += [(now, then) for now, then in both if now.source == then.source]
            pairs += [(now, then) for now, then in both if now.names[0] == then.names[0]]
        pairs += zip(new, past, strict=True) if len(new) == len(past) else ()
        successors: dict[Port, Port] = {}
        for now, then in pairs:
            if now not in successors and all(then.number != successor.number for successor in successors.values()):
                successors[now] = Port(then.number, now.source, tuple(dict.fromkeys(now.names + then.names)))
        if len(past) != len(new):
            older = (replace(earlier, earlier=()), *(ports for ports in older if ports.each != past))
        return Ports(structure, tuple(successors.get(port, port) for port in new), older)

    @property
    def present(self) -> list[str]:
        """The names that their layers have now."""
        return [port.names[0] for port in self.each]

    @property
    def keys(self) -> list[str]:
        """What a dict calls them: the model's own keys if it has any, or else the layers' names."""
        return list(self.structure) if isinstance(self.structure, dict) else self.present

    def places_in(self, other: Ports) -> list[int | None]:
        """Where each port was in an earlier arrangement, or None for one that has been added since."""
        places = {port.number: place for place, port in enumerate(other.each)}
        return [places.get(port.number) for port in self.each]

    def keys_for(self, value: Any) -> list[PortKey] | None:
        """Keys for a list or a dict of arrays, so that they find their ports whatever later edits do."""
        if self.structure is None:
            return None
        if isinstance(value, dict):
            found = [key for key in self.bound(value) if isinstance(key, PortKey)]
            return [key for port in self.each for key in found if key.port == port.number]
        if isinstance(value, list | tuple) and len(value) > 1:
            for ports in (self, *self.earlier):
                keys = [PortKey.of(key, number, is_of_list=True) for number, key in ports.keys_by_port().items()]
                if len(value) == len(ports.each) == len(set(keys)) == len(keras.tree.flatten(value)):
                    return keys
        return None

    def bound(self, value: Any) -> Any:
        """A dict, with a `PortKey` for each key that means a port: its own key, or any name that its layer has had."""
        if not isinstance(value, dict):
            return value
        own = self.keys_by_port()
        ports = [port for port in self.each if port.number in own]
        meanings = {name: port.number for port in ports for name in port.names}
        meanings |= {port.names[0]: port.number for port in ports} | {key: number for number, key in own.items()}
        return {
            PortKey.of(key, meanings[key]) if key in meanings and not isinstance(key, PortKey) else key: item
            for key, item in value.items()
        }

    def rekeyed(self, value: Any) -> Any:
        """A dict, under the keys that the ports have now. Anything else is unchanged."""
        if not isinstance(value, dict):
            return value
        own, items = self.keys_by_port(), self.bound(value).items()
        known = [(own[key.port], key, item) for key, item in items if isinstance(key, PortKey) and key.port in own]
        # Of two entries for one port, the one under its present key counts.
        found = {now: item for now, _, item in known} | {now: item for now, key, item in known if key == now}
        others = ((key, item) for key, item in items if not (isinstance(key, PortKey) and key.port in own))
        return {str(key) if isinstance(key, PortKey) else key: item for key, item in others} | found

    def keys_by_port(self) -> dict[int, str]:
        """Empty if the keys do not tell the ports apart."""
        keys = sorted(self.structure) if isinstance(self.structure, dict) else self.present
        if len(set(keys)) != len(self.each):
            return {}
        return {port.number: key for port, key in zip(self.each, keys, strict=True)}

    def arranged(self, value: Any, what: str) -> Any:
        """Arrays in the model's own structure."""
        if self.structure is None:
            return value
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
        if len(arrays) != len(self.each):
            shapes = shapes_of(arrays)
            raise EditError(f"the model needs {what} {quoted(keys)}, but the data has {len(arrays)}: {shapes}")
        return keras.tree.pack_sequence_as(self.structure, arrays)

    def as_given(self, value: Any, what: str) -> Any:
        """Arrays in the user's own structure, as far as edits leave that usable."""
        keys = [key for key in value if isinstance(key, PortKey)] if isinstance(value, dict) else []
        present = self.keys_by_port() if keys else {}
        if any(key.is_of_list or key.port not in present for key in keys):
            return self.arranged(value, what)
        return self.rekeyed(value)

    def packed(self, items: list[Any]) -> Any:
        """One item for each port, in the model's own structure."""
        by_ref = iter(items)
        if isinstance(self.structure, dict):
            return {key: map_refs(self.structure[key], lambda _: next(by_ref)) for key in sorted(self.structure)}
        return map_refs(self.structure, lambda _: next(by_ref))

    def spread(self, value: Any, argument: str = "") -> list[Any]:
        """One item for each port, from a single item, a list or a dict: an `argument` of `compile`, for instance."""
        value = self.rekeyed(value)
        if argument.endswith("metrics") and len(self.each) == 1 and not isinstance(value, dict):
            return [value]
        if isinstance(value, dict):
            keys = sorted(self.structure) if isinstance(self.structure, dict) else self.present
            value = [value.get(key) for key in keys]
        if not isinstance(value, list | tuple):
            return [value] * len(self.each)
        return list(value) if len(value) == len(self.each) else [None] * len(self.each)


def _source(graph: Graph, ref: Ref) -> Hashable:
    node = graph.nodes[ref.layer]
    if node.inner and ref.output < len(node.inner.output_refs):
        return ref.call, _source(node.inner, node.inner.output_refs[ref.output])
    return ref.call, node.identity, ref.output


def tables_in(ports: Ports, part: Any) -> list[tuple[int, Table]]:
    """Those among a batch's inputs or labels, each after the place of its port."""
    if ports.structure is None or next(leaves(part, Table), None) is None:
        return []
    try:
        arrays = keras.tree.flatten(ports.arranged(part, ""))
    except EditError:
        return []  # Checking the data says what is wrong with it.
    return [(place, each) for place, each in enumerate(arrays) if isinstance(each, Table) and each.columns]


def in_order(inputs: Ports, outputs: Ports, columns: Mapping[int, tuple[str, ...]], batch: Batch) -> Batch:
    """With the `columns` of each table in the order that its port has had."""
    ordered = {
        id(table): _ordered(table, known, ports.present[place])
        for ports, part in ((inputs, batch.x), (outputs, batch.y))
        for place, table in tables_in(ports, part)
        if (known := columns.get(ports.each[place].number, table.columns)) != table.columns
    }
    return (
        Batch(*substitute(tuple(batch), lambda part: id(part) in ordered, lambda part: ordered[id(part)]))
        if ordered
        else batch
    )


def _ordered(table: Table, known: tuple[str, ...], port: str) -> Table:
    missing, extra = (
        [name for name in one if name not in other] for one, other in ((known, table.columns), (table.columns, known))
    )
    faults = [f"{verb} {some(names)}" for verb, names in (("lacks", missing), ("has besides", extra)) if names]
    if faults or len(set(known)) != len(table.columns):
        raise EditError(
            f'the table for "{port}" {" and ".join(faults) or "has two columns of one name"}. Columns go by the names '
            "that the first table had. To go by position, give table.to_numpy()."
        )
    return Table.of(np.asarray(table)[:, [table.columns.index(name) for name in known]], known)
