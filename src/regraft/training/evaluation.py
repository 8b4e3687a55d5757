"""Evaluating and predicting between two batches, and scoring a revision that is not in use."""

import math
from collections.abc import Iterator
from typing import Any

import keras

from regraft.backend.tf_objects import own_operation_seeds
from regraft.data.data_checks import running_on_data
from regraft.data.datasets import is_stream
from regraft.data.preprocessing import Preprocessing, preprocessed
from regraft.data.sources import Arrays, Batch, EpochBatches, Source, for_keras, rows_in, source_of
from regraft.errors import EditError, cause_of, refusing
from regraft.graph.flat_graph import FlatGraph
from regraft.model.block_runs import watching
from regraft.model.build import build_model
from regraft.model.cancelling import raise_if_cancelled
from regraft.model.forward_passes import quiet_about_masks
from regraft.model.keras_context import own_generators
from regraft.model.optimizer_attributes import MAIN, put_inert_optimizers
from regraft.model.parts import check_can_run
from regraft.model.steps import Logs, Stepper, predicting_alone, predictions
from regraft.model.trial_steps import make_harmless
from regraft.model.variables import copy_of, settings_kept
from regraft.state.compile_settings import CompileSettings
from regraft.state.editor_state import EditorState
from regraft.state.locking import raise_held
from regraft.training.training_data import data_name, finite_batches, held_out_rows, training_rows
from regraft.weights.revision import Revision

_ENDLESS = "the data repeats for ever. Give a part of it, such as data.take(100) or itertools.islice(data, 100)."


def evaluate(state: EditorState, data: Any) -> Logs:
    with state.locked(), refusing("evaluate"):
        state.check_has_layers()
        check_can_run(state.revision.checked.graph, "test_step")
        source = held_out_rows(state) if data is None else preprocessed(source_of(data), state.preprocessing)
        if source is None:
            raise EditError("there is no validation data. Give data, as in editor.evaluate((x, y)).")
        may_not_end = source.endless or not source.repeatable
        steps = state.last_options.validation_steps if data is None and may_not_end else None
        if source.endless and not steps:
            raise EditError(_ENDLESS)
        state.compile_settings.adopt(source)
        state.compile_settings.check(source, state.sample or source.sample, name=data_name(state, source))
        state.infer_from(state.sample or source.sample)
        stepper, logs = state.stepper(), {}
        with state.context.active(), stepper.own_metrics(), running_on_data():
            batches = EpochBatches(source, state.batch_size, steps)
            for batch in finite_batches(batches, state, "the data"):
                raise_held()
                logs = stepper.test(state.compile_settings.for_step(batch, source), batches.full_rows)
            logs = stepper.totals(logs)
        if not logs:
            raise EditError("the data has run out. A generator can be read only once.")
        return logs


def predict(state: EditorState, x: Any) -> Any:
    with state.locked(), refusing("predict"):
        state.check_has_layers()
        check_can_run(state.revision.checked.graph, "predict_step")
        source = preprocessed(source_of(x if is_stream(x) or isinstance(x, Iterator) else (x,)), state.preprocessing)
        state.compile_settings.adopt(source)
        state.compile_settings.check_inputs(source.sample.x)
        if isinstance(source, Arrays):
            state.compile_settings.check_finite(source.sample, None, "the data")
            return _predict(
                state, for_keras(state.compile_settings.inputs.arranged(source.sample.x, "inputs")), state.batch_size
            )
        if source.endless:
            raise EditError(_ENDLESS)
        refusals: list[EditError] = []

        def inputs() -> Iterator[Any]:
            try:
                for batch in finite_batches(
                    EpochBatches(source, state.batch_size, None), state, "the data", labels=False
                ):
                    yield (for_keras(state.compile_settings.inputs.arranged(batch.x, "inputs")),)
            except EditError as error:  # TensorFlow would wrap it in an error of its own.
                refusals.append(error)

        try:
            return _predict(state, inputs(), None)
        finally:
            if refusals:
                raise refusals[0]


def _predict(state: EditorState, x: Any, batch_size: int | None) -> Any:
    model, context = state.model(), state.context
    with context.local(), predicting_alone(model), running_on_data():
        return predictions(model, x, batch_size, before_batch=raise_held)


_BATCHES, _BATCHES_OF_PARTS = 32, 8
_VALUES_AT_ONCE, _VALUES_HELD = 2**24, 2**27


def score_revision(
    state: EditorState, revision: Revision, settings: CompileSettings | None = None, rows: int | None = None
) -> Logs:
    """On the validation data if there is any, or else the training data. Raises `EditError` if it does not fit."""
    source = held_out_rows(state) or training_rows(state)
    if source is None:
        raise EditError("there is no data.")
    source = preprocessed(source, Preprocessing.of(revision.checked.graph, lambda key: revision.weights[key].variable))
    settings, inferred_from = (
        settings or state.compile_settings.after_edit(revision.checked),
        state.sample or source.sample,
    )
    settings.check(source, inferred_from, verb="would give", name=data_name(state, source))
    if settings.loss(inferred_from) is None and not settings.has_own_loss:
        raise EditError("there is no loss.")
    settings.check_finite(source.sample, inferred_from, "the data")
    variables, trains = revision.variables(), settings.has_loss_only_in_training(inferred_from)
    may_write = trains or revision.checked.graph.has_parts
    with state.context.local(), settings_kept(variables.values()), quiet_about_masks():
        # A layer that is called with training=True moves its state on even here.
        called = {step.node.identity for step in revision.flat.steps.values() if step.kwargs.get("training")}
        for key, place in revision.places.items():
            if may_write or not place.spec.is_weight or (key[0] in called and not place.spec.trainable):
                variables[key] = copy_of(variables[key])
        model, layers = build_model(revision.checked, variables)
        settings.compile(model, layers, inferred_from, optimizer=None, run_eagerly=True, jit_compile=False)
        stepper, logs = Stepper(model), {}
        if may_write:
            make_harmless(model)
        if trains:
            put_inert_optimizers(model, {MAIN: state.optimizers.main().optimizer, **state.optimizers.held()})
        named = {str(key): each for key, each in layers.items() if not isinstance(each, keras.Model)}
        between_layers = watching(named, lambda *_: raise_if_cancelled())
        try:
            with stepper.own_metrics(), own_generators(), own_operation_seeds(), between_layers:
                for batch in _batches(source, revision, state.batch_size, rows):
                    raise_held()
                    logs = (stepper.train if trains else stepper.test)(_as_tensors(settings.for_step(batch, source)))
                logs = stepper.totals(logs)
        except Exception as error:  # The user's layers and losses run here, on the user's data.
            raise EditError(cause_of(error)) from error
    return logs


def _batches(source: Source, revision: Revision, batch_size: int, rows: int | None) -> Iterator[Batch]:
    """Arrays go in few large batches, since each eager step is slow. A batch that would take much memory is split."""
    if revision.checked.graph.has_parts:  # Its step may count on the size, and a contrastive loss goes by it.
        for batch in source.excerpt(rows or _BATCHES_OF_PARTS * batch_size):
            yield from Arrays(batch).batches(batch_size, None) if isinstance(source, Arrays) else [batch]
        return
    shapes = [step.specs[0].shape for step in revision.flat.steps.values()]
    for batch in source.excerpt(rows or _BATCHES * batch_size):
        size = batch_size if isinstance(source, Arrays) else rows_in(batch)
        if isinstance(source, Arrays) and not any(shape and (shape[0] or None in shape[1:]) for shape in shapes):
            size = max(size, _VALUES_AT_ONCE // max(math.prod(each or 1 for each in shape[1:]) for shape in shapes))
        if not any(revision.flat.spec_of(wire).shape[:1] != (None,) for wire in revision.flat.inputs):
            size = min(size, max(1, _VALUES_HELD // _values_held(revision.flat, batch)))
        is_whole = size == rows_in(batch) and not isinstance(source, Arrays)
        yield from [batch] if is_whole else Arrays(batch).batches(size, None)


def _values_held(flat: FlatGraph, batch: Batch) -> int:
    """For one row: a model keeps each tensor until its call ends, and a loss makes several the size of an output.

    An open length is taken to be the inputs'. Of an image's open sides nothing can be told.
    """
    sizes = (size for part in keras.tree.flatten(batch.x) for size in getattr(part, "shape", ())[1:2])
    length = max((size or 1 for size in sizes), default=1)
    specs = (*(spec for step in flat.steps.values() for spec in step.specs), *map(flat.spec_of, 3 * flat.outputs))
    return (
        sum(math.prod(size or length for size in each.shape[1:]) for each in specs if each.shape.count(None) < 3) or 1
    )


def _as_tensors(batch: Any) -> Any:
    return keras.tree.map_structure(
        lambda part: None if part is None else keras.ops.convert_to_tensor(part), for_keras(batch)
    )
