"""A second editor that shares nothing with the first but its data."""

from dataclasses import replace

from regraft.keras_bridge.context import Context
from regraft.keras_bridge.optimizers import successor
from regraft.keras_bridge.variables import set_path
from regraft.training.course import Course
from regraft.training.live import LiveModel
from regraft.training.rates import from_the_start
from regraft.training.trainer import Trainer
from regraft.versions.snapshot import Snapshot
from regraft.versions.surgery import Surgery
from regraft.weights.cache import WeightCache
from regraft.weights.revision import Place, Revision, first_revision
from regraft.weights.slots import OptimizerState


def fork(surgery: Surgery, reset: bool) -> Surgery:
    with surgery.outside_batch("fork"):
        trainer, context = surgery.trainer, surgery.trainer.live.context.twin()
        cache = WeightCache(surgery.cache.chosen_budget, context)
        twin = Trainer(
            _from_scratch(trainer.live, cache, context) if reset else Snapshot.of(trainer.live).resume(context, cache)
        )
        twin.data, twin.validation_data, twin.batch_size = trainer.data, trainer.validation_data, trainer.batch_size
        twin.last_options = replace(trainer.last_options, callbacks=())  # Callbacks hold state, and write files.
        twin.live.infer_from(trainer.live.sample)
        forked = Surgery(twin, cache)
        forked.repairs, forked.known_objects = surgery.repairs, dict(surgery.known_objects)
        twin.open_journal()
    return forked


def _from_scratch(live: LiveModel, cache: WeightCache, context: Context) -> LiveModel:
    live.catch_up()
    old, state = live.revision, live.course.optimizer
    adapted = {key: old.weights[key].variable for key, at in old.places.items() if not _is_drawn(at, old)}
    revision = first_revision(old.checked, adapted, copy=True, context=context)
    revision.set_trainable()
    for key, weight in revision.weights.items():
        weight.skips_decay, was = old.weights[key].skips_decay, old.weights[key].variable
        assert was is not None
        set_path(weight.variable, was.path)
    with context.active():
        fresh = state and OptimizerState(from_the_start(successor(state.optimizer, share=False, from_step_zero=True)))
    return LiveModel(revision, cache, context, Course(live.recipe, fresh))


def _is_drawn(place: Place, revision: Revision) -> bool:
    """A Normalization's weights come from the data, and no initializer is known for one that was added to a model."""
    graphs = revision.checked.graph, *(node.inner for _, node in revision.checked.graph.walk() if node.inner)
    is_added = any(graph.own is place.node and not graph.model_class for graph in graphs)
    return place.node.class_name != "Normalization" and not is_added
