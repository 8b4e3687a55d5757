"""Training, scoring and predicting mean what they mean in Keras, with the things that people attach to a model."""

import csv
import json
import zipfile

import keras
import numpy as np
import pandas as pd
import pytest
from keras import callbacks, layers, ops
from models import LOSS, after_batch, array, mlp, same, steps, values
from numpy.testing import assert_allclose, assert_array_equal

import regraft
from regraft import EditError, Editor

on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="it needs TensorFlow's tensors")
X = np.random.default_rng(2).normal(size=(80, 4)).astype("float32")
CLASSES, YES, AMOUNTS = X[:, :3].argmax(1), (X[:, 0] > 0.4).astype("float32"), 5 * X[:, :1] + X[:, 1:2]


def chain(*last):
    return keras.Sequential([keras.Input((4,), name="x"), layers.Dense(6, "relu", name="hidden"), *last])


@pytest.mark.parametrize(
    "loss", [LOSS, keras.losses.sparse_categorical_crossentropy, keras.losses.SparseCategoricalCrossentropy()]
)
def test_the_loss_follows_a_softmax_that_goes_and_comes(loss, tmp_path):
    model = chain(layers.Dense(3, name="out"), layers.Softmax(name="softmax"))
    model.compile("adam", loss, metrics=["accuracy", "sparse_categorical_crossentropy"])
    expected = model.evaluate(X, CLASSES, verbose=0, return_dict=True)
    editor = Editor(model, validation_data=(X, CLASSES))
    assert "from_logits=True" in str(editor.remove("softmax"))
    editor.save(tmp_path / "a.regraft")
    assert regraft.load(tmp_path / "a.regraft").evaluate((X, CLASSES)) == pytest.approx(expected, rel=1e-5)
    for edit in (editor.undo, editor.redo, lambda: editor.update("out", activation="softmax")):
        edit()
        assert editor.evaluate() == pytest.approx(expected, rel=1e-5)
        assert editor.model.loss.get_config()["from_logits"] == (editor.predict(X).min() < 0)


@pytest.mark.core
def test_binary_metrics_follow_a_sigmoid_that_goes():
    model = chain(layers.Dense(1, "sigmoid", name="out"))
    loss = keras.losses.BinaryCrossentropy(label_smoothing=0.2)
    scores = keras.metrics.AUC(name="auc"), keras.metrics.BinaryAccuracy("strict", threshold=0.6)
    model.compile("adam", loss, metrics=["accuracy", *scores])
    editor = Editor(model)
    editor.update("out", activation="linear")
    assert editor.evaluate((X, YES)) == pytest.approx(model.evaluate(X, YES, verbose=0, return_dict=True), rel=1e-4)
    assert not loss.get_config()["from_logits"]


def two_softmaxes(merge):
    x = keras.Input((4,))
    return keras.Model(x, merge([layers.Dense(3, "softmax")(x) for _ in range(2)]))


class OwnSoftmax(layers.Dense):
    def call(self, x):
        return ops.softmax(super().call(x))


@pytest.mark.parametrize(
    ("make", "gives_logits"),
    [
        (lambda: two_softmaxes(layers.Average()), False),
        (lambda: two_softmaxes(lambda both: 0.3 * both[0] + 0.7 * both[1]), False),
        (lambda: two_softmaxes(lambda both: ops.log(layers.Average()(both))), True),
        (lambda: chain(layers.Dense(3), layers.Lambda(lambda x: ops.softmax(x / 2), (3,))), False),
        (lambda: chain(layers.Dense(3, "softmax"), layers.Activation("linear")), False),
        (lambda: chain(OwnSoftmax(3)), False),
        (lambda: chain(layers.Dense(3), layers.BatchNormalization()), True),
    ],
)
def test_an_inferred_loss_takes_what_the_model_gives(make, gives_logits):
    editor = Editor(make(), (X, CLASSES))
    outputs = editor.predict(X)
    probabilities = array(ops.softmax(outputs)) if gives_logits else outputs
    expected = -np.log(probabilities[np.arange(len(X)), CLASSES]).mean()
    assert editor.evaluate((X, CLASSES))["loss"] == pytest.approx(expected, rel=1e-4)
    assert editor.model.loss.get_config()["from_logits"] == gives_logits


@pytest.mark.parametrize(("first", "named"), [([0, 0], "all 0"), ([0, 1], "a later one has other labels")])
def test_a_loss_is_asked_for_if_the_first_batch_misleads(first, named):
    def batches():
        return iter([(X[:2], np.array(labels, "float32")) for labels in (first, [7, 0], [3, 9])])

    editor = Editor(chain(layers.Dense(1)), batches())
    with pytest.raises(EditError, match=f"{named}.*editor.compile"):
        editor.fit(verbose=0)
    editor.data = batches()
    editor.compile(loss="mse")
    assert editor.fit(verbose=0)["loss"][-1] > 1


@on_tensorflow
def test_steps_that_give_the_last_batch_s_loss_are_logged_as_keras_does():
    class Own(keras.Sequential):
        def train_step(self, data):
            return {**super().train_step(data), "loss": ops.mean(ops.square(self(data[0]) - data[1]))}

        def test_step(self, data):
            return {**super().test_step(data), "loss": ops.mean(ops.square(self(data[0]) - data[1]))}

    model, y = Own([keras.Input((4,)), layers.Dense(1)]), AMOUNTS * np.linspace(0, 9, len(X), dtype="float32")[:, None]
    model.compile("sgd", "mse")
    editor = Editor(model, (X, y), (X, y))
    expected = model.fit(X, y, validation_data=(X, y), epochs=2, shuffle=False, verbose=0).history
    history = editor.fit(epochs=2, shuffle=False, verbose=0)
    assert_allclose([history["loss"], history["val_loss"]], [expected["loss"], expected["val_loss"]], rtol=1e-5)
    assert editor.evaluate()["loss"] == pytest.approx(expected["val_loss"][-1], rel=1e-5)


def crashed(editor, folder, *more, **settings):
    def crash(epoch, logs):
        if epoch == 2:
            raise ConnectionError

    listeners = [callbacks.BackupAndRestore(folder, **settings), *more, callbacks.LambdaCallback(on_epoch_begin=crash)]
    with pytest.raises(ConnectionError):
        editor.fit(epochs=4, shuffle=False, verbose=0, callbacks=listeners)
    return editor


@pytest.mark.parametrize("where", ["same editor", "new editor"])
def test_a_backup_resumes_at_its_epoch(where, few, tmp_path):
    whole, editor = mlp(), crashed(Editor(mlp(), few), tmp_path / "backup")
    whole.fit(*few, epochs=4, shuffle=False, verbose=0)
    editor = editor if where == "same editor" else Editor(mlp(), few)
    history = editor.fit(
        epochs=4, shuffle=False, verbose=0, callbacks=[callbacks.BackupAndRestore(tmp_path / "backup")]
    )
    assert (steps(editor), len(history["loss"])) == (16, 4) and not (tmp_path / "backup").exists()
    for got, expected in zip(values(editor.model), values(whole), strict=True):
        assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("when", ["in the run", "after the crash", "in a new editor"])
def test_a_backup_never_undoes_an_edit(when, few, tmp_path):
    editor, drawn = Editor(mlp(), few), []

    def edit():
        with editor.batch():
            editor.reset("hidden_2")
            editor.freeze("hidden_2")
        drawn.extend(values(editor.model.get_layer("hidden_2")))

    more = [after_batch(6, edit)] if when == "in the run" else []
    if not more:
        crashed(editor, tmp_path)
        editor = Editor(mlp(), few) if when == "in a new editor" else editor
        edit()
    editor.fit(epochs=3, verbose=0, callbacks=[callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False), *more])
    assert same(values(editor.model.get_layer("hidden_2")), drawn)


def test_a_backup_of_an_edited_model_is_not_put_into_the_one_from_before(few, tmp_path):
    editor = Editor(mlp(), few)
    crashed(editor, tmp_path, after_batch(2, lambda: editor.update("hidden_1", activation="tanh")))
    with pytest.raises(EditError, match=r"backup in .* is of another model"):
        Editor(mlp(), few).fit(epochs=4, verbose=0, callbacks=[callbacks.BackupAndRestore(tmp_path)])
    assert (tmp_path / "latest.weights.h5").exists()


def test_a_csv_file_keeps_its_rows_and_gains_columns(few, tmp_path):
    editor, logger = Editor(mlp(), few), callbacks.CSVLogger(tmp_path / "log.csv")
    editor.fit(epochs=2, verbose=0, callbacks=[logger])
    editor.compile(metrics=["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(3, name="among_3")])
    history = editor.fit(epochs=2, verbose=0, callbacks=[logger])
    with (tmp_path / "log.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["epoch"] for row in rows] == list("0123")
    assert_allclose([float(row["loss"]) for row in rows], history["loss"])
    assert [row["among_3"] for row in rows] == ["NA", "NA", *map(str, history["among_3"][2:])]


@pytest.mark.parametrize("steps_per_epoch", [None, 2, 4])
def test_a_py_dataset_hears_of_each_epoch_as_in_keras(steps_per_epoch):
    class Counting(keras.utils.PyDataset):
        num_batches = 4

        def __init__(self):
            super().__init__()
            self.heard = []

        def __getitem__(self, index):
            return X[:8], AMOUNTS[:8]

        def on_epoch_begin(self):
            self.heard.append("begin")

        def on_epoch_end(self):
            self.heard.append("end")

    data, validation = Counting(), Counting()
    editor = Editor(chain(layers.Dense(1)), data, validation)
    editor.fit(epochs=3, steps_per_epoch=steps_per_epoch, validation_steps=steps_per_epoch, verbose=0)
    assert data.heard == validation.heard == ["begin", "end"] * 3


def test_stop_evaluating_is_heard(few):
    class Enough(callbacks.Callback):
        def on_test_batch_end(self, batch, logs=None):
            self.model.stop_evaluating = True

    editor = Editor(mlp(), few, few)
    history = editor.fit(epochs=2, verbose=0, callbacks=[Enough()])
    assert history["val_loss"][-1] == pytest.approx(editor.evaluate((few[0][:32], few[1][:32]))["loss"], rel=1e-5)


@pytest.mark.core
def test_keras_files_after_a_new_schedule_go_on_at_its_rate(few, tmp_path):
    editor = Editor(mlp(), few)
    editor.fit(verbose=0)
    editor.learning_rate = keras.optimizers.schedules.PolynomialDecay(0.1, 10, 0.0)
    editor.update("hidden_1", units=20)
    editor.fit(verbose=0, callbacks=[callbacks.ModelCheckpoint(tmp_path / "a.keras")])
    with zipfile.ZipFile(tmp_path / "a.keras") as archive:
        assert "regraft" not in archive.read("config.json").decode()
    assert float(array(keras.saving.load_model(tmp_path / "a.keras").optimizer.learning_rate)) == pytest.approx(0.06)
    editor.fit(verbose=0)
    editor.model.load_weights(tmp_path / "a.keras")
    assert (steps(editor), editor.learning_rate) == (8, pytest.approx(0.06))


def test_a_file_that_names_our_schedule_still_opens(few, tmp_path):
    model = mlp(optimizer=keras.optimizers.SGD(keras.optimizers.schedules.PolynomialDecay(0.1, 10, 0.0)))
    model.fit(*few, verbose=0)
    model.save(tmp_path / "a.keras")
    with zipfile.ZipFile(tmp_path / "a.keras") as old, zipfile.ZipFile(tmp_path / "b.keras", "w") as new:
        config = json.loads(old.read("config.json"))
        settings = config["compile_config"]["optimizer"]["config"]
        settings["learning_rate"] = {
            **{"module": "regraft.training.rates", "class_name": "Restarted", "registered_name": "regraft>Restarted"},
            "config": {"schedule": settings["learning_rate"], "start": 3},
        }
        for name in old.namelist():
            new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
    Editor(tmp_path / "b.keras").save(tmp_path / "b.regraft")
    assert regraft.load(tmp_path / "b.regraft").learning_rate == pytest.approx(0.09)


TABLE = pd.DataFrame(X, columns=["age", "height", "weight", "pulse"])
SHUFFLED = TABLE[["pulse", "age", "weight", "height"]]


def test_columns_go_by_name(tmp_path):
    labels = pd.DataFrame({"near": AMOUNTS[:, 0], "far": -9 * AMOUNTS[:, 0]})
    editor = Editor(chain(layers.Dense(2)), (TABLE, labels), (SHUFFLED, labels[["far", "near"]]), seed=0)
    plain = editor.fork()
    plain.data = plain.validation_data = X, labels.to_numpy()
    assert editor.fit(x=SHUFFLED, y=labels, verbose=0) == plain.fit(verbose=0)
    editor.rename("x", "patient")
    editor.save(tmp_path / "a.regraft")
    for each in (editor, editor.fork(), regraft.load(tmp_path / "a.regraft")):
        assert_array_equal(each.predict(SHUFFLED), plain.predict(X))
    assert_allclose(editor.predict(iter([SHUFFLED[:50], TABLE[50:]])), plain.predict(X), atol=1e-6)
    assert_array_equal(editor.predict(pd.DataFrame(X)), plain.predict(X))


def test_missing_and_extra_columns_are_named():
    editor = Editor(chain(layers.Dense(1)), (TABLE, AMOUNTS))
    with pytest.raises(EditError, match='lacks "pulse" and has besides "id"'):
        editor.predict(TABLE.rename(columns={"pulse": "id"}))
    with pytest.raises(EditError, match='lacks "age"'):
        editor.validation_data = TABLE.drop(columns="age"), AMOUNTS
    with pytest.raises(EditError, match='has besides "id"'):
        editor.data = TABLE.assign(id=1), AMOUNTS


def test_a_column_for_a_wider_input_comes_after_the_known_ones():
    editor = Editor(chain(layers.Dense(1)), (TABLE, AMOUNTS))
    before, wider = editor.predict(TABLE), pd.concat([TABLE["age"].rename("id"), TABLE], axis=1)
    editor.update("x", shape=(5,))
    editor.data = wider, AMOUNTS
    assert_allclose(editor.predict(wider), before, atol=1e-6)


@on_tensorflow
def test_predict_takes_text_and_ragged_and_sparse_tensors():
    import tensorflow as tf

    words = layers.TextVectorization(vocabulary=["yes", "no"], output_mode="count")
    editor = Editor(keras.Sequential([keras.Input((), dtype="string"), words]))
    texts = ["no no", "yes maybe"]
    for given in (tf.constant(texts), texts, np.array(texts), pd.Series(texts), tf.data.Dataset.from_tensors(texts)):
        assert editor.predict(given).tolist() == [[0, 0, 2], [1, 1, 0]]
    sparse = keras.Sequential([keras.Input((4,), sparse=True), layers.Dense(2)])
    assert_allclose(Editor(sparse).predict(tf.sparse.from_dense(X)), sparse.predict(X, verbose=0), atol=1e-6)
    lengths = keras.Sequential([keras.Input((None,)), layers.Lambda(lambda x: tf.reduce_mean(x, 1), ())])
    assert Editor(lengths).predict(tf.ragged.constant([[2.0], [1.0, 2.0, 6.0]])).tolist() == [2, 3]


@pytest.mark.core
def test_nan_in_rows_to_score_is_named():
    holed = TABLE.copy()
    holed.loc[70, "weight"] = np.nan
    editor = Editor(chain(layers.Dense(3, "softmax")), (TABLE, CLASSES))
    for act in (
        lambda: editor.predict(holed),
        lambda: editor.predict(iter([holed[:32], holed[32:]])),
        lambda: editor.evaluate((holed, CLASSES)),
        lambda: editor.fit(validation_data=(holed, CLASSES), verbose=0),
        lambda: editor.fit(x=holed, y=CLASSES, validation_split=0.5, verbose=0),
    ):
        with pytest.raises(EditError, match=r'NaN in row 70, column (2|"weight")'):
            act()
    assert editor.history == {}


def test_a_model_that_fills_nan_itself_takes_it():
    x = keras.Input((4,))
    model = keras.Model(x, layers.Dense(1)(ops.nan_to_num(x)))
    assert_allclose(Editor(model).predict(np.where(X > 1, np.nan, X)), model.predict(np.where(X > 1, 0, X), verbose=0))


def test_a_generator_that_ends_in_raise_is_not_called_endless():
    class Enough(Exception):
        pass

    def batches():
        while True:
            yield X[:8], AMOUNTS[:8]
            yield X[8:], AMOUNTS[8:]
            raise Enough

    editor = Editor(chain(layers.Dense(1)), batches())
    with pytest.raises(Enough):
        editor.fit(verbose=0)
    assert steps(editor) == 2


@pytest.mark.parametrize("origin", ["layers", "file", "edit"])
def test_float16_layers_train_with_loss_scaling(origin, tmp_path):
    half = {} if origin == "edit" else {"dtype": "mixed_float16"}
    source = keras.Sequential([keras.Input((4,)), layers.Dense(1, name="half", **half), layers.Rescaling(1e-9)])
    if origin == "file":
        source.save(source := tmp_path / "a.keras")
    editor = Editor(source, (X, AMOUNTS))
    editor.compile(keras.optimizers.SGD(1e6), "mse")
    if origin == "edit":
        editor.fit(verbose=0)
        editor.update("half", dtype="mixed_float16")
    before = values(editor.model)[0]
    editor.fit(verbose=0)
    # Unscaled, gradients of 1e-9 are zero in float16.
    assert values(editor.model)[0][0, 0] - before[0, 0] == pytest.approx(
        3 * 1e-3 * 2 * np.mean(X[:, :1] * AMOUNTS), rel=0.3
    )


@pytest.mark.core
@pytest.mark.skipif(keras.backend.backend() != "jax", reason="only JAX's step uses up its variables")
def test_a_step_that_fails_on_jax_leaves_the_last_good_weights():
    import jax

    def checked(y):
        if np.asarray(y).max() > 1000:
            raise ConnectionError
        return y

    def loss(y, predicted):
        return ops.square(jax.pure_callback(checked, y, y) - predicted)

    model = chain(layers.Dense(1))
    model.compile("adam", loss)
    editor = Editor(model, (X, np.where(np.arange(len(X))[:, None] < 64, AMOUNTS, 5000)))
    with pytest.raises(Exception, match="ConnectionError"):
        editor.fit(shuffle=False, verbose=0)
    model.fit(X[:64], AMOUNTS[:64], shuffle=False, verbose=0)
    assert_allclose(editor.predict(X), model.predict(X, verbose=0), atol=1e-5)
    assert steps(editor) == 2
