"""A device that is full is played by making variables fail with the backend's own error."""

import functools
import sys

import internals
import keras
import numpy as np
import pytest
from models import mlp, same, state, values

from regraft import EditError, Editor


@functools.cache
def real_error():
    """TensorFlow waits ten seconds for room before it gives up."""
    try:
        keras.ops.convert_to_numpy(keras.ops.ones((2**24, 2**22)))
    except Exception as error:
        return error.with_traceback(None)
    raise AssertionError("256 TiB were allocated.")


def own_error():
    if keras.backend.backend() != "tensorflow":
        return real_error().with_traceback(None)
    return sys.modules["tensorflow"].errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")


class Device:
    """While `is_full()`, a variable of more than 100 values cannot be made."""

    def __init__(self, monkeypatch):
        self.is_full, self.error, self.refusals = lambda: False, own_error, 0
        initialize = keras.Variable._initialize

        def allocate(variable, value):
            if np.prod(variable._shape or ()) > 100 and self.is_full():
                self.refusals += 1
                raise self.error()
            initialize(variable, value)

        monkeypatch.setattr(keras.Variable, "_initialize", allocate)


@pytest.fixture
def device(monkeypatch):
    return Device(monkeypatch)


@pytest.fixture
def laden(few):
    """An editor with a checkpoint and a removed layer in its cache, and its state from before the removal."""
    editor = Editor(mlp(), few, seed=0)
    editor.fit(verbose=0)
    editor.checkpoint("trained")
    before = state(editor)
    editor.remove("hidden_2")
    return editor, before


def test_the_error_that_the_backend_really_raises_counts_as_out_of_memory(laden, device):
    editor, _ = laden
    assert type(real_error()) is type(own_error())
    device.is_full, device.error = lambda: True, real_error
    with pytest.raises(EditError, match=r".pu:0 is out of memory"):
        editor.update("hidden_1", units=32)
    assert device.refusals == 2


def test_an_error_that_only_speaks_of_memory_frees_nothing(laden, device):
    editor, _ = laden
    cached = editor.memory().cached_bytes
    device.is_full, device.error = lambda: True, lambda: ValueError('There is no layer "out of memory".')
    with pytest.raises(EditError, match="There is no layer"):
        editor.update("hidden_1", units=32)
    assert device.refusals == 1 and editor.memory().cached_bytes == cached > 0


@pytest.mark.core
def test_an_edit_frees_the_cache_and_tries_again_and_undo_loses_nothing(laden, device):
    editor, before = laden
    twin = editor.fork()
    twin.update("hidden_1", units=32)
    device.is_full = lambda: editor.memory().cached_bytes > 0
    editor.update("hidden_1", units=32)
    device.is_full = lambda: False
    assert device.refusals == 1
    assert state(editor) == state(twin)
    editor.undo()
    assert editor.undo().new == ()
    assert state(editor) == before
    editor.rewind("trained")
    assert state(editor) == before


def test_an_edit_that_still_finds_no_room_changes_nothing(laden, device):
    editor, before = laden
    now, script, model = state(editor), editor.script(), editor.model
    device.is_full = lambda: True
    with pytest.raises(EditError, match=r'Cannot update "hidden_1".*: .pu:0 is out of memory'):
        editor.update("hidden_1", units=32)
    assert device.refusals == 2 and editor.memory().cached_bytes == 0
    with pytest.raises(EditError, match=r"Cannot undo: .* is out of memory"):
        editor.undo()
    assert (state(editor), editor.script()) == (now, script) and editor.model is model
    device.is_full = lambda: False
    editor.undo()
    assert state(editor) == before


def test_a_refit_that_runs_out_is_tried_again_and_not_left_out(laden, monkeypatch):
    editor, _ = laden
    errors, call = [own_error()], keras.layers.Dense.call

    def fails_once(layer, inputs, training=None):
        if errors:
            raise errors.pop()
        return call(layer, inputs, training)

    monkeypatch.setattr(keras.layers.Dense, "call", fails_once)
    assert "out/kernel" in editor.remove("hidden_3").refitted and not errors


def test_an_assigned_config_brings_back_weights_that_had_to_leave_the_device(few, device):
    editor = Editor(mlp(), few)
    config, before = editor.config, values(editor.model)
    editor.remove("hidden_2")
    device.is_full = lambda: True
    with pytest.raises(EditError, match="out of memory"):
        editor.reset()
    device.is_full = lambda: False
    editor.config = config
    assert same(values(editor.model), before)


@pytest.mark.parametrize("ever_fits", [True, False])
def test_a_build_that_runs_out_leaves_no_half_made_optimizer(ever_fits, laden, device):
    editor, _ = laden
    editor.insert(keras.layers.Dense(16, name="new"), after="hidden_1")
    twin = editor.fork()
    twin.fit(verbose=0)
    device.is_full = lambda: not ever_fits or internals.bytes_kept_for_undo(editor) > 0
    if not ever_fits:
        with pytest.raises(EditError, match=r"Cannot train: .* is out of memory"):
            editor.fit(verbose=0)
    else:
        assert editor.optimizer.built
    device.is_full = lambda: False
    editor.fit(verbose=0)
    assert device.refusals == 2 - ever_fits
    assert state(editor) == state(twin)
