"""The page's Loss and Labels menus. The two of an output may be chosen in either order."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import keras

from regraft.catalog.catalog import Catalog
from regraft.data.labels import ArrayKey
from regraft.data.sources import Source
from regraft.errors import EditError, cause_of, refusing
from regraft.state.compile_settings import INFERRED, CompileSettings
from regraft.state.editor_state import EditorState
from regraft.state.losses import PROBABILITIES, last_activation
from regraft.state.settings import compile_model
from regraft.widget.messages import LabelsView, LossView


def losses_of(state: EditorState) -> list[LossView]:
    settings, sample = state.compile_settings, state.sample
    if settings.checked.graph.is_bare or (
        settings.has_own_loss and not (settings.loss_names(sample) or settings.unlabelled)
    ):
        return []
    each = zip(settings.outputs.present, settings.losses(sample), _labels_of(state), strict=True)
    return [LossView(output=output, name=name, labels=labels) for output, name, labels in each]


def _labels_of(state: EditorState) -> Iterator[LabelsView | None]:
    settings, sample = state.compile_settings, state.sample
    chosen, losses = (
        settings.choices.made_for(settings.outputs),
        settings.outputs.spread(settings.restated().get("loss")),
    )
    # A lone output that does not fit yet is mostly the end of a network that is still being built.
    problems = _misfits(state, settings) if chosen or len(losses) > 1 else {}
    for place, key in enumerate(settings.labels.keys(sample)):
        if sample is None or not settings.can_choose_labels:
            yield None
        else:
            is_open = key is None and losses[place] is not None and place not in settings.unlabelled
            problem = problems.get(place, "")
            if is_open and place not in chosen and problem:
                problem = f'"{settings.outputs.present[place]}" has no labels yet. Choose them above, or choose none.'
            arrays = [each.name for each in settings.labels.on_offer(sample)]
            yield LabelsView(arrays=arrays, chosen=key and key.name, open=is_open, problem=problem)


def choose_loss(state: EditorState, catalog: Catalog, class_name: str, output: int) -> None:
    """Metrics and the other outputs stay as they are. A loss that fits none of the arrays on offer is refused."""
    with state.locked():
        state.catch_up()
        settings, sample = state.compile_settings, state.sample
        with refusing(f"use {class_name}"):
            kind = catalog.class_of("losses", class_name)
            _check_is_output(settings, output)
            graph, present = settings.checked.graph, settings.arguments(sample, {})
            old = settings.outputs.spread(present["loss"])[output]
            is_same_kind = type(old) is kind
            config = old.get_config() if is_same_kind else {}
            if "from_logits" in inspect.signature(kind).parameters:
                config["from_logits"] = last_activation(graph, graph.output_refs[output]) not in PROBABILITIES
            metrics = settings.outputs.spread(present["metrics"], "metrics")[output] if old else None
            given = _arguments(settings, output, made(kind, **config), metrics)
            compiled = settings.compiled_with(given)
            kept = {at: key for at, key in settings.labels_lost_in(compiled, sample).items() if key or at != output}
            compiled = compiled.with_labels(kept, sample)
            if misfit := _misfits(state, compiled).get(output):
                others = (compiled.with_labels({output: key}, sample) for key in compiled.labels.on_offer(sample))
                awaits_labels = compiled.labels.keys(sample)[output] is None
                if state.run.is_running or not (
                    awaits_labels or any(output not in _misfits(state, each) for each in others)
                ):
                    raise EditError(misfit)
        compile_model(state, **given, **({"labels": _named(settings, kept)} if kept else {}))


def choose_labels(state: EditorState, output: int, array: str | None) -> None:
    """The output's loss stays, unless it does not fit these labels and an inferred one does."""
    with state.locked():
        state.catch_up()
        settings, sample, given = state.compile_settings, state.sample, {}
        with refusing("use those labels"):
            _check_is_output(settings, output)
            if not settings.can_choose_labels:
                raise EditError("the model's own compile takes the labels.")
            chosen = settings.labels.read({output: array}, sample)
            after = settings.with_labels(chosen, sample)
            if array and (given := _loss_to_suit(state, after, output)):
                chosen = settings.labels_lost_in(settings.compiled_with(given), sample) | chosen
                after = settings.compiled_with(given).with_labels(chosen, sample)
            for name, source in _sources(state) if state.run.is_running else ():  # Rather than stop the run.
                after.check(source, sample, name=name)
        compile_model(state, **given, labels=_named(settings, chosen))


def _loss_to_suit(state: EditorState, settings: CompileSettings, output: int) -> dict[str, Any]:
    """Arguments of `compile` for an output whose labels are about to change, if it needs any."""
    given, sample = settings.restated(), state.sample
    loss = settings.outputs.spread(given.get("loss"))[output]
    if sample is None or loss in (None, INFERRED):
        return {}
    if output in _misfits(state, settings):
        inferring = _arguments(settings, output, INFERRED, [], weighted=[])
        return {} if output in _misfits(state, settings.compiled_with(inferring)) else inferring
    had_labels = state.compile_settings.labels.keys(sample)[output]
    if not had_labels and not settings.outputs.spread(given.get("metrics"), "metrics")[output]:
        with suppress(EditError):  # The loss was chosen first, when no metric could be inferred.
            metric = settings.inferred(output, settings.labels.keys(sample)[output], sample)[1]
            return _arguments(settings, output, loss, [metric])
    return {}


def _arguments(settings: CompileSettings, output: int, loss: Any, metrics: Any, weighted: Any = None) -> dict[str, Any]:
    """For `compile`, with the entries of one output replaced by those that are not None."""
    given = settings.restated()
    for key, entry in (("loss", loss), ("metrics", metrics), ("weighted_metrics", weighted)):
        entries = settings.outputs.spread(given.get(key), key)
        if entry is not None and (entry or entries[output]) and entry != entries[output]:
            entries[output] = entry
            listed = entries if key == "loss" else [keras.tree.flatten(each) if each else [] for each in entries]
            given[key] = settings.outputs.packed(listed)
    return given


def _misfits(state: EditorState, settings: CompileSettings) -> dict[int, str]:
    """By the place of each output that cannot learn from its labels."""
    found: dict[int, str] = {}
    for name, source in () if settings.takes_any_data else _sources(state):
        with suppress(EditError):  # Inputs that do not fit are no fault of an output's.
            found = {
                at: f"{name} does not fit: {why}" for at, why in settings.misfits(source.sample, state.sample).items()
            } | found
    return found


def _sources(state: EditorState) -> list[tuple[str, Source]]:
    """Those that Train uses."""
    options = state.last_options
    named = ("data", options.x or state.data), ("validation_data", options.validation_data or state.validation_data)
    return [(name, source) for name, source in named if source is not None]


def _named(settings: CompileSettings, chosen: Mapping[int, ArrayKey | None]) -> dict[str | int, str | None]:
    return {settings.labels.name_of(place): key and key.name for place, key in chosen.items()}


def _check_is_output(settings: CompileSettings, output: int) -> None:
    if not 0 <= output < len(settings.outputs.each):
        raise EditError(f"there is no output {output}.")


def made(kind: type, /, **settings: Any) -> Any:
    """A loss or an optimizer."""
    try:
        return kind(**settings)
    except (TypeError, ValueError) as error:
        raise EditError(f"{cause_of(error)} Give it to editor.compile instead.") from error
