"""Prefetching, fetching the metrics, and `steps_per_execution`. None of them changes what a run computes."""

import signal
import threading
import time

import keras
import numpy as np
import pytest
from keras import layers
from models import after_batch, steps
from numpy.testing import assert_allclose, assert_array_equal

import regraft
from regraft import EditError, Editor

BACKEND = keras.backend.backend()
on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="it needs TensorFlow's tensors")
X = np.random.default_rng(0).normal(size=(42, 3)).astype("float32")
Y = X[:, :1] - X[:, 1:2]


def small(*middle, **settings):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4, name="hidden"), *middle, layers.Dense(1, name="out")])
    model.compile(**{"optimizer": keras.optimizers.SGD(0.05), "loss": "mse", "metrics": ["mae"]} | settings)
    return model


def slowly(drawn, count=10):
    """Batches of four, all in the same two arrays."""
    x, y = np.empty((4, 3), "float32"), np.empty((4, 1), "float32")
    for number in range(count):
        time.sleep(0.003)
        drawn.append(threading.current_thread())
        x[:], y[:] = X[4 * number : 4 * number + 4], Y[4 * number : 4 * number + 4]
        yield x, y


def assert_weights_like(editor, model):
    for ours, theirs in zip(editor.model.get_weights(), model.get_weights(), strict=True):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


@pytest.fixture(scope="module")
def ten_batches():
    model = small()
    model.fit(X[:40], Y[:40], batch_size=4, shuffle=False, verbose=0)
    return model


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert not [each for each in threading.enumerate() if each.name == "regraft prefetch"]


class Calls(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.calls = []
        for kind in ("train_batch_begin", "train_batch_end", "test_batch_begin", "test_batch_end"):
            setattr(self, f"on_{kind}", lambda batch, logs=None, kind=kind: self.calls.append((kind, batch)))


def stopping_after(number):
    def stop(batch, logs):
        callback.model.stop_training = batch == number

    return (callback := keras.callbacks.LambdaCallback(on_train_batch_end=stop))


@pytest.mark.core
@pytest.mark.parametrize("scheduled", [False, True])
def test_steps_per_execution_trains_and_calls_back_as_in_keras(scheduled):
    def model_of(count):
        rate = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.9) if scheduled else 0.05
        return small(optimizer=keras.optimizers.SGD(rate), steps_per_execution=count)

    options = {"batch_size": 4, "epochs": 2, "shuffle": False, "verbose": 0, "validation_data": (X[:22], Y[:22])}
    model, editor = model_of(1 if BACKEND == "torch" else 4), Editor(model_of(4), (X, Y))
    expected = model.fit(X, Y, callbacks=[theirs := Calls()], **options).history
    history = editor.fit(callbacks=[ours := Calls()], **options)
    assert_weights_like(editor, model)
    assert_allclose([history[name] for name in expected], list(expected.values()), rtol=1e-4)
    assert [batch for _, batch in ours.calls] == 2 * [0, 3, 4, 7, 8, 11, 0, 3, 4, 7]
    assert BACKEND == "torch" or ours.calls == theirs.calls
    assert_allclose(editor.predict(X), model.predict(X, verbose=0), rtol=1e-4, atol=1e-6)


def test_steps_per_execution_outlasts_edits_and_files_and_traces_nothing_more(tmp_path):
    class Traced(layers.Layer):
        count = 0

        def compute_output_shape(self, shape):
            return shape

        def call(self, x, training=False):
            Traced.count += bool(training)
            return x

    counts = []
    for count in (1, 3):
        Traced.count = 0
        Editor(small(Traced(), steps_per_execution=count), (X, Y)).fit(batch_size=4, epochs=2, verbose=0)
        counts.append(Traced.count)
    assert BACKEND == "torch" or counts[0] == counts[1]
    editor = Editor(small(steps_per_execution=3), (X, Y))
    editor.update("hidden", units=5)
    editor.compile("adam")
    editor.save(tmp_path / "a.regraft")
    regraft.load(tmp_path / "a.regraft").fit(x=X, y=Y, batch_size=4, steps_per_epoch=4, callbacks=[ours := Calls()])
    assert [batch for _, batch in ours.calls] == [0, 2, 3, 5]
    with pytest.raises(EditError, match="steps_per_execution must be a whole number"):
        editor.compile(steps_per_execution=0)


def test_step_trains_one_execution_and_the_script_repeats_what_came_between(step):
    def opened():
        return Editor(small(layers.Dropout(0.2, seed=1), steps_per_execution=3), (X, Y), seed=0, batch_size=4)

    editor = opened()
    assert (step(editor, 2)["batch"], steps(editor)) == (6, 6)
    editor.update("hidden", units=6)
    editor.compile(steps_per_execution=4)
    assert step(editor, 1)["batch"] == 10
    editor.stop()
    exec(editor.script(), {"editor": (again := opened())})
    assert steps(again) == 10
    for one, other in zip(editor.model.get_weights(), again.model.get_weights(), strict=True):
        assert_array_equal(one, other)


def test_nan_within_an_execution_winds_back_and_is_named():
    x = X.copy()
    x[17, 1] = np.nan
    editor = Editor(
        model := small(steps_per_execution=4), iter([(x[at : at + 4], Y[at : at + 4]) for at in range(0, 40, 4)])
    )
    before = model.get_weights()
    with pytest.raises(FloatingPointError, match=r"start of epoch 1\. The data has NaN"):
        editor.fit(verbose=0)
    assert_array_equal(editor.model.get_weights()[0], before[0])


@on_tensorflow
def test_the_next_batch_is_drawn_while_a_step_runs_and_on_the_thread_that_trains(ten_batches):
    import tensorflow as tf

    drawn, overlapped = [], []

    def wait_for_the_next():
        number, end = len(overlapped), time.monotonic() + 10
        while 0 < number < 9 and len(drawn) < number + 2 and time.monotonic() < end:  # The first step is traced.
            time.sleep(0.001)
        overlapped.append(len(drawn) - number - 1)

    def loss(y, predicted):
        tf.numpy_function(wait_for_the_next, [], [])
        return keras.losses.mean_squared_error(y, predicted)

    editor = Editor(small(loss=loss, jit_compile=False), slowly(drawn))
    editor.fit(verbose=0)
    assert overlapped == [0, *[1] * 8, 0]
    assert set(drawn) == {threading.current_thread()}
    assert_weights_like(editor, ten_batches)


@pytest.mark.core
@pytest.mark.parametrize("count", [1, 3])
def test_a_generator_loses_no_batch_to_a_stop_or_an_epochs_end(count, ten_batches):
    editor, batches = Editor(small(steps_per_execution=count)), slowly(drawn := [])
    editor.fit(x=batches, steps_per_epoch=2, verbose=0)
    assert len(drawn) == 2
    editor.fit(x=batches, callbacks=[stopping_after(2)], verbose=0)
    assert (steps(editor), len(drawn)) == (5, 5 + count)
    editor.fit(x=batches, verbose=0)
    assert_weights_like(editor, ten_batches)


@pytest.mark.parametrize(("count", "ends"), [(1, [0, 1, 2, 3, 4]), (3, [2, 5])])
def test_an_error_of_the_data_comes_in_its_turn(count, ends):
    def failing():
        yield from slowly([], 5)
        raise OSError("the disk is gone")

    editor = Editor(small(steps_per_execution=count), failing())
    editor.fit(callbacks=[ours := Calls(), stopping_after(ends[-1])], verbose=0)
    assert ([batch for kind, batch in ours.calls if "end" in kind], steps(editor)) == (ends, 5)
    with pytest.raises(OSError, match="the disk is gone"):
        editor.fit(verbose=0)


def test_an_interrupt_ends_a_generator_that_is_stuck(interruptible):
    def stuck():
        yield from slowly([], 4)
        signal.raise_signal(signal.SIGINT)
        threading.Event().wait(30)
        pytest.fail("the interrupt was held back")

    editor = Editor(small(), stuck())
    with pytest.raises(KeyboardInterrupt):
        editor.fit(verbose=0)
    assert steps(editor) == 4


def test_a_generator_that_is_stuck_does_not_hold_up_an_edit_and_may_ask_the_editor():
    reached, released, seen = threading.Event(), threading.Event(), []

    def stuck():
        for number, batch in enumerate(slowly([], 6)):
            if number:
                seen.append(steps(editor))
            if number == 4:
                reached.set()
                assert released.wait(30)
            yield batch

    editor = Editor(small(), stuck())
    editor.fit(background=True)
    assert reached.wait(30)
    editor.update("hidden", units=5)
    released.set()
    editor.wait()
    assert seen == [1, 2, 3, 4, 5]


def test_a_repair_knows_only_the_batches_that_have_been_trained():
    def narrowed(batches):
        editor = Editor(small(layers.ReLU()), batches, seed=0)
        editor.fit(callbacks=[after_batch(2, lambda: editor.update("hidden", units=2)), stopping_after(2)])
        return editor.predict(X)

    assert_array_equal(narrowed(slowly([], 3)), narrowed(slowly([])))


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


@on_tensorflow
@pytest.mark.parametrize(("kind", "count"), [(keras.Sequential, 1), (keras.Sequential, 4), (OwnStep, 1)])
def test_an_execution_fetches_all_its_metrics_at_once(kind, count, monkeypatch):
    import tensorflow as tf

    model = kind([keras.Input((3,)), layers.Dense(1)])
    model.compile("sgd", "mse", metrics=["mae", "msle", "mape"], steps_per_execution=count)
    editor, tensor, fetches, counts = Editor(model, (X, Y), (X, Y)), type(tf.constant(0)), [], []
    fetch = tensor._numpy
    monkeypatch.setattr(tensor, "_numpy", lambda self: fetches.append(self) or fetch(self))
    begin, end = lambda batch, logs: fetches.clear(), lambda batch, logs: counts.append((len(fetches), len(logs)))
    hooks = {
        f"on_{kind}_batch_{when}": hook for kind in ("train", "test") for when, hook in (("begin", begin), ("end", end))
    }
    editor.fit(batch_size=4, callbacks=[keras.callbacks.LambdaCallback(**hooks)], verbose=0)
    executions = -(-11 // count)
    assert counts[1:executions] + counts[executions + 1 :] == [(1, 4)] * (2 * executions - 2)
