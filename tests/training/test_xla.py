"""`jit_compile`, which on TensorFlow is the default on a machine with a GPU. XLA runs on the CPU here."""

import json
import zipfile

import keras
import numpy as np
import pytest
from counting import Counting
from keras import layers
from models import values

import regraft
from regraft import EditError, Editor

BACKEND = keras.backend.backend()
on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="Only there can a graph go without XLA.")

X = np.random.default_rng(0).normal(size=(12, 4, 4, 1)).astype("float32")
Y = X.mean(axis=(1, 2))


@pytest.fixture
def attach_gpu(monkeypatch):
    """Calling it makes Keras see a GPU when it decides on XLA, or no longer."""
    import tensorflow as tf

    def attach(attached=True):
        devices = [
            tf.config.PhysicalDevice(f"/physical_device:{kind}:0", kind) for kind in ["CPU"] + ["GPU"] * attached
        ]
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda device_type=None: devices)

    return attach


def net(*middle, **compiled):
    first = layers.Conv2D(1, 1, name="first", kernel_initializer=keras.initializers.Constant(0.5))
    model = keras.Sequential([keras.Input((4, 4, 1)), first, *middle, layers.GlobalAveragePooling2D()])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse", **compiled)
    return model


def assert_same_weights(model, other, atol=1e-6):
    for ours, theirs in zip(values(model), values(other), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=atol)


@pytest.mark.core
@pytest.mark.skipif(BACKEND == "torch", reason='There "auto" is always False.')
def test_auto_is_answered_again_after_each_edit(request):
    if BACKEND == "tensorflow":
        request.getfixturevalue("attach_gpu")()
    editor = Editor(net(layers.RandomRotation(0.1, name="turn")))  # Keras keeps that layer away from XLA.
    assert not editor.model.jit_compile
    editor.remove("turn")
    assert editor.model.jit_compile
    assert editor.fork().model.jit_compile
    editor.undo()
    assert not editor.model.jit_compile


@on_tensorflow
@pytest.mark.parametrize("saved_on_gpu", [True, False])
def test_auto_is_answered_again_on_another_machine(saved_on_gpu, attach_gpu, tmp_path):
    attach_gpu(saved_on_gpu)
    editor = Editor(net())
    editor.model.compile("adam", "mae")
    editor.save(tmp_path / "run.regraft")
    editor.export(tmp_path / "model.keras")
    editor.model.save(tmp_path / "own.keras")
    attach_gpu(not saved_on_gpu)
    replayed = Editor(net())
    exec(editor.script(), {"editor": replayed})
    others = [regraft.load(tmp_path / "run.regraft").model, Editor(tmp_path / "model.keras").model]
    others += [keras.saving.load_model(tmp_path / name) for name in ("model.keras", "own.keras")]
    assert [each.jit_compile for each in (replayed.model, *others)] == [not saved_on_gpu] * 5


@on_tensorflow
@pytest.mark.parametrize("chosen", [True, False])
def test_a_choice_stays_through_edits_and_workspaces(chosen, attach_gpu, tmp_path):
    attach_gpu(not chosen)
    editor = Editor(net(jit_compile=chosen))
    editor.update("first", filters=2)
    editor.save(tmp_path / "run.regraft")
    assert editor.model.jit_compile is regraft.load(tmp_path / "run.regraft").model.jit_compile is chosen


@on_tensorflow
@pytest.mark.parametrize("chosen", [True, False])
def test_an_earlier_workspace_loses_the_answer_of_its_machine_but_keeps_a_choice(chosen, tmp_path):
    editor = Editor(net(jit_compile=True))
    if chosen:
        editor.compile(jit_compile=True)
    editor.save(tmp_path / "new.regraft")
    with zipfile.ZipFile(tmp_path / "new.regraft") as new, zipfile.ZipFile(tmp_path / "old.regraft", "w") as old:
        for name in new.namelist():
            content = new.read(name)
            if name.endswith(".json"):
                content = json.dumps(
                    json.loads(content, object_hook=lambda part: {k: v for k, v in part.items() if k != "keeps_auto"})
                )
            old.writestr(name, content)
    assert regraft.load(tmp_path / "old.regraft").model.jit_compile is chosen


class SizedByValue(layers.Layer):
    """XLA has each of its operations, but must know every shape beforehand."""

    def call(self, x):
        import tensorflow as tf

        return x + tf.reduce_mean(tf.range(tf.cast(tf.abs(x[0, 0, 0, 0]) > 100, "int32") + 2, dtype="float32"))


BEYOND_XLA = {
    "nearest": lambda: layers.Resizing(3, 3, interpolation="nearest"),  # Only its gradient.
    "antialias": lambda: layers.Resizing(3, 3, antialias=True),
    "bicubic": lambda: layers.UpSampling2D(interpolation="bicubic"),
    "shape": SizedByValue,
}


@on_tensorflow
@pytest.mark.parametrize("kind", BEYOND_XLA)
def test_under_auto_a_layer_beyond_xla_predicts_evaluates_and_trains(kind, attach_gpu):
    attach_gpu()
    stock = net(BEYOND_XLA[kind](), jit_compile=False)
    editor = Editor(net(), (X, Y), batch_size=4)
    editor.insert(BEYOND_XLA[kind](), after="first")
    editor.model.set_weights(stock.get_weights())
    once_only = (X[at : at + 4] for at in (0, 4, 8))
    np.testing.assert_allclose(editor.predict(once_only), stock(X), atol=1e-6)
    assert editor.evaluate((X, Y))["loss"] == pytest.approx(np.mean((stock(X) - Y) ** 2), rel=1e-5)
    assert editor.model.jit_compile
    history = editor.fit(shuffle=False, verbose=0)
    assert history["loss"] == pytest.approx(stock.fit(X, Y, 4, shuffle=False, verbose=0).history["loss"], rel=1e-5)
    assert_same_weights(editor.model, stock)
    editor.undo()
    assert editor.model.jit_compile


@on_tensorflow
def test_jit_compile_true_names_what_xla_lacks_and_the_way_out(attach_gpu):
    attach_gpu()
    editor = Editor(net(BEYOND_XLA["bicubic"]()), (X, Y), batch_size=4)
    editor.compile(jit_compile=True)
    before = values(editor.model)
    for run in (lambda: editor.fit(verbose=0), lambda: editor.evaluate((X, Y)), lambda: editor.predict(X)):
        with pytest.raises(
            EditError, match=r'jit_compile=True.*lacks the operation ResizeBicubic.*up_sampling.*jit_compile="auto"'
        ):
            run()
    np.testing.assert_equal(values(editor.model), before)
    editor.compile(jit_compile="auto")
    assert np.isfinite(editor.fit(verbose=0)["loss"]).all()


@on_tensorflow
def test_a_teacher_beyond_xla_teaches(attach_gpu):
    def taught():
        editor = Editor(net(), (X, Y), batch_size=6)
        editor.fit(teacher=net(BEYOND_XLA["antialias"]()), shuffle=False, verbose=0)
        return editor.model

    on_cpu = taught()
    attach_gpu()
    assert_same_weights(taught(), on_cpu)


@pytest.fixture
def compiled(monkeypatch):
    """What XLA has compiled: it does so once for each function and the shapes that it is called with."""
    from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

    found, call = set(), ConcreteFunction._call_flat

    def noting(function, tensors, captured_inputs):
        is_run = all(hasattr(each, "numpy") for each in tensors)
        if is_run and "_XlaMustCompile" in function.function_def.attr and function._attrs["_XlaMustCompile"]:
            found.add((function.name, *(tuple(each.shape) for each in tensors)))
        return call(function, tensors, captured_inputs)

    monkeypatch.setattr(ConcreteFunction, "_call_flat", noting)
    return found


class Checked(layers.BatchNormalization):
    """Without XLA, which skips assertions, it fails after it has moved its statistics."""

    def call(self, x, training=False):
        import tensorflow as tf

        y = super().call(x, training=training)
        tf.debugging.Assert(tf.reduce_any(tf.math.is_nan(self.moving_mean.value)), ["no"])
        return y


@on_tensorflow
@pytest.mark.parametrize(
    ("layer", "rows"),
    [(layers.BatchNormalization, [5, 5]), (lambda: layers.Dropout(0.5, seed=1), [2, 5, 5]), (Checked, [2, 2, 5, 5])],
    ids=["statistics", "random", "only with XLA"],
)
def test_a_short_batch_is_compiled_only_where_it_must_be(layer, rows, compiled):
    stock = net(layer(), jit_compile=True, metrics=["mae"])
    editor = Editor(stock, (X, Y), validation_data=(X[:7], Y[:7]), batch_size=5)
    editor.rename("first", "renamed")
    history = editor.fit(epochs=2, shuffle=False, verbose=0)
    editor.evaluate()
    assert sorted(shape[0] for _, shape, _ in compiled) == rows
    wanted = stock.fit(X, Y, 5, epochs=2, validation_data=(X[:7], Y[:7]), shuffle=False, verbose=0).history
    assert_same_weights(editor.model, stock, atol=1e-5)
    for name, scores in wanted.items():
        assert history[name] == pytest.approx(scores, rel=1e-4)


@on_tensorflow
def test_going_without_xla_needs_no_other_trace(attach_gpu):
    attach_gpu()
    editor, before = Editor(net(BEYOND_XLA["nearest"](), Counting()), (X, Y), batch_size=5), Counting.traces
    editor.fit(epochs=2, verbose=0)
    assert (editor.model.jit_compile, Counting.traces - before) == (False, 1)
