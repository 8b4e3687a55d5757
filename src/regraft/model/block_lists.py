"""Blocks that a layer holds in a list, and taking one out by way of the setting that counts them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import keras

from regraft.errors import EditError, some
from regraft.graph.layer_paths import find, within
from regraft.graph.nests import leaves
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph, Node, with_updates
from regraft.model.check import blank_parts, check
from regraft.model.copying import Copier, blank_copy, original_of
from regraft.model.internals import layers_within
from regraft.model.keras_context import own_generators
from regraft.model.layer_attributes import attributes_in
from regraft.model.remaking import CannotTake, Remade, remake
from regraft.model.variables import is_of_keras, is_weight, parts_of, variables_of

BlockLists = dict[tuple[str, str], list[list[str]]]
"""By the path of the sublayer that holds a list, and its attribute: for each entry, the paths of its layers."""


def lists_in(layer: Any) -> BlockLists:
    parts, found = parts_of(layer), BlockLists()
    paths = {id(part): path for path, part in parts.items()}
    for path, part in parts.items():
        if isinstance(part, keras.Sequential):
            found[path, "layers"] = [[paths[id(each)]] for each in part.layers]
        elif isinstance(part, keras.Layer) and not is_of_keras(part):
            for name, value in attributes_in(part).items():
                items = value if isinstance(value, list | tuple) else ()
                entries = [
                    [paths[id(each)] for each in leaves(item, keras.Layer) if id(each) in paths] for item in items
                ]
                found |= {(path, name): entries} if any(entries) else {}
    return found


def resized_lists(old: Any, new: Any) -> list[tuple[list[list[str]], list[list[str]]]]:
    """The entries in each layer of the lists whose length differs, other than those within a block that is gone."""
    then, now, holders = lists_in(old), lists_in(new), parts_of(old).keys() & parts_of(new).keys()
    pairs = ((then.get(key, []), now.get(key, [])) for key in then | now if key[0] in holders)
    return [(before, after) for before, after in pairs if len(before) != len(after)]


def without_listed_blocks(checked: CheckedGraph) -> tuple[CheckedGraph, list[str]]:
    """Takes out the sublayers that each node's `removed` names. Also gives notes on that."""
    graph, notes = checked.graph, []
    for path, node in [(path, node) for path, node in graph.walk() if node.removed]:
        moved = {part: part for part in parts_of(node.original and node.original.layer)}
        if shared := next((each for each in node.removed if each not in moved), None):
            raise EditError(f'"{path}/{shared}" belongs to another layer of the model too, so it cannot be taken out.')
        for block in (each for each in node.removed if each in moved):
            node, setting, step = _without_block(checked, path, node, moved[block])
            moved = {first: step[now] for first, now in moved.items() if now in step}
        resets = {moved[each]: mark for each, mark in node.resets.items() if each in moved}
        renamed = [f"{path}/{each}" for each, now in moved.items() if each != now and _is_outermost(each, moved)]
        node = replace(node, removed=(), resets=resets, moved={now: first for first, now in moved.items()})
        graph = within(graph, path, lambda holder, _: holder.with_node(node))  # noqa: B023
        notes.append(f'"{path}" has {setting}={node.settings[setting]}.')
        notes[-1] += f" These move up, and take the names of their new places: {some(renamed)}." * bool(renamed)
    return (checked, []) if graph is checked.graph else (check(graph, checked), notes)


def check_lists_change_alone(before: CheckedGraph, after: CheckedGraph) -> None:
    """Refuses to count a layer's blocks anew and resize them in one edit, which would lose what they have learned."""
    for path, node in after.graph.walk():
        old = before.graph.by_identity.get(node.identity)
        if not old or not old.original or not node.original or old.parts.sublayers == node.parts.sublayers:
            continue
        moved, then = node.moved_since(old), before.variables_of(old)
        pairs = ((then.get(moved.get(name, name), spec), spec) for name, spec in after.variables_of(node).items())
        if any(one.shape != other.shape for one, other in pairs) and resized_lists(
            old.original.layer, node.original.layer
        ):
            changed = [key for key, value in node.settings.items() if old.settings.get(key) != value]
            if len(changed) > 1 or before.facts[old.identity].first_inputs != after.facts[node.identity].first_inputs:
                raise EditError(
                    f'"{path}" ({node.class_name}) would get another number of blocks and other widths at once, and '
                    "lose its weights. Make those two edits one after the other."
                )


def _is_outermost(path: str, moved: Mapping[str, str]) -> bool:
    parent = path.rpartition("/")[0]
    return moved.get(parent) == parent


def _without_block(checked: CheckedGraph, path: str, node: Node, block: str) -> tuple[Node, str, dict[str, str]]:
    """The node, the setting that counts its blocks, and the new path of each part that stays.

    The blocks that stay are the same objects, so that each computes as before whatever its place had made of it.
    """
    assert node.original is not None
    resolve, call = blank_parts(checked.graph), checked.facts[node.identity].first_call
    live = blank_copy(node.original, resolve)
    setting, remade, at = _with_one_less(checked.graph, path, node, live, block, call)
    old, new, taken = parts_of(live), parts_of(remade.layer), dict[int, tuple[Any, Any]]()
    for before, after in resized_lists(live, remade.layer):
        for entry, place in zip([*before[:at], *before[at + 1 :]], after, strict=True):
            taken |= {id(new[slot]): (old[each], new[slot]) for each, slot in zip(entry, place, strict=False)}
    for staying, slot in taken.values():
        for part, twin in zip(layers_within(staying), layers_within(slot), strict=False):
            part.name = twin.name if type(part) is type(twin) else part.name
    layer = Copier([remade.layer], {key: staying for key, (staying, _) in taken.items()})(remade.layer)
    earlier = {id(part): each for each, part in old.items()}
    moved = {earlier.get(id(part), each): each for each, part in parts_of(layer).items()}
    sources = {now: old.get(first) for first, now in moved.items()}
    for each, variable in variables_of(layer).items():
        if is_weight(variable) and getattr(sources.get(each), "shape", None) != variable.shape:
            raise EditError(f'"{path}/{each}" would be lost, since it depends on the {setting} of "{path}".')
    outside = {id(resolve(each)): each for each in node.original.uses}
    original = original_of(layer, outside, ((call, remade.outputs),))
    return replace(node, spec=original.spec, original=original, flags=original.flags), setting, moved


def _with_one_less(graph: Graph, path: str, node: Node, live: Any, block: str, call: Any) -> tuple[str, Remade, int]:
    """The setting that counts the block's list, the layer made anew with that lowered, and the block's place."""
    holding = [entries for entries in lists_in(live).values() if any(block in each for each in entries)]
    if not holding:
        find(graph, f"{path}/{block}")  # It refuses a sublayer, and says what can be done with one.
    entries = holding[0]
    at = next(at for at, entry in enumerate(entries) if block in entry)
    for setting, value in _lowered(node.settings, len(entries), at):
        lowered = replace(with_updates(node, {setting: value}), assigned={setting: None})
        with suppress(EditError, CannotTake), own_generators(node.name):
            remade = remake(lowered, call, blank_parts(graph))
            resized = resized_lists(live, remade.layer)
            lengths = {(len(before), len(after)) for before, after in resized}
            if lengths == {(len(entries), len(entries) - 1)} and entries in (before for before, _ in resized):
                return setting, remade, at
    raise EditError(
        f'no setting of "{path}" ({node.class_name}) makes it with one such block less. Give its __init__ and '
        "get_config() an argument that counts the blocks, or replace the layer."
    )


def _lowered(settings: Mapping[str, Any], count: int, at: int) -> Iterator[tuple[str, Any]]:
    """Each setting that may count a list, or have an entry for each block, with its value for one block less."""
    for key, value in settings.items():
        if isinstance(value, list) and len(value) == count:
            yield key, [*value[:at], *value[at + 1 :]]
    numbers = [(key, value) for key, value in settings.items() if type(value) is int and 0 < value <= count]
    yield from ((key, value - 1) for key, value in sorted(numbers, key=lambda each: -each[1]))
