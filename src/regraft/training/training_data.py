"""What a run trains and validates on, and samples of that for a repair or a preview."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

import keras
import numpy as np

from regraft.backend.strategies import agreed_arrays, agreed_number
from regraft.data.labels import with_class_weights
from regraft.data.preprocessing import preprocessed_like, raw_of
from regraft.data.sources import Arrays, Batch, EpochBatches, Source, rows_in
from regraft.errors import EditError, refusing
from regraft.model.forward_passes import LayerObjects
from regraft.model.parts import check_can_run
from regraft.repair.refit import RefitSample
from regraft.state.compile_settings import CompileSettings
from regraft.state.editor_state import EditorState
from regraft.state.fit_options import FitOptions

VALIDATION_DATA = "the validation data"


def finite_batches(
    batches: EpochBatches, state: EditorState, what: str, *, labels: bool = True
) -> Generator[Batch, None, None]:
    """One epoch, which is refused where it has NaN or infinity: arrays at once, and a data set at that batch."""
    if whole := isinstance(batches.source, Arrays):
        state.compile_settings.check_finite(batches.source.sample, state.sample, what)
    row = 0
    for batch in batches.epoch():
        if not whole:
            state.compile_settings.check_finite(batch if labels else Batch(batch.x), state.sample, what, row)
            row += rows_in(batch)
        yield batch


class RunData:
    """Callers of `choose` and `check` hold the editor's lock."""

    batches: EpochBatches
    validation: Source | None

    def __init__(self, state: EditorState, options: FitOptions) -> None:
        self._state = state
        self._options = options
        self._seed = state.context.seed
        if self._seed is None and options.shuffle:
            # So the order follows keras.utils.set_random_seed. Workers cut their rows from the same batch.
            self._seed = agreed_number(state.context.strategy, np.random.randint(2**31))
        self._chosen_from: tuple[object, ...] = ()
        self._first_batch_size = state.batch_size
        self.choose()

    def choose(self) -> None:
        state, options = self._state, self._options
        if (chosen_from := (state.data, state.validation_data, state.batch_size)) != self._chosen_from:
            data, self.validation = options.sources(state.data, state.validation_data)
            batch_size = options.batch_size if state.batch_size == self._first_batch_size else None
            self.batches = EpochBatches(data, batch_size or state.batch_size, options.steps_per_epoch)
            state.infer_from((options.x or state.data or data).sample)
            self.check()
            if isinstance(self.validation, Arrays):
                state.compile_settings.check_finite(
                    self.validation.sample, state.sample, VALIDATION_DATA, self._held_out_from(data)
                )
            if state.context.seed is not None:
                # Taking a sample moves a reshuffling stream on by a pass, so it is taken whether or not anyone looks.
                data.excerpt(0)
            self._chosen_from = chosen_from

    def _held_out_from(self, data: Source) -> int:
        """The number of the first validation row among those that the user gave."""
        is_split = self._options.validation_split and self._options.validation_data is None
        return data.rows if is_split and isinstance(data, Arrays) else 0

    def epoch(self, batches_done: int) -> Generator[Batch, None, None]:
        """The order goes by how far training has got, so a stop, a save or a rewind between epochs leaves it alone."""
        shuffle, class_weight = None, self._options.class_weight
        if self._options.shuffle:
            shuffle = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(batches_done,)))
        with closing(self.batches.epoch(shuffle)) as batches:
            for batch in batches:
                yield batch if class_weight is None else with_class_weights(batch, class_weight)

    def check(self) -> None:
        if self.validation is not None:
            with refusing("validate"):
                check_can_run(self._state.revision.checked.graph, "test_step")
        state = self._state
        for source in filter(None, (self.batches.source, self.validation)):
            state.compile_settings.check(source, state.sample, name=data_name(state, source, self._options))

    def validates(self, epoch: int) -> bool:
        return self.validation is not None and self._options.validates(epoch)

    def validation_batches(self) -> EpochBatches:
        assert self.validation is not None
        batch_size = self._options.validation_batch_size or self.batches.batch_size
        return EpochBatches(self.validation, batch_size, self._options.validation_steps)


def data_name(state: EditorState, source: Source, options: FitOptions | None = None) -> str:
    """The argument that it was given as, for a message. What `validation_split` sets aside is of `data`."""
    given = filter(None, (state.validation_data, (options or state.last_options).validation_data))
    return "validation_data" if any(raw_of(each) is raw_of(source) for each in given) else "data"


def training_rows(state: EditorState) -> Source | None:
    """What the latest `fit` trained on, or else the editor's data. Rows that it set aside for validation are not."""
    options = state.last_options
    source = options.x or state.data
    splits = options.validation_split and options.validation_data is None
    if splits and source and isinstance(raw := raw_of(source), Arrays):
        return preprocessed_like(source, raw.split(options.validation_split)[0])
    return source


def held_out_rows(state: EditorState) -> Source | None:
    """The editor's validation data, or else that of the latest `fit`."""
    options, source = state.last_options, state.validation_data
    if source is None and (options.validation_data or options.validation_split):
        return options.sources(state.data, None)[1]
    return source


def training_sample(state: EditorState) -> RefitSample | None:
    """None if there is no data that the present model can take."""
    try:
        if (source := training_rows(state)) is None:
            return None
        state.compile_settings.check_inputs(source.sample.x)
    except EditError:
        return None
    batch_size = state.last_options.batch_size or state.batch_size
    batch_size = batch_size if isinstance(raw_of(source), Arrays) else rows_in(source.sample)
    settings, strategy = state.compile_settings, state.context.strategy

    def inputs(rows: int) -> list[Any]:
        return agreed_arrays(strategy, input_arrays(source, settings, rows))

    return RefitSample(inputs, batch_size, LayerObjects(state.revision.checked, state.layers))


def input_arrays(source: Source, settings: CompileSettings, rows: int) -> list[Any]:
    """At most that many of this worker's rows, an array for each input."""
    by_shape: dict[object, list[Sequence[Any]]] = defaultdict(list)
    for batch in source.excerpt(rows):
        arrays = list(map(_array, keras.tree.flatten(settings.inputs.arranged(batch.x, "inputs"))))
        by_shape[tuple(array.shape[1:] for array in arrays)].append(arrays)
    # Batches that are padded to different lengths cannot be joined.
    columns = zip(*max(by_shape.values(), key=len), strict=True)
    return [(parts[0] if len(parts) == 1 else np.concatenate(parts))[:rows] for parts in columns]


def _array(part: Any) -> Any:
    return part if isinstance(part, np.ndarray) else keras.ops.convert_to_numpy(part)
