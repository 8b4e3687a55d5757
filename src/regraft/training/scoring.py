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
from regraft.training.interrupts import raise_held
from regraft.training.live import LiveModel
from regraft.training.sampling import held_out_rows
from regraft.training.supply import finite_batches
from regraft.training.trainer import Trainer

_ENDLESS = "the data repeats for ever. Give a part of it, such as data.take(100) or itertools.islice(data, 100)."


def evaluate(trainer: Trainer, data: Any) -> Logs:
    live = trainer.live
    with trainer.turns.take(), refusing("evaluate"):
        live.check_has_layers()
        source = held_out_rows(trainer) if data is None else source_of(data)
        if source is None:
            raise EditError("there is no validation data. Give data, as in editor.evaluate((x, y)).")
        may_not_end = source.endless or not source.repeatable
        steps = trainer.last_options.validation_steps if data is None and may_not_end else None
        if source.endless and not steps:
            raise EditError(_ENDLESS)
        live.recipe.adopt(source)
        live.recipe.check(source, live.sample or source.sample)
        live.infer_from(live.sample or source.sample)
        stepper, logs = live.stepper(), {}
        with live.context.active(), stepper.own_metrics(), running_on_data():
            for batch in finite_batches(Feed(source, trainer.batch_size, steps), live, "the data"):
                raise_held()
                logs = stepper.test(live.recipe.arranged(batch).packed())
            logs = stepper.totals(logs)
        if not logs:
            raise EditError("the data has run out. A generator can be read only once.")
        return logs


def predict(trainer: Trainer, x: Any) -> Any:
    live = trainer.live
    with trainer.turns.take(), refusing("predict"):
        live.check_has_layers()
        source = source_of(x if is_stream(x) or isinstance(x, Iterator) else (x,))
        live.recipe.adopt(source)
        live.recipe.check_inputs(source.sample.x)
        if isinstance(source, Arrays):
            live.recipe.check_finite(source.sample, None, "the data")
            return _predict(live, plain(live.recipe.inputs.arranged(source.sample.x, "inputs")), trainer.batch_size)
        if source.endless:
            raise EditError(_ENDLESS)
        refusals: list[EditError] = []

        def inputs() -> Iterator[Any]:
            try:
                for batch in finite_batches(Feed(source, trainer.batch_size, None), live, "the data", labels=False):
                    yield (plain(live.recipe.inputs.arranged(batch.x, "inputs")),)
            except EditError as error:  # TensorFlow would wrap it in an error of its own.
                refusals.append(error)

        try:
            return _predict(live, inputs(), None)
        finally:
            if refusals:
                raise refusals[0]


def _predict(live: LiveModel, x: Any, batch_size: int | None) -> Any:
    model, context = live.model(), live.context
    with context.local(), predicting_alone(model) if context.has_several_workers else nullcontext(), running_on_data():
        return predictions(model, x, batch_size, before_batch=raise_held)
