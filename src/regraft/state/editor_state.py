"""The one owner of an editor's state. Everything above it reads from here, and changes the model through `commit`."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import keras

from regraft.data.ports import Ports
from regraft.data.preprocessing import Preprocessing, preprocessed
from regraft.data.sources import Batch, Source
from regraft.errors import EditError, cause_of, refusing
from regraft.graph.flops import DataShapes, flops_remark, has_open_sizes, total_flops
from regraft.graph.layer_paths import Selection
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph, Node, Reference
from regraft.model import out_of_memory
from regraft.model.compilation import compile_arguments, detached
from regraft.model.describe import LiveLayers, references_to
from regraft.model.internals import inner_optimizer
from regraft.model.keras_context import KerasContext
from regraft.model.optimizer_attributes import MAIN, optimizers_in, steps_with_main
from regraft.model.optimizers import is_multi, optimizer_like, step_count
from regraft.model.out_of_memory import OutOfMemoryRetry
from regraft.model.steps import Stepper
from regraft.repair.refit_origin import RefitOrigin
from regraft.report import Report, ReportedFlops
from regraft.state import learning_rate
from regraft.state.built_model import BuiltModel, CompiledStepCache
from regraft.state.checkpoints import Checkpoints, Snapshot
from regraft.state.compile_settings import CompileSettings
from regraft.state.fit_options import FitOptions
from regraft.state.history import History, SettingMarks
from regraft.state.journal import (
    Called,
    Edited,
    Journal,
    Prologue,
    Unwritten,
    recorded_value,
)
from regraft.state.locking import StateLock, hear_idle_interrupts, indivisible, raise_held, uninterrupted
from regraft.state.plan import PROGRESS, Event, PendingEdits, Plan, changed_traits, title_of
from regraft.state.rollback_values import RollbackValues
from regraft.state.run_control import Progress, RunControl
from regraft.state.traces import Traces
from regraft.state.training_state import CallbackNotes, TrainingState
from regraft.weights.optimizer_set import DEFAULT_RATE, OptimizerSet
from regraft.weights.optimizer_slots import OptimizerState, Owners, slot_optimizer
from regraft.weights.revision import Revision, report_change, restored_in
from regraft.weights.weight_cache import Removal, SnapshotWeight, Weight, WeightCache

DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Memory:
    """What an editor holds on its device.

    Attributes:
        live_bytes: The model's weights.
        cached_bytes: What is kept for undo and checkpoints and, during training, against NaN.
        optimizer_bytes: The optimizer's state.
        device: The device's name, such as `"gpu:0"`.
    """

    live_bytes: int
    cached_bytes: int
    optimizer_bytes: int
    device: str


class EditorState:
    """Whoever changes it, or touches the model, the weights or the optimizer, does so within `locked`.

    Its attributes can be read at any time, so that the page is drawn while a step runs.

    Attributes:
        pending: The edits of the open `editor.batch()`, whose thread holds the lock.
        run: The present run of training, or else the latest.
        traces: Those of the present model's steps that are under way, or that no step has taken up yet.
        sample: The data from which a loss is inferred.
        known_rate: The learning rate when it was last set or read from the device.
        known_objects: By name, the layers so far that a config alone cannot make again.
        refit_origin: The model before the latest run of edits, which the next one may continue.
        file_stem: The name of the file that was opened, without its suffix.
        has_page: Whether a widget shows the errors and warnings of training in the background.
        version: Goes up as the last step of each commit.
        model_version: Goes up whenever a `Stepper` that was handed out is no longer the right one.
        architecture: Goes up with every edit other than freezing and unfreezing.
    """

    def __init__(
        self, revision: Revision, cache: WeightCache, context: KerasContext, training: TrainingState | None = None
    ) -> None:
        self.lock = StateLock()
        self.listeners: list[Callable[[Event], None]] = []
        self.revision, self.cache, self.context = revision, cache, context
        self.training = training or TrainingState(CompileSettings.of(revision.checked))
        self.journal = Journal(Prologue.of(revision.checked.graph))
        self.checkpoints = Checkpoints(cache, context, self.journal)
        self.undoable: list[Plan] = []
        self.redoable: list[Plan] = []
        self.pending: PendingEdits | None = None
        self.last_report: Report | None = None
        self.run = RunControl(self.lock)
        self.rollback_values = RollbackValues()
        self.traces = Traces(self.lock, self._tell_of_traces)
        weakref.finalize(self, self.traces.clear)
        self.memory_retry = OutOfMemoryRetry(context.device, self._clear_device, not context.has_several_workers)
        self.data: Source | None = None
        self.validation_data: Source | None = None
        self.sample: Batch | None = None
        self.batch_size, self.repair = DEFAULT_BATCH_SIZE, True
        self.last_options, self.callback_notes = FitOptions(), CallbackNotes()
        self.known_rate = DEFAULT_RATE
        self.known_objects: dict[str, Node] = {}
        self.refit_origin: RefitOrigin | None = None
        self.file_stem = ""
        self.has_page = False
        self.version = self.model_version = self.architecture = 0
        self._events: list[Event] = []
        self._built: BuiltModel | None = None
        self._compiled_steps = CompiledStepCache()
        self._selection = Selection((), revision.checked.graph)
        self.setting_marks = SettingMarks()
        if self.optimizers.states:
            self.read_rate()
        cache.scale_budget(revision.live_bytes)
        self._remember_objects()
        hear_idle_interrupts(self)

    @staticmethod
    def resumed(snapshot: Snapshot, cache: WeightCache, context: KerasContext) -> "EditorState":
        """That of a new editor, which goes on from the snapshot."""
        context.draws = snapshot.draws
        with context.active():
            return EditorState(snapshot.new_revision(context), cache, context, snapshot.training.copy())

    @property
    def compile_settings(self) -> CompileSettings:
        return self.training.compile_settings

    @property
    def optimizers(self) -> OptimizerSet:
        return self.training.optimizers

    @property
    def preprocessing(self) -> Preprocessing | None:
        return Preprocessing.of(self.revision.checked.graph, lambda key: self.revision.weights[key].variable)

    @property
    def history(self) -> History:
        return self.training.history

    @property
    def layers(self) -> LiveLayers:
        """Those of the model, once it is built."""
        return self._built.layers if self._built else {}

    @property
    def selected(self) -> tuple[str, ...]:
        return self._selection.moved_to(self.revision.checked.graph).names

    @property
    def progress(self) -> Progress:
        """That of the run. While none trains, a step may be compiling all the same."""
        progress = self.run.progress
        return (
            replace(progress, compiling=True) if progress.state != "training" and self.traces.are_at_work else progress
        )

    @property
    def has_trace(self) -> bool:
        return bool(self._built and self._built.stepper and self._built.stepper.has_trace)

    def is_changed_directly(self) -> bool:
        """Whether the model is other than a new one would be, as after a callback that has set a layer's attribute."""
        built = self._built
        return bool(built and (built.was_compiled_directly or built.optimizers_set_directly() or built.watch.changed()))

    def _tell_of_traces(self) -> None:
        if self.has_page and self.run.progress.state != "training":
            self.tell_listeners(PROGRESS)

    def graph(self) -> Graph:
        """The present graph or, for the thread that is in a batch, the batch's."""
        return self.pending.graph if self.lock.is_mine and self.pending else self.revision.checked.graph

    def check_has_layers(self) -> None:
        if self.revision.checked.graph.is_bare:
            raise EditError("there are no layers yet. Add one with editor.insert, or with + in the widget.")

    def data_shapes(self, checked: CheckedGraph) -> DataShapes:
        """For counting the FLOPs of a model with open sizes. Empty if it has none, or the data does not fit."""
        if self.sample is None or checked.graph.has_parts or not has_open_sizes(checked):
            return ()
        ports = Ports.of(checked.graph, checked.graph.inputs, self.compile_settings.inputs)
        try:
            arrays = keras.tree.flatten(ports.arranged(self.sample.x, "inputs"))
        except EditError:
            return ()
        return [tuple(getattr(each, "shape", ())) for each in arrays]  # An optional input may be None.

    def flops_between(self, before: Revision, after: Revision) -> ReportedFlops:
        old, new = ((each.checked, self.data_shapes(each.checked)) for each in (before, after))
        with self.context.local():
            return ReportedFlops(
                flops_before=total_flops(*old), flops_after=total_flops(*new), _flops_remark=flops_remark(*new)
            )

    def interrupt(self) -> None:
        self.run.interrupt()

    # The lock and the events

    @contextmanager
    def locked(self, *, after_others: bool = False) -> Iterator[None]:
        """Holds the lock, and holds back an interrupt. Afterwards, listeners hear of what has changed in here."""
        events: list[Event] = []
        with uninterrupted():
            try:
                with self.lock.held(after_others):
                    try:
                        yield
                    finally:
                        if self._events and self.lock.depth == 1:
                            events, self._events = self._events, []
            finally:
                if events:
                    self._tell_each(events)

    @contextmanager
    def outside_batch(self, action: str) -> Iterator[None]:
        """Holds the lock for something that cannot be part of a batch."""
        with self.locked(), refusing(action):
            if self.pending is not None:
                raise EditError("a batch is open.")
            self.catch_up()
            yield

    def publish(self, event: Event) -> None:
        """Listeners have locks of their own, under which user code may want this one. So they wait until it is free."""
        if self.lock.is_mine:
            self._events.append(event)
        else:
            self.tell_listeners(event)

    def select(self, names: tuple[str, ...]) -> None:
        """It needs no lock, so a click does not wait for a step."""
        old, self._selection = self.selected, Selection.of(names, self.revision.checked.graph)
        if old != names:
            self.tell_listeners(Event(traits={"selected": (old, names)}))

    def _tell_each(self, events: list[Event]) -> None:
        """An observer that raises does not keep a later event from being told."""
        with ExitStack() as in_order:
            for event in reversed(events):
                in_order.callback(self.tell_listeners, event)

    def tell_listeners(self, event: Event) -> None:
        """At once, even in a batch, as the observers of a trait that has just been assigned expect."""
        with uninterrupted():
            for listener in list(self.listeners):
                listener(event)
        if event.revisions:
            self.cache.collect()
            out_of_memory.count_edit()
            out_of_memory.collect_if_due(before_trace=False)

    # Changing the model

    def commit(self, plan: Plan) -> Report:
        """Puts a plan in force, whole or not at all. Its maker has held the lock since it called `catch_up`."""
        flops = self.flops_between(self.revision, plan.revision)
        raise_held()  # An interrupt that has come so far cancels the change. A later one waits until it is made.
        with indivisible():
            before, after, training = self.revision, plan.revision, self.training
            title, selected, restored = title_of(plan.full_action), self.selected, restored_in(after, self.cache)
            removal = Removal(self.journal.step, training.token, whole=plan.training is not None)
            traits = self._keep_model(plan) if plan.kind == "direct" else self._replace_model(plan)
            self.cache.scale_budget(after.live_bytes)
            leaving = {weight: tag for weight, tag in before.tags.items() if weight not in after.tags}
            if self.cache.exchange(leaving, restored, {tag: weight for weight, tag in after.tags.items()}, removal):
                self._compiled_steps.drop_offloaded()
            self.checkpoints.keep_to_budget()
            self._remember_objects()
            self.journal.add(plan.entry)
            self._selection = self._selection.moved_to(after.checked.graph)
            traits = changed_traits(selected=(selected, self.selected), **traits)
            report = plan.report or report_change(title, before, after, flops, restored, plan.notes, plan.report_groups)
            if plan.kind != "direct":
                traits, self.last_report = {"last_report": (self.last_report, report), **traits}, report
                if plan.training is None:
                    training.history.mark(title, [report._params_row(), *report._rows()])
            self.version += 1
            self.publish(Event((before, after), traits))
            return report

    def catch_up(self) -> None:
        """Takes up what has been done to the model and optimizer directly, and notes it in the journal."""
        with self.locked():
            self._take_up_layers()
            self._take_up_compile()
            self._take_up_preprocessor()
            self.journal.account_for(self.training.step_count)

    def _replace_model(self, plan: Plan) -> dict[str, tuple[Any, Any]]:
        before, training, draws, traits = self.revision, self.training, self.context.draws, {}
        self.memory_retry.attempt(lambda: self._release_model(plan))
        self.checkpoints.note_edit(plan.full_action, before, training, plan.earlier_draws or draws)
        if plan.training is not None:
            self.run.stop(waits=False)  # What is left of a run goes into the training state that it began in.
            rate = self.read_rate()
            plan.training.compile_settings = replace(
                plan.training.compile_settings,
                columns={**self.compile_settings.columns, **plan.training.compile_settings.columns},
            )
            self.training, self.context.draws = plan.training, plan.draws
            self.journal.step, traits["learning_rate"] = self.training.step_count, (rate, self.read_rate())
        self._use_revision(plan.revision)
        self.architecture += not plan.same_architecture
        with self.context.active():
            self._built = self._compiled_steps.take(self.revision, self.training)
        self.revision.set_trainable()
        kind: Literal["undo", "redo"] = "redo" if plan.kind == "undo" else "undo"
        back = Plan(
            plan.action,
            before,
            Edited(kind),
            kind,
            plan.same_architecture,
            training=plan.training and training,
            draws=plan.training and draws,
            start=self.revision,
            origin=self.refit_origin,
        )
        self.refit_origin = plan.origin
        self._add_undo_step(plan, back)
        return traits

    def _release_model(self, plan: Plan) -> None:
        """The part of a commit that allocates, and so may fail."""
        self.cache.bring_back(plan.revision.tags)  # A first try that ran out of memory has offloaded them again.
        self._hand_over_slots(None if plan.training else plan.revision)
        if self._built is not None:
            self._compiled_steps.keep(self.revision, self._built, self.compile_settings)
        self._built = None
        self._outdate_steps()

    def _keep_model(self, plan: Plan) -> dict[str, tuple[Any, Any]]:
        assert self._built is not None and plan.layers is not None
        if not self._built.was_compiled_directly and not self._built.optimizers_set_directly():
            self._hand_over_slots(plan.revision)
        self._use_revision(plan.revision)
        self._built.accept_layers(plan.revision, plan.layers)
        self.refit_origin = None
        self._outdate_steps()
        return {}

    def _use_revision(self, revision: Revision) -> None:
        settings = self.compile_settings.after_edit(revision.checked)
        self.revision, self.training.compile_settings = revision, settings

    def _hand_over_slots(self, next_revision: Revision | None) -> None:
        """An optimizer serves one set of variables, so the weights take their slots, and new optimizers follow."""
        with self.context.active():
            if self._built is not None:
                self.optimizers.gather(self._owners())
            for each in self.optimizers:
                if next_revision is not None and each.has_history and _lacks_slots(next_revision):
                    each.note_typical(self.revision.tags)
            if self._built is not None:
                self.optimizers.renew()

    def _add_undo_step(self, plan: Plan, back: Plan) -> None:
        for earlier in (*self.undoable[-1:], *self.redoable[-1:]):  # `back` stays ready, since it often comes next.
            if earlier.revision is not plan.revision:
                earlier.revision.drop_derived()
        if plan.kind == "edit":
            self.redoable.clear()
        else:
            (self.undoable if plan.kind == "undo" else self.redoable).pop()
        (self.undoable if back.kind == "undo" else self.redoable).append(back)

    def _take_up_layers(self) -> None:
        if self._built is not None and (plan := self._built.direct_change(self.revision, self.context)):
            self.commit(plan)

    def _take_up_compile(self) -> None:
        """`editor.model.compile(…)` counts as `editor.compile(…)`."""
        if (built := self._built) is None:
            return
        if (held := built.optimizers_set_directly()) or built.was_compiled_directly:
            self._take_up_layers()
            was_compiled = built.was_compiled_directly
            built.accept_compilation()
            if was_compiled:
                self.use_compile_arguments(
                    compile_arguments(built.model) or {}, references=self._references(), held=held
                )
            else:
                self.journal.account_for(self.training.step_count)
                self._use_optimizers(held, built.model)
            if held.keys() - ({MAIN} if was_compiled else set()):
                self.journal.add(Unwritten("Your own code gave editor.model other optimizers here."))

    def _take_up_preprocessor(self) -> None:
        preprocess, before = self.preprocessing, self.last_options.x or self.data
        self.data, self.validation_data = (
            each and preprocessed(each, preprocess) for each in (self.data, self.validation_data)
        )
        self.last_options = self.last_options.under(preprocess)
        if (source := self.last_options.x or self.data) and source is not before:
            with suppress(EditError):  # Whatever uses the data says why it does not fit.
                self.infer_from(source.sample)

    def _remember_objects(self) -> None:
        for _, node in self.revision.checked.graph.walk():
            if node.objects or (node.original and not node.original.is_its_config):
                self.known_objects[node.name] = node

    # The Keras model and optimizer, which are built when someone needs them

    def model(self) -> Any:
        return self.memory_retry.attempt(self._build_and_compile).model

    def optimizer(self) -> Any:
        """The model's optimizer, built unless its step has no use for it."""
        self.memory_retry.attempt(lambda: self._build_optimizer(self.model()))
        return self.optimizers.main().optimizer

    def stepper(self) -> Stepper:
        if (stepper := self.memory_retry.attempt(self._build_and_compile).stepper) is None:
            raise EditError(self.compile_settings.why_it_cannot_train)
        return stepper

    def gather_slots(self) -> set[str]:
        """Hands each weight its slots. Returns the keys of those that hold a version of the weight itself."""
        self._take_up_compile()
        self.optimizers.gather(self._owners())
        return self.optimizers.weight_like_slots

    def read_rate(self) -> float:
        with self.context.active():
            first, *_ = self.optimizers.at_work or [self.optimizers.main()]
            self.known_rate = learning_rate.current_rate(first.optimizer)
        return self.known_rate

    def snapshot(self, known: dict[Weight, SnapshotWeight] | None = None) -> Snapshot:
        """`known` has the values of some weights, and gets those of the others."""
        self.catch_up()
        self.gather_slots()
        with self.context.local():
            weights = self.checkpoints.weight_snapshots.take(self.revision, known)
            return Snapshot(weights, self.training.copy(), self.context.draws)

    def memory(self) -> Memory:
        with self.locked():
            self.optimizers.gather(self._owners())
            optimizer_bytes = sum(each.counter_bytes for each in self.optimizers)
            optimizer_bytes += sum(weight.slot_bytes for weight in self.revision.tags)
            cached = self.cache.cached_bytes + self.checkpoints.device_bytes + self.rollback_values.device_bytes
            return Memory(self.revision.live_bytes, cached, optimizer_bytes, self.context.device)

    def _build_and_compile(self) -> BuiltModel:
        if (built := self._built) is None:
            self.check_has_layers()
            with self.context.active():
                if any(each.is_half_built for each in self.optimizers):
                    self.optimizers.renew()
                built = self._built = BuiltModel(self.revision)
        self._take_up_compile()
        if built.stepper is None:
            # If the labels do not match the outputs, the model still predicts, and training says why it cannot.
            can_train = self.compile_settings.resolves(self.sample)
            with self.context.active():
                if can_train:
                    self._compile(built)
                with self._dropping_model_on_failure():
                    built.take_optimizers(self.optimizers, self._owners())
            if can_train and self.optimizers.main().has_history:
                self._build_optimizer(built.model)
            built.stepper = Stepper(built.model) if can_train else None
        return built

    def _compile(self, built: BuiltModel) -> None:
        built.compile(self.compile_settings, self.sample, self.optimizers.main(), self._owners())
        made = optimizers_in(built.model).items()  # By its class's `compile`.
        if new := {path: each for path, each in made if path not in self.optimizers.attributes}:
            self._use_optimizers(new, built.model)

    def _build_optimizer(self, model: Any) -> None:
        with self.context.active():
            if (main := self.optimizers.main()).optimizer.built or self.optimizers.is_main_idle:
                return
            bare = [weight for weight in self.revision.tags if not weight.slots]
            with self._dropping_model_on_failure():
                main.build(model.trainable_variables, self._owners())
        self.journal.has_new_moments |= any(weight.slots for weight in bare)

    @contextmanager
    def _dropping_model_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._outdate_steps()
            self._built = None
            raise

    def _outdate_steps(self) -> None:
        if self._built is not None:
            self._built.stepper = None
        self.traces.clear()
        self.model_version += 1

    def _clear_device(self) -> None:
        self._compiled_steps.clear()
        self.traces.clear()
        self.rollback_values.on_host = self.run.is_running
        self.checkpoints.clear_device(self.rollback_values)

    def _owners(self) -> Owners:
        return [(weight.variable, weight) for weight in self.revision.tags]

    def _references(self) -> dict[int, Reference]:
        return references_to(self.revision.checked.graph, self.layers)

    # For `settings`, which holds the lock

    def use_rate(self, rate: Any) -> float:
        with self.context.active():
            if learning_rate.change_rates(self.optimizers, rate) and self._built:
                (self._built.stepper or Stepper(self._built.model)).rate_was_replaced()
        return self.read_rate()

    def check_data(self, source: Source | None, *, is_new_for_training: bool, name: str = "") -> None:
        """Refuses data to train or validate on that does not fit, and ties the rest to the inputs and outputs."""
        before = self.compile_settings
        settings = before.knowing_columns_of(source)
        settings.adopt(source)
        if source is not None and is_new_for_training:
            settings = replace(settings, choices=settings.choices.for_new_data(source.sample.y, settings.outputs))
        settings.check(source, name=name)
        self.training.compile_settings = settings
        if settings.choices.chosen != before.choices.chosen:
            self.use_settings(settings)

    def use_settings(self, settings: CompileSettings) -> None:
        self.training.compile_settings = settings
        self._compiled_steps.clear()
        self._outdate_steps()

    def infer_from(self, sample: Batch | None) -> None:
        if sample is not self.sample:
            self.sample = sample
            self._compiled_steps.clear()
            if self.compile_settings.infers_loss(sample):
                self._outdate_steps()

    def go_on_from(self, model: Any, known_as: Owners, references: Mapping[int, Reference], *, copy: bool) -> None:
        """Takes over the optimizers and the compile settings of the model that it was opened with."""
        self._use_optimizers(optimizers_in(model), model, partial(OptimizerState.taken_from, copy=copy), known_as)
        if given := compile_arguments(model):
            self._use_arguments(given, references)

    def compile_by_class(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Calls the `compile` of the model's own class, and takes up what that sets."""
        model = self.model()
        with self.context.without_side_effects():
            values = [recorded_value(each, "argument") for each in args]
            entry = Called("compile", {key: recorded_value(each, key) for key, each in kwargs.items()}, tuple(values))
        try:
            model.compile(*args, **kwargs)
            _check_rates(keras.tree.flatten(optimizers_in(model)))
        except Exception as error:  # The user's code. It may have set some attributes, so that model goes.
            self._hand_over_slots(None)
            self._outdate_steps()
            self._built = None
            raise EditError(cause_of(error)) from error
        with self.journal.written_as(entry):
            self.catch_up()

    def use_compile_arguments(
        self,
        arguments: Mapping[str, Any],
        *,
        references: Mapping[int, Reference] | None = None,
        held: Mapping[str, Any] | None = None,
    ) -> None:
        """A new optimizer starts afresh, or from its own state.

        Arguments that are read off the model come with `references` to its parts, and the other optimizers `held`.
        """
        self.journal.account_for(self.training.step_count)
        is_new = self.training.is_new_optimizer(arguments.get(MAIN))
        with self.context.without_side_effects():
            kept = {key: recorded_value(value, key) for key, value in arguments.items() if is_new or key != MAIN}
        if changed := {**(held or {}), **({MAIN: arguments[MAIN]} if is_new else {})}:
            self._use_optimizers(changed, self._built and self._built.model)
        self._use_arguments(arguments, references)
        if self.optimizers.is_main_idle:
            kept.pop(MAIN, None)
        self.journal.add(Called("compile", kept))
        self.publish(Event())
        if is_new and step_count(self.optimizers.main().optimizer):
            self.journal.add(Unwritten("That optimizer had already trained, and went on with its state."))

    def _use_arguments(self, arguments: Mapping[str, Any], references: Mapping[int, Reference] | None) -> None:
        with self.context.local():
            settings = self.compile_settings.compiled_with(detached(arguments, references or self._references()))
        self.use_settings(replace(settings, is_from_model=settings.is_from_model or references is not None))

    def _use_optimizers(
        self,
        changed: Mapping[str, Any],
        model: Any | None,
        make: Callable[[Any, str, Owners], OptimizerState] = OptimizerState.chosen,
        known_as: Owners | None = None,
    ) -> None:
        """`changed` are the attributes of `model` that hold others. `known_as` is for those that served another."""
        earlier, owners = self.optimizers, known_as or self._owners()
        held = {path: each for path, each in {**earlier.held(), **changed}.items() if each is not None}
        with self.context.active():
            _check_rates(keras.tree.flatten(changed))
            # On stand-ins, since one that is refused must leave the weights their slots.
            trial = [(variable, Weight(weight.variable)) for variable, weight in owners]
            optimizers = earlier.holding(held, trial, lambda optimizer, name: make(optimizer, name, trial))
            staying = optimizers.staying_from(earlier)
            self.cache.forget_slots(self.training.token, lambda key: slot_optimizer(key) in staying)
            for weight in self.revision.tags:
                weight.slots = {key: slot for key, slot in weight.slots.items() if slot_optimizer(key) in staying}
                weight.skips_decay &= staying
                weight.guessed_moments &= bool(weight.slots)
            for (_, weight), (_, taken) in zip(owners, trial, strict=True):
                weight.slots.update(taken.slots)
                weight.skips_decay |= taken.skips_decay
            if model is not None:
                optimizers.is_main_idle = optimizers.has_others and not steps_with_main(model)
            self.training.optimizers = optimizers
        self._compiled_steps.clear()
        self._outdate_steps()
        if optimizers.states:
            self.read_rate()
        self.journal.step, self.journal.has_new_moments = self.training.step_count, False


def _check_rates(optimizers: list[Any]) -> None:
    """A schedule that gives no number is refused now, and not in the middle of a later edit."""
    for each in filter(None, optimizers):
        if is_multi(each):
            _check_rates(inner_optimizer(each).optimizers)
        else:
            learning_rate.current_rate(optimizer_like(each))


def _lacks_slots(revision: Revision) -> bool:
    return any(place.spec.trainable and not revision.weights[key].slots for key, place in revision.places.items())
