"""Notes on harm that an edit does without an error."""

from regraft.errors import some
from regraft.graph.flat import Flat, Wire
from regraft.graph.structure import Node
from regraft.keras_bridge.context import Context
from regraft.keras_bridge.masks import Masks, makes_mask, masks_in
from regraft.weights.revision import Revision


def masks_of(revision: Revision, context: Context) -> Masks:
    if not any(makes_mask(node) for _, node in revision.checked.graph.walk()):
        return Masks()
    with context.active():
        return masks_in(revision.flat)


def quiet_damage(before: Revision, after: Revision, then: Masks, now: Masks) -> list[str]:
    notes = _doubled(before, after) + _lost_ids(before, after)
    return notes + (_lost_masks(before.flat, after.flat, then, now) if then.wires else [])


def _lost_ids(before: Revision, after: Revision) -> list[str]:
    def embeddings(revision: Revision) -> list[tuple[str, Node, int]]:
        found = ((path, node) for path, node in revision.checked.graph.walk() if node.class_name == "Embedding")
        return [(path, node, node.settings["input_dim"]) for path, node in found if "input_dim" in node.settings]

    then = {node.identity: rows for _, node, rows in embeddings(before)}
    return [
        f'"{path}" now takes only ids below {rows}. Larger ones in the data will break training.'
        for path, node, rows in embeddings(after)
        if any(rows < then.get(each, 0) for each in (node.identity, *node.replaces))
    ]


def _doubled(before: Revision, after: Revision) -> list[str]:
    def merges(revision: Revision) -> dict[int, str]:
        return {
            node.identity: path
            for path, node in revision.checked.graph.walk()
            if node.class_name == "Add" and any(len(set(call.refs)) == 1 < len(call.refs) for call in node.calls)
        }

    now = merges(after)
    paths = [now[identity] for identity in now.keys() - merges(before).keys()] if now else []
    return (
        [f"{some(sorted(paths))} now adds a tensor to itself. Remove it too, to pass the tensor on."] if paths else []
    )


def _lost_masks(old: Flat, new: Flat, then: Masks, now: Masks) -> list[str]:
    losers = [
        step
        for key, step in new.steps.items()
        if key not in now.users and any((each, key[1]) in then.users for each in (key[0], *step.node.replaces))
    ]
    wires = [wire for step in losers for wire in step.inputs]
    places = [some([step.path for step in losers])] if losers else []
    pairs = zip(old.outputs, new.outputs, strict=True) if len(old.outputs) == len(new.outputs) else ()
    masked = {wire for was, wire in pairs if was in then.wires} | then.wires
    if outputs := [wire for wire in new.outputs if wire in masked and wire not in now.wires]:
        wires += outputs
        places.append(f"the output {some([new.steps[wire.step].path for wire in outputs])}")
    if not places:
        return []
    return [f"The mask no longer reaches {' or '.join(places)}, so padding counts as data. {_culprit(new, now, wires)}"]


def _culprit(flat: Flat, masks: Masks, wires: list[Wire]) -> str:
    for step in flat.leading_to(wires):
        if not masks.wires.isdisjoint(step.inputs) and masks.wires.isdisjoint(step.outputs):
            return f"{step.label} does not pass a mask on."
    return "No layer before that makes one."
