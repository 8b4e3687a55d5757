"""Changes that leave the graph and weights alone, and have no undo. Each goes into the journal and gives one event."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from regraft.data.preprocessing import preprocessed
from regraft.data.sources import Source
from regraft.errors import EditError, quoted, refusing
from regraft.state.compile_settings import compile_keywords
from regraft.state.editor_state import EditorState
from regraft.state.fit_options import positive
from regraft.state.journal import Called, SettingChanged, recorded_value, user_object
from regraft.state.plan import Event, changed_traits


def set_repair(state: EditorState, repair: bool) -> None:
    with state.locked():
        old, state.repair = state.repair, repair
        if repair != old:
            state.refit_origin = None
            state.journal.add(SettingChanged("repair", repair))
    state.tell_listeners(Event(traits=changed_traits(repair=(old, repair))))


def set_batch_size(state: EditorState, size: object) -> None:
    with state.locked():
        old, state.batch_size = state.batch_size, positive("batch_size", size)
        state.last_options = replace(state.last_options, batch_size=None)
        if state.batch_size != old:
            _mark(state, "Batch size", state.batch_size)
        state.journal.add(SettingChanged("batch_size", state.batch_size))
    state.tell_listeners(Event(traits=changed_traits(batch_size=(old, state.batch_size))))


def set_learning_rate(state: EditorState, rate: Any) -> None:
    with state.locked():
        old, was_scheduled = state.read_rate(), state.training.has_schedule
        new = state.use_rate(rate)
        if isinstance(rate, Mapping):
            _mark(state, "Learning rate", f"of {', '.join(rate)}")
        elif state.training.has_schedule:
            _mark(state, "Learning rate", type(rate).__name__)
        elif was_scheduled or new != old:
            _mark(state, "Learning rate", f"{new:g}")
        state.journal.add(SettingChanged("learning_rate", recorded_value(rate, "learning_rate")))
    state.tell_listeners(Event(traits=changed_traits(learning_rate=(old, new))))


def set_data(state: EditorState, name: Literal["data", "validation_data"], source: Source | None, origin: Any) -> None:
    """`origin` is the data as it was given."""
    with state.locked():
        state.catch_up()
        source = source and preprocessed(source, state.preprocessing)
        state.check_data(source, is_new_for_training=name == "data")
        if name == "data":
            state.data, state.last_options = source, replace(state.last_options, x=None, sample_weight=None)
            state.infer_from(source.sample if source else None)
        else:
            state.validation_data, state.last_options = source, replace(state.last_options, validation_data=None)
        stand_in = None if source is None else user_object(origin, name, f"what was assigned to editor.{name}")
        _record(state, SettingChanged(name, stand_in))


def compile_model(state: EditorState, /, *args: Any, **kwargs: Any) -> None:
    with state.locked():
        state.catch_up()
        with refusing("compile"), state.context.active():
            before, earlier, sample = state.compile_settings, state.optimizers, state.sample
            labels = kwargs.pop("labels", None) if before.can_choose_labels else None
            chosen = before.labels.read({} if labels is None else labels, sample)
            if args or kwargs or labels is None:
                _use_arguments(state, args, kwargs)
            if chosen:
                state.use_settings(state.compile_settings.with_labels(chosen, sample))
                names = {before.labels.name_of(place): key and key.name for place, key in chosen.items()}
                _record(state, Called("compile", {"labels": names}))
            if state.optimizers is not earlier:
                _mark(state, "Optimizer", state.training.optimizer_name)
            if chosen and (keys := state.compile_settings.labels.keys(sample)) != before.labels.keys(sample):
                _mark(state, "Labels", ", ".join(key.name if key else "none" for key in keys))
            elif (loss := state.compile_settings.loss_names(sample)) != before.loss_names(sample):
                _mark(state, "Loss", loss)


def _use_arguments(state: EditorState, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    if state.compile_settings.is_for_class(args, kwargs):
        return state.compile_by_class(args, kwargs)
    keywords = compile_keywords(args, kwargs)
    state.compile_settings.check_outputs_are_named(keywords)
    if state.optimizers.is_main_idle and state.training.is_new_optimizer(keywords.get("optimizer")):
        names = quoted(each.name for each in state.optimizers.at_work)
        raise EditError(
            f"the model's step trains with {names}, and would not use this optimizer. "
            "Give the arguments of its own compile, or set those attributes of editor.model."
        )
    return state.use_compile_arguments(keywords)


def take_checkpoint(state: EditorState, name: object) -> str:
    with state.outside_batch("take a checkpoint"):
        chosen = state.checkpoints.take(name, state.revision, state.snapshot)
        _record(state, Called("checkpoint", {}, (chosen,)))
    return chosen


def forget_checkpoint(state: EditorState, name: object) -> None:
    with state.outside_batch(f'forget "{name}"'):
        state.checkpoints.forget(name)
        _record(state, Called("forget", {}, (name,)))


def _record(state: EditorState, entry: SettingChanged | Called) -> None:
    state.journal.add(entry)
    state.publish(Event())


def _mark(state: EditorState, setting: str, value: object) -> None:
    if not state.journal.in_callback:
        state.setting_marks.changed(state.history, setting, value, state.training.step_count)
