"""Samples of the editor's data, for a repair or a preview. Taking one uses nothing up."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from regraft.backend.strategies import agreed_arrays
from regraft.data.sources import Arrays, Source, rows_in
from regraft.errors import EditError
from regraft.keras_bridge.running import Layers
from regraft.training.editor_state import EditorState
from regraft.training.recipe import Recipe
from regraft.weights.repair.fitting import Sample


def training_rows(state: EditorState) -> Source | None:
    """What the latest `fit` trained on, or else the editor's data. Rows that it set aside for validation are not."""
    options = state.last_options
    source = options.x or state.data
    if options.validation_split and options.validation_data is None and isinstance(source, Arrays):
        return source.split(options.validation_split)[0]
    return source


def held_out_rows(state: EditorState) -> Source | None:
    """The editor's validation data, or else that of the latest `fit`."""
    options, source = state.last_options, state.validation_data
    if source is None and (options.validation_data or options.validation_split):
        return options.sources(state.data, None)[1]
    return source


def training_sample(state: EditorState) -> Sample | None:
    """None if there is no data that the present model can take."""
    try:
        if (source := training_rows(state)) is None:
            return None
        state.recipe.check_inputs(source.sample.x)
    except EditError:
        return None
    batch_size = state.last_options.batch_size or state.batch_size
    batch_size = batch_size if isinstance(source, Arrays) else rows_in(source.sample)
    recipe, strategy = state.recipe, state.context.strategy

    def inputs(rows: int) -> list[Any]:
        return agreed_arrays(strategy, _inputs(source, recipe, rows))

    return Sample(inputs, batch_size, Layers(state.revision.checked, state.layers))


def _inputs(source: Source, recipe: Recipe, rows: int) -> list[Any]:
    by_shape: dict[object, list[Sequence[Any]]] = defaultdict(list)
    for batch in source.excerpt(rows):
        arrays = list(map(_array, keras.tree.flatten(recipe.inputs.arranged(batch.x, "inputs"))))
        by_shape[tuple(array.shape[1:] for array in arrays)].append(arrays)
    # Batches that are padded to different lengths cannot be joined.
    columns = zip(*max(by_shape.values(), key=len), strict=True)
    return [(parts[0] if len(parts) == 1 else np.concatenate(parts))[:rows] for parts in columns]


def _array(part: Any) -> Any:
    return part if isinstance(part, np.ndarray) else keras.ops.convert_to_numpy(part)
