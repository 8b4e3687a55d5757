"""A model with parts on its training data: whether its own step can run after an edit, and what each part is given."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from regraft.backend.strategies import agreed_arrays
from regraft.data.sources import Arrays, Source, for_keras, rows_in
from regraft.errors import EditError
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Node
from regraft.model.attribute_following import with_attributes
from regraft.model.build import build_model
from regraft.model.check import check
from regraft.model.forward_passes import LayerObjects
from regraft.model.trial_steps import PartCall, StepFailure, StepTrial
from regraft.model.variables import copy_of
from regraft.repair.refit import RefitSample
from regraft.state.editor_state import EditorState
from regraft.training.training_data import training_rows
from regraft.weights.revision import Revision

_MOST_STEPS = 16


def with_step_running(state: EditorState, after: Revision) -> tuple[Revision, list[str]]:
    """Refuses an edit that the model's own step cannot take, and gives a note where that cannot be told.

    If the step runs only once an attribute follows a size that the edit changes, as `latent_dim` may, then that does.
    """
    if not after.checked.graph.has_parts:
        return after, []
    has_other_ends = _ends(after) != _ends(state.revision)
    if (source := _rows_to_step_on(state)) is None:
        untried = "A part takes or gives other shapes. The model's step was not tried, which needs data and a compile."
        return after, [untried] * has_other_ends
    batch = next(_batches(state, source, 1))
    if (failure := _failure(state, after, batch)) is None:
        return after, []
    if _failure(state, state.revision, batch):
        return after, [f"With or without this edit, the model's step {failure}"]
    for name, size, revision in _with_a_size_following(state, after):
        if _failure(state, revision, batch) is None:
            return revision, [f'The model\'s "{name}" follows, and is {size}.']
    advice = " Where parts must agree, change them in one editor.batch()." * has_other_ends
    raise EditError(f"the model's step then {failure}{advice}") from failure.__cause__


def _with_a_size_following(state: EditorState, after: Revision) -> Iterator[tuple[str, int, Revision]]:
    """Each attribute that was a size of a part's input or output, its new size, and the revision that has that."""
    graph, shapes = after.checked.graph, zip(_ends(state.revision), _ends(after), strict=False)
    changes = {old: new for then, now in shapes for old, new in zip(then, now, strict=False) if new and old != new}
    assert graph.own is not None
    for name, value in graph.attributes.items():
        if type(value) is int and value in changes:
            with state.context.active():
                own = with_attributes(graph.own, {**graph.attributes, name: changes[value]})
                checked = check(replace(graph, own=own), after.checked)
            yield name, changes[value], Revision(checked, after.weights)


def sample_for_parts(state: EditorState, after: Revision) -> RefitSample | None:
    """What the step gives the parts that an edit changes. None if there is no data, or it does not call them all."""
    checked, edited = state.revision.checked, after.checked.graph.by_identity
    parts = [node for node in _parts_in(checked) if edited.get(node.identity) != node]
    if not parts or (source := _rows_to_step_on(state)) is None:
        return None
    given = _PartInputs(state, source, parts)
    if not given.rows(1):
        return None

    def inputs(rows: int) -> list[Any]:
        return agreed_arrays(state.context.strategy, _for_all_inputs(checked, given.arrays(rows)))

    return RefitSample(inputs, _batch_size(state, source), LayerObjects(checked, state.layers))


def rows_for_parts(state: EditorState, source: Source, first: int, rows: int) -> tuple[list[Any], set[str]]:
    """That many rows for each of the graph's inputs, and the names of the inputs and parts whose rows are real.

    They are what each part is first given in a step on a batch, from that row of the data on.
    """
    checked, found = state.revision.checked, dict[str, Any]()
    parts, (batch, start) = _parts_in(checked), _batch_with(state, source, first)
    with state.context.local():
        trial, calls = _trial(state, state.revision, parts)
        trial.feed(batch)
    for part, made in zip(parts, calls, strict=True):
        for name, array in zip(part.feeders, next(_with_values(part, made), ()), strict=False):
            found[name] = array[np.arange(start, start + rows) % len(array)]
    return _for_all_inputs(checked, found), {*found, *(part.name for part in parts if part.feeders[0] in found)}


def _parts_in(checked: CheckedGraph) -> list[Node]:
    return [node for node in checked.graph.nodes.values() if not node.is_input]


def _ends(revision: Revision) -> list[Any]:
    checked = revision.checked
    return [checked.spec_of(ref).shape for ref in (*checked.graph.input_refs, *checked.graph.output_refs)]


def _for_all_inputs(checked: CheckedGraph, found: Mapping[str, Any]) -> list[Any]:
    """Those that were not `found` are never read, and take no memory."""
    rows, arrays = min(map(len, found.values())), []
    for ref in checked.graph.input_refs:
        spec = checked.spec_of(ref)
        blank = np.array("") if spec.dtype == "string" else np.float32(0)
        arrays.append(found.get(ref.layer, np.broadcast_to(blank, (rows, *(size or 1 for size in spec.shape[1:])))))
    return arrays


# Batches, of the size that training takes, since a step may count on that


def _rows_to_step_on(state: EditorState) -> Source | None:
    return training_rows(state) if state.compile_settings.resolves(state.sample) else None


def _batch_size(state: EditorState, source: Source) -> int:
    return (state.last_options.batch_size or state.batch_size) if isinstance(source, Arrays) else rows_in(source.sample)


def _batches(state: EditorState, source: Source, count: int) -> Iterator[Any]:
    """Of the size that training takes, which a step may count on."""
    size = _batch_size(state, source)
    for whole in source.excerpt(count * size):
        for batch in Arrays(whole).batches(size, None) if isinstance(source, Arrays) else [whole]:
            yield for_keras(state.compile_settings.for_step(batch, source))


def _batch_with(state: EditorState, source: Source, row: int) -> tuple[Any, int]:
    """A batch that has that row, and the row's place in it."""
    size = _batch_size(state, source)
    batches = source.batches(size, None) if isinstance(source, Arrays) else source.excerpt(row + 1)
    batch = next(islice(batches, row // size, None))
    return for_keras(state.compile_settings.for_step(batch, source)), row % size


# Steps on a copy


def _trial(state: EditorState, revision: Revision, parts: Sequence[Node]) -> tuple[StepTrial, list[list[PartCall]]]:
    """On copies of the weights. Also the list that each of those parts' calls go into."""
    copies = {weight: copy_of(weight.variable) for weight in revision.tags}
    model, layers = build_model(revision.checked, {key: copies[weight] for key, weight in revision.weights.items()})
    settings, optimizer = state.compile_settings.after_edit(revision.checked), state.optimizers.main()
    settings.compile(model, layers, state.sample, optimizer=optimizer.optimizer, run_eagerly=True, jit_compile=False)
    watched = [layers[part.identity] for part in parts]
    trial = StepTrial(model, watched, state.optimizers.held())
    return trial, [trial.calls[id(each)] for each in watched]


def _failure(state: EditorState, revision: Revision, batch: Any) -> StepFailure | None:
    with state.context.local():
        trial = _trial(state, revision, ())[0]
        try:
            trial.train(batch)
            trial.test(batch)
        except StepFailure as failure:
            return failure
    return None


def _with_values(part: Node, calls: Sequence[PartCall]) -> Iterator[list[Any]]:
    """The arrays of each call that gave the part the same number of rows for each of its inputs."""
    found = (call.arrays for call in calls if call.arrays and len(call.arrays) == len(part.feeders))
    return (arrays for arrays in found if len(set(map(len, arrays))) == 1 and len(arrays[0]))


class _PartInputs:
    """Takes steps on a copy of the present model, as many as the rows that are asked for need."""

    def __init__(self, state: EditorState, source: Source, parts: Sequence[Node]) -> None:
        self._state, self._parts, self._batches = state, parts, _batches(state, source, _MOST_STEPS)
        with state.context.local():
            self._trial, self._calls = _trial(state, state.revision, parts)

    def rows(self, wanted: int) -> int:
        """How many each part has been given, up to that."""
        with self._state.context.local(), suppress(StepFailure, StopIteration):
            while self._fewest() < wanted:
                self._trial.feed(next(self._batches))
                if not self._fewest():
                    break
        return min(self._fewest(), wanted)

    def arrays(self, wanted: int) -> dict[str, Any]:
        """By the name of each input of those parts."""
        rows, found = self.rows(wanted), dict[str, Any]()
        for part, calls in zip(self._parts, self._joinable(), strict=True):
            columns = [np.concatenate(each) for each in zip(*calls, strict=True)]
            chosen = np.random.default_rng(0).permutation(len(columns[0]))[:rows]  # Of real rows and of made ones.
            found |= {name: column[chosen] for name, column in zip(part.feeders, columns, strict=True)}
        return found

    def _fewest(self) -> int:
        return min(sum(len(arrays[0]) for arrays in calls) for calls in self._joinable())

    def _joinable(self) -> Iterator[list[list[Any]]]:
        """For each part, the arrays of its calls that have the commonest shapes."""
        for part, calls in zip(self._parts, self._calls, strict=True):
            by_shape: dict[object, list[list[Any]]] = defaultdict(list)
            for arrays in _with_values(part, calls):
                by_shape[tuple(each.shape[1:] for each in arrays)].append(arrays)
            yield max(by_shape.values(), key=len, default=[])
