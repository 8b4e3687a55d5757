"""Cutting a source into epochs."""

from collections.abc import Iterator

import numpy as np

from regraft.data.sources import Batch, Source


class Feed:
    """With `steps`, an epoch is that many batches, and the next goes on where it ended."""

    def __init__(self, source: Source, batch_size: int, steps: int | None) -> None:
        self.source = source
        self.batch_size = batch_size
        self.length = steps or source.batch_count(batch_size)
        self.rows_vary = source.rows_vary(batch_size)
        self._steps = steps
        self._rest: Iterator[Batch] = iter(())

    def epoch(self, shuffle: np.random.Generator | None = None) -> Iterator[Batch]:
        with self.source.epoch():
            yield from self._batches(shuffle)

    def _batches(self, shuffle: np.random.Generator | None) -> Iterator[Batch]:
        if self._steps is None:
            yield from self.source.batches(self.batch_size, shuffle)
            return
        for _ in range(self._steps):
            batch = next(self._rest, None)
            if batch is None:
                self._rest = self.source.batches(self.batch_size, shuffle)
                batch = next(self._rest, None)
            if batch is None:
                return
            yield batch
