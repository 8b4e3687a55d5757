"""`shrink` and `scale`: one edit of all the hidden widths."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real

from regraft.editing.batches import apply, draws_undone, preview_of
from regraft.editing.model_size import ModelSize
from regraft.editing.model_widths import ModelWidths
from regraft.editing.resize_edit import Resize
from regraft.editing.resize_progress import Progress, reported_to
from regraft.editing.width_costs import Sizes
from regraft.editing.width_search import shared_cut
from regraft.errors import EditError, cause_of, counted, refusing
from regraft.graph.flat_graph import Wire
from regraft.graph.layer_paths import as_names
from regraft.graph.shapes import CheckedGraph
from regraft.model.out_of_memory import out_of_memory_in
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
        size, share, names = ModelSize(state, measure == "flops"), float(fraction or 0), _names_in(only)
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

        widths.keep_those_that_take({width: size_for(width) for width in widths.layers})
        _check_has_widths(widths, names)
        sizes = {width: size_for(width) for width in widths.layers}
        return replace(widths.edit(sizes), notes=[widths.note_on(sizes), *widths.notes])

    return _resized(state, edit, preview, progress, scaled)


def _resized(
    state: EditorState, edit: Resize, preview: bool, progress: Progress | None, find: Callable[[], Resize]
) -> Report:
    with state.locked(), reported_to(progress):
        with state.outside_batch(edit.action), draws_undone(state):
            state.check_has_layers()
            found = state.memory_retry.attempt(find)
        pending = PendingEdits.none_in(state.revision.checked.graph)
        pending = pending.with_edit(found, {}) if found.values or found.in_blocks else pending
        return preview_of(state, pending) if preview else apply(state, pending)


def _within_budget(
    state: EditorState, edit: Resize, size: ModelSize, share: float, only: list[str] | None, multiple_of: int
) -> Resize:
    if share == 1:
        return edit
    widths, present = ModelWidths(state, edit, only, widens=False), size.present
    budget, measured = math.floor(share * present), None
    allowed = {width: _sizes_below(width.size, widths.step_of(width, multiple_of)) for width in widths.layers}
    limits = [*["the layers in `only`"] * bool(only), *[f"multiples of {multiple_of}"] * (multiple_of > 1)]
    while True:
        widths.keep_those_that_take({width: allowed[width][-1] for width in widths.layers})
        _check_has_widths(widths, only)
        allowed = {width: allowed[width] for width in widths.layers}
        least = {width: sizes[-1] for width, sizes in allowed.items()}
        narrowest = widths.checked(least)
        size.check_can_meet(budget, narrowest, limits, widths.notes)
        worth, on_data = measured = measured or _measured(state, widths, narrowest)
        if landed := _landed(widths, allowed, worth, size, budget, (least, size.total(narrowest))):
            break
    sizes, reached = landed
    notes = [widths.note_on(sizes), on_data, *widths.notes]
    if reached < (1 - _WITHIN) * budget:
        notes.append(f"The widths go in steps, so it comes to {_percent(reached / present)} of the {size.noun}.")
    return replace(widths.edit(sizes), rankings=worth.rankings if worth else {}, notes=notes)


def _sizes_below(size: int, step: int) -> list[int]:
    """From the present one down to the least. A very wide layer has no use for each single unit."""
    below = range(step, size, step)
    return [size, *reversed(below[:: math.ceil(len(below) / _MOST_STEPS) or 1])]


def _measured(state: EditorState, widths: ModelWidths, narrowest: CheckedGraph) -> tuple[WidthErrors | None, str]:
    """With a note on how the cut is shared."""
    revision = state.revision
    sample = sample_for_parts(state, Revision(narrowest, {})) if narrowest.graph.has_parts else training_sample(state)
    if sample is None:
        return None, "The cut is even, since there is no training data to tell what each layer is worth."
    try:
        with state.context.active():
            found = width_errors(revision, [*widths.layers, *widths.backward.values()], sample, _classes(state))
    except Exception as error:  # The user's layers run here, and some have no gradients.
        if out_of_memory_in(error):
            raise
        return None, f"The cut is even, since the model's gradients could not be had. {cause_of(error)}"
    for one, other in widths.backward.items():
        if one in found.errors:
            found.errors[one] = found.errors[one] + found.errors.pop(other, 0)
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


def _landed(
    widths: ModelWidths,
    allowed: Mapping[Width, list[int]],
    worth: WidthErrors | None,
    size: ModelSize,
    budget: int,
    best: tuple[Sizes, int],
) -> tuple[Sizes, int] | None:
    """The sizes that come nearest to the budget from below, and their real count, which corrects each next try.

    `best` is a pair that meets the budget. None if a width has turned out not to take every size, and is now left out.
    """
    costs, tried = size.by_widths(widths, allowed), list[Sizes]()
    saving = float(size.present - budget)
    for number in range(_MOST_COUNTS):
        sizes, saved = shared_cut(allowed, worth.errors if worth else None, costs, saving, _WITHIN * budget)
        if sizes in tried:
            break
        tried.append(sizes)
        if not widths.keep_those_that_take(sizes):
            return None
        reached = size.total(widths.checked(sizes))
        best = (sizes, reached) if best[1] < reached <= budget else best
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
