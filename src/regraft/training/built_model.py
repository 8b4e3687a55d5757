"""The Keras model of one revision, and the cache of those that have trained, with which undo needs no new trace."""

import weakref
from typing import Any, NamedTuple

import keras

from regraft.data.sources import Batch
from regraft.errors import refusing, some
from regraft.graph.wiring import settled
from regraft.keras_bridge.build import build_model
from regraft.keras_bridge.check import check
from regraft.keras_bridge.context import Context
from regraft.keras_bridge.describe import LiveLayers, LiveVariables, describe_model, nodes_of, variables_in
from regraft.keras_bridge.direct_changes import ModelWatch
from regraft.keras_bridge.dormant import Dormant
from regraft.keras_bridge.internals import compilation, core, layers_within
from regraft.keras_bridge.optimizers import successor
from regraft.keras_bridge.steps import Stepper, is_keras_own
from regraft.training import rates
from regraft.training.course import Course
from regraft.training.journal import Unwritten
from regraft.training.plan import Plan
from regraft.training.recipe import Recipe
from regraft.weights.revision import Revision, revision_of
from regraft.weights.slots import OptimizerState, Owners

_MOST_CACHED = 7


class BuiltModel:
    """A `keras.Model` of new layer objects that hold a revision's variables. It is made within the editor's context.

    Attributes:
        stepper: Its compiled steps, or None if it is yet to be compiled with the editor's present settings.
    """

    def __init__(self, revision: Revision) -> None:
        self.model, self.layers = build_model(revision.checked, revision.variables())
        self.stepper: Stepper | None = None
        self.watch = ModelWatch(revision.checked.graph, self.layers)
        self._compilation: object | None = None

    @property
    def was_compiled_directly(self) -> bool:
        return compilation(self.model) is not self._compilation

    def accept_compilation(self) -> None:
        self._compilation = compilation(self.model)

    def compile(self, recipe: Recipe, sample: Batch | None, optimizer: OptimizerState, owners: Owners) -> None:
        if self._lacks_loss_scaling(recipe, optimizer.optimizer):
            optimizer.gather(owners)
            optimizer.optimizer = keras.optimizers.LossScaleOptimizer(
                successor(optimizer.optimizer), name="loss_scale_optimizer"
            )
        try:
            recipe.compile(self.model, self.layers, sample, optimizer=optimizer.optimizer)
        finally:
            self.accept_compilation()
        if recipe.checked.graph.model_class and not recipe.is_from_model:
            self.watch.accept(self.model)  # Its own `compile` may have set attributes.
        optimizer.optimizer = self.model.optimizer  # Keras may have wrapped it in loss scaling.
        rates.count_from_restart(optimizer.optimizer)

    def direct_change(self, before: Revision, context: Context) -> Plan | None:
        """The plan that takes up what the user has done to its layers, if anything."""
        if not (changed := self.watch.changed()):
            return None
        model, action = self.model, "take up what was done to editor.model"
        with refusing(action):
            with context.local():
                graph, layers = describe_model(model, None, nodes_of(before.checked.graph, self.layers), changed)
            with context.active():
                checked = check(settled(graph), before.checked)
        paths = [checked.graph.paths.get(key, model.name) for key, each in layers.items() if id(each) in changed]
        return Plan(
            action,
            revision_of(before, checked, variables_in(checked.graph, layers)),
            Unwritten(f"Your own code changed {some(paths or [model.name])} here, on editor.model."),
            "direct",
            layers={key: each for key, each in layers.items() if key in checked.graph.by_identity or each is model},
        )

    def accept_layers(self, revision: Revision, layers: LiveLayers) -> None:
        """Its traces go, since they hold what it was."""
        self.layers, self.watch = layers, ModelWatch(revision.checked.graph, layers)
        self.model.train_function = self.model.test_function = self.model.predict_function = None

    def _lacks_loss_scaling(self, recipe: Recipe, optimizer: Any) -> bool:
        """Keras goes by the model's own policy, which is not its layers' in one that was loaded or edited.

        A training step of the user's would have to scale the loss itself.
        """
        if core(optimizer) is not optimizer or not recipe.given.get("auto_scale_loss", True):
            return False
        halves = (each.compute_dtype == "float16" for each in layers_within(self.model)[1:])
        return any(halves) and is_keras_own(self.model, "train_step")


class _Cached(NamedTuple):
    built: BuiltModel
    variables: LiveVariables
    recipe: Recipe
    dormant: Dormant

    def has_weights_of(self, revision: Revision) -> bool:
        return all(revision.weights[key].variable is variable for key, variable in self.variables.items())


class CompiledStepCache:
    """The last few models that have a trace. One goes when no undo step leads to its revision."""

    def __init__(self) -> None:
        self._kept: weakref.WeakKeyDictionary[Revision, _Cached] = weakref.WeakKeyDictionary()

    def keep(self, revision: Revision, built: BuiltModel, recipe: Recipe) -> None:
        if built.stepper is not None and built.stepper.has_trace:
            self._kept[revision] = _Cached(built, revision.variables(), recipe, Dormant(built.model, built.watch))

    def take(self, revision: Revision, course: Course) -> BuiltModel | None:
        """The model for `revision`, if there is one that trains as a new one would. Its optimizer goes on from here."""
        cached, optimizer = self._kept.pop(revision, None), course.optimizer
        for oldest in list(self._kept)[:-_MOST_CACHED]:
            del self._kept[oldest]
        if cached is None or optimizer is None or not cached.has_weights_of(revision):
            return None
        weights = {id(weight.variable): weight for weight in revision.weights.values()}

        def slot_of(variable: Any, key: str) -> Any | None:
            return weights[id(variable)].slots.get(key) if id(variable) in weights else None

        if not cached.recipe.compiles_like(course.recipe) or not cached.dormant.is_intact(optimizer.optimizer, slot_of):
            return None
        assert cached.built.stepper is not None
        if cached.dormant.resume(optimizer.optimizer):
            cached.built.stepper.rate_was_replaced()
        optimizer.optimizer = cached.built.model.optimizer
        return cached.built

    def drop_offloaded(self) -> None:
        """Those with a weight that the weight cache has freed, which they would keep on the device."""
        for revision, cached in list(self._kept.items()):
            if not cached.has_weights_of(revision):
                del self._kept[revision]

    def clear(self) -> None:
        self._kept.clear()
