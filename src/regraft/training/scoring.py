"""Evaluating and predicting, between two batches if training is running."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from regraft.data.arrays import plain
from regraft.data.failures import running_on_data
from regraft.data.feed import Feed
from regraft.data.sources import Arrays, source_of
from regraft.errors import EditError, refusing
from regraft.keras_bridge.predicting import predictions
from regraft.keras_bridge.replicas import predicting_alone
from regraft.keras_bridge.steps import Logs
from regraft.keras_bridge.streams import is_stream
from regraft.training.editor_state import EditorState
from regraft.training.interrupts import raise_held
from regraft.training.sampling import held_out_rows
from regraft.training.supply import finite_batches

_ENDLESS = "the data repeats for ever. Give a part of it, such as data.take(100) or itertools.islice(data, 100)."


def evaluate(state: EditorState, data: Any) -> Logs:
    with state.locked(), refusing("evaluate"):
        state.check_has_layers()
        source = held_out_rows(state) if data is None else source_of(data)
        if source is None:
            raise EditError("there is no validation data. Give data, as in editor.evaluate((x, y)).")
        may_not_end = source.endless or not source.repeatable
        steps = state.last_options.validation_steps if data is None and may_not_end else None
        if source.endless and not steps:
            raise EditError(_ENDLESS)
        state.recipe.adopt(source)
        state.recipe.check(source, state.sample or source.sample)
        state.infer_from(state.sample or source.sample)
        stepper, logs = state.stepper(), {}
        with state.context.active(), stepper.own_metrics(), running_on_data():
            for batch in finite_batches(Feed(source, state.batch_size, steps), state, "the data"):
                raise_held()
                logs = stepper.test(state.recipe.arranged(batch).packed())
            logs = stepper.totals(logs)
        if not logs:
            raise EditError("the data has run out. A generator can be read only once.")
        return logs


def predict(state: EditorState, x: Any) -> Any:
    with state.locked(), refusing("predict"):
        state.check_has_layers()
        source = source_of(x if is_stream(x) or isinstance(x, Iterator) else (x,))
        state.recipe.adopt(source)
        state.recipe.check_inputs(source.sample.x)
        if isinstance(source, Arrays):
            state.recipe.check_finite(source.sample, None, "the data")
            return _predict(state, plain(state.recipe.inputs.arranged(source.sample.x, "inputs")), state.batch_size)
        if source.endless:
            raise EditError(_ENDLESS)
        refusals: list[EditError] = []

        def inputs() -> Iterator[Any]:
            try:
                for batch in finite_batches(Feed(source, state.batch_size, None), state, "the data", labels=False):
                    yield (plain(state.recipe.inputs.arranged(batch.x, "inputs")),)
            except EditError as error:  # TensorFlow would wrap it in an error of its own.
                refusals.append(error)

        try:
            return _predict(state, inputs(), None)
        finally:
            if refusals:
                raise refusals[0]


def _predict(state: EditorState, x: Any, batch_size: int | None) -> Any:
    model, context = state.model(), state.context
    with context.local(), predicting_alone(model) if context.has_several_workers else nullcontext(), running_on_data():
        return predictions(model, x, batch_size, before_batch=raise_held)
