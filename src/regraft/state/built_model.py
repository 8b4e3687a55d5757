"""The Keras model of one revision, and the cache of those that have trained, with which undo needs no new trace."""

import weakref
from typing import Any, NamedTuple

import keras

from regraft.data.sources import Batch
from regraft.errors import refusing, some
from regraft.graph.nests import leaves
from regraft.graph.structure import OUTERMOST
from regraft.graph.wiring import pruned
from regraft.model.build import build_model
from regraft.model.check import check
from regraft.model.compilation import CachedModel
from regraft.model.describe import LiveLayers, LiveVariables, describe_model, nodes_of, variables_in
from regraft.model.direct_changes import ModelWatcher
from regraft.model.hub_classes import forget_generating
from regraft.model.internals import compilation, inner_optimizer, layers_within
from regraft.model.keras_context import KerasContext
from regraft.model.optimizer_attributes import optimizers_in
from regraft.model.optimizers import optimizer_like
from regraft.model.plain_models import give_plain_saving
from regraft.model.step_functions import is_keras_own
from regraft.model.steps import Stepper
from regraft.state import learning_rate
from regraft.state.compile_settings import CompileSettings
from regraft.state.journal import Unwritten
from regraft.state.plan import Plan
from regraft.state.training_state import TrainingState
from regraft.weights.optimizer_set import OptimizerSet
from regraft.weights.optimizer_slots import OptimizerState, Owners, slot_key
from regraft.weights.revision import Revision, revision_of

_MOST_CACHED = 7


class BuiltModel:
    """A `keras.Model` of new layer objects that hold a revision's variables. It is made within the editor's context.

    Attributes:
        stepper: Its compiled steps, or None if it is yet to be compiled with the editor's present settings.
        optimizers: Those that the editor has given it, by name.
    """

    def __init__(self, revision: Revision) -> None:
        self.model, self.layers = build_model(revision.checked, revision.variables())
        give_plain_saving(revision.checked.graph, self.layers)
        self.stepper: Stepper | None = None
        self.watch = ModelWatcher(revision.checked.graph, self.layers)
        self.optimizers: dict[str, Any] = {}
        self.accept_compilation()

    @property
    def was_compiled_directly(self) -> bool:
        return compilation(self.model) is not self._compilation

    def optimizers_set_directly(self) -> dict[str, Any]:
        """By path, the attributes that hold other optimizers than they did. Those that hold none any more have None."""
        now = optimizers_in(self.model)
        changed = {path: each for path, each in now.items() if _flat(each) != self._held.get(path)}
        return changed | dict.fromkeys(self._held.keys() - now.keys())

    def accept_compilation(self) -> None:
        self._compilation: object | None = compilation(self.model)
        self._held = {path: _flat(each) for path, each in optimizers_in(self.model).items()}

    def take_optimizers(self, optimizers: OptimizerSet, owners: Owners) -> None:
        optimizers.give_to(self.model, owners)
        self.accept_compilation()
        self.optimizers = {each.name: each.optimizer for each in optimizers}
        for each in self.optimizers.values():
            learning_rate.count_from_restart(each)

    def compile(
        self, settings: CompileSettings, sample: Batch | None, optimizer: OptimizerState, owners: Owners
    ) -> None:
        if self._lacks_loss_scaling(settings, optimizer.optimizer):
            optimizer.gather(owners)
            optimizer.optimizer = keras.optimizers.LossScaleOptimizer(
                optimizer_like(optimizer.optimizer), name="loss_scale_optimizer"
            )
        try:
            settings.compile(self.model, self.layers, sample, optimizer=optimizer.optimizer)
        finally:
            self.accept_compilation()
        if settings.checked.graph.trained_class and not settings.is_from_model:
            self.watch.accept(self.model)  # Its own `compile` may have set attributes.
        optimizer.optimizer = self.model.optimizer  # Keras may have wrapped it in loss scaling.

    def direct_change(self, before: Revision, context: KerasContext) -> Plan | None:
        """The plan that takes up what the user has done to its layers, if anything."""
        if not (changed := self.watch.changed()):
            return None
        model, action = self.layers[OUTERMOST], "take up what was done to editor.model"
        with refusing(action):
            with context.local():
                graph, layers = describe_model(model, None, nodes_of(before.checked.graph, self.layers), changed)
            with context.active():
                checked = check(pruned(graph), before.checked)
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
        self.layers, self.watch = layers, ModelWatcher(revision.checked.graph, layers)
        self.model.train_function = self.model.test_function = self.model.predict_function = None
        forget_generating(self.model)

    def _lacks_loss_scaling(self, settings: CompileSettings, optimizer: Any) -> bool:
        """Keras goes by the model's own policy, which is not its layers' in one that was loaded or edited.

        A training step of the user's would have to scale the loss itself.
        """
        if inner_optimizer(optimizer) is not optimizer or not settings.given.get("auto_scale_loss", True):
            return False
        halves = (each.compute_dtype == "float16" for each in layers_within(self.model)[1:])
        return any(halves) and is_keras_own(self.model, "train_step")


def _flat(optimizers: Any) -> list[Any]:
    return list(leaves(optimizers, keras.Optimizer))


class _Cached(NamedTuple):
    built: BuiltModel
    variables: LiveVariables
    settings: CompileSettings
    model: CachedModel

    def has_weights_of(self, revision: Revision) -> bool:
        return all(revision.weights[key].variable is variable for key, variable in self.variables.items())


class CompiledStepCache:
    """The last few models that have a trace. One goes when no undo step leads to its revision."""

    def __init__(self) -> None:
        self._kept: weakref.WeakKeyDictionary[Revision, _Cached] = weakref.WeakKeyDictionary()

    def keep(self, revision: Revision, built: BuiltModel, settings: CompileSettings) -> None:
        if built.stepper is not None and built.stepper.has_trace:
            model = CachedModel(built.model, built.watch, built.optimizers)
            self._kept[revision] = _Cached(built, revision.variables(), settings, model)

    def take(self, revision: Revision, training: TrainingState) -> BuiltModel | None:
        """The model for `revision`, if there is one that trains as a new one would. Its optimizers go on from here."""
        cached, optimizers = self._kept.pop(revision, None), {each.name: each.optimizer for each in training.optimizers}
        for oldest in list(self._kept)[:-_MOST_CACHED]:
            del self._kept[oldest]
        if cached is None or not cached.has_weights_of(revision):
            return None
        weights = {id(weight.variable): weight for weight in revision.weights.values()}

        def slot_of(variable: Any, optimizer: str, kind: str) -> Any | None:
            return weights[id(variable)].slots.get(slot_key(optimizer, kind)) if id(variable) in weights else None

        if not (
            cached.settings.compiles_like(training.compile_settings) and cached.model.is_intact(optimizers, slot_of)
        ):
            return None
        assert cached.built.stepper is not None
        if cached.model.resume(optimizers):
            cached.built.stepper.rate_was_replaced()
        for each in training.optimizers:
            each.optimizer = cached.model.optimizers[each.name]
        return cached.built

    def drop_offloaded(self) -> None:
        """Those with a weight that the weight cache has freed, which they would keep on the device."""
        for revision, cached in list(self._kept.items()):
            if not cached.has_weights_of(revision):
                del self._kept[revision]

    def clear(self) -> None:
        self._kept.clear()
