"""What a step of the user's is given, and what becomes of the losses that it returns."""

import internals
import keras
import numpy as np
import pytest
from keras import layers, ops
from models import array, mlp, same, values
from models_with_parts import on_tensorflow, vae
from numpy.testing import assert_equal

from regraft import EditError, Editor

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

A, B, C, D = np.arange(4 * 8 * 3, dtype="float32").reshape(4, 8, 3)


def listener(seen):
    class Listener(keras.Model):
        def train_step(self, *state_and_data):
            *state, data = state_and_data
            seen.append([(path, array(part).tolist()) for path, part in keras.tree.flatten_with_path(data)])
            logs = {"nll": ops.mean(keras.tree.flatten(data)[0])}
            return (logs, *state) if state else logs

        test_step = train_step

    inputs = [keras.Input((3,), name=name) for name in "ab"]
    model = Listener(inputs, layers.Dense(1)(layers.Add()(inputs)))
    model.compile(run_eagerly=True)
    return model


def batched(data):
    return tf.data.Dataset.from_tensor_slices(data).batch(4)


FORMS = {
    "an array": lambda: A,
    "a list": lambda: [A, B],
    "a dict with more than the inputs": lambda: {"b": B, "a": A, "c": C},
    "a data set of arrays": lambda: batched(A),
    "a data set of 1-tuples": lambda: batched((A,)),
    "a data set of triples": lambda: batched((A, B, C)),
    "a data set of pairs of pairs": lambda: batched(((A, B), (C, D))),
    "a data set of 4-tuples": lambda: batched((A, B, C, D)),
}


@on_tensorflow
@pytest.mark.parametrize("form", FORMS)
def test_a_step_of_the_user_s_gets_the_data_as_from_keras(form):
    expected, seen, data = [], [], FORMS[form]()
    model = listener(expected)
    model.fit(data, batch_size=4, shuffle=False, verbose=0)
    model.evaluate(data, batch_size=4, verbose=0)
    given = (data,) if isinstance(data, list) else data
    editor = Editor(listener(seen), given, given, batch_size=4)
    assert editor.fit(shuffle=False, verbose=0).keys() == {"nll", "val_nll"}
    editor.evaluate()
    assert seen == expected + expected[2:]


@on_tensorflow
def test_keras_own_step_takes_no_batches_of_four_parts():
    with pytest.raises(EditError, match="this one has 4 parts"):
        Editor(mlp(), batched((A, B, C, D)))


@pytest.mark.core
def test_a_model_that_works_out_its_own_loss_needs_no_labels_and_no_compile():
    class Restoring(keras.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return ops.mean(ops.square(x - y_pred))

    x = keras.Input((3,))
    model = Restoring(x, layers.Dense(3)(x))
    editor = Editor(model, A / 24, A / 24)
    model.compile("adam")
    assert editor.fit(epochs=2, verbose=0)["loss"] == pytest.approx(
        model.fit(A / 24, epochs=2, verbose=0).history["loss"]
    )


def test_a_compile_of_the_class_hears_of_keras_arguments_unless_it_only_hands_them_on():
    class Scaled(keras.Model):
        def compile(self, optimizer, loss, scale=1.0, **kwargs):
            super().compile(optimizer, **kwargs)
            self.loss_fn, self.scale = loss, scale

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return self.scale * ops.mean(self.loss_fn(x, y_pred))

    x = keras.Input((3,))
    model = Scaled(x, layers.Dense(3)(x))
    model.compile("sgd", keras.losses.mean_squared_error, scale=2.0, run_eagerly=True)
    editor, errors = Editor(model), array(model(A)) - A
    editor.compile(optimizer="adam", run_eagerly=True)
    assert editor.evaluate(A)["loss"] == pytest.approx(2 * np.mean(errors**2), rel=1e-4)
    editor.compile(optimizer="adam", loss=keras.losses.mean_absolute_error, run_eagerly=True)
    assert editor.evaluate(A)["loss"] == pytest.approx(np.mean(np.abs(errors)), rel=1e-4)


@on_tensorflow
def test_each_loss_that_a_step_returns_has_its_value_for_each_batch(few):
    model, x = vae(), few[0][:80]
    model.run_eagerly = True
    editor = Editor(model, x)
    editor.fit(shuffle=False, verbose=0)
    expected = [model.fit(x[start : start + 32], shuffle=False, verbose=0).history for start in (0, 32, 64)]
    assert editor.model.run_eagerly
    for name in ("loss", "reconstruction_loss", "kl_loss"):
        assert internals.batch_losses(editor, name) == pytest.approx([each[name][0] for each in expected], rel=1e-4)


@on_tensorflow
def test_a_model_with_no_test_step_is_previewed_and_compared_by_its_training_step(few):
    editor, model = Editor(vae(), few[0][:32], seed=0), vae()
    editor.checkpoint("start")
    report = editor.preview.update("decoder/hidden", units=20)
    assert report.before.keys() == {"loss", "reconstruction_loss", "kl_loss"}
    assert report.after == pytest.approx(report.before, rel=1e-4)
    assert editor.compare("start").metrics["kl_loss"] == pytest.approx(
        [float(model.train_step(few[0][:32])["kl_loss"])] * 2, rel=1e-4
    )
    assert same(values(editor.model), values(vae()))


def test_a_step_that_returns_no_metrics_leaves_a_workspace_that_opens(tmp_path):
    class Silent(keras.Model):
        def train_step(self, *state_and_data):
            return ({}, *state_and_data[:-1]) if len(state_and_data) > 1 else {}

    model = Silent(inputs := keras.Input((3,)), layers.Dense(1)(inputs))
    model.compile(run_eagerly=True)
    editor = Editor(model, A)
    editor.fit(epochs=2, verbose=0)
    editor.save(path := tmp_path / "a.regraft")
    again = Editor(path, A, custom_objects={"Silent": Silent})
    again.fit(verbose=0)
    again.log(score=1)
    assert_equal(again.history, {"score": [np.nan, np.nan, np.nan, 1]})


def test_a_backup_adds_no_loss_that_the_step_does_not_return(tmp_path):
    backup = keras.callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False)
    Editor(listener([]), [A, B]).fit(epochs=2, verbose=0, callbacks=[backup])
    history = Editor(listener([]), [A, B]).fit(epochs=3, verbose=0, callbacks=[backup])
    assert_equal(history, {"nll": [np.nan, np.nan, A.mean()]})
