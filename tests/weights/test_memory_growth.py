"""What would make a process grow with each edit. `benchmarks/edit_memory.py` measures the whole."""

import ctypes
import errno
import gc
import os
import tempfile
import tracemalloc

import internals
import keras
import psutil
import pytest
from keras import layers
from models import mlp, moments, same, values

from regraft import Editor

MIB = 2**20
on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="the kernels are TensorFlow's")
on_linux = pytest.mark.skipif(not psutil.LINUX, reason="it reads Linux's counts")


def one_layer(width):
    return keras.Sequential([keras.Input((width,)), layers.Dense(width, name="only")])


def reset_often(editor, times):
    """Gives the weights before each reset."""
    earlier = []
    for _ in range(times):
        earlier.append(values(editor.model))
        editor.reset()
    return earlier


def undo_gives(editor, earlier):
    return all(editor.undo() and same(values(editor.model), then) for then in reversed(earlier))


def temporary_files():
    """The mappings of files that have no name."""
    maps = psutil.Process().memory_maps(grouped=False)
    return {each.addr: each for each in maps if each.path.startswith(tempfile.gettempdir()) and "s" in each.perms}


def allocated():
    """The bytes that `malloc` has handed out, which unlike resident memory does not depend on gaps between them."""
    if (count := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        pytest.skip("it needs glibc 2.33")
    count.restype = type("Counts", (ctypes.Structure,), {"_fields_": [("all", ctypes.c_size_t * 10)]})
    *_, mapped, _, _, in_use, _, _ = count().all
    return mapped + in_use


@pytest.mark.core
def test_on_a_cpu_the_host_holds_no_more_than_the_chosen_budget(few):
    editor = Editor(mlp(), few, cache_bytes=10_000)
    if not editor.memory().device.startswith("cpu"):
        pytest.skip("beside another device, the host has a budget of its own")
    editor.fit(verbose=0)
    slots = moments(editor, "hidden_2")
    earlier = reset_often(editor, 6)
    assert 0 < sum(internals.offloaded_bytes(editor)) <= 10_000
    assert undo_gives(editor, earlier) and same(moments(editor, "hidden_2"), slots)


@on_linux
def test_many_edits_share_one_file_which_is_not_resident_and_goes_with_the_editor():
    gc.collect()
    process, others = psutil.Process(), temporary_files()
    editor = Editor(one_layer(256), cache_bytes=0)
    descriptors, earlier = process.num_fds(), reset_often(editor, 12)
    (own,) = (each for address, each in temporary_files().items() if address not in others)
    assert own.rss == 0 and process.num_fds() <= descriptors + 2
    assert undo_gives(editor, earlier)
    editor.close()
    assert own.addr not in temporary_files() and process.num_fds() <= descriptors


@pytest.mark.parametrize("file_bytes", [1, 2_500])
def test_undo_reaches_through_several_files(monkeypatch, file_bytes):
    internals.use_files_of(monkeypatch, file_bytes)
    editor = Editor(one_layer(15), cache_bytes=0)
    earlier = reset_often(editor, 7)
    assert internals.offloaded_bytes(editor) == [0] * 14
    assert undo_gives(editor, earlier)


def test_a_full_disk_loses_nothing(monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    editor = Editor(one_layer(16), cache_bytes=0)
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "TemporaryFile", full)
        earlier = reset_often(editor, 2)
    assert sum(internals.offloaded_bytes(editor)) == 2 * (16 * 16 + 16) * 4
    earlier += reset_often(editor, 1)
    assert sum(internals.offloaded_bytes(editor)) == 0
    assert undo_gives(editor, earlier)


@on_linux
@on_tensorflow
def test_new_widths_leave_no_kernels_behind_and_a_seeded_stream_goes_on():
    import tensorflow as tf

    def draws():
        return [float(tf.random.uniform((), seed=3)), float(tf.random.uniform(()))]

    keras.utils.set_random_seed(1)
    expected = draws() + draws()
    keras.utils.set_random_seed(1)
    editor, drawn = Editor(one_layer(1), repair=False), draws()
    editor.update("only", units=2)
    internals.sweep()
    before = allocated()
    for units in range(3, 51):  # As many edits as there are at most between two collections.
        editor.update("only", units=units)
    assert allocated() - before < 2 * MIB  # The kernels for 96 shapes take 6.
    assert drawn + draws() == expected


@on_linux
@on_tensorflow
def test_training_new_widths_leaves_no_primitives_of_onednn_behind(few):
    """Grappler would fuse each Dense into an operation for which oneDNN keeps up to 0.5 MiB a shape."""

    def allocated_after(widths):
        with Editor(mlp(), few, repair=False) as editor:
            for units in widths:
                editor.update("hidden_2", units=units)
                editor.fit(verbose=0)
        internals.sweep()
        gc.collect()  # TensorFlow lets go of a graph's variables when the graph has been collected.
        return allocated()

    before = allocated_after([201])
    assert allocated_after(range(202, 206)) - before < 2 * MIB  # With them it is 6.


@on_tensorflow
def test_an_old_step_of_undo_takes_little_memory():
    editor = Editor(mlp(), repair=False, cache_bytes=0)

    def traced_after(widths):
        for units in widths:
            editor.update("hidden_2", units=units)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = traced_after(range(2, 6)), traced_after(range(6, 16))
    finally:
        tracemalloc.stop()
    assert (after - before) / 10 < 50 * 1024
