"""When steps are traced on a thread: as soon as an edit is made, or else when a run needs them."""

from collections.abc import Iterator
from contextlib import suppress

import keras
import numpy as np

from regraft.backend import backend
from regraft.backend.interface import StepKind
from regraft.data.labels import with_class_weights
from regraft.data.preprocessing import raw_of
from regraft.data.sources import Arrays, Batch, Source, is_composite
from regraft.errors import EditError
from regraft.graph.nests import substitute
from regraft.model.step_functions import StepInput, is_traced
from regraft.model.steps import Stepper
from regraft.model.users_code import is_users_code_in
from regraft.state.editor_state import EditorState
from regraft.state.plan import Event
from regraft.state.traces import Trace
from regraft.training.step_copy import StepCopy, can_be_copied


def unfinished_trace(state: EditorState, stepper: Stepper, given: StepInput) -> Trace | None:
    """The trace to wait for, without the lock, before asking again. None once the step can be taken.

    A step that cannot be traced on a copy is traced when it is taken, on the model itself and under the lock.
    """
    if (trace := state.traces.get(given.kind)) is not None and not trace.subject.is_for(state, given):
        state.traces.drop(given.kind)
    elif trace is not None:
        if not trace.ended.is_set():
            trace.need()
            return trace
        is_taken = not trace.failed and not state.is_changed_directly() and trace.subject.hand_to(stepper)
        state.traces.drop(given.kind)
        if is_taken or not trace.is_ahead:
            return None
    if not is_traced(stepper.model, given.kind):
        return None
    if (earlier := stepper.function_for(given)) is not None:
        if earlier.model is stepper.model or earlier.traced.is_prepared(given.data):
            return None
        stepper.set_function(given, None)  # So that no other thread uses the copy meanwhile.
    elif not can_be_copied(state) or state.is_changed_directly():
        return None
    copy = StepCopy(state, given, stepper.model, earlier)
    return state.traces.start(given.kind, copy, copy.prepare, ahead=False)


def trace_ahead(state: EditorState, event: Event) -> None:
    """After an edit, begins the traces that the next run will need if it is like the last.

    Only for a model of Keras' and KerasHub's own code. The user's may read a global that changes before the run, or
    draw random numbers, and then the clock would decide what is trained.
    """
    is_expected = state.has_page or state.history.batches_done
    if not (event.revisions and is_expected and backend.traces_steps) or state.run.progress.state == "training":
        return
    with state.locked(), suppress(EditError):  # The run will say what does not fit.
        settings = state.compile_settings
        if (
            state.has_trace
            or state.traces.get("train")
            or not (can_be_copied(state) and settings.resolves(state.sample))
        ):
            return
        if settings.given.get("run_eagerly") or is_users_code_in(dict(settings.given)):
            return
        for given in _next_inputs(state):
            copy = StepCopy(state, given, None)
            state.traces.start(given.kind, copy, copy.prepare, ahead=True)


def _next_inputs(state: EditorState) -> Iterator[StepInput]:
    options = state.last_options
    data, validation = options.sources(state.data, state.validation_data)
    batch_size = options.batch_size or state.batch_size
    sizes: dict[StepKind, tuple[Source | None, int]] = {
        "train": (data, batch_size),
        "test": (validation, options.validation_batch_size or batch_size),
    }
    for kind, (source, size) in sizes.items():
        if source is not None and (batch := _like_first_batch(source, size)) is not None:
            if kind == "train" and options.class_weight is not None:
                batch = with_class_weights(batch, options.class_weight)
            batch = Batch(*backend.batch_to_device(tuple(batch), state.context.device))
            yield StepInput(kind, state.compile_settings.for_step(batch, source), source.full_rows(size))


def _like_first_batch(source: Source, batch_size: int) -> Batch | None:
    """It draws nothing from a stream, and runs no preprocessor."""
    if isinstance(source, Arrays):
        return next(source.batches(batch_size, None))
    if not isinstance(raw := raw_of(source), Arrays):
        return source.sample
    if any(map(is_composite, keras.tree.flatten(tuple(source.sample)))):
        return None
    rows = min(batch_size, raw.rows)
    return Batch(
        *substitute(
            tuple(source.sample), lambda part: hasattr(part, "shape"), lambda part: np.repeat(part[:1], rows, 0)
        )
    )
