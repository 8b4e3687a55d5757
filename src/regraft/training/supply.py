"""What a run trains and validates on. New data and a new batch size take effect with the next epoch."""

from collections.abc import Iterator

import numpy as np

from regraft.backend.strategies import agreed_number
from regraft.data.feed import Feed
from regraft.data.sources import Arrays, Batch, Source, rows_in
from regraft.training.editor_state import EditorState
from regraft.training.options import FitOptions

VALIDATION_DATA = "the validation data"


def finite_batches(feed: Feed, state: EditorState, what: str, *, labels: bool = True) -> Iterator[Batch]:
    """One epoch, which is refused where it has NaN or infinity: arrays at once, and a data set at that batch."""
    if whole := isinstance(feed.source, Arrays):
        state.recipe.check_finite(feed.source.sample, state.sample, what)
    row = 0
    for batch in feed.epoch():
        if not whole:
            state.recipe.check_finite(batch if labels else Batch(batch.x), state.sample, what, row)
            row += rows_in(batch)
        yield batch


class Supply:
    """Callers of `choose` and `check` hold the editor's lock."""

    feed: Feed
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
            self.feed = Feed(data, batch_size or state.batch_size, options.steps_per_epoch)
            state.infer_from((options.x or state.data or data).sample)
            self.check()
            if isinstance(self.validation, Arrays):
                state.recipe.check_finite(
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

    def epoch(self, batches_done: int) -> Iterator[Batch]:
        """The order goes by how far training has got, so a stop, a save or a rewind between epochs leaves it alone."""
        if not self._options.shuffle:
            return self.feed.epoch()
        return self.feed.epoch(np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(batches_done,))))

    def check(self) -> None:
        for source in (self.feed.source, self.validation):
            self._state.recipe.check(source, self._state.sample)

    def validates(self, epoch: int) -> bool:
        return self.validation is not None and self._options.validates(epoch)

    def validation_feed(self) -> Feed:
        assert self.validation is not None
        batch_size = self._options.validation_batch_size or self.feed.batch_size
        return Feed(self.validation, batch_size, self._options.validation_steps)
