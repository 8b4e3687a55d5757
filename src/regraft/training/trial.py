"""The loss and metrics of a revision that is not in use, on a sample. It leaves no trace."""

import math
from collections.abc import Iterator
from typing import Any

import keras

from regraft.data.arrays import plain
from regraft.data.sources import Arrays, Batch, Source
from regraft.errors import EditError, cause_of
from regraft.keras_bridge.adoption import settings_kept
from regraft.keras_bridge.build import build_model
from regraft.keras_bridge.randomness import own_generators
from regraft.keras_bridge.running import quiet_about_masks
from regraft.keras_bridge.steps import Logs, Stepper
from regraft.keras_bridge.variables import copy_of
from regraft.training.editor_state import EditorState
from regraft.training.interrupts import raise_held
from regraft.training.recipe import Recipe
from regraft.training.sampling import held_out_rows, training_rows
from regraft.weights.revision import Revision

_BATCHES = 32
_VALUES_AT_ONCE = 2**24


def trial(state: EditorState, revision: Revision, recipe: Recipe | None = None, rows: int | None = None) -> Logs:
    """On the validation data if there is any, or else the training data. Raises `EditError` if it does not fit."""
    source = held_out_rows(state) or training_rows(state)
    if source is None:
        raise EditError("there is no data.")
    recipe, inferred_from = recipe or state.recipe.after_edit(revision.checked), state.sample or source.sample
    recipe.check(source, inferred_from, verb="would give")
    if recipe.loss(inferred_from) is None and not recipe.has_own_loss:
        raise EditError("there is no loss.")
    recipe.check_finite(source.sample, inferred_from, "the data")
    variables = revision.variables()
    with state.context.local(), settings_kept(variables.values()), quiet_about_masks():
        # A layer that is called with training=True moves its state on even here.
        called = {step.node.identity for step in revision.flat.steps.values() if step.kwargs.get("training")}
        for key, place in revision.places.items():
            if not place.spec.is_weight or (key[0] in called and not place.spec.trainable):
                variables[key] = copy_of(variables[key])
        model, layers = build_model(revision.checked, variables)
        recipe.compile(model, layers, inferred_from, optimizer=None, run_eagerly=True, jit_compile=False)
        stepper, logs = Stepper(model), {}
        try:
            with stepper.own_metrics(), own_generators():
                for batch in _batches(source, revision, state.batch_size, rows):
                    raise_held()
                    logs = stepper.test(_as_tensors(recipe.arranged(batch).packed()))
                logs = stepper.totals(logs)
        except Exception as error:  # The user's layers and losses run here, on the user's data.
            raise EditError(cause_of(error)) from error
    return logs


def _batches(source: Source, revision: Revision, batch_size: int, rows: int | None) -> Iterator[Batch]:
    """Arrays go in few large batches, since each eager step is slow."""
    shapes = [step.specs[0].shape for step in revision.flat.steps.values()]
    for batch in source.excerpt(rows or _BATCHES * batch_size):
        if not isinstance(source, Arrays):
            yield batch
        elif any(shape and (shape[0] is not None or None in shape[1:]) for shape in shapes):
            yield from Arrays(batch).batches(batch_size, None)
        else:
            largest = max(math.prod(size or 1 for size in shape[1:]) for shape in shapes)
            yield from Arrays(batch).batches(max(batch_size, _VALUES_AT_ONCE // largest), None)


def _as_tensors(batch: Any) -> Any:
    return keras.tree.map_structure(
        lambda part: None if part is None else keras.ops.convert_to_tensor(part), plain(batch)
    )
