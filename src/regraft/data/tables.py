"""Tables, whose columns go by name."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from regraft.data.arrays import Table
from regraft.data.ports import Ports
from regraft.data.sources import Batch
from regraft.errors import EditError, some
from regraft.graph.nests import leaves, substitute


def tables_in(ports: Ports, part: Any) -> list[tuple[int, Table]]:
    """Those among a batch's inputs or labels, each after the place of its port."""
    if next(leaves(part, Table), None) is None:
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
