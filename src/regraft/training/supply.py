"""What a run trains and validates on. New data and a new batch size take effect with the next epoch."""

import numpy as np

from regraft.data.feed import Feed
from regraft.data.sources import Source
from regraft.training.options import FitOptions
from regraft.training.setup import Setup


class Supply:
    """Callers of `choose` and `check` hold a turn."""

    feed: Feed
    validation: Source | None

    def __init__(self, setup: Setup, options: FitOptions, shuffle: np.random.Generator | None) -> None:
        self._setup = setup
        self._options = options
        self._shuffle = shuffle
        self._chosen_from: tuple[object, ...] = ()
        self._first_batch_size = setup.batch_size
        self.choose()

    def choose(self) -> None:
        setup, options = self._setup, self._options
        if (chosen_from := (setup.data, setup.validation_data, setup.batch_size)) != self._chosen_from:
            data, self.validation = options.sources(setup.data, setup.validation_data)
            batch_size = options.batch_size if setup.batch_size == self._first_batch_size else None
            self.feed = Feed(data, batch_size or setup.batch_size, options.steps_per_epoch, self._shuffle)
            setup.live.infer_from((options.x or setup.data or data).sample)
            self.check()
            if setup.live.context.seed is not None:
                # Taking a sample moves a reshuffling stream on by a pass, so it is taken whether or not anyone looks.
                data.excerpt(0)
            self._chosen_from = chosen_from

    def check(self) -> None:
        for source in (self.feed.source, self.validation):
            self._setup.live.recipe.check(source, self._setup.live.sample)

    def validates(self, epoch: int) -> bool:
        return self.validation is not None and self._options.validates(epoch)

    def validation_feed(self) -> Feed:
        assert self.validation is not None
        batch_size = self._options.validation_batch_size or self.feed.batch_size
        return Feed(self.validation, batch_size, self._options.validation_steps, None)
