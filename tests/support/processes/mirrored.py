"""An editor under a MirroredStrategy over two of three logical CPU devices. Calls come from outside its scope."""

import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import internals
import keras
import numpy as np
import pytest
import tensorflow as tf
from apart import run_cases
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal
from page import Page

import regraft
from regraft import EditError, Editor

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)
STRATEGY = tf.distribute.MirroredStrategy(["cpu:1", "cpu:2"])
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(39, 6)).astype("float32")  # Batches of 16, 16 and 7.
Y, WEIGHTS = X[:, :3].argmax(axis=1), RANDOM.uniform(0.2, 2, 39).astype("float32")
LOSS = "sparse_categorical_crossentropy"


def plain(*middle, optimizer="adam", **options):
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(8, "relu", name="a"), *(make() for make in middle), layers.Dense(8, "relu", name="b")]
    model = keras.Sequential([keras.Input((6,), name="x"), *hidden, layers.Dense(3, "softmax", name="out")])
    model.compile(optimizer() if callable(optimizer) else optimizer, LOSS, metrics=["accuracy"], **options)
    return model


def mirrored(*middle, **options):
    with STRATEGY.scope():
        return plain(*middle, **options)


def opened(*middle, **options):
    return Editor(mirrored(*middle, **options), (X, Y), batch_size=16, seed=0)


def norm():
    return layers.BatchNormalization(name="norm")


def assert_mirrored(editor):
    model = editor.model
    assert model.distribute_strategy is STRATEGY
    for variable in [*model.variables, *editor.optimizer.variables, *internals.cached_variables(editor)]:
        first, second = variable.value.values
        assert (first.device[-5:], second.device[-5:]) == ("CPU:1", "CPU:2"), variable.path
        assert_array_equal(first.numpy(), second.numpy(), variable.path)
    assert all(len(variable.value.values) == 2 for variable in model.metrics_variables)


def assert_same_weights(one, other, **tolerance):
    for ours, theirs in zip(one.weights, other.weights, strict=True):
        assert_allclose(ours.numpy(), theirs.numpy(), err_msg=ours.path, **{"atol": 1e-6, "rtol": 1e-5, **tolerance})


def case_training_gives_the_weights_of_keras_fit_under_the_same_strategy():
    middle = norm, lambda: layers.Dropout(0.3, seed=1)
    model = mirrored(*middle, optimizer="sgd")
    editor = Editor(model, (X, Y, WEIGHTS), (X, Y), batch_size=16)
    history = editor.fit(epochs=2, shuffle=False, verbose=0)
    expected = model.fit(X, Y, sample_weight=WEIGHTS, batch_size=16, epochs=2, shuffle=False, verbose=0).history
    assert_same_weights(editor.model, model)
    for name in ("loss", "accuracy"):
        assert_allclose(history[name], expected[name], rtol=1e-5)
    assert_mirrored(editor)
    # On one device the batch statistics would be those of all the rows. Validation does not depend on the split.
    alone = plain(*middle, optimizer="sgd")
    alone.set_weights(model.get_weights())
    assert_allclose(history["val_loss"][-1], np.mean(keras.losses.get(LOSS)(Y, alone(X))), rtol=1e-5)
    assert not np.allclose(*(each.numpy() for each in model.get_layer("norm").moving_mean.value.values))


def case_a_teacher_teaches_as_on_one_device():
    teacher = mirrored(norm)
    teacher.set_weights([2 * each for each in teacher.get_weights()])
    editors = [Editor(make(optimizer="sgd"), (X[:32], Y[:32], WEIGHTS[:32]), seed=0) for make in (mirrored, plain)]
    for editor in editors:
        editor.fit(teacher=teacher, verbose=0)
    assert_same_weights(*(each.model for each in editors))


@keras.saving.register_keras_serializable()
class Counter(layers.Layer):
    """Adds up the rows that each replica sees."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.seen = keras.metrics.Sum(name="seen")

    def call(self, x):
        self.seen.update_state(tf.cast(tf.shape(x)[0], "float32"))
        return x


def case_each_replica_gets_its_share_of_a_batch():
    editor = opened(lambda: Counter(name="counter"))
    editor.fit(verbose=0)
    total = editor.model.get_layer("counter").seen.total.value
    assert [float(each.numpy()) for each in total.values] == [8 + 8 + 4, 8 + 8 + 3]


def case_edits_leave_every_variable_mirrored_and_training_goes_on():
    editor = opened(norm)
    editor.fit(verbose=0)
    kept, before = editor.model.get_layer("a").kernel, editor.predict(X)
    assert editor.update("b", units=12).resized
    assert editor.model.get_layer("a").kernel is kept
    assert_allclose(editor.predict(X), before, atol=1e-6)
    assert_mirrored(editor)
    assert editor.remove("b").refitted
    with ThreadPoolExecutor(1) as elsewhere:
        assert elsewhere.submit(editor.insert, layers.Dense(5, name="new"), before="out").result().new
    editor.freeze("a")
    editor.compile(keras.optimizers.AdamW(0.01))
    assert_mirrored(editor)
    editor.fit(epochs=3, background=True)
    editor.wait()
    assert_mirrored(editor)
    assert editor.history["loss"][-1] < editor.history["loss"][1]
    for _ in range(3):
        editor.undo()
        assert_mirrored(editor)
    assert editor.memory().device == "cpu:1"


def case_checkpoints_forks_and_workspaces_come_back_mirrored():
    editor = opened(norm)
    editor.fit(verbose=0)
    editor.checkpoint("one")
    values, fork = editor.model.get_weights(), editor.fork()
    editor.reset()
    with tempfile.TemporaryDirectory() as folder:
        editor.rewind("one")
        editor.save(path := Path(folder) / "a.regraft")
        with STRATEGY.scope():
            loaded = regraft.load(path, (X, Y))
        assert not hasattr(regraft.load(path).model.weights[0].value, "values")
    for each in (editor, fork, loaded):
        assert_mirrored(each)
        for ours, theirs in zip(each.model.get_weights(), values, strict=True):
            assert_array_equal(ours, theirs)
    control = editor.fork(reset=True)
    assert_mirrored(control)
    assert str(editor.compare("one", control))
    regraft.sync(editor, control)
    regraft.sync(editor.model, control.model, tau=0.5)
    regraft.transfer(editor, fork)
    for each in (control, fork):
        assert_mirrored(each)
        assert_same_weights(each.model, editor.model)


def case_previews_pictures_and_exports_are_those_of_a_plain_model():
    editor, alone = opened(norm), Editor(plain(norm), (X, Y), batch_size=16, seed=0)
    regraft.transfer(editor, alone)
    assert editor.preview.remove("b").after == pytest.approx(alone.preview.remove("b").after, rel=1e-4)
    ours, theirs = internals.inspector_of(editor), internals.inspector_of(alone)
    for look in (
        lambda inspector: inspector.thumbnails(["a", "norm"], 16),
        lambda inspector: inspector.weights("a", 16),
        lambda inspector: inspector.activations(["a", "out"], 0, 16),
        lambda inspector: inspector.health(["a", "b"]),
        lambda inspector: inspector.outcome(),
    ):
        with ThreadPoolExecutor(1) as elsewhere:
            assert elsewhere.submit(look, ours).result() == look(theirs) != {}
    assert ours.outcome()["reason"] is None
    assert editor.widget is not None
    with tempfile.TemporaryDirectory() as folder:
        for name in ("m.keras", "m.weights.h5", "m.py"):
            editor.export(Path(folder) / name)
        assert_same_weights(keras.saving.load_model(Path(folder) / "m.keras"), editor.model)
    assert_mirrored(editor)


def case_a_config_a_file_and_a_canvas_take_the_strategy_in_scope():
    model = plain()
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder) / "m.keras")
        with STRATEGY.scope():
            editors = [Editor(source, (X, Y)) for source in (model.to_json(), path, None)]
    for editor in editors:
        editor.insert(layers.Dense(3, name="last"))
        assert_mirrored(editor)


def case_a_plain_model_stays_plain_inside_a_scope():
    model = plain()
    with STRATEGY.scope():
        editor = Editor(model, (X, Y))
        editor.update("a", units=9)
        editor.fit(verbose=0)
        assert tf.distribute.get_strategy() is STRATEGY
        assert hasattr(tf.Variable(0.0), "values")
    assert not any(hasattr(each.value, "values") for each in [*editor.model.variables, *editor.optimizer.variables])


def case_what_cannot_be_distributed_is_refused():
    built = plain()
    with STRATEGY.scope():
        around = keras.Model(built.inputs, built.outputs)
    with pytest.raises(EditError, match=r"outside its strategy.*copy=True"):
        Editor(around, copy=False)
    assert_mirrored(Editor(around, (X, Y)))
    batches = STRATEGY.experimental_distribute_dataset(tf.data.Dataset.from_tensor_slices((X, Y)).batch(16))
    with pytest.raises(EditError, match="splits each batch"):
        Editor(mirrored(), batches)


def case_the_widget_edits_and_trains_from_its_own_threads():
    editor = opened(norm)
    with ThreadPoolExecutor(1) as elsewhere:
        page = Page(editor)

        def ask(kind, **fields):
            return elsewhere.submit(page.ask, kind, **fields).result()

        page.watch(paths=["a"], outcome=0)
        assert ask("fitting", sources=["a"])
        ask("train", epochs=10**6)
        ask("insert", class_name="Dense", settings={"units": 5}, after="a", before=None)
        ask("set", name="learning_rate", value=0.01)
        epochs = len(editor.history.get("loss", ()))
        while len(editor.history.get("loss", ())) < epochs + 2 and internals.progress_of(editor).state != "idle":
            time.sleep(0.05)
        editor.stop()
    editor.wait()
    assert len(editor.history["loss"]) >= epochs + 2
    assert editor.model.get_layer("b").kernel.shape == (5, 8)
    assert_mirrored(editor)


def case_everything_works_inside_the_scope_too():
    with STRATEGY.scope():
        editor = Editor(plain(norm), (X, Y), (X, Y), batch_size=16)
        editor.fit(verbose=0)
        assert editor.preview.remove("b").after
        editor.checkpoint("one")
        editor.remove("b")
        editor.rewind("one")
        editor.fit(verbose=0)
        assert editor.evaluate()["loss"] == pytest.approx(editor.history["val_loss"][-1])
        assert editor.predict(X).shape == (39, 3)
        editor.model.fit(X, Y, batch_size=16, verbose=0)
        editor.fit(verbose=0)
    assert_mirrored(editor)


def case_a_last_batch_of_one_row_trains():
    model = mirrored()
    editor = Editor(model, (X[:17], Y[:17]), batch_size=16)
    editor.fit(shuffle=False, verbose=0)
    model.fit(X[:17], Y[:17], batch_size=16, shuffle=False, verbose=0)
    assert_same_weights(editor.model, model)
    editor.insert(norm(), after="a")
    editor.fit(verbose=0)
    assert all(np.isfinite(each).all() for each in editor.model.get_weights())
    assert editor.predict(X[:1]).shape == (1, 3)
    assert_mirrored(editor)


def case_nan_rolls_every_replica_back():
    editor = opened(norm)
    before = editor.model.get_weights()
    editor.data = np.where(np.arange(39)[:, None] == 30, np.inf, X).astype("float32"), Y
    with pytest.raises(FloatingPointError):
        editor.fit(shuffle=False, verbose=0)
    assert_mirrored(editor)
    for ours, theirs in zip(editor.model.get_weights(), before, strict=True):
        assert_array_equal(ours, theirs)


def case_optimizers_go_on_across_an_edit():
    for optimizer in (
        lambda: keras.optimizers.Adam(use_ema=True, clipnorm=1.0),
        lambda: keras.optimizers.Nadam(),
        lambda: keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 50), momentum=0.9),
    ):
        model = mirrored(optimizer=optimizer)
        editor = Editor(model, (X, Y), batch_size=16)
        editor.fit(shuffle=False, verbose=0)
        model.fit(X, Y, batch_size=16, shuffle=False, verbose=0)
        assert_same_weights(editor.model, model)
        editor.insert(layers.Dense(9, name="new"), after="a")
        editor.learning_rate = 0.02
        editor.fit(verbose=0)
        assert editor.learning_rate == 0.02
        assert_mirrored(editor)


def case_mixed_precision_trains():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        editor = opened(norm)
    finally:
        keras.config.set_dtype_policy("float32")
    editor.fit(verbose=0)
    editor.update("a", units=10)
    editor.fit(verbose=0)
    assert isinstance(editor.optimizer, keras.optimizers.LossScaleOptimizer)
    assert_mirrored(editor)


def case_data_sets_dicts_and_embeddings_train_as_in_keras():
    tokens = RANDOM.integers(0, 9, (32, 4))
    data = tf.data.Dataset.from_tensor_slices(({"x": X[:32], "tokens": tokens}, Y[:32])).batch(16)
    with STRATEGY.scope():
        inputs = {"x": keras.Input((6,), name="x"), "tokens": keras.Input((4,), dtype="int32", name="tokens")}
        read = layers.GRU(3)(layers.Embedding(9, 2, mask_zero=True)(inputs["tokens"]))
        model = keras.Model(inputs, layers.Dense(3, "softmax")(layers.Concatenate()([inputs["x"], read])))
        model.compile("sgd", LOSS)
    editor = Editor(model, data)
    editor.fit(verbose=0)
    model.fit(data, shuffle=False, verbose=0)
    assert_same_weights(editor.model, model)
    assert editor.evaluate(data)["loss"] == pytest.approx(model.evaluate(data, verbose=0), rel=1e-5)
    assert_allclose(editor.predict(data), model.predict(data, verbose=0), atol=1e-6)


def case_eager_steps_and_shared_variables():
    model = mirrored(norm, run_eagerly=True)
    editor = Editor(model, (X, Y), batch_size=16, copy=False)
    editor.fit(verbose=0)
    assert editor.model.get_layer("a").kernel is model.get_layer("a").kernel
    assert_mirrored(editor)


def case_a_saved_model_runs_without_the_strategy():
    editor = opened(norm)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        editor.export(Path(folder) / "saved", "tf_saved_model")
        editor.export(Path(folder) / "web", "tfjs")
        assert b"CPU:1" not in (Path(folder) / "saved" / "saved_model.pb").read_bytes()
        loaded = tf.saved_model.load(f"{folder}/saved")
        assert_allclose(loaded.serve(X), editor.predict(X), atol=1e-6)


def case_a_step_that_runs_out_of_memory_is_taken_back_on_every_replica():
    editor, twin = opened(norm), opened(norm)
    twin.fit(verbose=0)
    with pytest.MonkeyPatch.context() as patch:
        internals.fail_after_training_step(patch, 2, MemoryError())
        assert editor.fit(verbose=0) == twin.history
    assert_same_weights(editor.model, twin.model, atol=0, rtol=0)
    assert_mirrored(editor)


if __name__ == "__main__":
    run_cases(globals())
