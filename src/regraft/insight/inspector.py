"""Inspecting the live model. That changes nothing in it, and the results are strict JSON."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from regraft.data.sources import Arrays, Source
from regraft.errors import EditError, cause_of
from regraft.insight.attention import AttentionView, attention_layers, attention_views, no_maps
from regraft.insight.data_sample import (
    MOST_ROWS,
    DataSample,
    LossTerm,
    RowCost,
    row_count,
    rows_of,
    sample_of,
    terms_of,
)
from regraft.insight.health import Health, health, unknown_health
from regraft.insight.layer_views import (
    LayerIndex,
    WeightView,
    activations,
    sublayer_activations,
    thumbnail,
    weight_views,
)
from regraft.insight.pictures import Picture
from regraft.insight.predictions import Outcome, OutputEvaluation
from regraft.insight.tokens import Tokens
from regraft.model.forward_passes import RepeatedPasses
from regraft.model.internals import weights_by_class
from regraft.state.editor_state import EditorState
from regraft.training.part_inputs import rows_for_parts
from regraft.training.training_data import held_out_rows, training_rows

T = TypeVar("T")


class _InspectionCache:
    """What is kept from one inspection to the next, for as long as the revision and the loss stay the same."""

    def __init__(self, state: EditorState) -> None:
        self._state = state
        self.revision, self.compile_settings = state.revision, state.compile_settings
        self.index = LayerIndex(self.revision)
        self._from_data: dict[object, tuple[object, Any]] = {}
        self._data: list[weakref.ref[Any] | None] = [None] * 3

    @property
    def is_current(self) -> bool:
        """A model that is built on copies of the weights puts its variables in the place of those that were there."""
        state = self._state
        if self.revision is not state.revision or self.compile_settings is not state.compile_settings:
            return False
        held = self.passes.variables.items() if "passes" in vars(self) else ()
        return all(self.revision.weights[key].variable is variable for key, variable in held)

    @cached_property
    def passes(self) -> RepeatedPasses:
        return RepeatedPasses(self.index.flat, self.revision.variables(), self._state.context)

    @cached_property
    def tokens(self) -> Tokens:
        return Tokens(self.passes)

    def row(self, source: Source, number: int) -> DataSample:
        return self._kept("row", source, lambda: rows_of(source, self.compile_settings, np.array([number])), number)

    def of_parts(self, source: Source, first: int, rows: int, paths: Sequence[str]) -> tuple[DataSample, list[str]]:
        """For a model with parts: what they are given now, and those of the paths that are in a part which is."""
        state = self._state
        make = partial(rows_for_parts, state, source, first, rows)
        inputs, fed = self._kept(("parts", rows), source, make, (first, state.history.batch_version))
        return DataSample(np.arange(rows), inputs, [], []), [path for path in paths if path.partition("/")[0] in fed]

    def evaluation(self, source: Source, output: int) -> OutputEvaluation:
        def make() -> OutputEvaluation:
            cost = self._row_cost(source)
            rows = min(cost.rows(128, MOST_ROWS), 16 * (cost.fixed_batch or MOST_ROWS))
            terms = terms_of(self._state, source)
            sample = sample_of(source, self.compile_settings, rows)
            return OutputEvaluation(self.tokens, self.index, sample, output, terms)

        return self._kept(("evaluation", output), source, make)

    def training_batch(self, source: Source) -> tuple[DataSample, Sequence[LossTerm] | None]:
        """A batch and the terms of its loss, which are None if the loss cannot be worked out."""

        def make() -> tuple[DataSample, Sequence[LossTerm] | None]:
            cost = self._row_cost(source)
            rows = cost.fixed_batch or min(cost.rows(32, 128, passes=3), cost.batch)
            batch, terms = sample_of(source, self.compile_settings, rows), terms_of(self._state, source)
            if cost.fixed_batch:
                batch = batch.take(np.arange(rows) % len(batch))
            pairs = zip(terms, batch.labels, strict=True)
            unlabelled = any(term.loss is not None and labels is None for term, labels in pairs)
            if unlabelled or self.compile_settings.has_own_loss or self.compile_settings.uses:
                return batch, None
            if (by_class := self._state.last_options.class_weight) is not None:
                for place, key in enumerate(self.compile_settings.labels.keys(source.sample)):
                    if key and not key.is_input:
                        batch.weights[place] = np.asarray(weights_by_class(batch.labels[place], by_class))
            return batch, terms

        return self._kept("batch", source, make)

    def _row_cost(self, source: Source) -> RowCost:
        return RowCost.of(
            self.index.flat, sample_of(source, self.compile_settings, 1).inputs, self.passes.context.device
        )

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


class Inspector:
    """Any thread may call it. Unknown paths are skipped, and no side of a picture exceeds `size`.

    The user's layers, losses and data run in here and may raise anything. Then there is nothing to show: it is for
    training to report the error.
    """

    def __init__(self, state: EditorState) -> None:
        self._state = state
        self._kept: _InspectionCache | None = None

    def forget(self) -> None:
        """Lets go of the model's variables and of the samples. It takes no lock, so any lock may be held."""
        self._kept = None

    def thumbnails(self, paths: Sequence[str], size: int) -> dict[str, Picture]:
        """The main weight of each layer that has one."""
        with self._locked():
            index = self._cache().index
            return {path: picture for path in paths if (picture := thumbnail(index, path, max(size, 1)))}

    def weights(self, path: str, size: int) -> list[WeightView]:
        """Each weight of one layer or nested model. Only the first 16 have a picture and a histogram."""
        with self._locked():
            return weight_views(self._cache().index, path, max(size, 1))

    def rows(self) -> int:
        """How many rows `activations` can show: those of the held-out data, or else of the training data."""
        with self._locked(), suppress(Exception):
            if source := self._shown_rows()[0]:
                return row_count(source)
        return 0

    def activations(self, paths: Sequence[str], row: int, size: int) -> dict[str, Picture]:
        """Each layer's output for one row, in inference mode. A row that there is not gives nothing."""
        with self._locked(), suppress(Exception):
            cache, source = self._cache(), self._shown_rows()[0]
            if source and 0 <= row < row_count(source):
                has_parts = cache.revision.checked.graph.has_parts
                sample, paths = cache.of_parts(source, row, 1, paths) if has_parts else (cache.row(source, row), paths)
                wanted = cache.index, cache.passes, sample, paths, max(size, 1)
                pictures = activations(*wanted)
                with suppress(Exception):  # One may be called inside a loop of the backend's.
                    pictures |= sublayer_activations(*wanted)
                return pictures
        return {}

    def attention(self, path: str, row: int) -> list[AttentionView]:
        """The maps of each attention layer that is at `path` or within it, for one row, in inference mode."""
        with self._locked():
            cache, source = self._cache(), self._shown_rows()[0]
            if not source or not (layers := attention_layers(cache.index, path)):
                return []
            try:
                has_parts = cache.revision.checked.graph.has_parts
                sample, fed = cache.of_parts(source, row, 1, [path]) if has_parts else (cache.row(source, row), [path])
                return attention_views(cache.index, cache.tokens, sample, layers) if fed else []
            except Exception as error:
                return [no_maps(path, f"The model cannot run. {cause_of(error)}")]

    def health(self, paths: Sequence[str]) -> dict[str, Health]:
        """Gradient norms and shares of dead units, in training mode, on a fixed batch of the training data."""
        with self._locked():
            cache = self._cache()
            with suppress(Exception):
                if source := training_rows(self._state) or held_out_rows(self._state):
                    if cache.revision.checked.graph.has_parts:
                        batch, fed = cache.of_parts(source, 0, self._state.batch_size, paths)
                        return unknown_health(cache.index, paths) | health(cache.index, cache.passes, batch, None, fed)
                    batch, terms = cache.training_batch(source)
                    with suppress(Exception):
                        return health(cache.index, cache.passes, batch, terms, paths)
                    return health(cache.index, cache.passes, batch, None, paths)  # Units die whatever the loss.
            return unknown_health(cache.index, paths)

    def outcome(self, output: int = 0) -> Outcome:
        """How the predictions of one output turn out. An output that there is not stands for the first."""
        with self._locked():
            cache = self._cache()
            ports = cache.compile_settings.outputs
            names = (
                sorted(ports.keys)
                if len(ports.keys) == len(ports.each) and isinstance(ports.structure, dict)
                else ports.present
            )
            outcome = _empty_outcome(names, output if 0 <= output < len(names) else 0)
            try:
                source, outcome["source"] = self._shown_rows()
                if cache.revision.checked.graph.has_parts:
                    outcome["reason"] = "The model's own code puts its parts together, so it has no outputs to judge."
                elif not names or cache.revision.checked.graph.is_bare:
                    outcome["reason"] = "The model has no layers yet."
                elif source is None:
                    outcome["reason"] = "There is no data."
                else:
                    cache.evaluation(source, outcome["output"]).fill(outcome)
            except Exception as error:
                cause = str(error) if isinstance(error, EditError) else f"The model cannot run. {cause_of(error)}"
                outcome["reason"] = cause[:1].upper() + cause[1:]
            return outcome

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._state.locked(), self._state.context.placement.local():
            yield

    def _cache(self) -> _InspectionCache:
        cache = self._kept
        if cache is None or not cache.is_current:
            cache = self._kept = _InspectionCache(self._state)
        return cache

    def _shown_rows(self) -> tuple[Source | None, str]:
        with suppress(EditError):  # The latest fit may have asked to split data that has since been replaced.
            if source := held_out_rows(self._state):
                return source, "validation"
        return training_rows(self._state), "training"


def _empty_outcome(names: list[str], output: int) -> Outcome:
    return Outcome(
        outputs=names,
        output=output,
        rows=0,
        source="training",
        reason=None,
        boundary=None,
        confusion=None,
        samples=[],
        scatter=None,
        side_by_side=None,
        text=None,
    )
