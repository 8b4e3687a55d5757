"""What is kept from one look to the next, for as long as the model's revision and its loss stay the same."""

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from regraft.data.sources import Arrays, Source
from regraft.insight.effort import Effort
from regraft.insight.layers import LayerIndex
from regraft.insight.objective import Term, terms_of
from regraft.insight.outcome import Exam
from regraft.insight.sample import MOST_ROWS, Sample, row_count, rows_of, sample_of
from regraft.keras_bridge.internals import weights_by_class
from regraft.keras_bridge.passes import Passes
from regraft.training.editor_state import EditorState

T = TypeVar("T")


class Study:
    def __init__(self, state: EditorState) -> None:
        self._state = state
        self.revision, self.recipe = state.revision, state.recipe
        self.index = LayerIndex(self.revision)
        self._from_data: dict[object, tuple[object, Any]] = {}
        self._data: list[weakref.ref[Any] | None] = [None] * 3

    @property
    def is_current(self) -> bool:
        """A model that is built on copies of the weights puts its variables in the place of those that were there."""
        state = self._state
        if self.revision is not state.revision or self.recipe is not state.recipe:
            return False
        held = self.passes.variables.items() if "passes" in vars(self) else ()
        return all(self.revision.weights[key].variable is variable for key, variable in held)

    @cached_property
    def passes(self) -> Passes:
        return Passes(self.index.flat, self.revision.variables(), self._state.context)

    def row(self, source: Source, number: int) -> Sample:
        return self._kept("row", source, lambda: rows_of(source, self.recipe, np.array([number])), number)

    def exam(self, source: Source, output: int) -> Exam:
        def make() -> Exam:
            effort = self._effort(source)
            rows = min(effort.rows(128, MOST_ROWS), 16 * (effort.fixed_batch or MOST_ROWS))
            terms = terms_of(self._state, source)
            return Exam(self.index, self.passes, sample_of(source, self.recipe, rows), output, terms)

        return self._kept(("exam", output), source, make)

    def training_batch(self, source: Source) -> tuple[Sample, Sequence[Term] | None]:
        """A batch and the terms of its loss, which are None if the loss cannot be worked out."""

        def make() -> tuple[Sample, Sequence[Term] | None]:
            effort = self._effort(source)
            rows = effort.fixed_batch or min(effort.rows(32, 128, passes=3), effort.batch)
            batch, terms = sample_of(source, self.recipe, rows), terms_of(self._state, source)
            if effort.fixed_batch:
                batch = batch.take(np.arange(rows) % len(batch))
            pairs = zip(terms, batch.labels, strict=True)
            unlabelled = any(term.loss is not None and labels is None for term, labels in pairs)
            if unlabelled or self.recipe.has_own_loss or self.recipe.uses:
                return batch, None
            if (by_class := self._state.last_options.class_weight) is not None and len(terms) == 1:
                batch.weights[0] = np.asarray(weights_by_class(batch.labels[0], by_class))
            return batch, terms

        return self._kept("batch", source, make)

    def _effort(self, source: Source) -> Effort:
        return Effort.of(self.index.flat, sample_of(source, self.recipe, 1).inputs, self.passes.context.device)

    def _kept(self, name: object, source: Source, make: Callable[[], T], version: object = None) -> T:
        kept, state = self._from_data, self._state
        data = (state.data, state.validation_data, state.last_options)
        if any((ref and ref()) is not now for ref, now in zip(self._data, data, strict=True)):
            kept.clear()
            # Weakly, so that data which is replaced goes at once, and its samples with it.
            self._data = [None if each is None else weakref.ref(each, lambda _: kept.clear()) for each in data]
        # A generator's excerpt grows as training draws from it. Following each doubling is enough.
        version = version, 0 if isinstance(source, Arrays) else row_count(source).bit_length()
        if (entry := kept.get(name)) is None or entry[0] != version:
            entry = kept[name] = version, make()
        made: T = entry[1]
        return made
