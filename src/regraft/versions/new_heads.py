"""A head for another number of classes starts afresh, unless it only adds classes."""

from dataclasses import replace

from regraft.data.matching import kind_of_loss
from regraft.data.sources import Batch
from regraft.graph.flat import Step, flatten
from regraft.graph.names import within
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph, new_identity
from regraft.training.heads import PROBABILITIES, last_activation
from regraft.training.recipe import Recipe
from regraft.weights.channels.layouts import Units
from regraft.weights.channels.site import Findings, Reads
from regraft.weights.channels.survey import Survey
from regraft.weights.channels.taps import Taps


def with_heads_reset(
    old: Survey, checked: CheckedGraph, recipe: Recipe, sample: Batch | None
) -> tuple[Graph, list[str]]:
    """The graph, and the paths of the layers that were reset. `recipe` is that of the model as it was."""
    graph, before = checked.graph, old.checked
    inputs = [[each.spec_of(ref).shape for ref in each.graph.input_refs] for each in (before, checked)]
    outputs = [[each.spec_of(ref).shape for ref in each.graph.output_refs] for each in (before, checked)]
    if outputs[0] == outputs[1] or inputs[0] != inputs[1]:  # An autoencoder's output follows its input.
        return graph, []
    new, losses = Survey(flatten(checked, old.flat), old), recipe.outputs.spread(recipe.loss(sample))
    places = recipe.after_edit(checked).outputs.places_in(recipe.outputs)
    steps: dict[int, Step] = {}
    for ref, wire, place in zip(graph.output_refs, new.flat.outputs, places, strict=False):
        for units in {root for layout in new.axes[wire] for root in new.ties.roots(layout)} - new.positions:
            node = graph.by_identity[units.owner]
            loss = None if place is None else losses[place]
            if _has_other_classes(old, graph, units) and _classifies(
                last_activation(graph, ref), loss, node.class_name
            ):
                steps |= {
                    key[0]: new.flat.steps[key] for key, found in new.findings.items() if _makes(new, found, units)
                }
    for step in steps.values():
        node = step.node
        if node.identity in old.flat.calls:
            node = replace(node.in_place_of(node), identity=new_identity())
        graph = within(graph, step.path, lambda holder, _: holder.with_node(replace(node, was_reset=True)))  # noqa: B023
    return graph, [step.path for step in steps.values()]


def _has_other_classes(old: Survey, graph: Graph, units: Units) -> bool:
    """One unit is a yes or no, and not the first of several classes."""
    earlier = (old.units.get((each, units.name)) for each in (units.owner, *graph.by_identity[units.owner].replaces))
    was = next(filter(None, earlier), None)
    return (
        was is not None
        and old.ties.resolve(was) in old.at_outputs
        and (units.size < was.size or was.size == 1 < units.size)
    )


def _classifies(activation: str, loss: object, class_name: str) -> bool:
    if kind := kind_of_loss(loss) if loss is not None else None:
        return kind in ("bce", "cce") or kind.endswith(("crossentropy", "hinge"))
    return activation in PROBABILITIES or (activation, class_name) == ("linear", "Dense")


def _makes(survey: Survey, found: Findings, units: Units) -> bool:
    """Whether a layer has weights for each of these units."""
    axes = (axis for weight in found.weights.values() for axis in weight.axes if not isinstance(axis, Reads | Taps))
    return any(units in survey.ties.roots(axis) for axis in axes)
