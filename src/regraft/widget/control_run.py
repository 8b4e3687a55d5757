"""The control: the same architecture, trained in the background from new weights."""

import math
from collections.abc import Callable
from dataclasses import replace

import keras

from regraft.backend import backend
from regraft.data.sources import Arrays
from regraft.editing.batches import make_edit
from regraft.errors import EditError, refusing, some
from regraft.graph.edits import SetTrainable
from regraft.graph.shapes import CheckedGraph
from regraft.state.editor_state import EditorState
from regraft.state.fit_options import positive
from regraft.state.plan import Event
from regraft.training import runs
from regraft.versions.forking import fork
from regraft.widget.messages import ControlView


class ControlRun:
    """`fork` is its state. It shares only the data with the editor that it is a control for."""

    def __init__(self, main: EditorState, epochs: int) -> None:
        """`epochs` count only if the editor has had none."""
        self._main = main
        options = main.last_options
        with refusing("run a control"):
            self._epochs = main.history.epochs or positive("epochs", epochs)
            main.check_has_layers()
            sources = [each for each in options.sources(main.data, main.validation_data) if each is not None]
            if not all(each.repeatable for each in sources):
                raise EditError(
                    "the data comes from a generator, so the control could use up the editor's batches. "
                    "Give arrays, or a data set that can be read more than once."
                )
        # A PyDataset reorders itself when anyone ends a pass, and PyTorch has one random generator for all threads.
        self._cannot_overlap = not all(isinstance(each, Arrays) for each in sources) or (
            main.context.seed is not None and backend.threads_share_generator
        )
        self._waits = False
        self._options = replace(options, verbose=0, callbacks=_rates_of(main))
        self._checked = main.revision.checked
        self._notes = ["It runs without the callbacks of your last fit."] if options.callbacks else []
        if self._options.callbacks:
            self._notes.append("Each epoch has the learning rate that it had in your run.")
        self.fork = fork(main, reset=True)

    def start(self, listener: Callable[[Event], None]) -> None:
        make_edit(self.fork, SetTrainable((), trainable=True), {})
        trained = set(_trained_in(self._checked))
        unfrozen = {each[0]: None for each in _trained_in(self.fork.revision.checked) if each not in trained}
        if unfrozen:
            self._notes.insert(
                0, f"Frozen random weights would be no control, so it trains {some([*unfrozen], 3)} too."
            )
        self.fork.listeners.append(listener)
        self.fork.has_page = True
        self.fork.checkpoints.takes_automatic = False  # Nobody could rewind to them.
        self._waits = self._must_wait
        runs.fit(self.fork, self._epochs, self._options, background=True, batches=0 if self._waits else None)
        self.pause_for_editor()

    def pause_for_editor(self) -> None:
        """Pauses while the editor trains, if the two cannot run at once. Not to be called under the editor's lock."""
        if (waits := self._must_wait) != self._waits:
            self._waits = waits
            (runs.pause if waits else runs.resume)(self.fork)

    def view(self) -> ControlView:
        progress = self.fork.run.progress
        within = progress.batch / progress.batches if progress.batches and progress.state != "idle" else 0.0
        edited = self._main.revision.checked is not self._checked
        return {
            "state": progress.state,
            "epochs": self._epochs,
            # An epoch is not over until it has been validated.
            "reached": max(self.fork.history.epochs, round(progress.epoch - 1 + 0.99 * within, 2)),
            "error": progress.error,
            "notes": [*self._notes, *progress.warnings, *["It is of the model before your latest edits."] * edited],
        }

    def close(self) -> None:
        self.fork.run.stop()
        self.fork.listeners.clear()

    @property
    def _must_wait(self) -> bool:
        return self._cannot_overlap and self._main.run.is_running


def _rates_of(state: EditorState) -> tuple[keras.callbacks.Callback, ...]:
    """Repeats the rates that a callback has set and logged. At the last of them, new weights might hardly learn."""
    logged = enumerate(state.history.columns().get("learning_rate", ()))
    rates = {epoch: rate for epoch, rate in logged if math.isfinite(rate)}
    if not rates or state.training.has_schedule:
        return ()
    rates.setdefault(0, rates[min(rates)])
    return (keras.callbacks.LearningRateScheduler(rates.get),)


def _trained_in(checked: CheckedGraph) -> list[tuple[str, str]]:
    """The layer and name of each weight that training changes."""
    variables = ((path, checked.variables_of(node)) for path, node in checked.graph.walk())
    return [(path, name) for path, specs in variables for name, spec in specs.items() if spec.trainable]
