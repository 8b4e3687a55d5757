"""What a report says of a repair."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from regraft.errors import some
from regraft.graph.structure import Graph
from regraft.keras_bridge.running import takes_training
from regraft.weights.repair.drift import Drift
from regraft.weights.repair.fitting import Fitted
from regraft.weights.repair.identity import Starts
from regraft.weights.repair.lineage import Lineage
from regraft.weights.revision import Key

CHANGED = "The function changed."


def notes_on(
    match: Lineage,
    starts: Starts,
    change: Drift,
    drawn: Sequence[Key],
    fitted: Fitted,
    rows: int | None,
    failure: str | None,
) -> list[str]:
    """`rows` is the size of the sample, or None if there is no data."""
    channel_layout = match.new

    def paths(identities: Iterable[int]) -> str:
        wanted = set(identities)
        return some([calls[0].path for identity, calls in channel_layout.flat.calls.items() if identity in wanted])

    solved = {identity for identity, _ in fitted.values}
    redrawn = {key[0] for key in drawn if key[0] in match.carried and key not in match.given}
    heads = (new for new, old in match.carried.items() if new != old and channel_layout.layer(new).weights)
    listed = {
        "Starts as the identity: {}.": starts.passing & starts.values.keys(),
        "Starts at zero, so that the new branch adds nothing until it has trained: {}.": starts.zero,
        "Keeps the weights of the old head's units, unless you reset it: {}.": set(heads),
        "Starts from a fit to the layer that it replaces: {}.": solved & match.solved.keys(),
        "There is no rule for the type of {}, so weights whose shape changed are new.": {
            identity for identity in redrawn if channel_layout.layer(identity).guessed
        },
    }
    notes = [text.format(paths(identities)) for text, identities in listed.items() if identities]
    fits = [fit for target, fit in fitted.fits if target.step.node.identity in match.carried]
    exact = len(fitted.fits) == len(change.targets) and fits and all(fit and fit.was_exact for fit in fits)
    if match.greyed:
        notes.append("The kernels of the three colours are summed, so that a grey image does what its colour copy did.")
    beyond_repair = list(_changes_beyond_repair(match))
    if beyond_repair or (change.changed and (change.reaches_output or match.restarted or not exact)):
        causes = "; ".join(list(dict.fromkeys([*beyond_repair, *change.causes]))[:2])
        notes.append(f"{CHANGED[:-1]}: {causes}." if causes else CHANGED)
        notes += _refit_notes(paths(solved & match.carried.keys()), fitted, change, match, rows, failure)
    elif change.changed:
        notes.append(f"On the {rows:,} rows that were tried, the outputs are unchanged.")
    return notes


def _changes_beyond_repair(match: Lineage) -> Iterator[str]:
    """Those that no refit is to make up for, and that its sample would not show."""
    for each in match.vocabularies.values():
        is_embedded = each.readers and all(step.node.class_name == "Embedding" for step in each.readers)
        if each.loses_tokens or not is_embedded or each.unknown < 0:
            yield f"{each.lookup.label} has other tokens"
    then, now = (_in_training(channel_layout.checked.graph) for channel_layout in (match.old, match.new))
    if then != now:
        yield "what is called with training=True is not the same"
    for identity in match.carried.keys() - match.unaffected:
        step, was = match.new.flat.calls[identity][0], match.old.flat.calls[match.carried[identity]][0]
        policies = [
            each.node.original and getattr(each.node.original.layer, "dtype_policy", None) for each in (step, was)
        ]
        if len({policy and policy.name for policy in policies}) > 1:
            yield f"{step.label} computes with other precision"


def _in_training(graph: Graph, is_inside: bool = False) -> list[Any]:
    """The settings of the layers that act as in training even when the model predicts."""
    found: list[Any] = []
    for node in graph.nodes.values():
        is_training = is_inside or any(call.kwargs.get("training") for call in node.calls)
        if node.inner:
            found += _in_training(node.inner, is_training)
        elif is_training and node.original and takes_training(node.original.layer.__class__):
            found.append((node.class_name, {**node.settings, "name": None}))
    return found


def _refit_notes(
    refitted: str, fitted: Fitted, change: Drift, match: Lineage, rows: int | None, failure: str | None
) -> list[str]:
    if not change.targets:
        return []
    if failure:
        return [f"There is no refit, since the model could not be run on the data. {failure}"]
    if rows is None:
        return ["There is no refit, since there is no training data that fits the model."]
    if not fitted.fits:
        return ["There is no refit, since the data is for the inputs as they were."]
    fits = [fit for target, fit in fitted.fits if fit and target.step.node.identity in match.carried]
    if not fits:
        return ["There is no refit, since the data gives too little to compare the two models on."]
    if not refitted:
        return [f"A refit on {rows:,} rows did no better than the weights that were carried over."]
    before, after = (sum(errors) / len(fits) for errors in zip(*((f.error_before, f.error) for f in fits), strict=True))
    return [f"Refitted {refitted} on {rows:,} rows. The squared error there fell from {before:.1%} to {after:.1%}."]
