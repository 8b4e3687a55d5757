"""Masks that are spelt out as operations. Some releases of Keras write each Embedding's and Masking's mask so."""

from typing import Any

from regraft.graph.flat import Flat, Step, StepKey, Wire


def given_masks(flat: Flat) -> tuple[dict[Wire, Wire], set[StepKey]]:
    """For each such mask, the output of the layer that makes the same one. And the steps that only spell them out."""
    makers: dict[Wire, Wire] = {}
    spelling: set[StepKey] = set()
    for step in flat.steps.values():
        settings = step.node.settings
        if step.node.class_name == "Embedding" and settings.get("mask_zero"):
            chains = [[each] for each in _comparisons(flat, step, 0)]
        elif step.node.class_name == "Masking":
            chains = [[each, *flat.users[each.outputs[0]]] for each in _comparisons(flat, step, settings["mask_value"])]
            chains = [chain for chain in chains if len(chain) == 2 and _is_any_of_last_axis(chain[1])]
        else:
            continue
        for chain in chains:
            mask = chain[-1].outputs[0]
            is_only_mask = all(mask not in user.operands for user in flat.users[mask])
            if is_only_mask and not any(each.outputs[0] in flat.outputs for each in chain):
                makers[mask] = step.outputs[0]
                spelling.update(each.key for each in chain)
    return makers, spelling


def _comparisons(flat: Flat, maker: Step, value: Any) -> list[Step]:
    source = maker.operands[0]
    users = (user for user in flat.users[source] if user.node.is_operation and user.node.class_name == "NotEqual")
    return [user for user in users if list(user.args) == [source, value]]


def _is_any_of_last_axis(step: Step) -> bool:
    settings = step.node.settings
    return step.node.class_name == "Any" and settings.get("axis") in (-1, [-1]) and not settings.get("keepdims")
