"""Starting, pausing and resuming runs of training, and logging those of a custom loop."""

import atexit
import threading
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import keras

from regraft.errors import EditError, refusing
from regraft.state.checkpoints import Snapshot
from regraft.state.editor_state import EditorState
from regraft.state.fit_options import FitOptions, positive
from regraft.state.journal import Called, ThisEditor, user_object
from regraft.state.locking import indivisible, raise_held, uninterrupted
from regraft.state.plan import PROGRESS
from regraft.training.loop import TrainingLoop, reason_for
from regraft.training.teacher import teacher_snapshot


def fit(
    state: EditorState,
    epochs: int,
    options: FitOptions,
    background: bool,
    batches: int | None = None,
    teacher: object = None,
) -> None:
    """With `batches`, it pauses after that many. `teacher` is a checkpoint's name, an editor's state or a model."""
    if not _start(state, epochs, options, background, batches, teacher):
        raise EditError("Cannot train: training is already running. Call editor.wait() or editor.stop() first.")


def step(state: EditorState, epochs: int, options: FitOptions) -> None:
    """Trains one batch and pauses, in a new run if none is paused. It does not wait. Running training pauses."""
    if not state.run.is_running and _start(state, epochs, options, background=True, batches=1):
        return
    if state.run.allow_one_batch():
        state.publish(PROGRESS)
    else:
        pause(state)


def pause(state: EditorState, *, waits: bool = True) -> None:
    """If it waits, no step is under way when it returns."""
    with state.locked() if waits else nullcontext():
        state.run.pause()
        state.publish(PROGRESS)


def resume(state: EditorState) -> None:
    state.run.resume()
    state.publish(PROGRESS)


def log(state: EditorState, metrics: Mapping[str, Any]) -> None:
    values = {}
    for name, value in metrics.items():
        number = keras.ops.convert_to_numpy(value) if hasattr(value, "shape") else value
        number = number.item() if getattr(number, "size", 0) == 1 else number
        if not isinstance(number, Real):
            raise EditError(f'Cannot log "{name}": it must be one number, not {value!r}.')
        values[name] = float(number)
    if not values:
        raise EditError("Cannot log nothing. Name the metrics, as in editor.log(loss=0.3).")
    with state.locked():
        state.history.add(values)
        state.journal.add(Called("log", values))
        state.journal.outside_training += 1
        state.publish(PROGRESS)


def _start(
    state: EditorState, epochs: int, options: FitOptions, background: bool, batches: int | None, teacher: object = None
) -> bool:
    """False if a run is under way. In the foreground, it returns when the new one has ended."""
    if state.lock.is_mine:
        raise EditError("Cannot train inside editor.batch(): its edits take effect when the block ends.")
    state.catch_up()  # Apart, so that observers hear of it before there is a run that they could wait for.
    with refusing("train"):
        snapshot = None if teacher is None else teacher_snapshot(state, teacher, options)
    with uninterrupted(), ExitStack() as once_unlocked, state.locked(), refusing("train"):
        if state.run.is_running:
            return False
        arguments = options.for_journal() | ({} if teacher is None else {"teacher": _recorded(teacher, state)})
        loop = _prepared(state, epochs, options, background, arguments, snapshot)
        del snapshot  # The loop has its own copy, and in the foreground it runs before this returns.
        if batches is not None:
            loop.control.pause(after_batches=batches)
        if background:
            worker = threading.Thread(target=_in_background, args=(state, loop), name="regraft", daemon=True)
            loop.control.worker = worker
            state.publish(PROGRESS)  # From this thread: some hosts lose what a background thread sends.
        with indivisible():
            state.journal.begin(loop.record)
            state.run = loop.control
            # Even if an observer raises, since others may wait for the run from now on.
            once_unlocked.callback(partial(_start_thread, worker) if background else loop.run)
    return True


def _recorded(teacher: object, state: EditorState) -> object:
    if isinstance(teacher, str):
        return teacher
    if teacher is state:
        return ThisEditor()
    kind = "editor" if isinstance(teacher, EditorState) else "model"
    return user_object(teacher, "teacher", f"the {kind} that fit was given as teacher, as it was then")


def _prepared(
    state: EditorState,
    epochs: int,
    options: FitOptions,
    background: bool,
    arguments: Mapping[str, Any],
    teacher: Snapshot | None,
) -> TrainingLoop:
    if background and state.context.has_several_workers:  # A pause would reach each at another batch.
        raise EditError("on several workers, training cannot run in the background. Call editor.fit on each.")
    state.check_has_layers()
    options = options.under(state.preprocessing)
    state.check_data(options.validation_data, is_new_for_training=False, name="validation_data")
    state.check_data(options.x, is_new_for_training=options.x is not state.last_options.x, name="data")
    # In the background, its prints would land in whichever cell ran last.
    verbose = 0 if background and options.verbose == "auto" else options.verbose
    loop = TrainingLoop(state, positive("epochs", epochs), replace(options, verbose=verbose), arguments, teacher)
    if verbose and not state.history.epochs and state.compile_settings.infers_loss(state.sample):
        loss = state.compile_settings.loss_names(state.sample)
        loss = f"{loss} (inferred)" if loss else "no loss"
        print(f"Training with {state.training.optimizer_name}, {loss}. Call editor.compile to choose.")
    raise_held()
    # A script's callback must not act again when the page starts the next run.
    state.last_options = replace(options, callbacks=tuple(options.own_callbacks))
    return loop


def _start_thread(worker: threading.Thread) -> None:
    with indivisible():
        worker.start()


def _in_background(state: EditorState, loop: TrainingLoop) -> None:
    atexit.register(loop.control.stop)  # TensorFlow aborts if the interpreter ends in the middle of a step.
    try:
        loop.run()
    except BaseException as error:
        if not state.has_page:
            warnings.warn(f"{reason_for(error)} editor.wait() raises the error.", stacklevel=1)
    finally:
        atexit.unregister(loop.control.stop)
