"""Steps are traced on a copy of the model and on a thread, from the edit on. None of that may show in the weights."""

import gc
import random
import threading

import apart
import internals
import keras
import numpy as np
import pytest
from keras import layers, optimizers
from models import LOSS, state, values

from regraft import Editor

pytestmark = pytest.mark.skipif(keras.backend.backend() == "torch", reason="PyTorch traces nothing.")
on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="It is about TensorFlow's graphs.")

X = np.random.default_rng(0).normal(size=(64, 6)).astype("float32")
Y = np.arange(64) % 3
SETTINGS = {"scale": 1.0}


def network(*middle, optimizer="adam"):
    keras.utils.set_random_seed(0)
    hidden = layers.Dense(8, "tanh", name="hidden", activity_regularizer="l2")
    model = keras.Sequential(
        [keras.Input((6,), name="x"), hidden, *middle, layers.Dense(3, "softmax", name="out")], name="chain"
    )
    model.compile(optimizer, LOSS, metrics=["accuracy"])
    return model


def trained(*middle, **options):
    editor = Editor(network(*middle, optimizer=optimizers.AdamW(0.01, 0.1)), (X, Y), seed=0, **options)
    editor.fit(verbose=0)
    return editor


def on_trace_thread():
    return threading.current_thread().name == "regraft trace"


class Held(layers.Layer):
    """Its trace for training stands still until the test lets it go on."""

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=False):
        if training and on_trace_thread():
            Held.reached.set()
            assert Held.released.wait(120)
        return x


class Scaled(layers.Layer):
    def call(self, x):
        return x * SETTINGS["scale"]


@pytest.fixture
def held():
    """An editor whose run waits for a trace, which is in the middle of the model."""
    Held.reached, Held.released = threading.Event(), threading.Event()
    editor = Editor(network(Held(name="held")), (X, Y))
    editor.rename("out", "last")
    editor.fit(background=True, shuffle=False)
    assert Held.reached.wait(120)
    yield editor
    Held.released.set()
    editor.close()
    assert not [each for each in threading.enumerate() if each.name == "regraft trace"]


@pytest.fixture
def traced_calls(monkeypatch):
    """The calls of a Dense on anything but values, by this process from now on."""
    calls, call = [], layers.Dense.call

    def counting(self, inputs, training=None):
        calls.extend(word for word in ("Symbolic", "Tracer") if word in type(inputs).__name__)
        return call(self, inputs)

    monkeypatch.setattr(layers.Dense, "call", counting)
    return calls


def assert_near(model, wanted):
    for ours, theirs in zip(values(model), values(wanted), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-6)


def test_stop_does_not_wait_for_a_trace(held):
    before = values(held.model)
    assert internals.progress_of(held).compiling
    held.stop()
    progress = internals.progress_of(held)
    assert progress.state == "idle" and not progress.compiling
    assert all(map(np.array_equal, values(held.model), before))


@pytest.mark.core
def test_edits_and_undo_do_not_wait_for_a_trace_and_the_run_follows_them(held):
    held.undo()
    held.remove("held")
    held.wait()
    wanted = network()
    wanted.fit(X, Y, shuffle=False, verbose=0)
    assert_near(held.model, wanted)


def test_calling_the_model_during_a_trace_leaves_the_trace_its_own_losses(held):
    assert held.predict(X).shape == held.model(100 * X, training=True).shape
    Held.released.set()
    held.wait()
    wanted = network()
    assert held.history["loss"] == pytest.approx(wanted.fit(X, Y, shuffle=False, verbose=0).history["loss"])
    assert_near(held.model, wanted)


@pytest.mark.core
def test_after_an_edit_the_steps_are_ready_before_they_are_asked_for(traced_calls):
    editor = trained(validation_data=(X, Y))
    editor.update("hidden", units=9)
    before = editor.predict(X), random.getstate(), gc.get_threshold()
    assert internals.finish_traces(editor) == 2
    assert np.array_equal(editor.predict(X), before[0]) and (random.getstate(), gc.get_threshold()) == before[1:]
    traced_calls.clear()
    logs = editor.fit(verbose=0)
    assert not traced_calls
    assert editor.model.evaluate(X, Y, verbose=0) == pytest.approx([logs["val_loss"][-1], logs["val_accuracy"][-1]])


@on_tensorflow
def test_a_step_is_traced_once_and_leaves_tensorflows_options_alone(traced_calls):
    from tensorflow.python.eager.context import context

    editor = Editor(network(), (X[:50], Y[:50]))
    assert editor.optimizer.built
    before, _ = context().function_call_options.config_proto_serialized, traced_calls.clear()
    editor.fit(verbose=0)
    assert len(traced_calls) == 2
    assert context().function_call_options.config_proto_serialized == before


def test_a_seeded_script_gives_the_same_bits_whether_or_not_its_traces_end_early():
    def script(wait):
        editor = trained(layers.Dropout(0.5, seed=1, name="drop"))
        editor.insert(layers.Dense(5, name="new"), after="hidden")
        wait(editor)
        editor.update("new", units=7)
        wait(editor)
        editor.fit(verbose=0)
        return state(editor), editor.history["loss"], editor.script(), random.random(), np.random.random()

    assert script(internals.finish_traces) == script(lambda _: None)


def set_statistics(editor):
    layer = editor.model.get_layer("normal")
    layer.set_weights([np.full(8, 0.5), np.full(8, 4.0), np.array(1)])
    layer.finalize_state()


def in_callback(editor):
    def change(logs):
        editor.model.get_layer("first").activation = keras.activations.relu

    return [keras.callbacks.LambdaCallback(on_train_begin=change)]


@pytest.mark.parametrize(
    "change",
    [
        lambda editor: setattr(editor.optimizer, "beta_1", 0.1),
        lambda editor: setattr(editor, "learning_rate", optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)),
        lambda editor: setattr(editor, "batch_size", 16),
        lambda editor: editor.compile(loss=keras.losses.SparseCategoricalCrossentropy(reduction="sum")),
        set_statistics,
        in_callback,
    ],
)
def test_what_changes_between_an_edit_and_training_counts(change):
    editor = trained(layers.Normalization(name="normal"))
    editor.rename("hidden", "first")
    other = editor.fork()  # It has traced nothing.
    assert internals.finish_traces(editor) == 1 and not internals.finish_traces(other)
    for each in (editor, other):
        each.fit(verbose=0, callbacks=change(each))
    assert all(map(np.array_equal, values(editor.model), values(other.model)))


def test_the_users_code_is_traced_only_when_training_starts(monkeypatch):
    editor = Editor(network(Scaled(), optimizer="sgd"), (X, Y))
    editor.fit(verbose=0)
    editor.rename("hidden", "first")
    internals.finish_traces(editor)
    monkeypatch.setitem(SETTINGS, "scale", 0.0)
    kernel, bias = values(editor.model)[2:]
    editor.fit(verbose=0)
    assert np.array_equal(values(editor.model)[2], kernel) and not np.array_equal(values(editor.model)[3], bias)


@on_tensorflow
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: optimizers.AdamW(0.01, 0.1, clipnorm=0.1, use_ema=True, beta_1=0.8, epsilon=1e-3),
        lambda: optimizers.Adam(optimizers.schedules.CosineDecay(0.01, 4), gradient_accumulation_steps=2),
        lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.01, beta_2=0.9)),
        lambda: optimizers.Adam(0.01, amsgrad=True, beta_2=0.1),
    ],
)
def test_adam_gives_the_weights_that_it_does_in_keras(optimizer):
    keras.utils.set_random_seed(0)
    head = layers.Dense(3, "softmax", kernel_constraint=keras.constraints.MaxNorm(0.5))
    wanted = keras.Sequential([keras.Input((6,), dtype="int32"), layers.Embedding(5, 2), layers.Flatten(), head])
    wanted.compile(optimizer(), LOSS)
    tokens = (np.abs(X) * 2).clip(0, 4).astype("int32")
    editor = Editor(wanted, (tokens, Y))
    editor.fit(epochs=4, shuffle=False, verbose=0)
    wanted.fit(tokens, Y, epochs=4, shuffle=False, verbose=0)
    assert_near(editor.model, wanted)


@on_tensorflow
def test_a_layers_summaries_reach_the_writer_of_the_thread_that_trains(tmp_path):
    import tensorflow as tf

    class Logging(layers.Layer):
        def call(self, x):
            tf.summary.write("mean", tf.reduce_mean(x), step=0)
            return x

    editor, writer = Editor(network(Logging()), (X, Y)), tf.summary.create_file_writer(str(tmp_path))
    assert editor.model.built
    with writer.as_default():
        editor.fit(verbose=0)
    writer.close()
    events = tf.compat.v1.train.summary_iterator(str(next(tmp_path.iterdir())))
    assert sum(len(each.summary.value) for each in events) == 2


def test_python_that_runs_within_a_step_sees_the_editors_own_model():
    class Noting(layers.Layer):
        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            if keras.backend.backend() == "jax":
                import jax

                jax.debug.callback(lambda: seen.append(self))
            else:
                import tensorflow as tf

                tf.py_function(lambda: seen.append(self), [], [])
            return x

    seen = []
    editor = Editor(network(Noting(name="noting")), (X, Y))
    model, _ = editor.model, seen.clear()
    editor.fit(verbose=0)
    assert seen == [model.get_layer("noting")] * 2


def test_a_new_loss_drops_the_metrics_whether_or_not_the_model_has_been_built():
    editor = Editor(network(), (X, Y))
    assert editor.model.compiled
    editor.compile(loss=LOSS)
    assert list(editor.fit(verbose=0)) == ["loss"]


def test_python_waits_at_its_end_for_the_whole_of_a_traces_thread():
    """A thread that is cut off inside JAX or TensorFlow aborts the process."""
    assert "told" in apart.outputs_of([apart.start("ending_trace.py")])[0]
