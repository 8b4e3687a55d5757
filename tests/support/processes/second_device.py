"""An editor whose model is on the second of two CPU devices. The first stands for a GPU that must be left alone."""

import contextlib
import gc
import os
import sys
import tempfile
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import internals
import keras
import numpy as np
import pytest
from apart import run_cases
from keras import layers

import regraft
from regraft import Editor

ON_JAX = keras.backend.backend() == "jax"
if ON_JAX:
    import jax
else:
    import tensorflow as tf
    from tensorflow.python.framework import op_callbacks

    # TensorFlow would refuse this if importing regraft had started its devices.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )


X = np.random.default_rng(0).normal(size=(16, 6)).astype("float32")
Y = X[:, :3].argmax(axis=1)


def number_of(tensor):
    return next(iter(tensor.devices())).id if ON_JAX else int(tensor.device[-1])


def opened(**options):
    with keras.device("cpu:1"):
        hidden = [layers.Dense(8, "relu", name="a"), layers.BatchNormalization(name="norm"), layers.Dropout(0.1)]
        model = keras.Sequential([keras.Input((6,)), *hidden, layers.Dense(8, name="b"), layers.Dense(3, name="out")])
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return Editor(model, (X, Y), (X, Y), seed=0, **options)


def tensors_of(editor):
    model, cached = editor.model, internals.cached_variables(editor)
    for variable in [*model.variables, *model.metrics_variables, *editor.optimizer.variables, *cached]:
        yield variable.path, variable.value
    for name in editor.checkpoints:
        yield from ((name, each.value) for each in internals.values_in_checkpoint(editor, name) if not each.on_host)


def assert_in_place(*editors):
    for editor in editors:
        assert editor.memory().device == "cpu:1"
        assert not (strays := [name for name, tensor in tensors_of(editor) if number_of(tensor) != 1]), strays


@contextlib.contextmanager
def first_device_left_alone():
    with first_device_watched() as lines:
        yield
    assert not lines, "\n".join(sorted(lines))


@contextlib.contextmanager
def first_device_watched():
    """Gives the lines of regraft that ran an operation there, on any thread."""
    lines = set()

    def note(what):
        if ours := [
            each for each in traceback.extract_stack() if Path(regraft.__file__).parent in Path(each.filename).parents
        ]:
            lines.add(f"{what} in " + " < ".join(f"{Path(each.filename).name}:{each.lineno}" for each in ours[:-4:-1]))

    def on_operation(kind, inputs, attributes, outputs, op_name=None, graph=None):
        results = [] if graph else [each for each in outputs if each.device.endswith("CPU:0")]
        if any(each.dtype not in (tf.variant, tf.string) for each in results) and "Iterator" not in str(kind):
            note(kind)

    if ON_JAX:
        from jax._src import core

        def bind(self, *arguments, **options):
            results = original(self, *arguments, **options)
            arrays = [each for each in jax.tree.leaves(results) if not isinstance(each, core.Tracer)]
            if any(isinstance(each, jax.Array) and number_of(each) == 0 for each in arrays):
                note(self.name)
            return results

        original, core.Primitive.bind = core.Primitive.bind, bind
        try:
            yield lines
        finally:
            core.Primitive.bind = original
        return

    def run(thread):
        op_callbacks.add_op_callback(on_operation)
        original(thread)

    original, threading.Thread.run = threading.Thread.run, run
    op_callbacks.add_op_callback(on_operation)
    try:
        yield lines
    finally:
        op_callbacks.remove_op_callback(on_operation)
        threading.Thread.run = original


def elsewhere(work, *arguments, **options):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work, *arguments, **options).result()


def case_the_watch_and_the_check_can_fail():
    editor = opened()
    with first_device_watched() as lines:
        elsewhere(Editor, editor.model.to_json())
    assert lines
    editor.model.get_layer("a").bias._value = keras.Variable(np.zeros(8, "float32")).value
    with pytest.raises(AssertionError, match="a/bias"):
        assert_in_place(editor)


def case_batches_are_put_on_the_device_ahead_of_their_steps():
    editor, devices = opened(batch_size=2), set()
    editor.compile(steps_per_execution=2)
    with first_device_left_alone():
        editor.fit(verbose=0)
    assert_in_place(editor)
    if ON_JAX:
        return

    class Watching(keras.Sequential):
        def train_step(self, data):
            devices.update(map(number_of, data))
            return super().train_step(data)

    with keras.device("cpu:1"):
        model = Watching([keras.Input((6,)), layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=True)
    dataset = tf.data.Dataset.from_tensor_slices((X, X[:, :1])).batch(4)
    assert number_of(next(iter(dataset))[0]) == 0
    Editor(model, dataset).fit(verbose=0)
    assert devices == {1}


def case_edits_training_and_undo_stay_on_the_device():
    with first_device_left_alone():
        editor = opened()
        editor.fit(verbose=0)
        assert_in_place(editor)
        assert editor.update("a", units=12).resized
        assert elsewhere(editor.insert, layers.Dense(5, name="new"), after="b").new
        assert elsewhere(editor.remove, "b").refitted
        editor.preview.update("a", units=4)
        assert_in_place(editor)
        editor.fit(background=True)
        editor.wait()
        elsewhere(editor.evaluate)
        elsewhere(editor.predict, X)
        assert_in_place(editor)
        assert editor.memory().cached_bytes
        for _ in range(3):
            elsewhere(editor.undo)
        assert_in_place(editor)


def case_shrinking_and_scaling_stay_on_the_device():
    with first_device_left_alone():
        editor = opened()
        assert elsewhere(editor.scale, 2.0).resized
        assert "is worth" in " ".join(elsewhere(lambda: editor.shrink(params=0.6)).notes)
        assert_in_place(editor)


def case_checkpoints_forks_and_syncs_stay_on_the_device():
    with first_device_left_alone():
        editor = opened()
        assert editor.optimizer.built
        elsewhere(editor.checkpoint, "one")
        editor.reset()
        elsewhere(editor.rewind, "one")
        fork, control = elsewhere(editor.fork), elsewhere(editor.fork, reset=True)
        assert_in_place(editor, fork, control)
        editor.compare("one", control)
        regraft.sync(editor, control, tau=0.5)
        regraft.sync(editor.model, control.model)
        regraft.transfer(editor, fork)
        regraft.transfer(editor, control.model)
        assert_in_place(editor, fork, control)


def case_what_was_made_on_the_first_device_is_brought_over():
    editor, layer = opened(), layers.Dense(8, name="built")
    layer.build((None, 8))
    editor.insert(layer, after="a")
    editor.compile(optimizer := keras.optimizers.SGD(0.5, momentum=0.9))
    assert (editor.optimizer, editor.learning_rate) == (optimizer, 0.5)
    assert_in_place(editor)


def case_what_was_moved_to_the_host_comes_back_to_the_device():
    with first_device_left_alone():
        editor = opened(cache_bytes=0)
        editor.checkpoint("one")
        editor.reset()
        editor.checkpoint("two")
        assert editor.compare("one", "two").moved["a"] > 0
        editor.rewind("one")
        assert_in_place(editor)
        editor.undo()
        before = editor.model.get_weights()
        editor.remove("b")
        editor.undo()
        for now, then in zip(editor.model.get_weights(), before, strict=True):
            np.testing.assert_array_equal(now, then)
        assert_in_place(editor)


def case_pictures_and_files_leave_the_first_device_alone():
    with first_device_left_alone(), tempfile.TemporaryDirectory() as name:
        editor, folder = opened(), Path(name)
        editor.update("a", units=3000)
        inspector = internals.inspector_of(editor)
        assert elsewhere(inspector.weights, "a", 8)
        assert elsewhere(inspector.activations, ["a"], 0, 8)
        assert elsewhere(inspector.health, ["a"])
        assert elsewhere(inspector.outcome)["reason"] is None
        assert editor.widget is not None
        editor.save(folder / "m.regraft")
        for file in ("m.keras", "m.py", "m.weights.h5"):
            editor.export(folder / file)
        for file in ("m.keras", "m.regraft", "m.weights.h5"):
            regraft.transfer(folder / file, editor)
        with keras.device("cpu:1"):
            others = [regraft.load(folder / "m.regraft"), Editor(folder / "m.keras"), Editor(None, (X, Y))]
        for other in others:
            other.insert(layers.Dense(3))
        assert_in_place(editor, *others)


def case_the_gpu_check_runs_there_and_sees_work_on_the_host():
    sys.path.insert(0, str(Path(__file__).parents[3] / "benchmarks"))
    import gpu_check
    import probes

    gc.freeze()
    assert gpu_check.main(["--device", "cpu:1", "--width", "128", "--rounds", "0"]) == 0
    if not ON_JAX:
        weight = opened().model.get_layer("a").kernel.value.value()
        with probes.HostWatch("cpu:1") as watch, tf.device("cpu:0"):
            tf.square(weight)
        assert [size for size, _ in watch.crossings] == [6 * 8 * 4]


def case_two_threads_there_get_their_own_results():
    """As a trace or training in the background, and the user's cell. Unguarded, TensorFlow swaps about one in 1,000."""

    def shapes(shape):
        with keras.device("cpu:1"):
            return {tuple(keras.ops.zeros(shape).shape) for _ in range(5000)}

    opened().close()
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(shapes, [(), (8,)]))
    sys.setswitchinterval(usual)
    assert found == [{()}, {(8,)}]


def case_averaged_weights_and_schedules_stay_on_the_device():
    editor = opened()
    editor.compile(keras.optimizers.AdamW(use_ema=True))
    with first_device_left_alone():
        editor.learning_rate = keras.optimizers.schedules.CosineDecay(0.1, 10)
        editor.fit(verbose=0)
    assert_in_place(editor)


if __name__ == "__main__":
    run_cases(globals())
