"""All that the tests know of regraft's insides: for faults that cannot be caused, and facts that cannot be seen, from
outside. Any other test uses the public names, the widget's messages, and Keras' own objects.
"""

import itertools
import weakref

import numpy as np

from regraft import Editor
from regraft.catalog.catalog import Catalog
from regraft.channels.channel_layout import _RULES, ChannelLayout
from regraft.cli import commands, jupyterlab
from regraft.editing.edit_methods import EditRecorder
from regraft.files import limits, loading
from regraft.files.export.export_formats import FORMATS, ExportFormat
from regraft.files.read import hdf5
from regraft.graph import model_config, nests
from regraft.graph.flat_graph import flatten
from regraft.graph.shapes import TensorSpec
from regraft.insight.inspector import Inspector
from regraft.model import config_safety, out_of_memory
from regraft.model.check import check
from regraft.model.steps import Stepper
from regraft.repair import graph_match, identity_start
from regraft.state import locking
from regraft.state.editor_state import EditorState
from regraft.state.history import History
from regraft.state.traces import Trace
from regraft.training import rollback, step_retry, time_left
from regraft.weights import array_files, weight_cache
from regraft.widget import jupyter_internals

# Edits

STAGES_OF_A_CHANGE = ("commit", "tell_listeners")
"""The functions in which a change is switched in, and then made known."""


def undo_steps(editor):
    """The titles of what undo and of what redo would take, with the next one last."""
    return [[step.action for step in side] for side in (editor._state.undoable, editor._state.redoable)]


def changes_made(editor):
    """A count of edits, undos, redos and rewinds."""
    return editor._state.version


def seeds_drawn(editor):
    """It decides the weights of the next edit."""
    return editor._state.context.draws


def fail_as_a_change_is_switched_in(monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(EditorState, "_release_model", fail)


def node_of(editor, name):
    return editor._state.revision.checked.graph.nodes[name]


# Channels and repair


def types_with_rules():
    return set(_RULES)


def weak_reference_to_channel_layout(editor):
    return weakref.ref(editor._state.revision.channel_layout)


def shapes_and_channels(editor, afresh):
    """As the edits so far have left them, or worked out from the graph alone."""
    revision = editor._state.revision
    checked = check(revision.checked.graph) if afresh else revision.checked
    channel_layout = ChannelLayout(flatten(checked)) if afresh else revision.channel_layout
    roots = {units: channel_layout.ties.resolve(units) for units in channel_layout.units.values()}
    steps = [(s.key, s.path, s.node, s.args, s.kwargs, s.specs) for s in channel_layout.flat.steps.values()]
    return checked.tensors, steps, channel_layout.axes, channel_layout.by_step, roots, set(channel_layout.ties.rigid)


def let_repair_skip_no_layer(monkeypatch):
    monkeypatch.setattr(graph_match, "_reached", lambda old, new: set(new.flat.calls))
    monkeypatch.setattr(identity_start, "_concerned", lambda each: list(each.new.flat.steps.values()))


# Memory


def remove_the_least_default_budget(monkeypatch):
    """So that a tiny model is past it."""
    monkeypatch.setattr(weight_cache, "_SMALLEST_DEFAULT", 0)


def use_files_of(monkeypatch, size):
    """For weights that leave the host's memory, so that a tiny model fills several."""
    monkeypatch.setattr(array_files, "_SMALLEST_FILE", size)


def offloaded_bytes(editor):
    """For each weight that has left the device, how much of the host's memory it takes. One in a file takes none."""
    held = editor._state.cache
    arrays = [each.value.value for each in held.offloaded(held.weights()).values()]
    return [0 if isinstance(each.base, np.memmap) else each.nbytes for each in arrays]


def bytes_kept_for_undo(editor):
    """Those on the device, without the checkpoints."""
    return editor._state.cache.cached_bytes


def cached_variables(editor):
    """The variables on the device that the model, undo and redo hold, with their optimizer slots."""
    state = editor._state
    held = [weight for step in (*state.undoable, *state.redoable) for weight in step.revision.weights.values()]
    weights = [*held, *state.cache.weights()]
    return [each for weight in weights for each in (weight.variable, *weight.slots.values()) if each is not None]


def values_in_checkpoint(editor, name):
    """Each has a `value`, and says whether that is `on_host`."""
    return list(editor._state.checkpoints.find(name).snapshot.parts())


def sweep():
    """Frees what the backend holds of models that have gone."""
    out_of_memory.collect_garbage()


def before_each_sweep(monkeypatch, act):
    original = out_of_memory.collect_garbage
    monkeypatch.setattr(out_of_memory, "collect_garbage", lambda: (act(), original()))


# Training

STAGES_OF_FIT = ("_loop", "_end_epoch")
"""The functions in which the batches begin, and in which the epoch ends."""


def progress_of(editor):
    """As it is this instant. The page hears of it a little later."""
    return editor._state.run.progress


def stop_without_waiting(editor):
    editor._state.run.stop(waits=False)


def waits_for_the_lock(editor, thread):
    return thread.ident in editor._state.lock._wanting


def set_seconds_between_rollback_points(seconds):
    rollback.SECONDS_BETWEEN_SNAPSHOTS = seconds


def fail_after_training_step(monkeypatch, number, error):
    """Once, when that step has made all its updates."""
    train, count = Stepper.train, itertools.count(1)

    def train_and_fail(*arguments, **options):
        logs = train(*arguments, **options)
        if next(count) == number:
            raise error
        return logs

    monkeypatch.setattr(Stepper, "train", train_and_fail)


def keep_one_execution_for_repeating(monkeypatch):
    monkeypatch.setattr(step_retry, "_MOST_VALUES_KEPT", 1)


def batch_losses(editor, name):
    """What the chart is given of one loss."""
    return editor._state.history.batches()[name][1]


def empty_history():
    """For more batches than a test has time to train."""
    return History()


def estimate_of_time_left(monkeypatch, clock):
    monkeypatch.setattr(time_left.time, "monotonic", clock)
    return time_left.TimeLeft()


# The widget


def open_widgets():
    return set(jupyter_internals.open_widgets())


def wait_for_a_trace_but_not_for(listener):
    trace = Trace(None, locking.StateLock(), is_ahead=False)
    trace.start(lambda _: None, [], lambda: trace.ended.is_set() and listener())
    trace.ended.wait()


def update_the_page(editor):
    editor.widget._refresh()


def interrupt_an_idle_kernel():
    locking.interrupt_runs()


def is_answering(widget):
    """Whether a request of the page, or a look at the model that follows one, waits or runs on another thread."""
    return (handler := widget._handler) and (handler.threads.changes.is_busy or handler.threads.questions.is_busy)


def work_out_every_trait_again(editor):
    editor.widget._shown.clear()
    update_the_page(editor)


def keep_downloads_for(monkeypatch, seconds):
    monkeypatch.setattr("regraft.widget.downloads._SECONDS_KEPT", seconds)


def close_the_widget(editor):
    """So that the next use makes a new one."""
    editor.widget.close()
    editor._widget = None


def tensor_spec(shape, dtype):
    return TensorSpec(shape, dtype)


def catalog_of(editor):
    return Catalog(editor._state)


def control_of(page):
    """An editor for the page's control run."""
    editor = Editor.__new__(Editor)
    editor._take_over(page.widget._handler.control.fork)
    return editor


def before_each_edit_of_a_gesture(monkeypatch, act):
    original = EditRecorder._edit_all
    monkeypatch.setattr(EditRecorder, "_edit_all", lambda *arguments: (act(), original(*arguments))[1])


def inspector_of(editor):
    """What draws the page's pictures, for any size and without a widget."""
    return Inspector(editor._state)


# Files and the command line


def lower_a_limit(monkeypatch, name, value):
    monkeypatch.setattr(nests if name == "MAX_DEPTH" else limits, name, value)


def set_the_limit_on_parts_within_hdf5(monkeypatch, value):
    monkeypatch.setattr(hdf5, "MAX_PARTS", value)


def read_config(config):
    """Only the first stage of opening it, which makes no layer."""
    return model_config.read_config(config)


def safe_config(config, custom_objects):
    """Any part of a config with nothing in it that would run code, and the objects that it names."""
    return config_safety.safe_config(config, custom_objects)


def needs_conversion(source):
    return loading.needs_conversion(source)


def formats_of_other_tools():
    """Each has a `name`, a `suffix`, and an `obstacle` if it cannot be written here."""
    return [each for each in FORMATS if each.needs and each.suffix]


def pretend_every_exporter_is_installed(monkeypatch):
    monkeypatch.setattr(ExportFormat, "obstacle", None)


def command_line_parser():
    return commands._parser()


def instead_of_starting_jupyterlab(monkeypatch, act):
    """`act` is given the notebook."""
    monkeypatch.setattr(jupyterlab, "is_installed", lambda: True)
    monkeypatch.setattr(jupyterlab, "start", lambda notebook, *_, **__: act(notebook))


def notebook_for(file, is_workspace=False):
    """What `regraft open` writes, without the process that first reads the file."""
    return jupyterlab.for_model(file, None, is_workspace=is_workspace)[0]


def finish_traces(editor):
    """Returns how many had been begun ahead of a run."""
    traces = [each for kind in ("train", "test") if (each := editor._state.traces.get(kind))]
    assert all(each.ended.wait(120) for each in traces)
    return len(traces)
