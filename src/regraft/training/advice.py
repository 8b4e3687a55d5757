"""Ways in which a model and its loss go together badly, though Keras would train them."""

from typing import Any, NamedTuple

import keras

from regraft.data.matching import highest_of, values_of
from regraft.data.sources import Batch
from regraft.training.heads import PROBABILITIES, last_activation, takes_logits
from regraft.training.recipe import Recipe


class Mismatch(NamedTuple):
    output: int
    loss: Any
    text: str


def mismatches(recipe: Recipe, sample: Batch | None) -> list[Mismatch]:
    """The outputs that give logits to a loss that takes probabilities, or the other way round."""
    if recipe.given.get("loss") is None:
        return []
    losses = recipe.outputs.spread(recipe.loss(sample))
    graph, found = recipe.checked.graph, []
    for output, (ref, loss) in enumerate(zip(graph.output_refs, losses, strict=True)):
        of_logits, activation = takes_logits(loss), last_activation(graph, ref)
        if of_logits is False and activation == "linear":
            text = f'"{ref.layer}" gives logits, but its loss takes probabilities. Compile with from_logits=True.'
            found.append(Mismatch(output, loss, text))
        elif of_logits and activation in PROBABILITIES:
            text = f'"{ref.layer}" gives probabilities, but its loss takes logits. Compile with from_logits=False.'
            found.append(Mismatch(output, loss, text))
    return found


def missing_classes(recipe: Recipe, rows: Batch) -> int | None:
    """For a network that is being built from nothing: the number of classes, while its end does not suit them."""
    graph = recipe.checked.graph
    if not graph.began_empty or graph.is_bare or len(graph.output_refs) > 1 or not recipe.infers_loss(rows):
        return None
    (ref,), labels = graph.output_refs, keras.tree.flatten(rows.y)
    shape, loss = recipe.checked.spec_of(ref).shape, recipe.loss_names(rows)
    if len(shape) != 2 or len(labels) > 1 or "crossentropy" not in loss or (values := values_of(labels[0])) is None:
        return None
    classes = max(2, highest_of(values) + 1) if values.size == len(values) else values.shape[-1]
    activation = last_activation(graph, ref)
    if loss.startswith("binary"):
        return None if activation in ("linear", "sigmoid") or shape[-1] != 1 else 2
    return None if shape[-1] == classes and activation in ("linear", "softmax") else int(classes)
