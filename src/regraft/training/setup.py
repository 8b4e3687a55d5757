"""What training works with: data, batch size, rate and recipe. Each change is marked and goes into the journal."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from regraft.data.sources import Source
from regraft.errors import refusing
from regraft.training.callbacks import CallbackNotes
from regraft.training.history import History
from regraft.training.journal import Journal, Setting
from regraft.training.live import LiveModel
from regraft.training.marking import SettingMarks
from regraft.training.options import FitOptions
from regraft.training.portraits import given, portrait
from regraft.training.recipe import compile_keywords
from regraft.training.turns import Turns

DEFAULT_BATCH_SIZE = 32


class Setup:
    """`before_step` is called, in a turn, before the first training step of a run and the first after an edit."""

    def __init__(self, live: LiveModel) -> None:
        self.live = live
        self.turns = Turns()
        self.callback_notes = CallbackNotes()
        self.data: Source | None = None
        self.validation_data: Source | None = None
        self.batch_size = DEFAULT_BATCH_SIZE
        self.last_options = FitOptions()
        self.before_step: Callable[[], None] = lambda: None
        self._marks = SettingMarks()

    @property
    def history(self) -> History:
        return self.live.course.history

    @property
    def known_rate(self) -> float | None:
        """The learning rate as of the last change or epoch. It needs no turn, and reads nothing from the device."""
        return self.live.known_rate

    @property
    def journal(self) -> Journal:
        return self.live.journal

    def open_journal(self) -> None:
        """What came before is part of opening the editor."""
        self.live.journal = Journal(self.journal.prologue, self.live.step_count)

    def adopt(self, *sources: Source | None) -> None:
        """For data to train or validate on. The caller holds a turn."""
        recipe = self.live.recipe
        for source in sources:
            recipe = recipe.knowing_columns_of(source)
            recipe.adopt(source)
            recipe.check(source)
        self.live.course.recipe = recipe

    def set_data(self, source: Source | None, origin: Any = None) -> None:
        """`origin` is the data as it was given."""
        with self.turns.take():
            self.adopt(source)
            self.data, self.last_options = source, replace(self.last_options, x=None, sample_weight=None)
            self.live.infer_from(source.sample if source else None)
            self._record_data("data", source, origin)

    def set_validation_data(self, source: Source | None, origin: Any = None) -> None:
        with self.turns.take():
            self.adopt(source)
            self.validation_data, self.last_options = source, replace(self.last_options, validation_data=None)
            self._record_data("validation_data", source, origin)

    def set_batch_size(self, batch_size: int) -> None:
        with self.turns.take():
            if batch_size != self.batch_size:
                self._mark("Batch size", batch_size)
            self.batch_size, self.last_options = batch_size, replace(self.last_options, batch_size=None)
            self.journal.add(Setting("batch_size", batch_size))

    def set_learning_rate(self, rate: Any) -> tuple[float, float]:
        """Returns the rate before and after."""
        with self.turns.take():
            old, was_scheduled = self.live.learning_rate, self.live.has_schedule
            self.live.learning_rate = rate
            new = self.live.learning_rate
            self.journal.add(Setting("learning_rate", portrait(rate, "learning_rate")))
            if self.live.has_schedule:
                self._mark("Learning rate", type(rate).__name__)
            elif was_scheduled or new != old:
                self._mark("Learning rate", f"{new:g}")
        return old, new

    def compile(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        with self.turns.take(), refusing("compile"), self.live.context.active():
            keywords = compile_keywords(args, kwargs)
            self.live.recipe.check_outputs_are_named(keywords)
            live, optimizer = self.live, keywords.get("optimizer")
            is_new, loss = (
                optimizer is not None and not live.is_optimizer(optimizer),
                live.recipe.loss_names(live.sample),
            )
            live.compile(keywords)
            if is_new:
                self._mark("Optimizer", live.optimizer_name)
            if (new_loss := live.recipe.loss_names(live.sample)) != loss:
                self._mark("Loss", new_loss)

    def _record_data(self, name: str, source: Source | None, origin: Any) -> None:
        stand_in = given(source if origin is None else origin, name, f"what was assigned to editor.{name}")
        self.journal.add(Setting(name, None if source is None else stand_in))

    def _mark(self, setting: str, value: object) -> None:
        if not self.journal.in_callback:
            self._marks.changed(self.history, setting, value, self.live.step_count)
