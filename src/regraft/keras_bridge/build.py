"""Building a model around variables that exist, and making the variables that do not."""

from collections.abc import Collection, Mapping
from typing import Any

from regraft.errors import EditError, cause_of
from regraft.graph.shapes import CheckedGraph, LayerFacts
from regraft.graph.structure import Node
from regraft.keras_bridge.adoption import adopt
from regraft.keras_bridge.assembly import assemble
from regraft.keras_bridge.check import build_alone
from regraft.keras_bridge.describe import LiveLayers, LiveVariables
from regraft.keras_bridge.hollow import Hollow, hollow
from regraft.keras_bridge.instantiate import instantiate, settle
from regraft.keras_bridge.shells import in_no_scope
from regraft.keras_bridge.stamps import Mould, mould_of
from regraft.keras_bridge.variables import variables_of


def draw_variables(node: Node, facts: LayerFacts, paths: Collection[str]) -> dict[str, Any]:
    """New variables for some of a layer's paths, from the layer's own initializers."""
    mould = facts.spare.mould if facts.spare and can_cut_short() else None
    undrawn, made = mould.undrawn() if mould else None, Hollow()
    if undrawn is None:
        layer, _, made, _ = build_alone(node, facts.first_call, allocating=False)
        undrawn = variables_of(layer)
    variables = {path: variable for path, variable in undrawn.items() if path in paths}
    for path, variable in variables.items():
        try:
            made.fill(variable)
        except Exception as error:
            shape = tuple(variable.shape)
            raise EditError(f'{node.label} cannot make its "{path}" of shape {shape}. {cause_of(error)}') from error
    return variables


def build_layer(checked: CheckedGraph, node: Node, variables: Mapping[str, Any], path: str) -> Any:
    """One layer, in no model, that holds the given variables, or else copies of them."""
    facts = checked.facts[node.identity]
    if can_cut_short() and (mould := _mould_for(node, facts)):
        return mould.stamp(variables, path)
    if node.is_operation:
        return instantiate(node)
    layer, _, made, _ = build_alone(node, facts.first_call, allocating=False)
    adopt(layer, variables, path)
    made.fill_rest()
    return layer


def build_model(checked: CheckedGraph, variables: LiveVariables) -> tuple[Any, LiveLayers]:
    """A model of new layer objects that hold the given variables, or else copies of them, and those layers.

    Layer objects are never reused: one that is in two models keeps the older one alive, and breaks feature extractors.
    """
    return model_of(checked, variables, can_cut_short())


def can_cut_short() -> bool:
    """Whether layers, calls and models may be copied, and not made by Keras."""
    return True


def _mould_for(node: Node, facts: LayerFacts) -> Mould | None:
    if facts.spare is None:
        return None
    mould: Mould | None = facts.spare.mould
    if mould is None:
        layer, _, made, _ = build_alone(node, facts.first_call)
        mould = facts.spare.mould = mould_of(layer, facts.first_call, bool(made.assigned))
    return mould


def model_of(checked: CheckedGraph, variables: LiveVariables, quick: bool) -> tuple[Any, LiveLayers]:
    layers, replays, adopting, early = {}, {}, [], []
    for path, node in checked.graph.walk():
        if node.inner:
            continue
        identity = node.identity
        facts = checked.facts[identity]
        own = {name: variables[identity, name] for name in facts.variables}
        if quick and (mould := _mould_for(node, facts)):
            layers[identity], replays[identity] = mould.stamp(own, path), mould.replay
            continue
        adopting.append((node, own, path))
        if facts.builds_alone:
            layer, _, its_own, _ = build_alone(node, facts.first_call)
            layers[identity] = layer
            early.append(its_own)
            layer._inbound_nodes.clear()
    with hollow() as made:
        layers |= {node.identity: instantiate(node) for node, _, _ in adopting if node.identity not in layers}
        model = assemble(checked, checked.graph, layers, replays if quick and in_no_scope() else None)
    for node, own, path in adopting:
        settle(layers[node.identity], node)
        adopt(layers[node.identity], own, path)
    for each in (*early, made):
        each.fill_rest()  # Such as a metric that a layer keeps.
    return model, layers
