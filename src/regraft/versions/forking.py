"""A second editor that shares nothing with the first but its data."""

import random
from dataclasses import replace

import numpy as np

from regraft.model.internals import set_path
from regraft.model.keras_context import KerasContext
from regraft.model.variables import is_random_state, write
from regraft.state.editor_state import EditorState
from regraft.state.learning_rate import from_the_start
from regraft.state.opening import count_or_none
from regraft.state.training_state import TrainingState
from regraft.weights.revision import Revision, WeightPlace, first_revision
from regraft.weights.weight_cache import WeightCache


def fork(state: EditorState, reset: bool, seed: int | None = None) -> EditorState:
    """With no `seed`, its random numbers go on from where the editor's are."""
    with state.outside_batch("fork"):
        seed = count_or_none("seed", seed)
        context = state.context.forked(seed)
        cache = WeightCache(state.cache.chosen_budget, context)
        if reset:
            new = _from_scratch(state, cache, context)
        else:
            new = EditorState.resumed(replace(state.snapshot(), draws=context.draws), cache, context)
        if seed is not None:
            _seed_layers(new.revision, context)
        new.data, new.validation_data, new.batch_size = state.data, state.validation_data, state.batch_size
        new.repair, new.known_objects = state.repair, dict(state.known_objects)
        new.last_options = replace(state.last_options, callbacks=())  # Callbacks hold state, and write files.
        new.infer_from(state.sample)
        new.journal.restart(new.training.step_count)
    return new


def _seed_layers(revision: Revision, context: KerasContext) -> None:
    """Dropout and augmentation draw from a state of their own, even those that were made with a seed."""
    variables = {id(each): each for each in revision.variables().values() if is_random_state(each)}.values()
    with context.active(), context.seeded():
        write(list(variables), [np.array([random.getrandbits(30), 0], each.dtype) for each in variables])


def _from_scratch(state: EditorState, cache: WeightCache, context: KerasContext) -> EditorState:
    old = state.revision
    adapted = {key: old.weights[key].variable for key, at in old.places.items() if not _is_drawn(at, old)}
    revision = first_revision(old.checked, adapted, copy=True, context=context)
    revision.set_trainable()
    for key, weight in revision.weights.items():
        weight.skips_decay, was = old.weights[key].skips_decay, old.weights[key].variable
        assert was is not None
        set_path(weight.variable, was.path)
    with context.active():
        fresh = state.training.optimizers.copy(from_step_zero=True)
        for each in fresh:
            from_the_start(each.optimizer)
    return EditorState(revision, cache, context, TrainingState(state.compile_settings, fresh))


def _is_drawn(place: WeightPlace, revision: Revision) -> bool:
    """A Normalization's weights come from the data, and no initializer is known for one that was added to a model.

    The seed generators of a model with parts go on, since its constructor need not be one that can be run again.
    """
    graphs = [graph for *_, graph in revision.checked.graph.models()]
    is_added = any(graph.own is place.node and not graph.model_class for graph in graphs)
    is_state = graphs[0].has_parts and graphs[0].own is place.node and not place.spec.is_weight
    return place.node.class_name != "Normalization" and not (is_added or is_state)
