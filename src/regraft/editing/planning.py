"""Working out what edits would do. Nothing here changes the editor, so a preview and the edit itself share it."""

from dataclasses import replace
from functools import partial
from typing import Any

from regraft.channels.axes import KernelAxis, Units
from regraft.channels.channel_layout import ChannelLayout
from regraft.channels.rule_context import LayerLayout, Reads
from regraft.channels.tied_widths import check_with_tied_widths, with_values
from regraft.data.data_checks import kind_of_loss
from regraft.data.sources import Batch
from regraft.editing.edit_checks import (
    check_data_fits,
    check_still_shared,
    dropped_losses,
    masks_of,
    new_mismatches,
    notes_on_damage,
)
from regraft.editing.input_width_settings import check_with_input_widths
from regraft.editing.resize_edit import Resize
from regraft.editing.subclass_checks import check_steps_follow, check_still_one_block, notes_on_training
from regraft.editing.sublayer_checks import check_frozen_alike
from regraft.errors import EditError, some
from regraft.graph.edits import Assign, Insert, Rename, Replace, Reset, SetTrainable
from regraft.graph.flat_graph import Step, flatten
from regraft.graph.layer_paths import within
from regraft.graph.model_config import config_text
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph, Node, new_identity, setting_at
from regraft.graph.wiring import pruned, with_inputs_in_use
from regraft.model.block_lists import check_lists_change_alone, without_listed_blocks
from regraft.model.check import check, check_uses
from regraft.model.forward_passes import LayerObjects
from regraft.repair.block_repair import BlockRepair
from regraft.repair.folding import folded, folds_in, settings_for
from regraft.repair.graph_match import GraphMatch, sizes_for_vocabularies
from regraft.repair.refit import noise_for
from regraft.repair.weight_repair import CHANGED, Repair, repair
from regraft.state.compile_settings import CompileSettings
from regraft.state.editor_state import EditorState
from regraft.state.journal import Edited
from regraft.state.locking import raise_held
from regraft.state.losses import PROBABILITIES, last_activation
from regraft.state.plan import PendingEdits, Plan
from regraft.training.part_inputs import sample_for_parts, with_step_running
from regraft.training.training_data import training_sample
from regraft.weights.revision import Recall, WeightPlace, next_revision, with_sublayers_reset


def checked_graph(state: EditorState, pending: PendingEdits) -> tuple[CheckedGraph, list[str]]:
    """With new widths carried to the layers that depend on them, and notes on that."""
    before = state.revision

    def checked(graph: Graph) -> CheckedGraph:
        return check(pruned(with_inputs_in_use(before.checked.graph, graph)), before.checked)

    with state.context.active():
        if state.repair and not pending.only(Rename, Reset, SetTrainable):
            followed: set[str] = set()
            following = partial(check_with_input_widths, before.checked, check=checked, followed=followed)
            graph = with_values(pending.graph, settings_for(folds_in(before, pending.graph)))
            result, notes = check_with_tied_widths(before.channel_layout, graph, following)
            if followed:
                notes.append(f"A setting follows the new width of the input: {some(sorted(followed))}.")
            if any("vocabulary" in node.spec.get("config", ()) for _, node in result.graph.walk()):
                result = checked(with_values(result.graph, sizes_for_vocabularies(before.flat, flatten(result))))
            graph, heads = _with_heads_reset(before.channel_layout, result, state.compile_settings, state.sample)
            if heads:
                result = checked(graph)
                notes.append(f"Starts afresh, since it is for other classes: {some(heads)}.")
        else:
            result, notes = checked(pending.graph), []
        graph, outgrown = _without_outgrown_initializers(before.checked, result)
        if outgrown:
            result = checked(graph)
            notes.append(f"An initializer's array no longer fits, so the layer's default takes over: {some(outgrown)}.")
        result, on_lists = without_listed_blocks(result)
        check_lists_change_alone(before.checked, result)
    return result, notes + on_lists


def plan_of(state: EditorState, pending: PendingEdits) -> Plan | None:
    """None if there is no change. Raises `EditError` if the edits cannot work."""
    draws = state.context.draws
    if (found := _checked_and_repaired(state, pending)) is None:
        return None
    revision, notes = with_sublayers_reset(state.revision, found.revision, state.context), found.notes
    if revision is not found.revision and state.repair and CHANGED not in notes:
        notes = [*(note for note in notes if "unchanged" not in note), CHANGED]
    return Plan(
        pending.action,
        revision,
        Edited(pending.applied),
        same_architecture=pending.only(SetTrainable),
        notes=notes,
        report_groups=found.report_groups,
        earlier_draws=draws,
        origin=found.origin if revision is found.revision else None,
    )


def _checked_and_repaired(state: EditorState, pending: PendingEdits) -> Repair | None:
    if not pending.edits:
        return None
    before, cache = state.revision, state.cache
    check_still_one_block(before.checked.graph, pending.graph)
    checked, notes = checked_graph(state, pending)
    notes[:0] = [note for edit in pending.edits if isinstance(edit, Resize) for note in edit.notes]
    raise_held()
    if pending.only(Assign) and config_text(checked) == config_text(before.checked):
        return None
    if pending.only(Insert) and any(
        isinstance(e, Insert) and e.node.identity not in checked.tensors for e in pending.edits
    ):
        raise EditError("nothing would use its output. Say with before= which layer is to take it.")
    if not pending.only(Rename, Reset, SetTrainable):
        with state.context.local():
            check_steps_follow(checked)
        notes += notes_on_training(before.checked.graph, checked.graph)
    edited = state.compile_settings.after_edit(checked)
    check_uses(checked.graph, "a loss or metric", edited.uses)
    notes += dropped_losses(state.compile_settings, edited, state.sample)
    notes += check_data_fits(state.compile_settings, edited, state.data, state.validation_data)
    notes += new_mismatches(state.compile_settings, edited, state.sample)
    adds_copies = any(isinstance(edit, Assign) and edit.adds_copies for edit in pending.edits)
    recalls = pending.has(Assign) and not pending.has(Insert, Replace, Reset) and not adds_copies
    recall = Recall(before, cache, state.training.step_count, state.repair) if recalls else None
    plain = next_revision(before, checked, pending.donors, recall, state.context)
    check_still_shared(before, plain)
    check_frozen_alike(pending, before, plain)
    plain, on_step = with_step_running(state, plain)
    notes += on_step
    remaining = {path for path, _ in checked.graph.walk()}
    if cut_off := [path for path, _ in pending.graph.walk() if path not in remaining]:
        notes.append(f"Removed as well, since they no longer reach an output: {some(cut_off)}.")
    offered = [place for key, place in plain.places.items() if key in pending.donors] if pending.donors else []
    if unfit := [place.path for place in offered if _misfits(pending.donors[place.key], place)]:
        notes.append(f"The layer's own weights have other shapes, so these are drawn anew: {some(unfit)}.")
    if pending.only(Rename, Reset, SetTrainable):
        return Repair(plain, notes=notes + [CHANGED] * (state.repair and pending.has(Reset)), origin=state.refit_origin)
    masks = masks_of(before, state.context), masks_of(plain, state.context)
    notes += notes_on_damage(before, plain, *masks)
    if not state.repair:
        return Repair(plain, notes=notes)
    donated = [
        place.key for place in offered if place.spec.is_weight and not _misfits(pending.donors[place.key], place)
    ]
    places = plain.places.values() if recall else ()
    recalled = [place.key for place in places if place.spec.is_weight and cache.holds(plain.weights[place.key])]
    sample = sample_for_parts(state, plain) if checked.graph.has_parts else training_sample(state)
    for resize in (edit for edit in pending.edits if isinstance(edit, Resize)):
        sample = sample and sample._replace(thorough=True, rankings=resize.rankings)
    with state.context.local():
        folds = [] if recalled else folds_in(before, pending.graph)
    folding = folded(before, plain, folds, state.context)
    origin = state.refit_origin if folding.before is before else None
    before, plain = folding.before, folding.plain
    with state.context.active():
        blocks = BlockRepair(before, plain, [*donated, *recalled], sample)
    remasked = masks[0].users ^ masks[1].users
    match = GraphMatch(*blocks.layouts(), donated, recalled, remasked, sample is not None, blocks.exact)
    if sample is None and match.greyed:
        sample = noise_for(match, LayerObjects(before.checked, state.layers))
    raise_held()
    with state.context.active():
        repaired = repair(before, plain, match, blocks, sample, state.gather_slots(), origin)
    repaired.notes[:0] = notes + folding.notes
    repaired.report_groups = {**folding.report_groups, **repaired.report_groups}
    return repaired


def _misfits(donor: Any, place: WeightPlace) -> bool:
    return tuple(donor.shape) != place.spec.shape


def _without_outgrown_initializers(before: CheckedGraph, after: CheckedGraph) -> tuple[Graph, list[str]]:
    """The graph with the layers' defaults in the place of those that no longer fit, and their paths."""
    outgrown: list[str] = []

    def fitting(node: Node, path: str) -> Node:
        if node.inner:
            return node.with_inner(visit(node.inner, f"{path}/"))
        if node.identity not in before.facts or before.facts[node.identity] is after.facts[node.identity]:
            return node
        settings, then = node.settings, before.variables_of(node)
        for name, spec in after.variables_of(node).items():
            key = f"{name.rpartition('/')[2]}_initializer"
            held = _shape_held(settings.get(key))
            if held and name in then and _fills(held, then[name].shape) and not _fills(held, spec.shape):
                del settings[key]
                outgrown.append(f"{path}/{name}")
        return node if len(settings) == len(node.settings) else replace(node, spec={**node.spec, "config": settings})

    def visit(graph: Graph, prefix: str) -> Graph:
        return graph.with_nodes(fitting(node, prefix + name) for name, node in graph.nodes.items())

    return visit(after.graph, ""), outgrown


def _shape_held(initializer: Any) -> tuple[int, ...]:
    value = setting_at(initializer, ("config", "value"))
    value = setting_at(value, ("config", "value")) if isinstance(value, dict) else value
    shape = []
    while isinstance(value, list) and value:
        shape.append(len(value))
        value = value[0]
    return tuple(shape)


def _fills(held: tuple[int, ...], shape: tuple[int | None, ...]) -> bool:
    return all(size in (1, wanted) for size, wanted in zip(reversed(held), reversed(shape), strict=False))


def _with_heads_reset(
    old: ChannelLayout, checked: CheckedGraph, settings: CompileSettings, sample: Batch | None
) -> tuple[Graph, list[str]]:
    """The graph, and the paths of the layers that were reset. `settings` is that of the model as it was."""
    graph, before = checked.graph, old.checked
    if graph.has_parts:  # What a part gives may be an embedding or latents as well as classes.
        return graph, []
    inputs = [[each.spec_of(ref).shape for ref in each.graph.input_refs] for each in (before, checked)]
    outputs = [[each.spec_of(ref).shape for ref in each.graph.output_refs] for each in (before, checked)]
    if outputs[0] == outputs[1] or inputs[0] != inputs[1]:  # An autoencoder's output follows its input.
        return graph, []
    new, losses = (
        ChannelLayout(flatten(checked, old.flat), old),
        settings.outputs.spread(settings.loss(sample)),
    )
    places = settings.after_edit(checked).outputs.places_in(settings.outputs)
    steps: dict[int, Step] = {}
    for ref, wire, place in zip(graph.output_refs, new.flat.outputs, places, strict=False):
        for units in {root for layout in new.axes[wire] for root in new.ties.roots(layout)} - new.positions:
            node = graph.by_identity[units.owner]
            loss = None if place is None else losses[place]
            if _has_other_classes(old, graph, units) and _classifies(
                last_activation(graph, ref), loss, node.class_name
            ):
                steps |= {
                    key[0]: new.flat.steps[key] for key, found in new.by_step.items() if _makes(new, found, units)
                }
    for step in steps.values():
        node = step.node
        if node.identity in old.flat.calls:
            node = replace(node.in_place_of(node), identity=new_identity())
        graph = within(graph, step.path, lambda holder, _: holder.with_node(replace(node, was_reset=True)))  # noqa: B023
    return graph, [step.path for step in steps.values()]


def _has_other_classes(old: ChannelLayout, graph: Graph, units: Units) -> bool:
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


def _makes(channel_layout: ChannelLayout, found: LayerLayout, units: Units) -> bool:
    """Whether a layer has weights for each of these units."""
    axes = (
        axis for weight in found.weights.values() for axis in weight.axes if not isinstance(axis, Reads | KernelAxis)
    )
    return any(units in channel_layout.ties.roots(axis) for axis in axes)
