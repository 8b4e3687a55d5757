"""The widths by which one layer can be narrowed, and how much each of their units matters."""

from typing import Any, TypedDict

import numpy as np

from regraft.errors import EditError, cause_of, refusing
from regraft.graph.layer_paths import find
from regraft.graph.structure import Node, setting_at
from regraft.model.block_runs import BlockRunner
from regraft.model.keras_context import throwaway_objects
from regraft.repair.block_samples import SampleRun, scaled_noise
from regraft.repair.block_widths import block_widths, errors_by_size
from regraft.repair.refit import RefitSample
from regraft.repair.unit_importance import unit_importance
from regraft.state.editor_state import EditorState
from regraft.training.training_data import training_sample
from regraft.weights.revision import Revision

_OPEN_SIZE = 32


class Width(TypedDict):
    """A setting that may be any multiple of `step`.

    `shares` has one for each unit, in the order in which a narrowing keeps them. It is empty if they are not ranked.
    """

    setting: str
    size: int
    step: int
    shares: list[float]


def known_widths(revision: Revision) -> list[tuple[str, list[Width]]]:
    """By path, those that a layer's rule gives and the data does not fix. A block is listed with none."""
    steps = (step for step, *_ in revision.flat.calls.values())
    return [(step.path, own) for step in steps if (own := _by_rule(revision, step.node)) or step.node.is_block]


def ranked_widths(state: EditorState, path: str) -> list[Width]:
    """It runs the model on a sample. Of several workers, only one is asked, and so that goes by the weights."""
    with state.locked(), refusing(f'rank the units of "{path}"'):
        state.catch_up()
        revision, node = state.revision, find(state.revision.checked.graph, path)
        sample = None if state.context.has_several_workers else training_sample(state)
        try:
            with throwaway_objects(state.context):
                if node.is_block:
                    return _inside_block(revision, node, sample)
                widths = _by_rule(revision, node)
                for width in widths[:1]:
                    width["shares"] = _listed(unit_importance(revision, node.identity, sample))
                return widths
        except Exception as error:  # The user's layers run here.
            raise EditError(cause_of(error)) from error


def _by_rule(revision: Revision, node: Node) -> list[Width]:
    """Each goes by the last key of its path, which a wrapper passes on to its layer."""
    layout = revision.channel_layout
    sizes = {
        key: setting_at(node.settings, path)
        for path, setting in layout.layer(node.identity).settings.items()
        if setting.chosen
        and isinstance(key := path[-1], str)
        and layout.ordered.isdisjoint(layout.ties.roots(setting.layout))
    }
    return [Width(setting=key, size=size, step=1, shares=[]) for key, size in sizes.items() if size > 1]


def _inside_block(revision: Revision, node: Node, sample: RefitSample | None) -> list[Width]:
    if not (widths := [each for each in block_widths(revision) if each.identity == node.identity]):
        return []
    step = revision.flat.calls[node.identity][0]
    if sample is None:
        fed = scaled_noise(revision, BlockRunner(revision.flat, step, revision.variables()), _OPEN_SIZE)
    else:
        _, fed = next(iter(SampleRun(revision, [step], sample, only_check=False)))
    gains = (-np.diff(errors_by_size(revision, each, (fed.seen or fed.held_out)[0], 1.0)) for each in widths)
    return [
        Width(setting=each.setting, size=each.size, step=each.step, shares=_listed(own))
        for each, own in zip(widths, gains, strict=True)
    ]


def _listed(gains: Any) -> list[float]:
    """Weights that are not finite give no shares."""
    return (
        [float(f"{share:.4g}") for share in gains.clip(0) / gains.sum()]
        if gains is not None and 0 < gains.sum() < np.inf
        else []
    )
