"""What cannot be done to a sublayer, with what to do instead."""

from collections.abc import Mapping
from typing import Any

from regraft.errors import EditError, quoted
from regraft.graph.edits import SetTrainable
from regraft.graph.layer_paths import located
from regraft.graph.structure import Graph
from regraft.model.constructor_arguments import plain_arguments
from regraft.model.variables import parts_of
from regraft.state.plan import PendingEdits
from regraft.weights.revision import Key, Revision
from regraft.weights.weight_cache import Weight


def check_has_own_settings(graph: Graph, path: object, settings: Mapping[str, Any]) -> None:
    """Refuses to update a sublayer, and names those of its block's settings that have the value it has now."""
    found = located(graph, path) if isinstance(path, str) else None
    keys = [key for key in settings if key not in ("trainable", "name")]
    if not (found and found.sublayer and found.node.original and keys):
        return
    block, key = found.node.original.layer, keys[0]
    offered = {**plain_arguments(block), **found.node.settings}
    offered = {name: value for name, value in offered.items() if name not in ("name", "trainable", "dtype")}
    present = getattr(parts_of(block)[found.sublayer], key, None)
    alike = [
        name for name, value in offered.items() if type(present) is type(value) in (int, float) and present == value
    ]
    if calls := [f'editor.update("{found.path}", {name}={settings[key]!r})' for name in alike]:
        advice = f"Update that instead, as in {' or '.join(calls)}."
    else:
        advice = f"Update one of those: {quoted(offered)}." if offered else f'That has none, so replace "{found.path}".'
    raise EditError(
        f'it is a sublayer, which "{found.path}" ({found.node.class_name}) makes from its own settings. {advice}'
    )


def check_frozen_alike(pending: PendingEdits, before: Revision, after: Revision) -> None:
    """Refuses to freeze or unfreeze a sublayer in only one of the layers that share it."""
    paths = (path for edit in pending.edits if isinstance(edit, SetTrainable) for path in edit.paths)
    if not any((found := located(pending.graph, path)) and found.sublayer for path in paths):
        return
    first: dict[Weight, Key] = {}

    def differ(revision: Revision, *keys: Key) -> bool:
        return len({revision.places[key].spec.trainable for key in keys if key in revision.places}) > 1

    for key, weight in after.weights.items():
        if differ(after, key, twin := first.setdefault(weight, key)) and not differ(before, key, twin):
            layers = [after.places[each].path.rpartition("/")[0] for each in (twin, key)]
            raise EditError(f"{quoted(layers)} share their weights. Name both in one call.")
