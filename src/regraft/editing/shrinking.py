"""`shrink` and `scale`: one edit of all the hidden widths."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from regraft.editing.batches import apply, preview_of
from regraft.editing.model_widths import ModelWidths
from regraft.editing.resize_edit import Resize
from regraft.editing.resize_progress import Progress, reported_to
from regraft.editing.width_costs import Sizes, WidthCosts
from regraft.editing.width_search import shared_cut
from regraft.errors import EditError, cause_of, counted, refusing
from regraft.graph.flat_graph import Wire
from regraft.graph.flops import flops_of, total_flops
from regraft.graph.layer_paths import as_names
from regraft.graph.shapes import CheckedGraph
from regraft.model.out_of_memory import out_of_memory_in
from regraft.repair.block_widths import BlockWidth
from regraft.repair.width_errors import Width, WidthErrors, width_errors
from regraft.report import Report
from regraft.state.editor_state import EditorState
from regraft.state.losses import PROBABILITIES, last_activation, takes_logits
from regraft.state.plan import PendingEdits
from regraft.training.part_inputs import sample_for_parts
from regraft.training.training_data import training_sample
from regraft.weights.revision import Revision

_WITHIN = 0.02
_MOST_COUNTS, _MOST_STEPS = 6, 256


def shrink(
    state: EditorState,
    *,
    params: float | None = None,
    flops: float | None = None,
    only: Sequence[str] | str | None = None,
    multiple_of: int = 1,
    preview: bool = False,
    progress: Progress | None = None,
) -> Report:
    with refusing("shrink"):
        if (params is None) == (flops is None):
            raise EditError("give either params= or flops=, such as params=0.5 for half the parameters.")
        measure, fraction = ("params", params) if flops is None else ("flops", flops)
        if not _is_positive(fraction) or float(fraction or 0) > 1:
            raise EditError(
                f"{measure}= is a fraction of the present size, above 0 and at most 1, but this is {fraction!r}."
            )
        if not _is_positive(multiple_of) or not isinstance(multiple_of, Integral):
            raise EditError(f"multiple_of= is a whole number from 1 up, but this is {multiple_of!r}.")
        size, share, names = _ModelSize(state, measure == "flops"), float(fraction or 0), _names_in(only)
    arguments = {measure: share, "only": names, "multiple_of": int(multiple_of) if multiple_of != 1 else None}
    edit = Resize(f"shrink to {_percent(share)} of the {size.noun}", "shrink", (), arguments)
    return _resized(
        state, edit, preview, progress, lambda: _within_budget(state, edit, size, share, names, int(multiple_of))
    )


def scale(
    state: EditorState,
    factor: float,
    only: Sequence[str] | str | None = None,
    *,
    preview: bool = False,
    progress: Progress | None = None,
) -> Report:
    with refusing("scale"):
        if not _is_positive(factor):
            raise EditError(f"the factor is a number above 0, such as 2.0 for twice as wide, but this is {factor!r}.")
        names = _names_in(only)
    edit = Resize(f"scale by {float(factor):g}", "scale", (float(factor),), {"only": names})

    def scaled() -> Resize:
        widths = ModelWidths(state, edit, names, widens=factor > 1)

        def size_for(width: Width) -> int:
            step = widths.step_of(width)
            return max(1, math.floor(width.size * factor / step + 0.5)) * step

        widths.keep_those_that_take(size_for)
        _check_has_widths(widths, names)
        sizes = {width: size_for(width) for width in widths.layers}
        return replace(widths.edit(sizes), notes=[widths.note_on(sizes), *widths.notes])

    return _resized(state, edit, preview, progress, scaled)


def _resized(
    state: EditorState, edit: Resize, preview: bool, progress: Progress | None, find: Callable[[], Resize]
) -> Report:
    with state.locked(), reported_to(progress):
        with state.outside_batch(edit.action), _draws_undone(state):
            state.check_has_layers()
            found = state.memory_retry.attempt(find)
        pending = PendingEdits.none_in(state.revision.checked.graph)
        pending = pending.with_edit(found, {}) if found.values or found.in_blocks else pending
        return preview_of(state, pending) if preview else apply(state, pending)


@contextmanager
def _draws_undone(state: EditorState) -> Iterator[None]:
    undo_draws = state.context.draws_restorer()
    try:
        yield
    finally:
        undo_draws()


class _ModelSize:
    """Counts parameters or FLOPs as a report does."""

    def __init__(self, state: EditorState, is_flops: bool) -> None:
        self._state, self.is_flops = state, is_flops
        self.noun = "FLOPs" if is_flops else "parameters"

    def total(self, checked: CheckedGraph) -> int:
        if not self.is_flops:
            return sum(self.by_layer(checked).values())
        with self._state.context.local():
            return total_flops(checked, self._state.data_shapes(checked))

    def by_layer(self, checked: CheckedGraph) -> dict[int, int]:
        if self.is_flops:
            with self._state.context.local():
                return {key: each or 0 for key, each in flops_of(checked, self._state.data_shapes(checked)).items()}
        weights, found, seen = self._state.revision.weights, dict[int, int](), set[Any]()
        for _, node in checked.graph.layers():
            own = {weights.get(key := (node.identity, name), key): s for name, s in checked.variables_of(node).items()}
            found[node.identity] = sum(spec.params for weight, spec in own.items() if weight not in seen)
            seen |= own.keys()
        return found


def _within_budget(
    state: EditorState, edit: Resize, size: _ModelSize, share: float, only: list[str] | None, multiple_of: int
) -> Resize:
    if share == 1:
        return edit
    widths, present = ModelWidths(state, edit, only, widens=False), size.total(state.revision.checked)
    budget = math.floor(share * present)
    allowed = {width: _sizes_below(width.size, widths.step_of(width, multiple_of)) for width in widths.layers}
    widths.keep_those_that_take(lambda width: allowed[width][-1])
    _check_has_widths(widths, only)
    allowed = {width: allowed[width] for width in widths.layers if len(allowed[width]) > 1}
    narrowest = widths.checked({width: sizes[-1] for width, sizes in allowed.items()})
    if (least := size.total(narrowest)) > budget:
        limits = [*["the layers in `only`"] * bool(only), *[f"multiples of {multiple_of}"] * (multiple_of > 1)]
        within = f", with {' and '.join(limits)}," if limits else ""
        can = math.ceil(1000 * least / present) / 1000
        raise EditError(
            f"at its narrowest{within} the model has {least:,} of its "
            f"{present:,} {size.noun}. The least that can be met is {'flops' if size.is_flops else 'params'}={can:g}."
            + "".join(f" {note}" for note in widths.notes)
        )
    worth, on_data = _measured(state, list(allowed), narrowest)
    costs = _costs(state.revision, widths, allowed, size)
    sizes, reached = _landed(widths, allowed, worth, costs, size, present, budget) or (
        {width: each[-1] for width, each in allowed.items()},
        least,
    )
    notes = [widths.note_on(sizes), on_data, *widths.notes]
    if reached < (1 - _WITHIN) * budget:
        notes.append(f"The widths go in steps, so it comes to {_percent(reached / present)} of the {size.noun}.")
    return replace(widths.edit(sizes), rankings=worth.rankings if worth else {}, notes=notes)


def _sizes_below(size: int, step: int) -> list[int]:
    """From the present one down to the least. A very wide layer has no use for each single unit."""
    below = range(step, size, step)
    return [size, *reversed(below[:: math.ceil(len(below) / _MOST_STEPS) or 1])]


def _measured(state: EditorState, widths: list[Width], narrowest: CheckedGraph) -> tuple[WidthErrors | None, str]:
    """With a note on how the cut is shared."""
    revision = state.revision
    sample = sample_for_parts(state, Revision(narrowest, {})) if narrowest.graph.has_parts else training_sample(state)
    if sample is None:
        return None, "The cut is even, since there is no training data to tell what each layer is worth."
    try:
        with state.context.active():
            found = width_errors(revision, widths, sample, _classes(state))
    except Exception as error:  # The user's layers run here, and some have no gradients.
        if out_of_memory_in(error):
            raise
        return None, f"The cut is even, since the model's gradients could not be had. {cause_of(error)}"
    if not any(errors[0] > 0 for errors in found.errors.values()):
        return None, "The cut is even, since the model's outputs have no gradients on the data."
    return found, f"The cut is shared by what each layer is worth on {counted(found.rows, 'row')}."


def _classes(state: EditorState) -> dict[Wire, str]:
    revision, settings = state.revision, state.compile_settings
    graph, losses, found = revision.checked.graph, settings.outputs.spread(settings.loss(state.sample)), {}
    for at, (ref, wire) in enumerate(zip(graph.output_refs, revision.flat.outputs, strict=False)):
        if (activation := last_activation(graph, ref)) in PROBABILITIES:
            found[wire] = activation
        elif any(loss is not None and takes_logits(loss) for loss in losses[at : at + 1]):
            found[wire] = "logits"
    return found


def _costs(revision: Revision, widths: ModelWidths, allowed: Mapping[Width, list[int]], size: _ModelSize) -> WidthCosts:
    """A block's widths are tried one setting at a time, in all blocks at once."""
    by_layer, per_unit = size.by_layer(revision.checked), dict[BlockWidth, float]()
    in_blocks = [width for width in allowed if isinstance(width, BlockWidth)]
    for setting in dict.fromkeys(width.setting for width in in_blocks):
        tried = {width: allowed[width][-1] for width in in_blocks if width.setting == setting}
        then = size.by_layer(widths.checked(dict(tried.items())))
        per_unit |= {w: (by_layer[w.identity] - then[w.identity]) / (w.size - each) for w, each in tried.items()}
    return WidthCosts(revision.channel_layout, by_layer, per_unit, size.is_flops)


def _landed(
    widths: ModelWidths,
    allowed: Mapping[Width, list[int]],
    worth: WidthErrors | None,
    costs: WidthCosts,
    size: _ModelSize,
    present: int,
    budget: int,
) -> tuple[Sizes, int] | None:
    """The sizes that come nearest to the budget from below, and their real count, which corrects each next try."""
    saving, best, tried = float(present - budget), None, list[Sizes]()
    for number in range(_MOST_COUNTS):
        sizes, saved = shared_cut(allowed, worth.errors if worth else None, costs, saving, _WITHIN * budget)
        if sizes in tried:
            break
        tried.append(sizes)
        reached = size.total(widths.checked(sizes))
        if reached <= budget and (best is None or reached > best[1]):
            best = sizes, reached
        if (1 - _WITHIN) * budget <= reached <= budget:
            break
        saving = saved + reached - budget * (1 - _WITHIN / 8 * number * (reached > budget))
    return best


def _check_has_widths(widths: ModelWidths, only: list[str] | None) -> None:
    if not widths.layers:
        where = "the layers in `only` have" if only else "the model has"
        why = " ".join(widths.notes) or "Those of its inputs and outputs are fixed."
        raise EditError(f"{where} no hidden width that can change. {why}")


def _names_in(only: Sequence[str] | str | None) -> list[str] | None:
    if only is not None and not (only := list(as_names(only))):
        raise EditError("only= names no layers. Leave it out for the whole model.")
    return only


def _is_positive(number: object) -> bool:
    return isinstance(number, Real) and not isinstance(number, bool) and 0 < float(number) < math.inf


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
