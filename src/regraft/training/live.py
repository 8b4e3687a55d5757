"""The Keras model and optimizer for the current revision, built when someone needs them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import keras

from regraft.data.sources import Batch
from regraft.errors import EditError, refusing, some
from regraft.graph.structure import Reference
from regraft.graph.wiring import settled
from regraft.keras_bridge.build import build_model
from regraft.keras_bridge.check import check
from regraft.keras_bridge.compilation import compilation, compile_arguments, detached
from regraft.keras_bridge.context import Context
from regraft.keras_bridge.describe import LiveLayers, describe_model, nodes_of, references_to, variables_in
from regraft.keras_bridge.direct_changes import ModelWatch
from regraft.keras_bridge.optimizer_parts import core, schedule_of, step_count
from regraft.keras_bridge.optimizers import mirrors_of, successor
from regraft.keras_bridge.parts import layers_within
from regraft.keras_bridge.steps import Stepper, is_keras_own
from regraft.training import rates
from regraft.training.course import Course
from regraft.training.journal import Called, Journal, Prologue, Unwritten
from regraft.training.portraits import portrait
from regraft.training.recipe import Recipe
from regraft.training.room import Room
from regraft.training.spares import Spares
from regraft.weights.cache import WeightCache
from regraft.weights.revision import Revision, revision_of
from regraft.weights.slots import OptimizerState, Owners

_DEFAULT_RATE = 0.001


class LiveModel:
    """Callers hold a turn.

    Attributes:
        version: Goes up whenever a `Stepper` that was handed out is no longer the right one.
        architecture: Goes up with every edit other than freezing and unfreezing.
        sample: The data from which a loss is inferred.
        layers: Those of the model, once it is built.
        on_direct_change: Hears of the revisions before and after what was done to the model itself is taken up.
        known_rate: The learning rate when it was last set or read. It needs no turn.
    """

    def __init__(self, revision: Revision, cache: WeightCache, context: Context, course: Course | None = None) -> None:
        self.revision = revision
        self.course = course or Course(Recipe.of(revision.checked))
        self.context = context
        self.version = 0
        self.architecture = 0
        self.sample: Batch | None = None
        self.layers: LiveLayers = {}
        self.known_rate: float | None = _DEFAULT_RATE
        self.journal = Journal(Prologue.of(revision.checked.graph))
        self.spares = Spares()
        self.room = Room(context.device, may_retry=not context.has_several_workers)
        self.on_direct_change: Callable[[Revision, Revision], None] = lambda before, after: None
        self._cache = cache
        self._watch: ModelWatch | None = None
        self._model: Any | None = None
        self._stepper: Stepper | None = None
        self._compiled_with: Any | None = None
        if self._state is not None:
            self.read_rate()

    @property
    def recipe(self) -> Recipe:
        return self.course.recipe

    @property
    def _state(self) -> OptimizerState | None:
        return self.course.optimizer

    @property
    def can_compile(self) -> bool:
        """If the labels do not match the outputs, the model still predicts, and training says why it cannot."""
        return self.recipe.resolves(self.sample)

    def check_has_layers(self) -> None:
        if self.revision.checked.graph.is_bare:
            raise EditError("there are no layers yet. Add one with editor.insert, or with + in the widget.")

    def model(self) -> Any:
        return self.room.attempt(self._built_model)

    def optimizer(self) -> Any:
        """The model's optimizer, built."""
        self.room.attempt(lambda: self._build_optimizer(self.model().trainable_variables))
        return self._optimizer_state().optimizer

    def stepper(self) -> Stepper:
        self.model()
        if self._stepper is None:
            raise EditError(
                f"there is no loss. Call editor.compile(loss=…). {self.recipe.lost_loss}"
                if self.recipe.lost_loss
                else "there is no loss. Call editor.compile(loss=…), or give data with labels to infer one from."
            )
        return self._stepper

    def gather_slots(self) -> set[str]:
        """Hands each weight its slots. Returns the keys of those that hold a version of the weight itself."""
        self._notice_direct_compile()
        if self._state is None:
            return set()
        self._state.gather(self._owners())
        return mirrors_of(self._state.optimizer)

    def let_go(self, heir: Revision | None) -> None:
        """The part of a switch that allocates, and so may fail. `heir` is the next revision, if the course goes on.

        Call `catch_up` before the next revision is planned.
        """
        if (state := self._state) is not None:
            with self.context.active():
                if self._model is not None:
                    state.gather(self._owners())
                if heir is not None and state.has_history and _lacks_slots(heir):
                    state.note_typical(self.revision.tags)
                if self._model is not None:
                    state.renew()
        if self._stepper is not None and self._stepper.has_trace and self._watch:
            self.spares.keep(self.revision, self._stepper, self.layers, self.recipe, self._watch)
        self._drop_model()

    def switch(self, revision: Revision, same_architecture: bool, course: Course | None = None) -> None:
        """After `let_go`. With a `course`, the present one is left as it is, to be taken up again."""
        if course is not None:
            course.recipe = replace(course.recipe, columns={**self.recipe.columns, **course.recipe.columns})
            self.course = course
            self.read_rate()
            self.journal.step = self.step_count
        self.revision, self.course.recipe = revision, self.recipe.after_edit(revision.checked)
        self.architecture += not same_architecture
        with self.context.active():
            spare = self.spares.take(revision, self.course)
        if spare:
            self._model, self.layers, self._stepper = spare.stepper.model, spare.layers, spare.stepper
            self._compiled_with, self._watch = compilation(self._model), spare.dormant.watch
        self.spares.trim()

    def compile(
        self,
        given: Mapping[str, Any],
        *,
        known_as: Owners | None = None,
        copy: bool = False,
        references: Mapping[int, Reference] | None = None,
    ) -> None:
        """A new optimizer starts afresh, or from its own state.

        `known_as` is for one that served another model. Arguments that are read off a model come with `references` to
        its parts.
        """
        optimizer = given.get("optimizer")
        is_new = optimizer is not None and not self.is_optimizer(optimizer)
        if known_as is None:
            self.journal.account_for(self.step_count)
        if is_new:
            if hasattr(core(optimizer), "optimizers"):
                raise EditError(
                    "a MultiOptimizer has no single learning rate or step count. Compile with one optimizer."
                )
            with self.context.active():
                # Refused now, if at all, and not in the middle of a later edit.
                rates.current_rate(successor(optimizer))
                self._cache.forget_slots(self.course.token)
                for weight in self.revision.tags:
                    weight.slots, weight.skips_decay, weight.guessed_moments = {}, False, False
                if known_as is None:
                    self.course.optimizer = OptimizerState.chosen(optimizer, self._owners())
                else:
                    self.course.optimizer = OptimizerState.taken_from(optimizer, known_as, copy=copy)
            self.read_rate()
            self.journal.step, self.journal.has_new_moments = self.step_count, False
        with self.context.local():
            recipe = self.recipe.compiled_with(detached(given, references or self._references()))
        self.course.recipe = replace(recipe, is_from_model=recipe.is_from_model or references is not None)
        self.spares.clear()
        self._outdate()
        if known_as is None:
            self._record_compile({key: value for key, value in given.items() if is_new or key != "optimizer"})

    def infer_from(self, sample: Batch | None) -> None:
        if sample is not self.sample:
            self.sample = sample
            self.spares.clear()
            if self.recipe.infers_loss(sample):
                self._outdate()

    @property
    def step_count(self) -> int:
        return 0 if self._state is None else step_count(self._state.optimizer)

    @property
    def learning_rate(self) -> float:
        return self.read_rate()

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        with self.context.active():
            if rates.change_rate(self._optimizer_state().optimizer, rate) and self._model is not None:
                (self._stepper or Stepper(self._model)).rate_was_replaced()
        self.read_rate()

    def read_rate(self) -> float:
        with self.context.active():
            self.known_rate = rate = rates.current_rate(self._optimizer_state().optimizer)
        return rate

    @property
    def optimizer_name(self) -> str:
        """It needs no turn."""
        return type(core(self._state.optimizer)).__name__ if self._state else "Adam"

    @property
    def has_schedule(self) -> bool:
        """It needs no turn."""
        return self._state is not None and schedule_of(self._state.optimizer) is not None

    def is_optimizer(self, optimizer: Any) -> bool:
        return self._state is not None and optimizer is self._state.optimizer

    def optimizer_bytes(self) -> int:
        if self._state is None:
            return 0
        self._state.gather(self._owners())
        return self._state.counter_bytes + sum(weight.slot_bytes for weight in self.revision.tags)

    def describe(self) -> str:
        """The optimizer and the loss, in a few words. It needs no turn."""
        loss = self.recipe.loss_names(self.sample)
        loss = f"{loss} (inferred)" if loss and self.recipe.infers_loss(self.sample) else loss or "no loss"
        return f"{self.optimizer_name}, {loss}"

    def _optimizer_state(self) -> OptimizerState:
        if self.course.optimizer is None:
            with self.context.active():
                self.course.optimizer = OptimizerState(keras.optimizers.Adam(_DEFAULT_RATE))
        return self.course.optimizer

    def _built_model(self) -> Any:
        if self._model is None:
            self.check_has_layers()
            with self.context.active():
                if self._state is not None:
                    self._state.renew_if_half_built()
                model, layers = build_model(self.revision.checked, self.revision.variables())
                self._model, self.layers = model, layers
                self._watch = ModelWatch(self.revision.checked.graph, layers)
        self._notice_direct_compile()
        if self._stepper is None and (self.recipe.given or self.sample is not None):
            self._compile()
        return self._model

    def _drop_model(self) -> None:
        self._model, self._compiled_with, self._watch, self.layers = None, None, None, {}
        self._outdate()

    def _build_optimizer(self, variables: list[Any]) -> None:
        state = self._optimizer_state()
        if state.optimizer.built:
            return
        bare = [weight for weight in self.revision.tags if not weight.slots]
        try:
            with self.context.active():
                state.build(variables, self._owners())
        except BaseException:
            self._drop_model()
            raise
        self.journal.has_new_moments |= any(weight.slots for weight in bare)

    def _record_compile(self, given: Mapping[str, Any]) -> None:
        with self.context.trying_out():
            self.journal.add(Called("compile", {key: portrait(value, key) for key, value in given.items()}))
        if "optimizer" in given and self.step_count:
            self.journal.add(Unwritten("That optimizer had already trained, and went on with its state."))

    def _compile(self) -> None:
        assert self._model is not None
        if not self.can_compile:
            return
        state = self._optimizer_state()
        with self.context.active():
            if self._lacks_loss_scaling(state.optimizer):
                state.gather(self._owners())
                state.optimizer = keras.optimizers.LossScaleOptimizer(
                    successor(state.optimizer), name="loss_scale_optimizer"
                )
            try:
                self.recipe.compile(self._model, self.layers, self.sample, optimizer=state.optimizer)
            finally:
                self._compiled_with = compilation(self._model)
            if self.revision.checked.graph.model_class and not self.recipe.is_from_model and self._watch:
                self._watch.accept(self._model)  # Its own `compile` may have set attributes.
            state.optimizer = self._model.optimizer  # Keras may have wrapped it in loss scaling.
            rates.count_from_restart(state.optimizer)
            if state.has_history:
                self._build_optimizer(self._model.trainable_variables)
        self._stepper = Stepper(self._model)

    def _lacks_loss_scaling(self, optimizer: Any) -> bool:
        """Keras goes by the model's own policy, which is not its layers' in one that was loaded or edited.

        A training step of the user's would have to scale the loss itself.
        """
        if core(optimizer) is not optimizer or not self.recipe.given.get("auto_scale_loss", True):
            return False
        halves = (each.compute_dtype == "float16" for each in layers_within(self._model)[1:])
        return any(halves) and is_keras_own(self._model, "train_step")

    def catch_up(self) -> None:
        """Takes up what has been done to the model and optimizer directly, and notes it in the journal."""
        self._take_up_layers()
        self._notice_direct_compile()
        self.journal.account_for(self.step_count)

    def _take_up_layers(self) -> None:
        """The model stays the same object. Its traces go, since they hold what it was."""
        if self._model is None or self._watch is None or not (changed := self._watch.changed()):
            return
        before, model = self.revision, self._model
        with refusing("take up what was done to editor.model"):
            with self.context.local():
                graph, layers = describe_model(model, None, nodes_of(before.checked.graph, self.layers), changed)
            with self.context.active():
                checked = check(settled(graph), before.checked)
        after = revision_of(before, checked, variables_in(checked.graph, layers))
        if self._state is not None and compilation(model) is self._compiled_with:
            with self.context.active():
                self._state.gather(self._owners())
                if self._state.has_history and _lacks_slots(after):
                    self._state.note_typical(before.tags)
                self._state.renew()
        self.revision, self.course.recipe = after, self.recipe.after_edit(checked)
        self.layers = {key: each for key, each in layers.items() if key in checked.graph.by_identity or each is model}
        self._watch = ModelWatch(checked.graph, self.layers)
        model.train_function = model.test_function = model.predict_function = None
        self._outdate()
        paths = [checked.graph.paths.get(key, model.name) for key, each in layers.items() if id(each) in changed]
        self.journal.add(Unwritten(f"Your own code changed {some(paths or [model.name])} here, on editor.model."))
        self.on_direct_change(before, after)

    def _references(self) -> dict[int, Reference]:
        return references_to(self.revision.checked.graph, self.layers)

    def _notice_direct_compile(self) -> None:
        """`editor.model.compile(…)` counts as `editor.compile(…)`."""
        if self._model is not None and compilation(self._model) is not self._compiled_with:
            self._take_up_layers()
            self._compiled_with = compilation(self._model)
            self.compile(compile_arguments(self._model) or {}, references=self._references())

    def _outdate(self) -> None:
        self._stepper = None
        self.version += 1

    def _owners(self) -> Owners:
        return [(weight.variable, weight) for weight in self.revision.tags]


def _lacks_slots(revision: Revision) -> bool:
    return any(place.spec.trainable and not revision.weights[key].slots for key, place in revision.places.items())
