"""`Editor`, the public face of regraft. It delegates."""

from __future__ import annotations

import gc
import json
import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import traitlets

from regraft.data.sources import source_of
from regraft.editing.batches import assign_config, open_batch, present_config
from regraft.editing.edit_methods import Edits, Preview
from regraft.editing.size_methods import SizeEdits
from regraft.editing.undo import undo_or_redo
from regraft.editor.insight_methods import Insights
from regraft.editor.traits import Delegated, announce, is_observed
from regraft.editor.version_methods import Versions
from regraft.errors import EditError, refusing
from regraft.files.loading import open_any
from regraft.graph.layer_paths import as_names, listed_paths
from regraft.graph.model_config import config_text
from regraft.report import Report
from regraft.state import opening
from regraft.state.editor_state import DEFAULT_BATCH_SIZE, EditorState, Memory
from regraft.state.fit_options import FitOptions
from regraft.state.plan import BatchResult, Event
from regraft.state.settings import (
    compile_model,
    set_batch_size,
    set_data,
    set_learning_rate,
    set_repair,
)
from regraft.training import evaluation, runs
from regraft.training.tracing import trace_ahead
from regraft.versions import forking
from regraft.versions.script import script_of
from regraft.widget.editor_widget import EditorWidget


class Editor(Edits, SizeEdits, Insights, Versions, traitlets.HasTraits):
    """A Keras model that can be edited and trained in turn, or both at once. Display it to see its graph.

    Layers go by name, as `layers` lists them. An edit happens whole or not at all, and between two batches.

    `config`, `last_report`, `selected`, `batch_size`, `learning_rate` and `repair` are traits: `observe` them, or link
    them to other widgets. As a context manager, an editor closes at the end of the block.

    Args:
        source: A Keras model of any kind, a file, a config as a dict or JSON text, or nothing for an empty
            canvas. A Sequential with no input takes its shape from `data`.
        data: What to train on: `(x, y)`, `(x, y, sample_weight)`, or a data set that `keras.Model.fit` takes.
        validation_data: What to validate on after each epoch, in the same forms.
        batch_size: Rows per batch, for arrays.
        copy: Whether to copy the model's variables once, on the device, so that your model never changes. If not, they
            are adopted, and training and freezing reach your model too.
        repair: Whether edits carry weights over and refit them. If not, a weight whose shape changes is new.
        weights: A weights file for an architecture.
        custom_objects: Your own classes and functions that a file or config names. A lambda goes by its layer's name.
            Those in a live model or layer are found by themselves.
        cache_bytes: How much undo and checkpoints may hold on the device. The rest moves off it, and is not lost. By
            default four times the weights of the largest model so far, and at least 256 MiB.
        seed: Makes edits, dropout and the order of batches repeatable. Without it, they follow
            `keras.utils.set_random_seed`.

    Raises:
        EditError: If the model has no graph, or the data does not fit it.
        FormatError: If a file cannot be read.
    """

    repair = traitlets.Bool(True, help="Trait: whether later edits carry weights over and refit them.")

    def __init__(
        self,
        source: Any = None,
        data: Any = None,
        validation_data: Any = None,
        *,
        batch_size: int = DEFAULT_BATCH_SIZE,
        copy: bool = True,
        repair: bool = True,
        weights: str | os.PathLike[str] | None = None,
        custom_objects: Mapping[str, Any] | None = None,
        cache_bytes: int | None = None,
        seed: int | None = None,
    ) -> None:
        with refusing("use the data"):
            training = None if data is None else source_of(data)
        state, is_workspace = open_any(
            source,
            training,
            copy=copy,
            weights=weights,
            custom_objects=custom_objects,
            cache_bytes=cache_bytes,
            seed=seed,
        )
        if not is_workspace:
            set_repair(state, Editor.repair.validate(self, repair))
            set_batch_size(state, batch_size)
        self._take_over(state)
        with refusing("use the data"):
            set_data(state, "data", training, data)
        self._data = data
        self.validation_data = validation_data
        state.journal.restart(state.training.step_count)
        if is_workspace:  # Its own settings hold, where none was given.
            self.repair = self.repair and repair
            if batch_size != DEFAULT_BATCH_SIZE:
                self.batch_size = batch_size

    def _take_over(self, state: EditorState) -> None:
        self._open: EditorState | None = None
        super().__init__(repair=state.repair)
        self._open, self._device = state, state.context.device
        self._widget: EditorWidget | None = None
        # A training thread holds the state. It must not hold the editor too, or none could tell that it trains unseen.
        state.listeners += [partial(_call_if_alive, weakref.WeakMethod(self._announce)), partial(trace_ahead, state)]
        weakref.finalize(self, _stop_training, weakref.ref(state))

    # State

    @Delegated
    def config(self) -> dict[str, Any]:
        """Trait: a copy of `json.loads(model.to_json())`, without `compile_config`. Assigning it is an edit.

        Reading it builds no model. Its observers fire once per edit, undo and redo, on the thread that made it.
        """
        if not self._state.run.is_running:
            self._state.catch_up()
        return dict(json.loads(present_config(self._state)))

    @config.setter
    def _assign_config(self, config: Any) -> None:
        assign_config(self._state, config)

    @Delegated
    def last_report(self) -> Report | None:
        """Trait, read-only: the report of the latest edit, undo or redo. `None` before the first."""
        return self._open.last_report if self._open else None

    @Delegated
    def selected(self) -> tuple[str, ...]:
        """Trait: the names of the layers that are selected in the graph. Assign a name, several, or `None`."""
        return self._open.selected if self._open else ()

    @selected.setter
    def _select(self, names: str | Sequence[str] | None) -> None:
        with refusing("select"):
            self._state.select(as_names(names))

    @Delegated
    def batch_size(self) -> int:
        """Trait: rows per batch, for arrays. While training runs, a new size takes effect with the next epoch."""
        return self._state.batch_size

    @batch_size.setter
    def _set_batch_size(self, size: int) -> None:
        set_batch_size(self._state, size)

    @Delegated
    def learning_rate(self) -> float:
        """Trait: the current rate. Assign a number, or a schedule, which starts from its step 0. Moments are kept.

        Of several optimizers it is the first one's, and a number keeps the others' in proportion. Assign a dict, such
        as `{"g_optimizer": 1e-4}`, to set them one by one.
        """
        with self._state.locked():
            return self._state.read_rate()

    @learning_rate.setter
    def _set_learning_rate(self, rate: Any) -> None:
        set_learning_rate(self._state, rate)

    @property
    def data(self) -> Any:
        """The training data, as it was given. It can be assigned, and `EditError` says if it does not fit the model."""
        return self._data

    @data.setter
    def data(self, data: Any) -> None:
        with refusing("use the data"):
            source = None if data is None else source_of(data)
        if source is not None and not self._state.graph().nodes:
            with self.batch():
                for each in opening.inputs_for(source):
                    self.insert(each)
        with refusing("use the data"):
            set_data(self._state, "data", source, data)
        self._data = data

    @property
    def validation_data(self) -> Any:
        """The validation data, as it was given. It can be assigned like `data`."""
        return self._validation_data

    @validation_data.setter
    def validation_data(self, data: Any) -> None:
        with refusing("use the validation data"):
            set_data(self._state, "validation_data", None if data is None else source_of(data), data)
        self._validation_data = data

    @property
    def layers(self) -> list[str]:
        """Names in topological order, inputs and operations included. Inside a nested model: `"backbone/conv1"`.

        A block is followed by its sublayers, as `"block/ffn"`.
        """
        return listed_paths(self._state.graph())

    @property
    def model(self) -> Any:
        """The current `keras.Model`. It is built on demand, and is the same until the next edit.

        An earlier one keeps working, and shares the weights that were kept.
        """
        with self._state.locked():
            return self._state.model()

    @property
    def optimizer(self) -> Any:
        """The optimizer of `model`, built. A custom loop reads both again when `config` fires."""
        with self._state.locked():
            self._state.catch_up()
            return self._state.optimizer()

    @property
    def history(self) -> dict[str, list[float]]:
        """A value per epoch for each metric, across all edits, with NaN where there is none."""
        return self._state.history.columns()

    @property
    def widget(self) -> EditorWidget:
        """The `anywidget.AnyWidget`, made on first use, for an ipywidgets box. Displaying the editor displays it."""
        if self._widget is None:
            self._widget = EditorWidget(self._state, self)
        return self._widget

    # Edits

    @property
    def preview(self) -> Preview:
        """The same edits with nothing changed, as in `editor.preview.remove(name)`. Their reports have metrics."""
        return Preview(lambda: self._state)

    def batch(self, preview: bool = False) -> AbstractContextManager[BatchResult]:
        """Makes the edits in a `with` block one edit, which is checked and repaired when the block ends.

        Training waits for the block. If the block raises, none of its edits is made.

        Args:
            preview: Whether to give only the report, as `editor.preview` does, and change nothing.

        Returns:
            A context manager. After `with editor.batch() as result:`, the report is `result.report`.

        Raises:
            EditError: At the end of the block, if the edits together leave a model that cannot work.
        """
        return open_batch(self._state, preview)

    def undo(self) -> Report:
        """Takes back the last edit, with the weights and optimizer moments that it touched.

        Other weights keep their training. With no training in between, the model comes back bit for bit.

        Returns:
            What it did to the weights.

        Raises:
            EditError: If there is nothing to undo, or a batch is open.
        """
        return undo_or_redo(self._state, "undo")

    def redo(self) -> Report:
        """Repeats the edit that was last undone.

        Returns:
            What it did to the weights.

        Raises:
            EditError: If there is nothing to redo, or a batch is open.
        """
        return undo_or_redo(self._state, "redo")

    def script(self) -> str:
        """Writes down every edit and `fit` so far, mouse edits included.

        Returns:
            Python that repeats them on a variable `editor`. With a `seed`, it gives this model bit for bit.
        """
        return script_of(self._state)

    def fork(self, reset: bool = False, *, name: str | None = None, seed: int | None = None) -> Editor:
        """Makes an independent editor with a copy of the weights, optimizer and history.

        It has the same data and settings, but no checkpoints, nothing to undo and none of your callbacks.

        Args:
            reset: Whether to make a control: new weights, an empty history, and the same optimizer from step 0. Frozen
                layers stay frozen, and a Normalization keeps its statistics.
            name: What `compare` calls it.
            seed: Gives it its own order of batches, dropout and new weights. Without one, a fork of a seeded editor
                draws what the editor would.

        Returns:
            The new editor.

        Raises:
            EditError: If the name is blank or not text, the seed is no number from 0 up, or a batch is open.
        """
        if name is not None and not (isinstance(name, str) and name.strip()):
            raise EditError(f"Cannot fork: its name must be text that is not blank, not {name!r}.")
        state, editor = forking.fork(self._state, reset, seed), Editor.__new__(Editor)
        editor._take_over(state)
        editor._fork_name = name
        editor._data, editor._validation_data = self._data, self._validation_data
        return editor

    # Training

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Chooses the optimizer, losses and metrics, and the labels that each output learns from.

        A new optimizer, or another model's, starts afresh. With none, the present one goes on. With no `loss`, the
        present loss and metrics stay. `steps_per_execution` stays until you give another. A loss of `"auto"`
        is inferred.

        `labels={"second": "y", "decoder": "x", "spare": None}` gives outputs an array of the data's labels, the input
        itself, or no labels. Outputs that it does not name keep theirs.

        Args:
            *args: Those of `keras.Model.compile`, or of the `compile` of the model's own class.
            **kwargs: The same, and `labels`.

        Raises:
            EditError: If an argument is unknown or does not fit the model.
        """
        compile_model(self._caught_up(), *args, **kwargs)

    def fit(
        self, *, epochs: int = 1, background: bool = False, teacher: Any = None, **kwargs: Any
    ) -> dict[str, list[float]]:
        """Trains on from what has been learned. Epoch numbers continue.

        Args:
            epochs: How many more epochs to train.
            background: Whether to return at once, and train on a thread. It then prints nothing by default.
            teacher (str | Editor | keras.Model | None): A checkpoint's name, an editor or a model, whose outputs this
                run learns from as well as from the labels. It is copied as it is now, and never changes.
            **kwargs: Those of `keras.Model.fit`, such as `callbacks` or `verbose`, apart from `initial_epoch`.

        Returns:
            `history`, as it is when the call returns.

        Raises:
            EditError: If there is no data that fits, an argument is wrong, the teacher does not fit the model, or
                training is already running.
            FloatingPointError: If a loss becomes NaN or infinite. The weights are then wound back to before that.
        """
        with refusing("train"):
            options = FitOptions.parse(kwargs)
        state = self._caught_up()  # A callback may close the editor.
        teacher = teacher._state if isinstance(teacher, Editor) else teacher
        runs.fit(state, epochs, options, background, teacher=teacher)
        return state.history.columns()

    def pause(self) -> None:
        """Holds training after the current batch. If none is running, it does nothing."""
        runs.pause(self._state)

    def resume(self) -> None:
        """Lets paused training go on. If none is paused, it does nothing."""
        runs.resume(self._state)

    def stop(self) -> None:
        """Ends training after the current batch, and waits for that. An unfinished epoch is not added to `history`."""
        self._state.run.stop()

    def wait(self) -> None:
        """Waits for background training to end, and raises what it raised. An interrupt stops the training.

        Raises:
            EditError: If training is paused, or this is called from a callback or in a batch: it would never end.
        """
        self._state.run.wait()

    def log(self, /, **metrics: Any) -> None:
        """Adds one epoch to `history` and the chart, from a custom loop.

        Args:
            **metrics: A number or a scalar tensor for each, as in `editor.log(loss=0.3)`.

        Raises:
            EditError: If there is none, or one is not a single number.
        """
        runs.log(self._state, metrics)

    def evaluate(self, data: Any = None) -> dict[str, Any]:
        """Scores the model as it is now. Training may be running.

        Args:
            data: In any form that `Editor` takes. By default the validation data.

        Returns:
            The loss and each metric, by name.

        Raises:
            EditError: If there is no data, or it does not fit the model or repeats for ever.
        """
        return evaluation.evaluate(self._caught_up(), data)

    def predict(self, x: Any) -> Any:
        """Runs the model as it is now, in inference mode. Training may be running.

        Args:
            x: The inputs: an array, a list or dict of arrays, or a data set.

        Returns:
            A NumPy array, or a list or dict of them for several outputs.

        Raises:
            EditError: If `x` does not fit the model, or repeats for ever.
        """
        return evaluation.predict(self._caught_up(), x)

    # Lifetime

    def memory(self) -> Memory:
        """Counts what the editor holds on the device.

        Returns:
            The bytes, which are all 0 once the editor is closed.
        """
        return self._open.memory() if self._open else Memory(0, 0, 0, self._device)

    def close(self) -> None:
        """Stops training, and frees the weights, the threads and the widget.

        An editor that neither your code nor a view in the notebook can reach any more does this by itself. A model
        that you have taken from the editor keeps working, but further edits and training raise `EditError`.
        """
        if self._open is None:
            return
        self.stop()
        self._open.traces.close()
        if self._widget is not None:
            self._widget.close()
        self._open = self._widget = self._data = self._validation_data = None
        gc.collect()  # Keras' models are cycles, which hold their variables until a collection.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self._open is None:
            return "<Editor, closed>"
        name, params = self._open.revision.checked.graph.settings["name"], self._open.revision.params
        return f'<Editor of "{name}": {len(self.layers)} layers, {params:,} parameters>'

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        if self._open is None:
            return None
        return self.widget._repr_mimebundle_(**kwargs)

    @property
    def _state(self) -> EditorState:
        if self._open is None:
            raise EditError("This editor is closed. Make a new one.")
        return self._open

    def _caught_up(self) -> EditorState:
        """The user's own code may have changed the weights, which no event tells, and the page should agree with it."""
        self._state.catch_up()
        if self._widget is not None:
            self._widget._follow_model()
        return self._state

    @traitlets.observe("repair")
    def _switch_repair(self, _change: object) -> None:
        if self._open is not None and self._open.repair != self.repair:
            set_repair(self._open, self.repair)

    def _announce(self, event: Event) -> None:
        """Tells the observers of the traits."""
        if event.revisions and is_observed(self, "config"):
            announce(self, "config", *(json.loads(config_text(each.checked)) for each in event.revisions))
        for name, (old, new) in event.traits.items():
            if name == "repair":
                self.repair = self._open.repair if self._open else new
            elif name != "selected":
                announce(self, name, old, new)
            elif old != self.selected:  # An observer of `config` may have selected other layers since.
                announce(self, name, old, self.selected)


def _call_if_alive(listener: weakref.WeakMethod[Any], event: Event) -> None:
    if method := listener():
        method(event)


def _stop_training(reference: weakref.ref[EditorState]) -> None:
    if state := reference():
        state.run.stop(waits=False)
