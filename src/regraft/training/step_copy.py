"""A step that is traced on a copy of the editor's model, and then given that model's variables.

Layers hold state while they are called, so none may be traced while another thread uses it. The copy comes from the
revision, and takes nothing from the model or its optimizer's slots. So it changes nothing that a script could see.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from regraft.backend import backend
from regraft.model import out_of_memory
from regraft.model.build import build_model
from regraft.model.compilation import normalizers, traced_settings
from regraft.model.config_names import is_stock
from regraft.model.internals import (
    held_value,
    inner_optimizer,
    layers_within,
    optimized_weights,
    rate_of,
    running_totals,
    skips_weight_decay,
    take_built_metrics,
    thread_settings,
)
from regraft.model.optimizer_attributes import MAIN
from regraft.model.optimizers import build_optimizer, optimizer_like, rate_variable, set_rate
from regraft.model.step_functions import ModelStep, StepInput, is_keras_own, is_traced
from regraft.model.steps import Stepper, reads_rate_variable
from regraft.model.users_code import has_users_code
from regraft.model.variables import holding
from regraft.state.editor_state import EditorState
from regraft.weights.optimizer_set import DEFAULT_RATE


def can_be_copied(state: EditorState) -> bool:
    """Not where a step may build optimizers, or has a loss that calls the model's layers, or spans devices."""
    if not state.optimizers.is_plain or state.compile_settings.uses:
        return False
    if state.context.strategy is not None or keras.distribution.distribution() is not None:
        return False
    parts = (part for each in state.optimizers for part in (each.optimizer, inner_optimizer(each.optimizer)))
    return all(is_stock(type(part)) and not _has_other_update(part) for part in parts)


def _has_other_update(optimizer: Any) -> bool:
    return not vars(optimizer).keys().isdisjoint(("apply", "apply_gradients", "update_step", "scale_loss"))


class StepCopy:
    """It is made and handed over under the editor's lock, and prepared without it."""

    def __init__(
        self, state: EditorState, given: StepInput, model: Any | None, earlier: ModelStep | None = None
    ) -> None:
        """`model` is the editor's, or None ahead of a run. `earlier` has been handed over, and meets another shape."""
        self.given, self._step, self._is_handed_over = given, earlier, earlier is not None
        self._context, self._checked = state.context, state.revision.checked
        self._settings, self._sample = state.compile_settings, state.sample
        self._thread_settings = thread_settings(), backend.thread_settings()
        self._is_ahead, self._jit_compile = model is None, None if model is None else model.jit_compile
        if earlier is not None:
            self._of_keras = getattr(model, f"{given.kind}_function")
            return
        variables = state.revision.variables()
        copies = {id(each): holding(each, backend.same_storage(held_value(each))) for each in variables.values()}
        self._variables = {key: copies[id(each)] for key, each in variables.items()}
        main = state.optimizers.states.get(MAIN)
        with state.context.active():
            self._optimizer = optimizer_like(main.optimizer) if main else keras.optimizers.Adam(DEFAULT_RATE)
        self._no_decay = [
            copies[id(weight.variable)]
            for weight in state.revision.tags
            if MAIN in weight.skips_decay or (main and skips_weight_decay(main.optimizer, weight.variable))
        ]

    def prepare(self, between_operations: Callable[[], None]) -> None:
        out_of_memory.collect_if_due(before_trace=True)
        with self._thread_settings[0], self._thread_settings[1], self._context.active():
            if self._step is None and (model := self._compiled_copy(between_operations)) is not None:
                self._step = ModelStep(model, self.given)
            if self._step is not None:
                self._step.prepare(self.given, between_operations)

    def is_for(self, state: EditorState, given: StepInput) -> bool:
        is_same = self._settings.compiles_like(state.compile_settings) and self._sample is state.sample
        return is_same and _form_of(self.given) == _form_of(given)

    def hand_to(self, stepper: Stepper) -> bool:
        """False, if the stepper's own model would now be traced otherwise."""
        if self._step is None or self._step.traced.calls_python:  # That would read and write the copy's attributes.
            return False
        if self._is_handed_over:
            if getattr(stepper.model, f"{self.given.kind}_function") is not self._of_keras:
                return False
        else:
            with stepper.rate_in_effect() if self.given.kind == "train" else self._context.active():
                if (pairs := _paired_variables(self._step.model, stepper.model)) is None:
                    return False
                self._step.traced.bind(stepper.model, pairs)
        stepper.set_function(self.given, self._step)
        return True

    def _compiled_copy(self, between_operations: Callable[[], None]) -> Any | None:
        """None where it would not be traced, or not yet: see `trace_ahead`."""
        if self._is_ahead and has_users_code(self._checked.graph):
            return None
        model, layers = build_model(self._checked, self._variables, may_draw=not self._is_ahead)
        between_operations()
        updates = self.given.kind == "train" or not is_keras_own(model, "test_step")
        self._settings.compile(model, layers, self._sample, optimizer=self._optimizer if updates else None)
        if self._jit_compile is not None:
            model.jit_compile = self._jit_compile
        if not is_traced(model, self.given.kind):
            return None
        if updates:
            self._build_optimizer(model, between_operations)
        return model

    def _build_optimizer(self, model: Any, between_operations: Callable[[], None]) -> None:
        @functools.cache
        def slot(place: int, kind: str) -> Any:
            between_operations()
            return holding(weights[place], backend.stand_in(held_value(weights[place])))

        weights = model.trainable_variables
        places = {id(weight): place for place, weight in enumerate(weights)}
        if self.given.kind == "train" and reads_rate_variable(model) and rate_variable(model.optimizer) is None:
            set_rate(model.optimizer, 0.0)
        if weights:
            no_decay = [each for each in self._no_decay if id(each) in places]
            build_optimizer(
                model.optimizer,
                weights,
                no_decay,
                lambda of, kind: None if of is None else slot(places[id(of)], kind),
                {},
            )


def _form_of(given: StepInput) -> object:
    parts = keras.tree.flatten_with_path(given.data)
    return given.key, given.full_rows, [(path, part is None or (tuple(part.shape), part.dtype)) for path, part in parts]


def _paired_variables(copy: Any, model: Any) -> list[tuple[Any, Any]] | None:
    """Each of the copy's with the model's, or None if the two differ in anything that a trace holds."""
    if bool(copy.jit_compile) != bool(model.jit_compile) or not _have_same_statistics(copy, model):
        return None
    if copy.optimizer is not None and _update_of(copy) != _update_of(model):
        return None
    take_built_metrics(model, copy)
    ours, theirs = (
        [*each.variables, *running_totals(each, like=copy), *(each.optimizer.variables if copy.optimizer else ())]
        for each in (copy, model)
    )
    is_alike = [(each.shape, each.dtype) for each in ours] == [(each.shape, each.dtype) for each in theirs]
    return list(zip(ours, theirs, strict=True)) if is_alike else None


def _have_same_statistics(*models: Any) -> bool:
    ours, theirs = (
        [
            keras.ops.convert_to_numpy(each)
            for layer in normalizers(layers_within(model))
            for each in (layer.mean, layer.variance)
        ]
        for model in models
    )
    return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))


def _update_of(model: Any) -> object:
    optimizer, inner = model.optimizer, inner_optimizer(model.optimizer)
    places = {id(each): place for place, each in enumerate(model.variables)}
    weights = [(places.get(id(each)), skips_weight_decay(inner, each)) for each in optimized_weights(inner)]
    schedule = None if rate_variable(inner) is not None else rate_of(inner)
    return type(inner), traced_settings(optimizer), getattr(optimizer, "dynamic_growth_steps", None), schedule, weights
