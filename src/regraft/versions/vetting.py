"""Whether an edit leaves the model able to train on its data."""

from regraft.data.sources import Batch, Source
from regraft.errors import EditError, quoted
from regraft.graph.structure import Graph
from regraft.training.advice import mismatches
from regraft.training.heads import takes_logits
from regraft.training.recipe import Recipe
from regraft.weights.cache import Weight
from regraft.weights.revision import Key, Revision


def vet(recipe: Recipe, edited: Recipe, data: Source | None) -> list[str]:
    """Notes on an edit after which the data no longer fits.

    Changing an input or an output layer is taken as meant, since new data may follow. An edit in between that has
    the same effect is refused.
    """
    if data is None or _misfit(recipe, data):
        return []
    misfit = _misfit(edited, data)
    if misfit and _ends(recipe.checked.graph) == _ends(edited.checked.graph):
        raise EditError(f"{misfit} Use a layer that keeps the output's shape, or change both in one editor.batch().")
    if misfit:
        return [f"The data no longer fits: {misfit}"]
    if recipe.infers_loss(data.sample) and (loss := edited.loss_names(data.sample)) != recipe.loss_names(data.sample):
        return [f"The inferred loss is now {loss}."]
    return []


def new_mismatches(recipe: Recipe, edited: Recipe, sample: Batch | None) -> list[str]:
    """Notes on outputs that an edit has turned from probabilities to logits, or back, under a given loss."""
    found = mismatches(edited, sample)
    known = {each.text for each in mismatches(recipe, sample)} if found else set()
    notes = [each.text for each in found if each.text not in known]
    if edited.given is not recipe.given:
        losses = (edited.outputs.spread(edited.loss(sample)), recipe.outputs.spread(recipe.loss(sample)))
        for name, loss, place in zip(
            edited.outputs.present, losses[0], edited.outputs.places_in(recipe.outputs), strict=True
        ):
            if place is not None and takes_logits(loss) != takes_logits(losses[1][place]):
                kind = "logits" if takes_logits(loss) else "probabilities"
                notes.append(f'"{name}" gives {kind}, so its loss now has from_logits={takes_logits(loss)}.')
    return notes


def dropped_losses(recipe: Recipe, edited: Recipe, sample: Batch | None) -> list[str]:
    """Notes on the outputs that an edit takes away, with their losses."""
    staying = edited.outputs.places_in(recipe.outputs)
    gone = [(place, key) for place, key in enumerate(recipe.outputs.present) if place not in staying]
    losses = recipe.losses(sample) if gone else []
    return [
        f'"{key}" is no longer an output'
        + (f", so its loss ({losses[place]}) and metrics go." if losses[place] else ".")
        for place, key in gone
    ]


def _misfit(recipe: Recipe, data: Source) -> str | None:
    try:
        recipe.check(data, data.sample, verb="would give")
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
