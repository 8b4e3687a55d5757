"""A second editor that shares nothing with the first but its data."""

from dataclasses import replace

from regraft.keras_bridge.optimizers import successor
from regraft.training.course import Course
from regraft.training.live import LiveModel
from regraft.training.rates import from_the_start
from regraft.training.trainer import Trainer
from regraft.versions.snapshot import Snapshot
from regraft.versions.surgery import Surgery
from regraft.weights.cache import WeightCache
from regraft.weights.revision import first_revision
from regraft.weights.slots import OptimizerState


def fork(surgery: Surgery, reset: bool) -> Surgery:
    with surgery.outside_batch("fork"):
        trainer, cache = surgery.trainer, WeightCache(surgery.cache.chosen_budget, surgery.revision.live_bytes)
        twin = Trainer(
            _from_scratch(trainer.live, cache)
            if reset
            else Snapshot.of(trainer.live).resume(trainer.live.context.twin(), cache)
        )
        twin.data, twin.validation_data, twin.batch_size = trainer.data, trainer.validation_data, trainer.batch_size
        twin.last_options = replace(trainer.last_options, callbacks=())  # Callbacks hold state, and write files.
        twin.live.infer_from(trainer.live.sample)
        forked = Surgery(twin, cache)
        forked.repairs, forked.known_objects = surgery.repairs, dict(surgery.known_objects)
        twin.open_journal()
    return forked


def _from_scratch(live: LiveModel, cache: WeightCache) -> LiveModel:
    live.catch_up()
    old, context, state = live.revision, live.context.twin(), live.course.optimizer
    # What a Normalization holds comes from the data, and training would never bring it back.
    adapted = {
        key: old.weights[key].variable for key, at in old.places.items() if at.node.class_name == "Normalization"
    }
    revision = first_revision(old.checked, adapted, copy=True, context=context)
    revision.set_trainable()
    for key, weight in revision.weights.items():
        weight.skips_decay = old.weights[key].skips_decay
    with context.active():
        fresh = state and OptimizerState(from_the_start(successor(state.optimizer, share=False, from_step_zero=True)))
    return LiveModel(revision, cache, context, Course(live.recipe, fresh))
