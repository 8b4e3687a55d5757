"""Layers that differ only in their names, as in a model of repeated blocks. Checking builds just one of them."""

from dataclasses import replace
from typing import Any

from regraft.graph.shapes import LayerFacts, Spare
from regraft.graph.structure import Node


class Lookalikes:
    """Only for Keras' own layers with no sublayers, since any other may make something of its name."""

    def __init__(self) -> None:
        self._known: dict[str, LayerFacts] = {}

    def facts_for(self, node: Node, call: Any) -> LayerFacts | None:
        facts = self._known.get(_key(node, call)) if self._known and _may_have_any(node) else None
        mould = facts.spare.mould if facts and facts.spare else None
        if facts is None or mould is None:
            return None
        spec = {**facts.spec, "config": {**facts.spec["config"], "name": node.name}}
        return replace(facts, spec=spec, spare=Spare(mould.named(node.name)))

    def note(self, node: Node, facts: LayerFacts) -> None:
        mould = facts.spare.mould if facts.spare else None
        if mould and not mould.has_sublayers and _may_have_any(node) and "name" in facts.spec["config"]:
            self._known[_key(node, facts.first_call)] = facts


def _may_have_any(node: Node) -> bool:
    """An odd name is left for Keras to judge."""
    plain_name = node.name.isascii() and node.name.isidentifier() and node.spec["config"].get("name") == node.name
    return plain_name and not (node.objects or node.is_input or node.is_operation)


def _key(node: Node, call: Any) -> str:
    return repr(({**node.spec, "config": {**node.spec["config"], "name": None}}, node.flags, call))
