"""Whether an edit leaves the model able to train on its data, and notes on harm that it does without an error."""

from typing import Any, NamedTuple

import keras

from regraft.data.data_checks import highest_of, values_of
from regraft.data.sources import Batch, Source
from regraft.errors import EditError, quoted, some
from regraft.graph.flat_graph import FlatGraph, Wire
from regraft.graph.structure import Graph, Node
from regraft.model.forward_passes import MaskFlow, makes_mask, masks_in
from regraft.model.keras_context import KerasContext
from regraft.state.compile_settings import CompileSettings
from regraft.state.losses import PROBABILITIES, last_activation, takes_logits
from regraft.weights.revision import Key, Revision
from regraft.weights.weight_cache import Weight


class LossMismatch(NamedTuple):
    output: int
    loss: Any
    text: str
    remedy: str


def mismatches(settings: CompileSettings, sample: Batch | None) -> list[LossMismatch]:
    """The outputs that give logits to a loss that takes probabilities, or the other way round."""
    if settings.given.get("loss") is None or settings.checked.graph.has_parts:
        return []
    losses = settings.outputs.spread(settings.loss(sample))
    graph, found = settings.checked.graph, []
    for output, (ref, loss) in enumerate(zip(graph.output_refs, losses, strict=True)):
        of_logits, activation = takes_logits(loss), last_activation(graph, ref)
        if of_logits is False and activation == "linear":
            text = f'"{ref.layer}" gives logits, but its loss takes probabilities.'
            found.append(LossMismatch(output, loss, text, "Compile with from_logits=True."))
        elif of_logits and activation in PROBABILITIES:
            text = f'"{ref.layer}" gives probabilities, but its loss takes logits.'
            found.append(LossMismatch(output, loss, text, "Compile with from_logits=False."))
    return found


def missing_classes(settings: CompileSettings, rows: Batch) -> int | None:
    """For a network that is being built from nothing: the number of classes, while its end does not suit them."""
    graph = settings.checked.graph
    if not graph.began_empty or graph.is_bare or len(graph.output_refs) > 1 or not settings.infers_loss(rows):
        return None
    (ref,), labels = graph.output_refs, keras.tree.flatten(settings.labelled(rows).y)
    shape, loss = settings.checked.spec_of(ref).shape, settings.loss_names(rows)
    if len(shape) != 2 or len(labels) > 1 or "crossentropy" not in loss or (values := values_of(labels[0])) is None:
        return None
    classes = max(2, highest_of(values) + 1) if values.size == len(values) else values.shape[-1]
    activation = last_activation(graph, ref)
    if loss.startswith("binary"):
        return None if activation in ("linear", "sigmoid") or shape[-1] != 1 else 2
    return None if shape[-1] == classes and activation in ("linear", "softmax") else int(classes)


def check_data_fits(
    present: CompileSettings, edited: CompileSettings, data: Source | None, validation: Source | None
) -> list[str]:
    """Notes on an edit after which the data no longer fits.

    Changing an input or an output layer is taken as meant, since new data may follow. An edit in between that has
    the same effect is refused.
    """
    if data is None or _misfit(present, data):
        return []
    misfit = _misfit(edited, data)
    if misfit and _ends(present.checked.graph) == _ends(edited.checked.graph):
        raise EditError(f"{misfit} Use a layer that keeps the output's shape, or change both in one editor.batch().")
    if misfit:
        return [f"The data no longer fits: {misfit}"]
    if validation and not _misfit(present, validation, data) and (misfit := _misfit(edited, validation, data)):
        return [f"The validation_data no longer fits: {misfit}"]
    if present.infers_loss(data.sample) and (loss := edited.loss_names(data.sample)) != present.loss_names(data.sample):
        return [f"The inferred loss is now {loss}."]
    return []


def new_mismatches(present: CompileSettings, edited: CompileSettings, sample: Batch | None) -> list[str]:
    """Notes on outputs that an edit has turned from probabilities to logits, or back, under a given loss."""
    found = mismatches(edited, sample)
    known = {each.text for each in mismatches(present, sample)} if found else set()
    notes = [f"{each.text} {each.remedy}" for each in found if each.text not in known]
    if edited.given is not present.given:
        losses = (
            edited.outputs.spread(edited.loss(sample)),
            present.outputs.spread(present.loss(sample)),
        )
        for name, loss, place in zip(
            edited.outputs.present, losses[0], edited.outputs.places_in(present.outputs), strict=True
        ):
            if place is not None and takes_logits(loss) != takes_logits(losses[1][place]):
                kind = "logits" if takes_logits(loss) else "probabilities"
                notes.append(f'"{name}" gives {kind}, so its loss now has from_logits={takes_logits(loss)}.')
    return notes


def dropped_losses(present: CompileSettings, edited: CompileSettings, sample: Batch | None) -> list[str]:
    """Notes on the outputs that an edit takes away, with their losses."""
    staying = edited.outputs.places_in(present.outputs)
    gone = [(place, key) for place, key in enumerate(present.outputs.present) if place not in staying]
    losses = present.losses(sample) if gone else []
    return [
        f'"{key}" is no longer an output'
        + (f", so its loss ({losses[place]}) and metrics go." if losses[place] else ".")
        for place, key in gone
    ]


def _misfit(present: CompileSettings, data: Source, training: Source | None = None) -> str | None:
    try:
        present.check(data, (training or data).sample, verb="would give")
        present.check_inputs(data.sample.x)  # Also for a step of the user's, if that data has been the model's inputs.
    except EditError as error:
        return str(error)
    return None


def _ends(graph: Graph) -> list[object]:
    nodes = [graph.nodes[ref.layer] for ref in graph.input_refs + graph.output_refs]
    return [_ends(node.inner) if node.inner else node.spec for node in nodes]


def check_still_shared(before: Revision, after: Revision) -> None:
    """Refuses an edit after which two layers that shared a weight would each have their own."""
    first: dict[Weight, Key] = {}
    for key, weight in before.weights.items() if len(before.tags) < len(before.weights) else ():
        if key in after.weights and after.weights[twin := first.setdefault(weight, key)] is not after.weights[key]:
            paths = [after.places[each].path for each in (twin, key)]
            raise EditError(
                f"{quoted(paths)} are one weight, and only one of the two can follow. Replace a layer first."
            )


def masks_of(revision: Revision, context: KerasContext) -> MaskFlow:
    if not any(makes_mask(node) for _, node in revision.checked.graph.walk()):
        return MaskFlow()
    with context.active():
        return masks_in(revision.flat)


def notes_on_damage(before: Revision, after: Revision, then: MaskFlow, now: MaskFlow) -> list[str]:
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


def _lost_masks(old: FlatGraph, new: FlatGraph, then: MaskFlow, now: MaskFlow) -> list[str]:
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
    cause = _where_mask_ends(new, now, wires)
    return [f"The mask no longer reaches {' or '.join(places)}, so padding counts as data. {cause}"]


def _where_mask_ends(flat: FlatGraph, masks: MaskFlow, wires: list[Wire]) -> str:
    for step in flat.leading_to(wires):
        if not masks.wires.isdisjoint(step.inputs) and masks.wires.isdisjoint(step.outputs):
            return f"{step.label} does not pass a mask on."
    return "No layer before that makes one."
